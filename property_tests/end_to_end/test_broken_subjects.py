import pytest


@pytest.mark.parametrize(
    ("suite", "ways"),
    [
        (
            "accumulation",
            {
                "exits": ("fail", "rank 0 exited with status 0", ""),
                "segfaults": ("fail", "signal 11", ""),
                "sleeps": ("hang", "no result within 0.5 s", "in sleeps"),
                "reports_nothing": ("fail", "0 steps reported, expected 1", ""),
                "reports_another_model": ("error", "must be the one from case.model()", ""),
            },
        ),
        ("world", {"raises": ("fail", "rank 1 raised ValueError", "in raises")}),
    ],
)
def test_a_broken_subject_gets_the_right_verdict(isoloss, root, suite, ways):
    variants = [f"--variant={name}" for name in ways]
    run = isoloss(
        "check", f"{root}/property_tests/planted/broken.py:train", "--suite", suite, "--timeout", 0.5, *variants
    )
    assert run.status == 1
    assert "\x1b" not in run.out
    for name, (verdict, message, details) in ways.items():
        result = run.results(variant=name)[f"{suite}/equal-tokens-loss"]
        assert result["verdict"] == verdict
        assert message in result["message"]
        assert details in (result["details"] or "")
        assert "pass" not in run.verdicts(name)
