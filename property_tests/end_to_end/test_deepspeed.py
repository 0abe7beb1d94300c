import json

import pytest

SMALL = ("--cases", 1, "--max-world", 2, "--shrink-time", 0)
UNEVEN = {f"{suite}/uneven-tokens-{what}" for suite in ("accumulation", "world") for what in ("loss", "update")}
ON_GROWTH = {"scaling/factor-update", "scaling/overflow-skips"}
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
        (("deepspeed", "--variant=zero2-fp32"), "accumulation/uneven-tokens", "micro-batch-lost"),
        (("deepspeed", "--variant=zero0-bf16"), "world/several-steps", None),
        (("deepspeed", "--variant=zero3-fp32"), "outputs/unused-parameter", None),
        (("deepspeed-pipeline",), "world/equal-tokens", "not-divided"),
    ],
)
def test_0_18_0_gets_four_updates_wrong(isoloss, deepspeed_0_18, subject, wrong, fault):
    run = isoloss("check", *subject, "--python", deepspeed_0_18, f"--property={wrong}-*", *SMALL)
    assert run.results("fail")[f"{wrong}-update"]["diagnosis"]["fault"] == fault


@pytest.mark.findings
@pytest.mark.long
def test_0_18_0_is_right_at_zero_1(isoloss, deepspeed_0_18):
    run = isoloss("check", "deepspeed", "--variant=zero1-fp32", "--python", deepspeed_0_18, *SMALL)
    assert run.status == 0
    assert run.results("pass").keys() >= UNEVEN


@pytest.mark.findings
def test_0_19_5_divides_twice_behind_a_tuple_and_by_the_fp16_factor(isoloss, long, environment):
    python = environment("deepspeed-0.19.5", "deepspeed==0.19.5")
    stages = (0, 1, 2, 3) if long else (0, 3)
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
def test_the_current_release_is_wrong_only_in_fp16(isoloss, long):
    quick = (*variants("zero1-fp32", "zero3-bf16", "zero0-fp16"), "--property=*/uneven-tokens-*", *SMALL)
    run = isoloss("check", "deepspeed", *(() if long else quick))
    assert "error" not in run.verdicts()
    for variant in {result["variant"] for result in run.report["results"]}:
        if variant == "zero0-fp16":
            assert_divided_by_the_factor(run.results("fail", variant)["world/uneven-tokens-update"])
            continue
        assert run.results("pass", variant).keys() >= UNEVEN
        assert run.results("fail", variant).keys() == (ON_GROWTH if variant.endswith("fp16") else set())


@pytest.mark.findings
def test_the_monitor_gets_the_first_ranks_loss(isoloss):
    run = isoloss("check", "deepspeed", "--variant=monitor", "--property=*/uneven-tokens-*", *SMALL)
    assert run.results("pass").keys() == UNEVEN - {"world/uneven-tokens-loss"}
    assert run.results("fail")["world/uneven-tokens-loss"]["diagnosis"]["fault"] == "loss-rank-local"


@pytest.mark.findings
def test_trainer_inherits_the_fp16_faults(isoloss, long):
    quick = ("--variant=zero3", "--property=scaling/factor-*", "--property=scaling/growth", *SMALL[2:])
    run = isoloss("check", "hf-trainer-deepspeed", *(() if long else quick))
    assert "error" not in run.verdicts()
    assert {"scaling/factor-update"} <= run.results("fail").keys() <= ON_GROWTH
    assert {"scaling/factor-loss", "scaling/growth"} <= run.results("pass").keys()


def test_a_config_selects_its_stage_and_dtype_and_loses_what_would_hide_a_fault(isoloss, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), encoding="utf-16")
    run = isoloss("check", "deepspeed", "--option=config=config.json", "--property=*/uneven-tokens-*", *SMALL)
    assert {result["variant"] for result in run.report["results"]} == {"zero2-bf16"}
    assert run.results("pass").keys() == UNEVEN
    (note,) = run.report["subjects"][0]["notes"]
    assert all(name in note for name in ("overridden", "clipping", "optimizer", "offload_optimizer", "communication"))


def test_trainer_is_right_at_the_chosen_stage(isoloss):
    run = isoloss("check", "hf-trainer-deepspeed", "--option=stage=1", "--property=*/uneven-tokens-*", *SMALL)
    assert {result["variant"] for result in run.report["results"]} == {"zero1"}
    assert run.results("pass").keys() == UNEVEN


def test_a_wrong_stage_is_refused(isoloss):
    run = isoloss("check", "deepspeed", "--option=stage=4")
    assert run.status == 2
    assert "must be 0, 1, 2 or 3" in run.err
