"""What `isoloss watch` says of right and wrong scripts, in plain PyTorch and in frameworks."""

from pathlib import Path

import pytest
from watch_scorecard import problem_with, results_of
from watched_faults import FAULTS

pytestmark = pytest.mark.cold
long = pytest.mark.long

HERE = Path(__file__).parent
TWO_RANKS = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)


def test_each_planted_fault_is_named_and_each_right_style_passes():
    problems = {name: problem_with(name, results) for name, results in results_of(seed=1).items()}
    assert {name: problem for name, problem in problems.items() if problem} == {}


def test_a_log_that_follows_an_undivided_term_has_the_same_cause():
    ((name, results),) = results_of(seed=101, pattern="aux-loss-scale-undivided").items()
    assert (results["watch/logged-loss"]["verdict"], problem_with(name, results)) == ("fail", None)
    assert results["watch/logged-loss"]["message"].endswith("adds up the loss terms with their wrong weights")
    assert results["watch/logged-loss"]["points"] == []


def test_every_property_has_a_planted_fault(isoloss):
    lines = map(str.split, isoloss("list", "-v").out.splitlines())
    properties = {words[0] for words in lines if words and words[0].startswith("watch/")}
    assert properties - {script.caught_by for script in FAULTS.values()} == {"watch/run"}


def test_the_example_is_wrong_at_its_backward_and_right_once_fixed(watch, root, tmp_path):
    script = root / "examples/train.py"
    run = watch("python", script, flags=["--html", "report.html"])
    line = script.read_text().splitlines().index("            loss.backward()") + 1
    assert (run.status, run.faults()) == (1, {"mean-of-means"})
    weights, logged = (run.results()[f"watch/{name}"] for name in ("token-weights", "logged-loss"))
    assert f"(backward at {script}:{line})" in weights["message"]
    assert f"{script}:{line + 5}" in logged["message"]
    assert (len(weights["points"]), len(logged["points"])) == (18, 6)
    assert (tmp_path / "report.html").read_text().count("<svg") == 2
    assert "step 6: loss" in run.out

    run = watch("python", script, "--fixed")
    assert run.status == 0
    assert "watched 6 of 6 steps, each with 3 micro-batches on 1 rank" in run.out
    assert "a mean over all targets of the step" in run.out
    assert "could not show a fault across ranks" in run.out


@pytest.mark.parametrize(
    ("script", "reduction", "verdict"),
    [
        ("mean-of-means", "batch-mean", "pass"),
        pytest.param("sum", "token-mean", "fail", marks=long),
        pytest.param("plain", "sum", "fail", marks=long),
        pytest.param("sequence-mean", "sequence-mean", "pass", marks=long),
    ],
)
def test_a_script_is_held_to_the_rule_that_the_user_names(watch, script, reduction, verdict):
    run = watch("python", HERE / "run_scripts.py", 1, script, flags=["--reduction", reduction])
    assert run.results()["watch/token-weights"]["verdict"] == verdict
    assert run.status == (verdict == "fail")


@pytest.mark.parametrize(
    ("model", "launcher", "faults"),
    [
        pytest.param(model, launcher, faults, marks=[] if is_quick else long, id=f"{model}-{launcher[0]}")
        for model, faults in {
            "BertForSequenceClassification": {"not-divided"},
            "GPT2LMHeadModel": {"count-before-shift"},
            "LlamaForCausalLM": set(),
        }.items()
        for launcher in [("python",), TWO_RANKS]
        for is_quick in [(model, launcher[0]) == ("GPT2LMHeadModel", "python")]
    ],
)
def test_trainer(watch, model, launcher, faults):
    run = watch(*launcher, HERE / "with_trainer.py", model)
    assert (run.status, run.faults()) == (bool(faults), faults)
    assert run.results()["watch/logged-loss"]["verdict"] == ("fail" if faults else "pass")


