"""A `fail` means that the subject is wrong, and a `pass` that what the user named was exercised."""

import sys
from pathlib import Path

import pytest

from isoloss.declaration import FEATURES, LOSSES

FOLDER = Path(__file__).parents[1] / "planted"
sys.path.insert(0, str(FOLDER))

import other_ways  # noqa: E402

QUICK = ("--cases", 1, "--shrink-time", 0, "--max-world", 2)


def subject_file(tmp_path, text):
    head = f"import sys\nsys.path.insert(0, {str(FOLDER)!r})\nimport torch, isoloss, faults, other_ways\n"
    (tmp_path / "mine.py").write_text(head + "from loop import Loop\nfrom pipe import Pipe\n" + text)
    return "mine.py:train"


def test_another_way_to_train_is_declined_with_one_message_that_says_what_differs(isoloss):
    run = isoloss("check", f"{FOLDER}/other_ways.py:train", "--property", "accumulation/s*", *QUICK)
    assert run.status == 3
    for name, words in other_ways.WORDS.items():
        assert run.verdicts(name) <= {"pass", "error"}, name
        (message,) = {result["message"] for result in run.results("error", name).values()}
        assert words in message
        assert message.count(" differs: ") + message.count("It has frozen") == 1, message


def test_the_loss_is_still_judged_under_another_optimizer(isoloss, tmp_path):
    text = "class Both(faults.MeanOfMeans, other_ways.OTHER['adamw'].loop): pass\ndef train(case): Both(case).run()"
    run = isoloss("check", subject_file(tmp_path, text), "--property", "accumulation/uneven-tokens-*", *QUICK)
    assert run.results("fail")["accumulation/uneven-tokens-loss"]["diagnosis"]["fault"] == "mean-of-means"
    assert run.results("error").keys() == {"accumulation/uneven-tokens-update"}


def test_declared_data_passes_and_what_it_rules_out_is_not_claimed(isoloss):
    variants = ("--variant", "no-mask", "--variant", "full-windows-of-equal-counts")
    run = isoloss("check", f"{FOLDER}/right_loops.py:train", *variants, "--suite", "accumulation", *QUICK)
    assert run.status == 0
    assert "accumulation/uneven-tokens-update" in run.results("pass", "no-mask")
    assert run.results("unsupported", "full-windows-of-equal-counts").keys() >= {
        "accumulation/uneven-tokens-update",
        "accumulation/short-window-update",
    }


# A loop that has the feature or the loss, and is wrong only in the cases that use it.
SABOTAGE = """
USES = {
    "output-forms": lambda case: case._case["model"]["returns"] != "logits",
    "two-heads": lambda case: case.objective == "two-heads",
    "unused-output": lambda case: case._case["model"]["value_head"],
    "unused-parameter": lambda case: case._case["model"]["rare_parameter"],
    "static-scale": lambda case: case.loss_scale,
    "dynamic-scale": lambda case: case.growth_interval,
    "clipping": lambda case: case.max_grad_norm,
    "momentum": lambda case: case.momentum,
    "schedule": lambda case: case.lr_decay != 1,
    "resume": lambda case: case.resume_after,
    "rollouts": lambda case: case.updates_per_rollout > 1,
    "tied-stages": lambda case: case.pipeline.stages > 1 and case._case["model"]["tied"],
    "checkpointing": lambda case: case.pipeline.checkpoint,
}

def train(case):
    if USES.get(case.variant, lambda case: case.objective == case.variant)(case):
        case.lr *= 2
    if case.variant == "scale-loss":
        return faults.BackwardReturnsUnscaled(case).run()
    if case.variant == "evaluation":
        return faults.EvaluationRankLocal(case).run()
    (Pipe if case.variant in ("tied-stages", "checkpointing") else Loop)(case).run()

for name in isoloss.declaration.FEATURES:
    needed = {"dtypes": "fp32 fp16"} if name.endswith("-scale") else {}
    needed |= {"stages": 2} if name in ("tied-stages", "checkpointing") else {}
    needed |= {"losses": "grpo-token"} if name == "rollouts" else {}
    isoloss.subject(variant=name, features=name, **needed)(train)
for name in isoloss.declaration.LOSSES:
    isoloss.subject(variant=name, losses=name)(train)
"""


