"""Hugging Face Trainer, with the real LlamaForCausalLM and its own loss."""

import inspect
from typing import Any

import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

import isoloss

CAN_CHOOSE_SAMPLER = "train_sampling_strategy" in inspect.signature(TrainingArguments).parameters
# Releases before 5 round the loss before anybody sees it.
RESOLUTION = 1e-4 if int(transformers.__version__.split(".")[0]) < 5 else 0.0


class Report(TrainerCallback):
    def __init__(self, case: isoloss.Case) -> None:
        self.case = case

    def on_log(self, *_: Any, logs: dict[str, float], model: torch.nn.Module, **__: Any) -> None:
        if "loss" in logs:
            self.case.report(logs["loss"], model)


class InOrder(Trainer):
    def _get_train_sampler(self, *_: Any) -> torch.utils.data.Sampler[int]:
        return torch.utils.data.SequentialSampler(self.train_dataset)


@isoloss.subject(model="hf", uniform_rows=True, loss_resolution=RESOLUTION)
def train(case: isoloss.Case) -> None:
    arguments = TrainingArguments(
        output_dir=str(case.folder),
        use_cpu=case.device.type == "cpu",
        per_device_train_batch_size=case.micro_batch_size,
        gradient_accumulation_steps=case.accumulation_steps,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=case.lr,
        lr_scheduler_type="constant",
        max_grad_norm=0,  # Clipping would hide a gradient of the wrong size,
        logging_nan_inf_filter=False,  # and this filter a NaN.
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **({"train_sampling_strategy": "sequential"} if CAN_CHOOSE_SAMPLER else {}),
    )
    if arguments.world_size != case.world_size:
        raise isoloss.SetupError(f"Trainer sees {arguments.world_size} of the {case.world_size} ranks")
    model = case.model()
    case.expect_inputs(model)
    trainer = (Trainer if CAN_CHOOSE_SAMPLER else InOrder)(
        model=model, args=arguments, train_dataset=case.samples(), data_collator=case.collate, callbacks=[Report(case)]
    )
    trainer.train()
