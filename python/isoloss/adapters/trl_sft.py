"""TRL's SFTTrainer, with its own collator and loss, on samples that are already tokenized."""

import functools
from typing import Any

from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer, pack_dataset

import isoloss
from isoloss.adapters.option_rules import refusal
from isoloss.adapters.trainer_collator import collator_of, ignores_padding, unpadding, without_padding
from isoloss.adapters.trainer_options import LACKS, Fields, configured
from isoloss.adapters.trainer_run import RESOLUTION, expect_order, lora_config, run, trainer_class, training_arguments
from isoloss.adapters.trl_policy import FOCUS, asked_types, loss_types

FIELDS = Fields(
    honoured="packing packing_strategy padding_free pad_to_multiple_of", of_objective="router_aux_loss_coef"
)
COLLATED = ("packing", "padding_free", "pad_to_multiple_of")  # by TRL's own collator
CROSS_ENTROPY = ("nll", "chunked_nll")
FEATURES = ("clipping", "momentum", "schedule", "resume")
SFT_LACKS = LACKS | dict.fromkeys(
    ("output-forms", "unused-output", "unused-parameter"),
    "SFTTrainer replaces the model's head and output with its own",
)


def tokenizer() -> Any:
    """SFTTrainer demands one, but only asks it for the pad token."""
    words = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<pad>")


def require_suitable(case: isoloss.Case, collates: bool) -> None:
    if not case.shifts_labels:
        raise isoloss.Unsupported("SFTTrainer takes the next-token loss, and this model does not shift its labels")
    for name in COLLATED:
        if case.options["arguments"].get(name) and not collates:
            raise isoloss.SetupError(f"{name} needs TRL's own collator; leave out --option collator, or {name}")


def packed(case: isoloss.Case, strategy: str) -> Dataset:
    """TRL packs each of the case's micro-batches into one row, so that each step keeps its samples."""
    samples, rows = case.samples(), []
    for start in range(0, len(samples), case.micro_batch_size):
        batch = [without_padding(each) for each in samples[start : start + case.micro_batch_size]]
        tokens = Dataset.from_list(batch).select_columns(["input_ids", "labels"])
        rows += pack_dataset(tokens, sum(len(each["labels"]) for each in batch), strategy).to_list()
    return Dataset.from_list(rows)


def build(case: isoloss.Case) -> Any:
    given = case.options["arguments"]
    more: dict[str, Any] = (
        {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1} if given.get("packing") else {}
    )
    arguments = training_arguments(
        case,
        SFTConfig,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        **more,
    )
    model = case.model()
    # TRL's collator reads no attention mask, so it can serve only where the samples' padding can be taken off.
    collates = (ignores_padding(model) or any(map(given.get, COLLATED))) and not case.options["collator"]
    require_suitable(case, collates)
    trainer = trainer_class(case, SFTTrainer)(
        model=model,
        args=arguments,
        train_dataset=packed(case, arguments.packing_strategy)
        if arguments.packing
        else Dataset.from_list(case.samples()),
        data_collator=None if collates else collator_of(case, model),
        processing_class=tokenizer(),
        **({} if case.options["peft"] is None else {"peft_config": lora_config(case, model)}),
    )
    if collates and not arguments.packing:
        trainer.data_collator = unpadding(trainer.data_collator)
    return trainer


def expect_packs(case: isoloss.Case, trainer: Any) -> None:
    collate = trainer.data_collator
    due = (batch["input_ids"][batch["attention_mask"].bool()] for window in case.windows() for batch in window)

    def checked(rows: list[dict[str, Any]]) -> Any:
        if sorted(rows[0]["input_ids"]) != sorted(next(due).tolist()):
            raise isoloss.SetupError("the trainer's loader did not give this rank the case's micro-batches in order")
        return collate(rows)

    trainer.data_collator = checked


def configure(features: tuple[str, ...], loss_type: str, options: dict[str, Any]) -> dict[str, Any] | None:
    """`loss_type` is empty for the variants that take the user's, or else the default."""
    if loss_type and ("loss_type" in options or "trainer" in options):
        return None
    if "loss_type" in options:
        (loss_type,) = asked_types(options, SFTConfig)
        del options["loss_type"]
    declared = configured(options, SFTTrainer, SFTConfig, features, SFT_LACKS, FIELDS)
    arguments = declared["options"]["arguments"]
    if "packing_strategy" in arguments and not arguments.get("packing"):
        raise refusal("packing_strategy", "it takes effect only with packing=true")
    if any(map(arguments.get, COLLATED)):
        declared["padding"] = "right"  # Taking off left padding would move the tokens' positions.
    if loss_type:
        arguments["loss_type"] = loss_type
    return declared | ({} if loss_type in ("", *CROSS_ENTROPY) else {"objective": "own"})


def train(case: isoloss.Case) -> None:
    run(case, build, expect=expect_packs if case.options["arguments"].get("packing") else expect_order)


declare = functools.partial(
    isoloss.subject, model="hf", uniform_rows=True, short_batches=True, loss_resolution=RESOLUTION
)
for name in (each for each in loss_types(SFTConfig) if each not in ("", *CROSS_ENTROPY)):
    declare(variant=name, focus=FOCUS, cases=2, configure=functools.partial(configure, (), name))(train)
declare(variant="evaluation", focus="state/evaluation*", configure=functools.partial(configure, ("evaluation",), ""))(
    train
)
declare(variant="training", cases=3, configure=functools.partial(configure, FEATURES, ""))(train)
