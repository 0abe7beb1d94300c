import json
import re
import shlex
import shutil

import pytest

UNEVEN = ("check", "my loop.py:train", "--property", "accumulation/*-tokens-loss", "--cases", 1, "--shrink-time", 0)
ENTRY = "'my loop.py:train' accumulation/uneven-tokens-loss"


@pytest.fixture
def check(isoloss, root, tmp_path):
    shutil.copy(root / "examples/wrong_loop.py", tmp_path / "my loop.py")

    def run(content, *more):
        (tmp_path / "known.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        return isoloss(*UNEVEN, "--known-failures", "known.txt", *more)

    return run


def test_the_released_file_keeps_a_run_green(check, released):
    text = released.with_name("known-failures-1.txt").read_text()
    run = check(text.replace("\n", " \r\n").encode("utf-16"))
    assert run.status == 0
    assert [(each["verdict"], each["known"]) for each in run.report["results"]] == [("pass", False), ("fail", True)]


def test_stale_entries_fail_and_the_printed_command_mends_the_file(check, isoloss, tmp_path):
    kept = "# Ours.\nhf-trainer world/*  # not in this run\n"
    stale = {
        f"{ENTRY} world-factor": "now fails for another cause",
        "* accumulation/equal-tokens-loss": "now passes",
        "* accumulation/misspelt": "matches nothing",
        "gone.py:train accumulation/*": "matches nothing",
    }
    run = check(kept + "\n".join(stale))
    assert run.status == 1
    assert not run.results()["accumulation/uneven-tokens-loss"]["known"]
    for number, (entry, problem) in enumerate(zip(run.report["stale_known_failures"], stale.values(), strict=True), 3):
        assert entry.startswith(f"known.txt: line {number}: ")
        assert entry.endswith(problem)

    program, *update = shlex.split(run.out.splitlines()[-1])
    assert program == "isoloss"
    assert isoloss(*update).status == 0
    updated = (tmp_path / "known.txt").read_text()
    assert re.fullmatch(re.escape(f"{kept}{ENTRY} mean-of-means kind=") + r"loss size=[\d.e-]+\n", updated)


# Its logged loss is too large when a window has several micro-batches, by an amount that no known fault explains.
DRIFTS = """
import isoloss
right = isoloss.load({right!r})
OFFSETS = {offsets}

def train(case):
    report = case.report
    offset = OFFSETS[case.variant] if case.accumulation_steps > 1 else 0
    case.report = lambda loss, model: report(loss + offset, model)
    right(case)

for name in OFFSETS:
    isoloss.subject(variant=name)(train)
"""


def test_an_old_failure_hides_no_new_one(isoloss, root, tmp_path):
    entry, known = "loop.py:train accumulation/equal-tokens-loss", tmp_path / "known.txt"

    def check(offsets, *more):
        source = DRIFTS.format(right=f"{root}/examples/right_loop.py:train", offsets=offsets)
        (tmp_path / "loop.py").write_text(source)
        subject, name = entry.split()
        return isoloss("check", subject, "--property", name, "--shrink-time=0", "--known-failures", known, *more)

    # As the first release wrote it, with a comment that a user added.
    header = "# SUBJECT PROPERTY [FAULT...] [variant=PATTERN] [model=PATTERN]\n"
    known.write_text(f"{header}{entry} unnamed variant=same  # Why.\n")
    before = check({"same": 0.0123}, "--update-known-failures", "--seed=1")
    (line,) = re.fullmatch(f"{re.escape(header)}(.*) variant=same  # Why.\n", known.read_text()).groups()
    assert re.fullmatch(rf"{entry} unnamed kind=loss size=0\.00\d+", line)

    vague = [entry, f"{entry} unnamed", f"{entry} unnamed kind=loss size=0.5", f"{entry} unnamed kind=* variant=larger"]
    known.write_text("\n".join([line, *vague]))
    after = check({"same": 0.0123, "larger": 0.0492, "raises": None}, "--seed=2")
    assert after.status == 1
    assert {each["variant"] for each in after.report["results"] if each["known"]} == {"same"}
    assert len(after.report["stale_known_failures"]) == len(vague)
    assert after.report["stale_known_failures"][1].endswith("does not say which failure it expects")

    (tmp_path / "before.json").write_text(json.dumps(before.report))
    outcomes = {"same": "no regression", "larger": "Failures that have grown", "raises": "raises TypeError"}
    for result in after.report["results"]:
        (tmp_path / "after.json").write_text(json.dumps(after.report | {"results": [result | {"variant": "same"}]}))
        assert outcomes[result["variant"]] in isoloss("diff", "before.json", "after.json").out


def test_lines_about_other_subjects_start_one_worker(isoloss, root, tmp_path):
    (tmp_path / "python").write_text(f'#!/bin/sh\necho >> starts\nexec {root}/.venv/bin/python "$@"\n')
    (tmp_path / "python").chmod(0o755)
    (tmp_path / "known.txt").write_text("hf-trainer world/* mean-of-means\n" * 1000)
    run = isoloss("check", "--property=world/replicas-agree", "--python=./python", "--known-failures=known.txt")
    assert (run.status, (tmp_path / "starts").read_text()) == (0, "\n")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n\naccumulation/*", "line 3: write SUBJECT PROPERTY"),
        ("'ddp world/*", "line 1: a quote is not closed"),
        ("ddp world/* See the tracker", "line 1: 'See' is no fault id"),
        ("ddp world/* mean-of-mean", "line 1: there is no fault 'mean-of-mean'"),
        ("ddp world/* unnamed kind=loss size=0,5", "line 1: size must be a number such as 0.25, nan or *"),
        ("ab\0\0", "line 1: this is not a text file"),
    ],
)
def test_a_mistake_is_refused_before_the_run(check, text, words):
    run = check(text)
    assert (run.status, run.out) == (2, "")
    assert f"known.txt: {words}" in run.err