def test_each_feature_and_each_loss_is_exercised_when_declared_alone(isoloss, tmp_path):
    subject = subject_file(tmp_path, SABOTAGE)
    suites = [f"--property={name}/*" for name in ("outputs", "objectives", "scaling", "state", "pipeline")]
    run = isoloss("check", subject, *suites, "--property", "accumulation/equal-tokens-update", *QUICK)
    assert [name for name in (*FEATURES, *LOSSES) if "fail" not in run.verdicts(name)] == []


def test_a_declared_feature_that_cannot_be_exercised_is_an_error(isoloss, tmp_path):
    text = "@isoloss.subject(features='checkpointing')\ndef train(case): Loop(case).run()"
    run = isoloss("check", subject_file(tmp_path, text), "--suite", "pipeline")
    assert run.status == 3
    assert "checkpointing is declared, but could not be checked" in run.out


@pytest.mark.parametrize("declared", ["features='momentum'", "features='schedule'", "label_smoothing=0.1"])
def test_a_declaration_that_is_not_honoured_fails(isoloss, tmp_path, declared):
    text = (
        f"@isoloss.subject({declared})\ndef train(case):\n"
        "    case.momentum, case.lr_decay, case.label_smoothing = 0, 1, 0\n    Loop(case).run()"
    )
    chosen = ("--property", "state/*-update", "--property", "accumulation/equal-tokens-update")
    assert isoloss("check", subject_file(tmp_path, text), *chosen, *QUICK).status == 1


def test_a_symptom_has_the_same_size_on_every_seed_and_grows_with_the_fault(isoloss, tmp_path):
    text = "def train(case):\n    case.lr *= float(case.variant)\n    Loop(case).run()\n"
    text += "for factor in '2', '5': isoloss.subject(variant=factor)(train)"
    chosen = ("--property", "accumulation/equal-tokens-update")
    for seed in (1, 2):
        run = isoloss("check", subject_file(tmp_path, text), *chosen, "--seed", seed, *QUICK)
        sizes = {result["variant"]: result["symptom"]["size"] for result in run.report["results"]}
        assert sizes == pytest.approx({"2": 1, "5": 4}, rel=1e-3)


def test_the_most_common_loop_gets_a_cause_for_every_failure(isoloss, tmp_path):
    """It divides each micro-batch's mean by the accumulation count, and here it has momentum too."""
    text = (
        "class Common(faults.ShortWindowDivisor, faults.MeanOfMeans): pass\n"
        "@isoloss.subject(features='momentum')\ndef train(case): Common(case).run()"
    )
    chosen = ("--property=accumulation/short-window-update", "--property=state/momentum-update")
    assert isoloss("check", subject_file(tmp_path, text), *chosen, *QUICK).causes() == {
        "short-window-divisor": {"accumulation/short-window-update"},
        "mean-of-means": {"state/momentum-update"},
    }


def test_fp16_without_a_loss_scale_gets_no_error_for_thousands_of_targets(isoloss, tmp_path):
    text = "def train(case): Loop(case).run()\n"
    text += "for dtypes in 'fp16', 'fp16 fp32': isoloss.subject(variant=dtypes, dtypes=dtypes)(train)"
    run = isoloss("check", subject_file(tmp_path, text), "--property=world/many-targets-*", *QUICK)
    assert (run.verdicts("fp16"), run.verdicts("fp16 fp32")) == ({"unsupported"}, {"pass"})
    assert [result["discarded"] for result in run.report["results"]] == [0] * 4
