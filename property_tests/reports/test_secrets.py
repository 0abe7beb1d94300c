"""No secret reaches a file or the terminal, and nothing else is changed."""

import http.server
import json
import random
import string
import subprocess
import sys
import threading
import uuid

import pytest

FORMATS = ("--html=r.html", "--junit=r.xml", "--markdown=r.md", "-v")

# It raises while it is imported, which spares importing torch.
TELLS = """
import json, os, urllib.parse
values = json.loads(open("told").read())
print(os.environ)
for value in values:
    print(value, repr(value), ascii(value), value.encode(), json.dumps(value), repr(json.dumps(json.dumps(value))))
    print(urllib.parse.quote(value), urllib.parse.quote_plus(value), f"({value.splitlines()[0]})")
raise RuntimeError("<" + "> <".join(values) + ">")
def train(case): pass
"""


def written(run, folder, but=()):
    files = [file for file in folder.rglob("*.*") if file.name not in ("loop.py", "pyproject.toml", *but)]
    return "\n".join([run.out, run.err, *(file.read_text() for file in files)])


@pytest.fixture
def tell(isoloss, tmp_path):
    """Has a subject say these values in many ways, and gives the run with all that it wrote."""

    def run(values, *arguments, **variables):
        (tmp_path / "loop.py").write_text(TELLS)
        (tmp_path / "told").write_text(json.dumps(list(values)))
        done = isoloss("check", "loop.py:train", "--property=world/replicas-agree", *FORMATS, *arguments, **variables)
        assert done.status == 3
        assert done.report["subjects"][0]["log"]
        return done, written(done, tmp_path, but=["config.json"])

    return run


def test_variables_are_hidden_by_their_name_or_their_spelling(tell):
    variables = {
        "MYSQL_PWD": "swordfish",
        "GPG_PASSPHRASE": "swordfish and chips",
        "OPENAI_API_KEYS": "swordfishA,swordfishB",
        "GITHUBTOKEN": "swordfishc",
        "DB_PASSWORD_PROD": "swordfishd",
        "SIGNING_KEY": "-----BEGIN swordfish-----\nswordfish1234567\n-----END swordfish-----\n",
        "LOGIN_SECRET": "sword'fish\"\\ swordfishé\U0001f41f\tswordfishe",
        "ANYTHING": "my-own-swordfish-pie",
        "WHATEVER": "swordfish22",
        "SOME_KEY": "swordfishi",
    }
    within = {"PROXY": "http://me:swordfishf@proxy.invalid", "DSN": "host=db password=swordfishg"}
    _, text = tell(
        [*variables.values(), "swordfishf", "swordfishg", within["PROXY"]], **variables, **within, PLAIN="swordfishh"
    )
    assert "sword" not in text
    assert "http://[hidden]@proxy.invalid" in text


def test_drawn_keys_are_hidden_under_any_name_and_when_cut_off(tell):
    draw = random.Random(1)
    alphabets = (string.hexdigits[:16], string.ascii_letters, string.ascii_letters + string.digits + "+/")
    keys = ["".join(draw.choices(letters, k=32)) for letters in alphabets for _ in range(20)]
    keys += [str(uuid.UUID(int=draw.getrandbits(128))) for _ in range(5)]
    options = [f"--option=value{i}={key}" for i, key in enumerate(keys[::2])]
    variables = {f"VALUE{i}": key for i, key in enumerate(keys[1::2])}
    _, text = tell([*keys, *(key[:20] for key in keys), *(key[-20:] for key in keys)], *options, **variables)
    assert [key for key in keys if key[:12] in text or key[-12:] in text] == []


def test_what_a_subject_found_elsewhere_is_hidden_where_the_text_marks_it(tell):
    key = "Zk83hdKq92LmXw7PqR4t"
    marked = [f"no such token hf_{key}", f"Authorization: Bearer {key}", f"https://hub.invalid/?token={key}&page=2"]
    run, text = tell(marked)
    assert key not in text
    assert "?token=[hidden]&page=2" in run.report["results"][0]["details"]


def test_options_are_hidden_value_by_value(tell, tmp_path):
    (tmp_path / "config.json").write_text('{"comet": {"api_key": "swordfishc"}}')
    (tmp_path / "pyproject.toml").write_text(
        "[tool.isoloss.options]\nconfig = 'config.json'\nhub_token = 'swordfisha'\npin = 20481024\n"
        "init = {lr = 0.5, logins = [{user = 'me', password = \"swordfish\\nb\"}]}\n"
        "more = \"{'secret': 'swordfishd'}\"\nurl = 'https://me:swordfishe@db.invalid'"
    )
    run, text = tell(["swordfish\nb", "20481024", *(f"swordfish{each}" for each in "acde")])
    assert "swordfish" not in text
    assert "20481024" not in text
    assert run.report["invocation"]["options_file"] == "pyproject.toml"
    assert run.report["invocation"]["options"] == [
        "config=config.json",
        "hub_token=[hidden]",
        'init={"logins":[{"password":"[hidden]","user":"me"}],"lr":0.5}',
        *(f"{name}=[hidden]" for name in ("more", "pin", "url")),
    ]


