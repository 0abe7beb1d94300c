import json

import pytest

SMALL = ("--cases", 1, "--max-world", 2, "--shrink-time", 0)
UNEVEN = {f"{suite}/uneven-tokens-{what}" for suite in ("accumulation", "world") for what in ("loss", "update")}
EQUAL = {name.replace("uneven", "equal") for name in UNEVEN}
CONFIG = {
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"},
    "bfloat16": {"enabled": True},
    "communication_data_type": "bf16",
    "optimizer": {"type": "AdamW"},
    "gradient_clipping": 0.001,
}


@pytest.fixture(scope="module")
def deepspeed_0_18(environment):
    return environment("deepspeed-0.18", "deepspeed==0.18.0", "torch==2.11.0")


def variants(*names):
    return [f"--variant={name}" for name in names]


def assert_divided_by_the_factor(result):
    found = result["counterexample"]
    assert found["expected"] / found["observed"] == pytest.approx(found["case"]["scaler"]["initial"], rel=0.01)


@pytest.mark.findings
@pytest.mark.long
@pytest.mark.parametrize(
    ("subject", "wrong", "fault"),
    [
        (("deepspeed", "--variant=zero2-fp32"), "accumulation/equal-tokens", "micro-batch-lost"),
        (("deepspeed", "--variant=zero0-bf16"), "world/several-steps", "gradient-not-cleared"),
        (("deepspeed", "--variant=zero3-fp32"), "outputs/unused-parameter", "gradient-not-cleared"),
        (("deepspeed-pipeline", "--variant", ""), "world/equal-tokens", "not-divided"),
    ],
)
def test_0_18_0_gets_four_updates_wrong(isoloss, deepspeed_0_18, subject, wrong, fault):
    # On several ranks, ZeRO-3 aborts on an unused parameter before the update can be judged.
    small = ("--cases", 1, "--max-world", 2 if wrong.startswith("world/") else 1, "--shrink-time", 0)
    run = isoloss("check", *subject, "--python", deepspeed_0_18, f"--property={wrong}-*", *small)
    assert f"{wrong}-update" in run.causes()[fault]


@pytest.mark.findings
@pytest.mark.long
def test_0_18_0_is_right_at_zero_1(isoloss, deepspeed_0_18):
    chosen = ("--variant=token-count", "--option=stage=1")
    run = isoloss("check", "deepspeed", *chosen, "--python", deepspeed_0_18, *SMALL)
    assert run.status == 0
    assert run.results("pass").keys() >= UNEVEN


@pytest.mark.findings
@pytest.mark.long
def test_0_19_5_divides_twice_behind_a_tuple_and_by_the_fp16_factor(isoloss, environment):
    python = environment("deepspeed-0.19.5", "deepspeed==0.19.5")
    stages = range(4)
    names = [f"zero{stage}-{dtype}" for stage in stages for dtype in ("fp32", "fp16")]
    forms = [f"--property=outputs/{form}-*" for form in ("scalar", "tuple", "dict")]
    equal = "--property=accumulation/equal-tokens-*"
    run = isoloss("check", "deepspeed", "--python", python, *variants(*names), *forms, equal, *SMALL)
    assert "error" not in run.verdicts()
    for stage in stages:
        fp32, fp16 = f"zero{stage}-fp32", f"zero{stage}-fp16"
        assert run.results("fail", fp32).keys() == {f"outputs/{form}-update" for form in ("tuple", "dict") if stage < 3}
        assert all(each["diagnosis"]["fault"] == "divided-twice" for each in run.results("fail", fp32).values())
        assert {"outputs/scalar-update", "outputs/tuple-loss"} <= run.results("pass", fp32).keys()
        assert run.results("fail", fp16).keys() == (set() if stage else {"accumulation/equal-tokens-update"})
        assert "accumulation/equal-tokens-loss" in run.results("pass", fp16)
    assert_divided_by_the_factor(run.results("fail", "zero0-fp16")["accumulation/equal-tokens-update"])


