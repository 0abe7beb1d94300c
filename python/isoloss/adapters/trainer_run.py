"""Runs a case on Hugging Face Trainer or a subclass. Its adapters differ in how they build the trainer."""

import contextlib
import functools
import importlib.metadata
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import TrainerCallback

import isoloss
from isoloss.adapters.first_step import OTHER_DATA, described, expect_first_step

# Releases before 5 round the training loss before anybody sees it.
RESOLUTION = 1e-4 if int(transformers.__version__.split(".")[0]) < 5 else 0.0

# Accelerate parses a package's metadata each time it asks whether that is installed, which is a tenth of a case's time.
importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)

FactorOf = Callable[[Any], float]  # Reads the fp16 factor from the wrapped model.


class Report(TrainerCallback):
    def __init__(self, case: isoloss.Case, trainer: Any, factor_of: FactorOf | None) -> None:
        self.case = case
        self.factor_of = factor_of
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.model_wrapped.register_forward_hook(self.after_forward)

    def after_forward(self, _module: torch.nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor):
            raise isoloss.Unsupported("Trainer's manual asks for a model that returns a tuple or a dict")
        self.case.report_forward(output)

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            model = self.trainer.model_wrapped
            scale = self.factor_of(model) if self.factor_of and self.case.loss_scale else None
            self.case.report(logs["loss"], model, scale=scale)

    def on_save(self, _arguments: Any, _state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = True

    def on_step_end(self, _arguments: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = state.global_step == self.case.resume_after


@contextlib.contextmanager
def setting_up(case: isoloss.Case) -> Iterator[None]:
    """What goes wrong before the first batch says nothing about the loss."""
    try:
        yield
    except (isoloss.SetupError, isoloss.Unsupported):
        raise
    except Exception as error:
        if case.options["trainer"]:
            found = isoloss.load(case.options["trainer"])
            raise isoloss.SetupError(
                f"building {found.__name__} raised {described(error, found)} with transformers "
                f"{transformers.__version__}: give a subclass that needs no arguments but those of its base class"
            ) from None
        cause = f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"
        raise isoloss.SetupError(
            f"building the trainer raised {cause} (with transformers {transformers.__version__})"
        ) from error


def training_arguments(case: isoloss.Case, kind: Any, **more: Any) -> Any:
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # Releases before 5 leave the last case's here.
    if "train_sampling_strategy" in inspect.signature(kind).parameters:
        more["train_sampling_strategy"] = "sequential"
    if case.has_own_data:
        more["remove_unused_columns"] = False
    batch_size = case.micro_batch_size
    settings = {
        "output_dir": str(case.folder),
        "use_cpu": case.device.type == "cpu",
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": batch_size,
        "gradient_accumulation_steps": case.accumulation_steps,
        "num_train_epochs": 1,
        "learning_rate": case.lr,
        "bf16": case.dtype == torch.bfloat16,
        "fp16": case.dtype == torch.float16,
        "tf32": False,
        "dataloader_pin_memory": False,  # The case's collator puts a batch on the device.
        "max_grad_norm": case.max_grad_norm or 0,  # The default clipping would hide a gradient of the wrong size,
        "logging_nan_inf_filter": False,  # and this filter a NaN.
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    arguments = kind(**settings | more | case.options["arguments"])
    if arguments.world_size != case.world_size:
        raise isoloss.SetupError(f"Trainer sees {arguments.world_size} of the {case.world_size} ranks")
    return arguments


def lora_config(case: isoloss.Case, model: Any) -> Any:
    """With one matrix at 0, as peft starts, the other has no gradient and the policy is its own reference."""
    import peft

    is_causal = model.get_output_embeddings() is not None and case.shifts_labels
    task = "CAUSAL_LM" if is_causal else "SEQ_CLS" if "ForSequenceClassification" in type(model).__name__ else None
    usual = {"r": 4, "target_modules": "all-linear", "task_type": task}
    return peft.LoraConfig(**usual | case.options["peft"] | {"init_lora_weights": False})


def trainer_class(case: isoloss.Case, default: Any) -> Any:
    """The user's subclass or the default, with the case's optimizer, schedule and sample order."""
    base: Any = isoloss.load(case.options["trainer"]) if case.options["trainer"] else default

    class PlainSgd(base):
        optimizer: Any
        lr_scheduler: Any

        def create_optimizer(self, *_: Any, **__: Any) -> Any:
            if self.optimizer is None:
                self.optimizer = torch.optim.SGD(self.model.parameters(), lr=case.lr, momentum=case.momentum)
            return self.optimizer

        def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
            if self.lr_scheduler is None:
                self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                    optimizer or self.optimizer, lambda step: case.lr_decay**step
                )
            return self.lr_scheduler

        def _get_train_sampler(self, *arguments: Any, **keywords: Any) -> Any:
            if case.updates_per_rollout:  # That sampler repeats each prompt, and is in order already.
                return super()._get_train_sampler(*arguments, **keywords)
            return torch.utils.data.SequentialSampler(self.train_dataset)

    return PlainSgd


def expect_order(case: isoloss.Case, trainer: Any) -> None:
    """Checks samples as they reach the collator, which may pad or pack them as it likes."""
    collate, probe = trainer.data_collator, torch.nn.Identity()
    case.expect_inputs(probe)

    def checked(samples: list[Any]) -> Any:
        probe(case.collate(samples)[case.input_name])
        return collate(samples)

    trainer.data_collator = checked


def expect_own_steps(case: isoloss.Case, trainer: Any) -> None:
    if not case.options["trainer"]:
        return
    found = isoloss.load(case.options["trainer"])
    has_answers = "other_ids" in case.samples()[0] if not case.has_own_data else False
    other_data = (
        "it gets only its base class's usual columns; run your script under `isoloss vary`"
        if has_answers
        else OTHER_DATA
    )
    expect_first_step(trainer, "training_step", found, lambda _: other_data)
    in_evaluation = "in evaluation, compute_loss must honour return_outputs; --variant training checks training alone"
    expect_first_step(
        trainer, "prediction_step", found, lambda error: OTHER_DATA if isinstance(error, KeyError) else in_evaluation
    )


def run(
    case: isoloss.Case,
    build: Callable[[isoloss.Case], Any],
    factor_of: FactorOf | None = None,
    expect: Callable[[isoloss.Case, Any], None] = expect_order,
) -> None:
    with setting_up(case):
        trainer = build(case)
    expect_own_steps(case, trainer)
    if case.evaluating:
        case.report(trainer.evaluate(trainer.train_dataset)["eval_loss"], trainer.model_wrapped)
        return
    if not case.has_own_data:
        expect(case, trainer)
    trainer.add_callback(Report(case, trainer, factor_of))
    trainer.train()
    if case.resume_after:
        dist.barrier()  # A new job would start only once every rank has saved.
        with setting_up(case):
            trainer = build(case)
        trainer.add_callback(Report(case, trainer, factor_of))
        trainer.train(resume_from_checkpoint=True)
