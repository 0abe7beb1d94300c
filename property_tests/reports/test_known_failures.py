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
    assert (tmp_path / "known.txt").read_text() == f"{kept}{ENTRY} mean-of-means\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n\naccumulation/*", "line 3: write SUBJECT PROPERTY"),
        ("'ddp world/*", "line 1: a quote is not closed"),
        ("ddp world/* See the tracker", "line 1: 'See' is no fault id"),
        ("ddp world/* mean-of-mean", "line 1: there is no fault 'mean-of-mean'"),
        ("ab\0\0", "line 1: this is not a text file"),
    ],
)
def test_a_mistake_is_refused_before_the_run(check, text, words):
    run = check(text)
    assert (run.status, run.out) == (2, "")
    assert f"known.txt: {words}" in run.err
