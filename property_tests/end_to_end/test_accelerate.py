from importlib import metadata

import pytest

SMALL = ("--max-world", 2, "--shrink-time", 0)
SPLITS = ("accumulation", "world")
SHORT_WINDOW = {f"{suite}/short-window-update" for suite in SPLITS}
UNEVEN = {f"{suite}/uneven-tokens-{what}" for suite in SPLITS for what in ("loss", "update")}


@pytest.mark.findings
def test_the_usual_loop_takes_a_mean_of_means_and_the_recipe_passes(isoloss, long, environment):
    releases = {metadata.version("accelerate"): ()}
    if long:
        releases["1.13.0"] = (
            "--python",
            environment("transformers-5.17", "transformers==5.17.0", "accelerate==1.13.0"),
        )
    few = ("*/uneven-tokens-*", "*/short-window-update", "outputs/two-heads-*", "state/momentum-update")
    quick = (*(f"--property={each}" for each in few), "--cases", 1, *SMALL)
    for version, python in releases.items():
        run = isoloss("check", "accelerate", *python, *(() if long else quick))
        assert run.report["subjects"][0]["versions"]["accelerate"] == version
        assert {result["reduction"] for result in run.report["results"]} == {"token-mean"}
        causes = run.causes("")
        assert causes.keys() == {"mean-of-means", "short-window-divisor"}
        assert causes["mean-of-means"] >= UNEVEN
        assert causes["short-window-divisor"] == SHORT_WINDOW
        assert run.results("pass", "").keys() >= {"outputs/two-heads-update", "state/momentum-update"}
        assert "The variant token-count is that loop" in " ".join(run.out.split())
        assert run.verdicts("token-count") <= {"pass", "unsupported"}
        assert run.results("pass", "token-count").keys() >= UNEVEN | SHORT_WINDOW


def test_options_reach_their_constructors_or_are_overridden(isoloss):
    options = ("split_batches=true", "sync_each_batch=true", "bucket_cap_mb=1", "gradient_accumulation_steps=7")
    chosen = ("--property=state/resume-update", "--property=state/evaluation-ragged-tail", "--cases", 1, *SMALL)
    run = isoloss("check", "accelerate", *chosen, *(f"--option={option}" for option in options))
    assert run.status == 0
    assert {"state/resume-update", "state/evaluation-ragged-tail"} <= run.results("pass").keys()
    assert any("gradient_accumulation_steps is overridden" in note for note in run.report["subjects"][0]["notes"])


def test_the_user_may_ask_for_the_mean_of_means(isoloss):
    chosen = ("--property=accumulation/uneven-tokens-*", "--cases", 1)
    run = isoloss("check", "accelerate", "--reduction", "batch-mean", *chosen)
    assert (run.status, run.verdicts(), run.verdicts("token-count")) == (0, {"pass"}, set())


@pytest.mark.long
def test_a_release_with_another_api_is_an_error_with_its_version(isoloss, environment):
    run = isoloss("check", "accelerate", "--python", environment("accelerate-0.26", "accelerate==0.26.0"))
    assert run.status == 3
    assert "accelerate 0.26.0" in run.out + run.err