@pytest.mark.findings
def test_the_usual_loop_takes_a_mean_of_means_and_the_recipe_passes(isoloss, long):
    quick = (*variants("zero3-bf16", "zero0-fp16", "token-count"), "--property=world/*-tokens-*", *SMALL)
    run = isoloss("check", "deepspeed", *(("--property=*/*-tokens-*",) if long else quick))
    assert "error" not in run.verdicts()
    assert run.causes("token-count") == {}
    assert "world/uneven-tokens-update" in run.results("pass", "token-count")
    assert_divided_by_the_factor(run.results("fail", "zero0-fp16")["world/equal-tokens-update"])
    for variant in {result["variant"] for result in run.report["results"]} - {"token-count", "zero0-fp16", "monitor"}:
        assert run.causes(variant) == {"mean-of-means": UNEVEN & run.results().keys()}
        assert run.results("pass", variant).keys() >= EQUAL & run.results().keys()


@pytest.mark.findings
@pytest.mark.parametrize("dtype", [None, "fp32"])
def test_gradients_are_summed_in_bf16_unless_the_config_says_otherwise(isoloss, dtype):
    config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    config |= {"data_types": {"grad_accum_dtype": dtype}} if dtype else {}
    chosen = (
        "--variant=zero2-bf16",
        "--property=precision/gradient-sum-update",
        f"--option=config={json.dumps(config)}",
    )
    run = isoloss("check", "deepspeed", *chosen, *SMALL)
    assert (run.status, [*run.causes()]) == ((0, []) if dtype else (1, ["gradient-low-precision"]))


@pytest.mark.findings
@pytest.mark.long
def test_a_parameter_that_only_one_rank_uses_breaks_zero_1_to_3(isoloss):
    names = [f"zero{stage}-fp32" for stage in range(4)]
    run = isoloss("check", "deepspeed", *variants(*names), "--property=outputs/unused-parameter-update", *SMALL)
    assert [[*run.causes(name)] for name in names] == [[], *[["unused-output"]] * 3]


@pytest.mark.findings
def test_the_monitor_gets_the_first_ranks_loss(isoloss):
    run = isoloss("check", "deepspeed", "--variant=monitor", "--property=*/equal-tokens-*", *SMALL)
    assert run.causes() == {"loss-rank-local": {"world/equal-tokens-loss"}}
    assert run.results("pass").keys() == EQUAL - {"world/equal-tokens-loss"}


@pytest.mark.findings
def test_trainer_inherits_the_halved_update_and_its_factor_is_not_accused(isoloss):
    chosen = ("--variant=zero3", "--property=scaling/factor-*", "--property=scaling/growth", "--max-world", 1)
    run = isoloss("check", "hf-trainer-deepspeed", *chosen, "--property=state/resume-scale", "--shrink-time", 0)
    assert run.causes() == {"amp-scale-leak": {"scaling/factor-update"}}
    assert run.results("pass").keys() == {"scaling/factor-loss", "scaling/growth"}
    assert run.results("unsupported").keys() == {"state/resume-scale"}


def test_a_config_selects_its_stage_and_dtype_and_loses_what_would_hide_a_fault(isoloss, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), encoding="utf-16")
    run = isoloss("check", "deepspeed", "--option=config=config.json", "--property=world/equal-tokens-*", *SMALL)
    assert {result["variant"] for result in run.report["results"]} == {"zero2-bf16", "token-count"}
    assert run.verdicts() == {"pass"}
    notes = " ".join(run.report["subjects"][0]["notes"])
    assert all(name in notes for name in ("overridden", "clipping", "optimizer"))


def test_trainer_is_right_at_the_chosen_stage(isoloss):
    run = isoloss("check", "hf-trainer-deepspeed", "--option=stage=1", "--property=*/uneven-tokens-*", *SMALL)
    assert {result["variant"] for result in run.report["results"]} == {"zero1"}
    assert run.results("pass").keys() == UNEVEN
