"""Hugging Face Trainer, with the real LlamaForCausalLM and its own loss."""

import functools
from typing import Any

from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

import isoloss
from isoloss.adapters.trainer_collator import collator_of
from isoloss.adapters.trainer_options import FEATURES, LACKS, configured
from isoloss.adapters.trainer_run import RESOLUTION, lora_config, run, trainer_class, training_arguments

TRAINING = tuple(feature for feature in FEATURES if feature != "resume")
RESUMING = ("momentum", "schedule", "resume")


def build(case: isoloss.Case, **more: Any) -> Any:
    trainer = trainer_class(case, Trainer)
    kind = Seq2SeqTrainingArguments if issubclass(trainer, Seq2SeqTrainer) else TrainingArguments
    if case.has_unused_parameters:
        more["ddp_find_unused_parameters"] = True
    model = case.model()  # Before the arguments, under which ZeRO-3 would shard it as it is built.
    arguments = training_arguments(case, kind, **more)
    collator = collator_of(case, model)
    if case.options["peft"] is not None:
        import peft

        model = peft.get_peft_model(model, lora_config(case, model))
    return trainer(model=model, args=arguments, train_dataset=case.samples(), data_collator=collator)


def configure(features: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any]:
    lacks = LACKS | {"resume": "the variant resume checks it"}
    return configured(options, Trainer, TrainingArguments, features, lacks)


declare = functools.partial(
    isoloss.subject, model="hf", uniform_rows=True, short_batches=True, loss_resolution=RESOLUTION
)


@declare(variant="training", cases=4, configure=functools.partial(configure, TRAINING))
@declare(variant="resume", focus="state/resume*", configure=functools.partial(configure, RESUMING))
@declare(variant="evaluation", focus="state/evaluation*", configure=functools.partial(configure, ("evaluation",)))
def train(case: isoloss.Case) -> None:
    run(case, build)
