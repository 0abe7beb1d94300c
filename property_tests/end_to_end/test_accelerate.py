from importlib import metadata

import pytest

SMALL = ("--max-world", 2, "--shrink-time", 0)
SHORT_WINDOW = {
    f"{suite}/{edge}-update" for suite in ("accumulation", "world") for edge in ("short-window", "any-split")
}


@pytest.mark.findings
def test_a_short_window_is_divided_by_the_full_count(isoloss, long, environment):
    releases = {metadata.version("accelerate"): ()}
    if long:
        releases["1.13.0"] = (
            "--python",
            environment("transformers-5.17", "transformers==5.17.0", "accelerate==1.13.0"),
        )
    for version, python in releases.items():
        run = isoloss("check", "accelerate", *python, *(() if long else ("--cases", 1, *SMALL)))
        assert run.report["subjects"][0]["versions"]["accelerate"] == version
        assert run.verdicts() == {"pass", "fail", "unsupported"}
        assert run.results("fail").keys() == SHORT_WINDOW
        suites = {name.partition("/")[0] for name in run.results("pass")}
        assert suites == {"accumulation", "world", "outputs", "scaling", "precision", "state"}
        found = run.results()["accumulation/short-window-update"]["counterexample"]
        share = len(found["case"]["steps"][-1][0]) / found["case"]["accumulation_steps"]
        assert found["observed"] / found["expected"] == pytest.approx(share, rel=1e-3)


def test_options_reach_their_constructors_or_are_overridden(isoloss):
    options = ("split_batches=true", "sync_each_batch=true", "bucket_cap_mb=1", "gradient_accumulation_steps=7")
    options += ("use_stateful_dataloader=true",)
    run = isoloss("check", "accelerate", "--suite", "state", "--cases", 2, *SMALL, *(f"--option={o}" for o in options))
    assert run.status == 0
    assert {"state/resume-update", "state/evaluation-ragged-tail"} <= run.results("pass").keys()
    assert any("gradient_accumulation_steps is overridden" in note for note in run.report["subjects"][0]["notes"])


def test_a_wrong_option_is_refused(isoloss, long):
    refusals = [("split_batchs=true", "has no 'split_batchs'"), ("mixed_precision=fp16", "must be one of no, bf16")]
    for option, message in refusals if long else refusals[:1]:
        run = isoloss("check", "accelerate", "--option", option)
        assert run.status == 2
        assert message in run.err


def test_a_release_with_another_api_is_an_error_with_its_version(isoloss, environment):
    run = isoloss("check", "accelerate", "--python", environment("accelerate-0.26", "accelerate==0.26.0"))
    assert run.status == 3
    assert "accelerate 0.26.0" in run.out + run.err
