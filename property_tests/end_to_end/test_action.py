"""The GitHub Action's script and the order of its steps, in a job that has isoloss."""

import importlib
import json
import os
import subprocess
import sys

import pytest
import yaml
from markdown_it import MarkdownIt

QUICK = "--property accumulation/equal-tokens-loss --cases 1"


@pytest.fixture
def action(root):
    return yaml.safe_load((root / "action.yml").read_text())


@pytest.fixture
def check(root, tmp_path, action):
    """Runs the last step with the inputs' real defaults. Returns its status, its output and the report's path."""

    def run(folder=tmp_path, **given):
        inputs = {name: details["default"] for name, details in action["inputs"].items()} | given
        environment = os.environ | {f"INPUT_{name.upper()}": value for name, value in inputs.items()}
        environment |= {"GITHUB_OUTPUT": str(tmp_path / "outputs"), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
        environment |= {"PATH": f"{root}/.venv/bin:{os.defpath}", "RUNNER_TEMP": str(tmp_path)}
        (tmp_path / "outputs").write_text("")
        command = [sys.executable, root / "packaging/action.py", "check"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        path = (tmp_path / "outputs").read_text().strip().removeprefix("report=")
        return done.returncode, done.stdout + done.stderr, (folder / path).resolve() if path else None

    return run


def test_the_cache_is_saved_before_a_finding_can_fail_the_job(action):
    steps = {step.get("id") or step["uses"].partition("@")[0]: step for step in action["runs"]["steps"]}
    assert list(steps) == ["tool", "actions/cache/restore", "install", "actions/cache/save", "check"]
    assert steps["actions/cache/save"]["with"] == steps["actions/cache/restore"]["with"]


def test_settings_hold_unless_an_input_or_an_argument_replaces_them(check, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.isoloss]\npython = "absent"\nout = "mine"\nhtml = "page.html"\n')
    status, output, report = check(arguments=f"ddp {QUICK}")
    assert (status, report) == (2, None)
    assert "there is no Python at" in output

    status, _, report = check(arguments=QUICK, python=sys.executable)
    assert (status, report) == (0, tmp_path / "mine/report.json")
    assert (tmp_path / "page.html").exists()
    assert (tmp_path / "mine/junit.xml").exists()
    assert "engine" in (tmp_path / "summary").read_text()
    assert check(arguments=f"{QUICK} --python python --out said")[::2] == (0, tmp_path / "said/report.json")
    assert check(arguments=f"{QUICK} --json=r.json", python="python", out="given")[::2] == (0, tmp_path / "r.json")
    assert (tmp_path / "given/junit.xml").exists()
    assert not (tmp_path / "isoloss-out").exists()


def test_settings_hold_in_a_subfolder(check, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.isoloss]\nout = "mine"\njson = "r.json"\n')
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/pyproject.toml").write_text('[project]\ndependencies = ["isoloss"]\n')
    assert check(tmp_path / "inner", arguments=QUICK)[::2] == (0, tmp_path / "r.json")
    assert (tmp_path / "mine/junit.xml").exists()


def test_an_earlier_report_is_not_taken_for_this_runs(check, tmp_path):
    assert check(arguments=QUICK)[::2] == (0, tmp_path / "isoloss-out/report.json")
    assert check(arguments=QUICK, baseline="isoloss-out/report.json")[0] == 0
    (tmp_path / "summary").unlink()
    assert check(arguments="--no-such-flag")[::2] == (2, None)
    assert "wrote no report" in (tmp_path / "summary").read_text()


def test_a_huge_summary_is_cut_to_what_github_takes(check, tmp_path):
    gone = [{"subject": f"{'ü' * 6000}{n}", "property": "a/b", "verdict": "pass", "cases": 1} for n in range(100)]
    (tmp_path / "old.json").write_text(json.dumps({"schema": "isoloss.report/1", "results": gone}))
    check(arguments=QUICK, baseline="old.json")
    assert (tmp_path / "isoloss-out/diff.md").stat().st_size > 2**20
    summary = (tmp_path / "summary").read_bytes()
    assert len(summary) <= 2**20
    assert (tmp_path / "isoloss-out/summary.md").read_bytes() in summary
    assert "<strong>Cut short here.</strong>" in MarkdownIt().render(summary.decode())


def test_a_summary_is_never_cut_inside_a_code_block(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "packaging")
    capped = importlib.import_module("action")._capped
    text = "## Title\n\n````text\n```\n<b>ü</b>\n````\n\n- ``` a``b ```\n\n```text\nmore\n```\n" * 3
    for most in range(70, len(text.encode())):
        cut = capped(text, most, "summary.md")
        assert len(cut.encode()) <= most
        assert MarkdownIt().render(cut).endswith("has all of it.</p>\n")


def test_a_command_is_watched(check, root, tmp_path):
    status, _, report = check(command=f"python '{root}/examples/train.py'", arguments="--steps 4")
    assert (status, report) == (1, tmp_path / "isoloss-out/report.json")
    assert "mean-of-means" in (tmp_path / "summary").read_text()
