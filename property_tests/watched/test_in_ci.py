"""Traces of several nodes, known failures, settings and secrets."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cold

HERE = Path(__file__).parent

NODE = f"""
import sys, torch
sys.path.insert(0, {str(HERE)!r})
from watched_faults import FAULTS
torch.distributed.init_process_group("gloo")
FAULTS["mean-of-rank-means"](torch.distributed.get_rank(), 1).train()
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def nodes(root, tmp_path_factory):
    """The folder in which two nodes have run, and what each printed."""
    folder = tmp_path_factory.mktemp("nodes")
    (folder / "node.py").write_text(NODE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    meeting = ["GLOO_SOCKET_IFNAME=lo", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={port}", "WORLD_SIZE=2"]
    started = []
    for rank in range(2):
        command = ["--out", f"all/{rank}", "--", "env", *meeting, f"RANK={rank}", sys.executable, "node.py"]
        started.append(
            subprocess.Popen([root / ".venv/bin/isoloss", "watch", *command], cwd=folder, stdout=-1, text=True)
        )
    return folder / "all", [(each.communicate()[0], each.returncode) for each in started]


def test_a_node_gives_no_verdict_on_weights_and_both_together_do(isoloss, nodes):
    folder, outcomes = nodes
    for output, status in outcomes:
        assert status == 3
        assert "isoloss watch --from" in output
    assert isoloss("watch", "--from", folder / "0").status == 3
    run = isoloss("watch", "--from", folder)
    assert (run.status, run.faults()) == (1, {"mean-of-rank-means"})


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[: data.rindex(b'{"kind"')], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"PK\x03\x04" + data, "no trace of `isoloss watch`"),
        (lambda data: data.replace(b"isoloss.trace/1", b"isoloss.trace/9"), "upgrade isoloss"),
        (lambda data: data.replace(b'"passes"', b'"passed"'), "damaged"),
    ],
)
def test_a_cut_or_foreign_trace_is_named(isoloss, nodes, tmp_path, damage, words):
    trace = next(shutil.copytree(nodes[0], tmp_path / "copy").rglob("*.trace"))
    trace.write_bytes(damage(trace.read_bytes()))
    run = isoloss("watch", "--from", "copy")
    assert (run.status, run.report) == (2, None)
    assert trace.name in run.err
    assert words in run.err


def test_known_failures_and_diff_survive_a_change_of_flags(isoloss, watch, root, tmp_path):
    shutil.copy(root / "examples/train.py", tmp_path)
    (tmp_path / "inner").mkdir()
    command = json.dumps([sys.executable, "train.py"])
    (tmp_path / "pyproject.toml").write_text(f'[tool.isoloss.watch]\ncommand = {command}\nknown-failures = "known.txt"')
    from_inner = [root / ".venv/bin/isoloss", "watch", "--update-known-failures", "--json", "../old.json"]
    subprocess.run(from_inner, cwd=tmp_path / "inner", check=True)
    assert "train.py" in (tmp_path / "known.txt").read_text()

    run = watch("python", "-u", "./train.py", flags=["--steps", 5])
    assert run.status == 0
    assert run.results("fail")["watch/token-weights"]["known"]
    assert isoloss("diff", "old.json", shutil.copy(tmp_path / "report.json", tmp_path / "new.json")).status == 0


def test_secrets_in_the_command_are_hidden(watch, tmp_path):
    secrets = ["--hub-token", "swordfish-1", "--db_password=swordfish-2", "https://me:swordfish-3@proxy"]
    files = ["--html", "r.html", "--junit", "r.xml", "--markdown", "r.md"]
    run = watch("env", "WANDB_API_KEY=swordfish-4", "python", "-c", "exit(1)", "--lr", "0.125", *secrets, flags=files)
    assert "0.125" in run.report["command"]
    written = [each.read_text() for each in tmp_path.rglob("*") if each.is_file()]
    assert len(written) >= 4
    assert [text for text in [*written, run.out, run.err] if "swordfish" in text] == []


def test_a_report_does_not_replace_the_script_or_its_settings(watch, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for argument in (["--config", "config.json"], ["--config=config.json"]):
        assert watch("true", *argument, flags=["--json", "config.json"]).status == 2
    assert (tmp_path / "config.json").read_text() == "{}"
