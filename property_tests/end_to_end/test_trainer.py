import pytest

SMALL = ("--cases", 1, "--max-world", 2, "--shrink-time", 0)
UNEVEN = {f"{suite}/uneven-tokens-{what}" for suite in ("accumulation", "world") for what in ("loss", "update")}
ONLY_UNEVEN = ("--property", "*/uneven-tokens-*")

COLLATOR = """
import torch
from torch.nn.utils.rnn import pad_sequence

def collate(samples, label_pad=-100):
    pads = {"input_ids": 0, "attention_mask": 0, "labels": label_pad}
    return {key: pad_sequence([torch.tensor(s[key]) for s in samples], True, pad) for key, pad in pads.items()}

def trains_on_padding(samples):
    return collate(samples, label_pad=0)
"""

OTHER_API = """
import transformers

class Other(transformers.Trainer):
    def __init__(self, network):
        super().__init__(network)

class Preferring(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(inputs["chosen_ids"]).logits.mean()
"""


@pytest.mark.findings
@pytest.mark.parametrize("subject", ["hf-trainer", "trl-sft"])
def test_the_current_release_trains_right_and_evaluates_wrong_without_a_flag(isoloss, long, subject):
    quick = (*ONLY_UNEVEN, "--property=*/any-split-*", "--property=state/evaluation*", *SMALL)
    run = isoloss("check", subject, *(() if long else quick))
    assert run.status == 1
    assert run.causes("training") == run.causes("resume") == {}
    assert run.causes("evaluation") == {"eval-tail": {"state/evaluation-ragged-tail", "state/evaluation-uneven-tokens"}}
    assert run.results("pass").keys() >= UNEVEN | {"state/evaluation"}


@pytest.mark.findings
def test_4_45_takes_a_mean_of_means(isoloss, long, environment):
    python = environment("transformers-4.45", "transformers==4.45.2", "accelerate==1.5.2")
    quick = ("--property", "accumulation/*-tokens-*", "--cases", 1)
    run = isoloss("check", "hf-trainer", "--python", python, *(() if long else quick))
    assert run.status == 1
    assert "error" not in run.verdicts()
    assert run.report["subjects"][0]["versions"]["transformers"] == "4.45.2"
    (step,) = run.results("fail")["accumulation/uneven-tokens-update"]["counterexample"]["case"]["steps"]
    counts = [sum(label != -100 for sample in batch for label in sample["labels"][1:]) for batch in step[0]]
    assert len(set(counts)) > 1
    assert {"accumulation/equal-tokens-loss", "accumulation/equal-tokens-update"} <= run.results("pass").keys()


@pytest.mark.findings
@pytest.mark.long
def test_5_17_is_right_for_llama(isoloss, environment):
    python = environment("transformers-5.17", "transformers==5.17.0", "accelerate==1.13.0")
    run = isoloss(
        "check",
        "hf-trainer",
        "--python",
        python / "bin/python",
        "--variant=training",
    )
    assert run.status == 0
    assert run.report["subjects"][0]["versions"]["transformers"] == "5.17.0"
    assert run.results("pass").keys() >= UNEVEN


@pytest.mark.findings
def test_resuming_on_several_ranks_works_but_not_on_5_17(isoloss, long, environment):
    resume = ("check", "hf-trainer", "--variant", "resume", "--property=state/resume*", *SMALL)
    assert isoloss(*resume).results("pass").keys() == {"state/resume-loss", "state/resume-update"}
    if long:
        python = environment("transformers-5.17", "transformers==5.17.0", "accelerate==1.13.0")
        assert "cpu:0" in isoloss(*resume, "--python", python).results("fail")["state/resume-update"]["message"]


def test_a_subclass_that_ignores_the_count_fails_and_the_mended_one_passes(isoloss, root):
    file = root / "examples/custom_trainer.py"
    run = isoloss(
        "check", f"{file}:MeanTrainer", f"{file}:CountingTrainer", *ONLY_UNEVEN, "--property=state/evaluation-*", *SMALL
    )
    verdicts = {(result["subject"].rpartition(":")[2], result["verdict"]) for result in run.report["results"]}
    assert {each for each in verdicts if each[1] != "unsupported"} == {
        ("MeanTrainer", "fail"),
        ("CountingTrainer", "pass"),
    }


def test_label_smoothing_and_a_collator_are_used_and_clipping_is_overridden(isoloss, tmp_path):
    (tmp_path / "mine.py").write_text(COLLATOR)
    options = ["label_smoothing_factor=0.2", "collator=mine.py:collate", 'accelerator_config={"split_batches": true}']
    overridden = {"max_grad_norm": 0.001, "optim": "adafactor"}
    options += [f"{name}={value}" for name, value in overridden.items()]
    run = isoloss("check", "hf-trainer", *ONLY_UNEVEN, *SMALL, *(f"--option={option}" for option in options))
    assert run.results("pass").keys() == UNEVEN
    notes = " ".join(run.report["subjects"][0]["notes"])
    assert all(name in notes for name in (*overridden, "split_batches"))


def test_a_trainer_with_another_api_or_other_data_is_an_error_of_one_line(isoloss, tmp_path):
    (tmp_path / "mine.py").write_text(OTHER_API)
    run = isoloss("check", "mine.py:Other", "mine.py:Preferring", "--property=accumulation/equal-tokens-loss", *SMALL)
    assert run.verdicts() == {"error"}
    of_api, of_data = (result["message"] for result in run.report["results"])
    assert "transformers 5." in of_api
    assert "KeyError at mine.py:10 ('chosen_ids')" in of_data
    assert "it gets only input_ids, attention_mask and labels" in of_data
    assert "Traceback" not in run.out + run.err


def test_a_collator_that_trains_on_padding_fails(isoloss, tmp_path):
    (tmp_path / "mine.py").write_text(COLLATOR)
    option = "--option=collator=mine.py:trains_on_padding"
    run = isoloss("check", "hf-trainer", option, "--property", "accumulation/uneven-tokens-loss", *SMALL[2:])
    assert "reported loss" in run.results("fail")["accumulation/uneven-tokens-loss"]["message"]
