"""Classifiers, experts, LoRA, packing and TRL's preference and policy trainers: what fails, and what cures it."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.findings
LONG = pytest.mark.long

QUICK = ("--cases", 1, "--shrink-time", 0, "--max-world", 2)
EQUAL = ("--property", "accumulation/equal-tokens-update")
UNEVEN = ("--property", "*/uneven-tokens-update")
SHORT = ("--property", "accumulation/short-batch-update")
ON_UNEVEN = {"accumulation/uneven-tokens-update", "world/uneven-tokens-update"}


def options(*given):
    return [f"--option={each}" for each in given]


@pytest.fixture
def without_router_loss(tmp_path):
    (tmp_path / "mixtral").mkdir()
    (tmp_path / "mixtral/config.json").write_text(json.dumps({"model_type": "mixtral", "router_aux_loss_coef": 0.0}))
    return ("--model", tmp_path / "mixtral")


@pytest.mark.parametrize(
    ("subject", "model", "faults"),
    [
        ("hf-trainer", "BertForSequenceClassification", {"not-divided"}),
        ("hf-trainer", "MixtralForCausalLM", {"aux-loss-scale"}),
        pytest.param("hf-trainer", "ResNetForImageClassification", {"not-divided", "batch-coupled"}, marks=LONG),
        pytest.param("hf-trainer", "ViTForImageClassification", set(), marks=LONG),
        pytest.param("trl-sft", "MixtralForCausalLM", {"batch-coupled"}, marks=LONG),
    ],
)
def test_a_models_fault_is_named(isoloss, subject, model, faults):
    run = isoloss("check", subject, "--model", model, "--variant=training", *EQUAL, *QUICK)
    assert (run.faults(), run.status) == (faults, 1 if faults else 0)


@LONG
def test_a_classifiers_evaluation_adds_up_the_ranks(isoloss):
    run = isoloss("check", "hf-trainer", "--model=BertForSequenceClassification", "--property=state/evaluation", *QUICK)
    assert run.faults() == {"world-factor"}


def test_dpo_is_right_on_whole_micro_batches_but_not_with_the_loss_type_sft(isoloss):
    run = isoloss("check", "trl-dpo", "--variant=sigmoid", "--variant=sft", *UNEVEN, *SHORT, *QUICK)
    assert run.results("pass", "sigmoid").keys() == ON_UNEVEN
    assert run.causes("sigmoid") == {"mean-of-means": {SHORT[1]}}
    assert run.causes("sft") == {"mean-of-means": {SHORT[1], *ON_UNEVEN}}


def test_grpo_is_right_with_dapo_but_not_with_bnpo(isoloss):
    rollout = ("--property", "objectives/rollout-update")
    run = isoloss("check", "trl-grpo", "--variant=dapo", "--variant=bnpo", *UNEVEN, *rollout, *QUICK)
    assert run.results("pass", "dapo").keys() == {rollout[1], *ON_UNEVEN}
    assert run.causes("bnpo")["mean-of-means"] >= ON_UNEVEN


@pytest.mark.parametrize(
    ("subject", "given", "fault"),
    [
        ("trl-kto", ["loss_type=kto"], "batch-coupled"),
        ("trl-rloo", [], None),
        ("trl-reward", ["peft=lora"], None),
        ("trl-sft", ["packing=true"], None),
        *(
            pytest.param(*each, marks=LONG)
            for each in [
                ("trl-sft", ["packing=true", "packing_strategy=wrapped"], "samples-leak"),
                ("trl-sft", ["padding_free=true", "peft=lora"], None),
                ("hf-trainer", ["peft=lora"], None),
                ("trl-dpo", ["loss_type=aot"], "batch-coupled"),
                ("trl-dpo", ['loss_type=["sigmoid", "sft"]'], "aux-loss-scale"),
                ("trl-dpo", ["loss_type=sigmoid", "precompute_ref_log_probs=true"], None),
                ("trl-grpo", ["loss_type=dapo", "entropy_coef=0.1"], "aux-loss-scale"),
                ("trl-grpo", ["loss_type=dapo", "top_entropy_quantile=0.5"], "batch-coupled"),
                ("trl-grpo", ["loss_type=dapo", "steps_per_generation=1"], "mean-of-means"),
                ("trl-rloo", ["normalize_advantages=true"], None),
                ("trl-kto", ["loss_type=apo_zero_unpaired"], None),
                ("trl-rloo", ["normalize_advantages=true", "steps_per_generation=1"], "batch-coupled"),
            ]
        ),
    ],
)
def test_an_option_runs_for_real(isoloss, long, subject, given, fault):
    chosen = UNEVEN if long else ("--property", "world/uneven-tokens-update")
    run = isoloss("check", subject, *options(*given), *chosen, *QUICK)
    assert (run.faults(), run.status) == (({fault}, 1) if fault else (set(), 0))


@LONG
def test_packing_leaks_in_a_recurrent_model(isoloss):
    chosen = ("check", "trl-sft", "--model=MambaForCausalLM", *EQUAL, *QUICK)
    assert isoloss(*chosen, *options("packing=true")).faults() == {"samples-leak"}
    assert isoloss(*chosen).status == 0


@LONG
def test_a_fault_shows_even_in_a_tiny_gradient(isoloss):
    run = isoloss("check", "trl-dpo", *options("loss_type=sigmoid", "use_weighting=true"), *SHORT, *QUICK)
    assert run.faults() == {"mean-of-means"}


@LONG
@pytest.mark.parametrize("subject", ["trl-dpo", "trl-kto", "trl-reward", "trl-grpo"])
def test_every_loss_type_is_judged_and_a_failure_has_a_script_without_isoloss(isoloss, tmp_path, subject):
    run = isoloss("check", subject, "--property=accumulation/uneven-tokens-update", *SHORT, *QUICK)
    assert "error" not in run.verdicts()
    variants = {each["variant"] for each in run.report["results"] if each["verdict"] in ("pass", "fail")}
    assert len(variants) == {"trl-dpo": 16, "trl-kto": 2, "trl-reward": 1, "trl-grpo": 8}[subject]
    script = tmp_path / next(iter(run.results("fail").values()))["repro"]
    assert "import isoloss" not in script.read_text() and "isoloss replay" not in script.read_text()
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "as in one batch" in done.stdout


@LONG
@pytest.mark.parametrize(("subject", "loss"), [("trl-dpo", "aot"), ("trl-kto", "kto")])
def test_a_loss_that_sorts_or_clamps_has_a_script_without_isoloss(isoloss, tmp_path, subject, loss):
    run = isoloss("check", subject, "--variant", loss, "--property", "accumulation/equal-tokens-loss")
    (failure,) = run.results("fail").values()
    done = subprocess.run([sys.executable, tmp_path / failure["repro"]], capture_output=True, text=True)
    assert (done.returncode, "as in one batch" in done.stdout) == (1, True)


@LONG
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("Classifier", ("--model", "BertForSequenceClassification", "--property=state/evaluation")),
        ("Classifier", ("--model", "BertForQuestionAnswering")),
        ("Dpo", ()),
        ("DpoOnTokens", options("loss_type=sft")),
        ("Kto", options("loss_type=apo_zero_unpaired")),
        ("Reward", ()),
    ],
)
def test_weighing_each_micro_batch_is_a_cure(isoloss, root, name, flags):
    edges = ("--property=*/uneven-tokens-*", "--property=accumulation/short-batch-*")
    run = isoloss("check", f"{root}/examples/weighted_trainers.py:{name}", *flags, *edges, *QUICK)
    assert run.status == 0
    assert run.results("pass").keys() >= {SHORT[1], *ON_UNEVEN}


@LONG
def test_experts_train_right_without_a_router_loss_but_resume_only_under_their_own_names(
    isoloss, root, without_router_loss
):
    chosen = (*without_router_loss, *UNEVEN, "--property=state/resume-update", *QUICK)
    run = isoloss("check", "hf-trainer", *chosen)
    assert (run.results("pass").keys(), run.results("fail").keys()) == (ON_UNEVEN, {"state/resume-update"})
    assert isoloss("check", "trl-sft", *without_router_loss, *UNEVEN, *QUICK).status == 0
    run = isoloss("check", f"{root}/examples/custom_trainer.py:KeepsNames", *chosen)
    assert run.results("pass").keys() == {"state/resume-update", *ON_UNEVEN}