def test_ordinary_text_stays(tell):
    options = {
        "label_key": "labels",
        "sort_keys": '["input_ids", "attention_mask"]',
        "pad_token": "<|endoftext|>",
        "max_tokens": "131072",
        "use_auth": "false",
        "forward_pass": "fused",
        "precision": "bf16-mixed",
        "base": "meta-llama/Llama-3.1-8B-Instruct",
        "classes": "GPT2LMHeadModel T5ForConditionalGeneration XLMRobertaXLForCausalLM Qwen2VLForConditionalGeneration",
    }
    variables = {"LABEL_KEY": "attention_mask", "TOKEN_FIELD": "position_ids", "DTYPE": "bfloat16", "JOB": "unit-tests"}
    variables |= {"BASE": options["base"], "ALLOCATOR": "expandable_segments:True", "DB_PASSWORD": "label"}
    values = [value for value in (options | variables).values() if value != "label"]
    variables["GITHUB_REPOSITORY"] = "acme/our-own-training-code"
    values += ["/work/our-own-training-code/loop.py", "{'num_tokens': '2.8e+04'}", "login(token=os.environ['A'])"]
    typed = [f"{name}={value}" for name, value in options.items()]
    run, _ = tell(values, *(f"--option={each}" for each in typed), **variables)
    assert run.report["invocation"]["options"] == typed
    assert "[hidden]" not in "".join(run.report["command"])
    assert f"<{'> <'.join(values)}>" in run.report["results"][0]["details"]


@pytest.mark.parametrize(
    "arguments", [("--optoin=hub_token=swordfish",), ("--option=pwd=swordfish", "--suite=swordfish")]
)
def test_a_usage_error_holds_no_secret(isoloss, arguments):
    run = isoloss("check", *arguments)
    assert (run.status, "[hidden]" in run.err, "sword" in run.err) == (2, True, False)


def test_scripts_and_replays_stay_true(isoloss, root, tmp_path):
    wrong, right = ((root / f"examples/{name}_loop.py").read_text() for name in ("wrong", "right"))
    start = "def train(case: isoloss.Case) -> None:\n"
    reads = start + "    assert case.options['label_key'] == 'labels'\n"
    needs = reads + "    assert case.options['login'] == {'password': 'swordfish'}\n"
    check = ("check", "loop.py:train", "--property=accumulation/uneven-tokens-loss", "--cases=1", "--shrink-time=0")

    def script(result, *arguments):
        done = subprocess.run([sys.executable, result["repro"], *arguments], cwd=tmp_path, capture_output=True)
        return done.returncode, done.stderr.decode()

    # A password that is a word of the script, of the message and of the table changes none of them.
    (tmp_path / "loop.py").write_text(wrong.replace(start, reads))
    run = isoloss(*check, "--option=label_key=labels", *FORMATS, DB_PASSWORD="loss")
    assert "[hidden]" not in written(run, tmp_path)
    assert "case.options = {'label_key': 'labels'}" in run.report["results"][0]["script"]

    (tmp_path / "loop.py").write_text(wrong.replace(start, needs))
    login = '--option=login={"password": "swordfish"}'
    run = isoloss(*check, "--option=label_key=labels", login, *FORMATS)
    (result,) = run.report["results"]
    assert result["diagnosis"]["fault"] == "mean-of-means"
    assert "swordfish" not in written(run, tmp_path)
    status, complaint = script(result)
    assert (status, "the option 'login' held a secret" in complaint) == (2, True)
    (tmp_path / "loop.py").write_text(right.replace(start, needs))
    assert script(result, login)[0] == 0

    (tmp_path / "pyproject.toml").write_text("[tool.isoloss]\noptions = {login = {password = 'swordfish'}}")
    run.report["invocation"]["options_file"] = "pyproject.toml"
    (tmp_path / "saved.json").write_text(json.dumps(run.report))
    assert isoloss("replay", "saved.json").status == 0


def test_a_framework_does_not_report_the_cases_to_its_maker(isoloss):
    """TRL does so for each trainer, unless `CI` is set."""
    paths = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = dict.fromkeys(("CI", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "")
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
        run = isoloss("check", "trl-sft", "--property=accumulation/equal-tokens-loss", "--cases=2", **variables)
        hub.shutdown()
    assert (run.verdicts(), paths) == ({"pass"}, [])