@long
def test_lora_on_a_real_checkpoint_shows_gpt2s_count(watch):
    run = watch("python", HERE / "with_trainer.py", "distilbert/distilgpt2", flags=["--steps", 4])
    assert (run.status, run.faults()) == (1, {"count-before-shift"})


@pytest.mark.parametrize(
    ("launcher", "arguments", "faults"),
    [
        pytest.param(["python"], "accelerate right", set(), marks=long),
        pytest.param(["accelerate", "launch", "--cpu"], "accelerate wrong", {"mean-of-means"}, marks=long),
        pytest.param(TWO_RANKS, "accelerate right", set(), marks=long),
        pytest.param(["python"], "fabric right", set(), marks=long),
        pytest.param(["python"], "lightning wrong", {"mean-of-means", "loss-last-micro-batch"}, marks=long),
        pytest.param(["python"], "lightning right", {"loss-last-micro-batch"}, marks=long),
        pytest.param(["python"], "logger wrong wandb", {"loss-summed"}, marks=long),
        pytest.param(["python"], "logger right wandb", set(), marks=long),
        (["python"], "logger wrong tensorboard", {"loss-summed"}),
    ],
)
def test_frameworks_and_loggers(watch, launcher, arguments, faults):
    run = watch(*launcher, HERE / "with_frameworks.py", *arguments.split(), WANDB_ERROR_REPORTING="false")
    assert (run.status, run.faults()) == (bool(faults), faults)
    assert run.results()["watch/logged-loss"]["verdict"] == ("fail" if faults else "pass")


@long
@pytest.mark.parametrize(("loop", "verdict"), [("right", "pass"), ("wrong", "fail")])
def test_deepspeed_at_each_stage(watch, loop, verdict):
    settings = [f"{stage}-{dtype}" for stage in range(4) for dtype in ("fp32", "bf16")]
    launcher = ("deepspeed", "--num_accelerators", 2, "--master_addr", "127.0.0.1", "--no_local_rank")
    run = watch(*launcher, HERE / "with_frameworks.py", "deepspeed", loop, ",".join(settings), DS_ACCELERATOR="cpu")
    weights = [each for each in run.report["results"] if each["property"] == "watch/token-weights"]
    assert {each["subject"]: each["verdict"] for each in weights} == {f"zero{each}": verdict for each in settings}
    assert run.faults() == (set() if loop == "right" else {"mean-of-means"})


@long
def test_a_model_that_inductor_has_compiled(watch):
    run = watch("python", HERE / "with_frameworks.py", "inductor", "wrong")
    assert (run.status, run.faults()) == (1, {"mean-of-means"})
    digest = [line for line in run.out.splitlines() if line.startswith("weights")]
    unwatched = watch("env", "-u", "PYTHONPATH", "python", HERE / "with_frameworks.py", "inductor", "wrong")
    assert digest == [line for line in unwatched.out.splitlines() if line.startswith("weights")] != []


@long
def test_the_oldest_torch_without_isoloss(watch, environment):
    python = environment("torch-2.11", "torch==2.11.0") / "bin/python"
    run = watch(python, HERE / "run_scripts.py", 1, "[!o]*")
    by_script = {}
    for result in run.report["results"]:
        by_script.setdefault(result["subject"], {})[result["property"]] = result
    assert run.report["subjects"][0]["versions"]["torch"].startswith("2.11")
    # This release does not clip the gradient of the sequence-parallel norm, so that script is wrong beside it.
    clipped = by_script.pop("parts-dtensors-clipped")
    assert {name: each["diagnosis"]["fault"] for name, each in clipped.items() if each["verdict"] == "fail"} == {
        "watch/gradient-path": "clip-misses-partial-sums"
    }
    assert "that of 2 parameters was left" in clipped["watch/gradient-path"]["message"]
    assert clipped["watch/token-weights"]["verdict"] == "pass"
    assert [name for name, results in by_script.items() if problem_with(name, results)] == []
