"""Every option of a framework is honoured, refused, or overridden because it belongs to the case."""

import dataclasses
import inspect
import os

import lightning.pytorch
import pytest
import trl
from transformers import Trainer, TrainingArguments

from isoloss import UsageError
from isoloss.adapters import (
    accelerate_options,
    deepspeed_options,
    lightning_options,
    trainer_options,
    trl_dpo,
    trl_grpo,
    trl_kto,
    trl_reward,
    trl_rloo,
    trl_sft,
)

TRAINERS_CASE = {
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("auto_find_batch_size", "num_train_epochs", "max_steps", "max_grad_norm"),
    *("optim", "optim_args", "optim_target_modules", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
}
LIGHTNINGS_CASE = {
    *("devices", "num_nodes", "accumulate_grad_batches", "use_distributed_sampler"),
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "gradient_clip_val", "gradient_clip_algorithm"),
}


@pytest.fixture(autouse=True)
def as_in_a_worker(monkeypatch):
    """The frameworks' arguments write to the environment, which later tests would hand on."""
    monkeypatch.setattr(os, "environ", os.environ.copy() | {"CUDA_VISIBLE_DEVICES": ""})


def unusual(default, kind=""):
    """A value that no case runs with anyway. Of a flag, either may be the one."""
    if isinstance(default, bool) or (default is None and "bool" in str(kind)):
        return [True, False]
    return [7] if isinstance(default, int | float) or "int" in str(kind) or "float" in str(kind) else ["other"]


def fate(configure, name, values, passed_on):
    """What becomes of an option. Where a flag has one value anyway, the other must still have a fate."""
    fates = set()
    for value in values:
        try:
            declared = configure({name: value})
        except UsageError as error:
            assert name in str(error)
            fates.add("refused")
            continue
        if passed_on(declared).get(name, "absent") == value or declared["dtypes"] != configure({})["dtypes"]:
            fates.add("honoured")
        elif any(f"{name} is overridden" in note for note in declared["notes"]):
            fates.add("overridden")
    return fates


@pytest.mark.parametrize(
    ("base", "kind", "own"),
    [
        (Trainer, TrainingArguments, trainer_options.Fields()),
        (trl.SFTTrainer, trl.SFTConfig, trl_sft.FIELDS),
        *(
            (each.VARIANTS.base, each.VARIANTS.kind, each.VARIANTS.fields)
            for each in (trl_dpo, trl_kto, trl_reward, trl_grpo, trl_rloo)
        ),
    ],
)
def test_no_field_of_a_trainer_is_dropped(base, kind, own):
    def configure(options):
        return trainer_options.configured(options, base, kind, (), {}, own)

    fates = {
        field.name: fate(configure, field.name, unusual(field.default, field.type), lambda d: d["options"]["arguments"])
        for field in dataclasses.fields(kind)
        if field.init
    }
    assert [name for name, each in fates.items() if not each] == []
    of_rollouts = {"generation_batch_size", "num_iterations"} & fates.keys()
    assert {name for name, each in fates.items() if "overridden" in each} == TRAINERS_CASE | of_rollouts
    for name in {"gradient_checkpointing", "packing", "beta", "disable_dropout"} & fates.keys():
        assert fates[name] == {"honoured"}
    for name in {"use_vllm", "neftune_noise_alpha", "assistant_only_loss", "fsdp", "fp16"} & fates.keys():
        assert fates[name] == {"refused"}


def test_no_argument_of_lightning_is_dropped():
    def configure(options):
        return lightning_options.configure(options, "window-log")

    fates = {
        name: fate(configure, name, unusual(each.default, each.annotation), lambda d: d["options"]["trainer"])
        for name, each in inspect.signature(lightning.pytorch.Trainer).parameters.items()
    }
    assert all(fates.values())
    assert {name for name, each in fates.items() if "overridden" in each} == LIGHTNINGS_CASE
    assert fates["strategy"] == fates["sync_batchnorm"] == {"refused"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_batchs": True}, "has no 'split_batchs'"),
        ({"mixed_precision": "fp16"}, "must be one of no, bf16"),
        ({"use_stateful_dataloader": True}, "use_stateful_dataloader cannot be checked"),
    ],
)
def test_accelerate_refuses(options, message):
    with pytest.raises(UsageError, match=message):
        accelerate_options.configure(True, options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 4}, "must be 0, 1, 2 or 3"),
        ({"config": {"zero_optimization": {"zero_quantized_gradients": True}}}, "zero_quantized_gradients cannot be"),
        ({"config": {"torch_autocast": {"enabled": True}}}, "torch_autocast cannot be"),
        ({"config": {"tensor_parallel": {"autotp_size": 2}}}, "tensor_parallel cannot be"),
        ({"config": {"communication_data_type": "bf16"}}, "would round the gradients of a run in fp32"),
    ],
)
def test_deepspeed_refuses(options, message):
    with pytest.raises(UsageError, match=message):
        deepspeed_options.configure_first(options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": "{examples}/lightning_module.py:Textbook", "init": {"rate": 1}}, "cannot build Textbook"),
        ({"precison": "bf16-mixed"}, "has no 'precison'"),
        ({"precision": "64-true"}, "precision must be one of"),
        ({"loss_name": "nll"}, "add --option module="),
        ({"profiler": "nonsense"}, "the Trainer refuses"),
        ({"module": "{examples}/right_loop.py:train"}, "must be a LightningModule"),
    ],
)
def test_lightning_refuses(root, options, message):
    if "module" in options:
        options = options | {"module": options["module"].format(examples=root / "examples")}
    with pytest.raises(UsageError, match=message):
        lightning_options.configure(options, "window-log")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_smoothing": 0.1}, "did you mean label_smoothing_factor?"),
        ({"trainer": "{file}:Preferring"}, "is a subclass of DPOTrainer; check trl-dpo with it"),
        ({"peft": "ia3"}, "peft must be lora, or a JSON object"),
        ({"peft": {"rank": 2}}, "LoraConfig refuses it"),
    ],
)
def test_trainer_refuses(tmp_path, options, message):
    (tmp_path / "mine.py").write_text("import trl\nclass Preferring(trl.DPOTrainer): pass\n")
    if "trainer" in options:
        options = {"trainer": options["trainer"].format(file=tmp_path / "mine.py")}
    with pytest.raises(UsageError, match=message):
        trainer_options.configured(options, Trainer, TrainingArguments, (), {})


def test_an_unknown_loss_type_gets_the_releases_list():
    with pytest.raises(UsageError, match=r"no loss type 'sigmod'; give one of sigmoid, hinge, .*sft"):
        trl_dpo.VARIANTS.configure("sigmoid", {"loss_type": "sigmod"})


def test_a_refused_option_ends_the_run(isoloss):
    run = isoloss("check", "ddp", "--option", "packing=true")
    assert run.status == 2
    assert "ddp takes none" in run.err
