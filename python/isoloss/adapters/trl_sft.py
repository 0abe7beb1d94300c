"""TRL's SFTTrainer, with its own collator and loss, on samples that are already tokenized."""

from typing import Any

from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import isoloss
from isoloss.adapters.trainer_collator import collator_of, ignores_padding, unpadding
from isoloss.adapters.trainer_options import LACKS, configured
from isoloss.adapters.trainer_run import RESOLUTION, run, trainer_class, training_arguments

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
    for name in ("padding_free", "pad_to_multiple_of"):
        if case.options["arguments"].get(name) and not collates:
            raise isoloss.SetupError(
                f"{name} needs TRL's own collator, which runs only for a Llama and without --option collator; "
                "leave it out to check the rest"
            )


def build(case: isoloss.Case) -> Any:
    arguments = training_arguments(
        case, SFTConfig, max_length=None, dataset_kwargs={"skip_prepare_dataset": True}, remove_unused_columns=False
    )
    model = case.model()
    # TRL's collator reads no attention mask, so it can serve only where the samples' padding can be taken off.
    collates = ignores_padding(model) and not case.options["collator"]
    require_suitable(case, collates)
    trainer = trainer_class(case, SFTTrainer)(
        model=model,
        args=arguments,
        train_dataset=Dataset.from_list(case.samples()),
        data_collator=None if collates else collator_of(case, model),
        processing_class=tokenizer(),
    )
    if collates:
        trainer.data_collator = unpadding(trainer.data_collator)
    return trainer


@isoloss.subject(
    variant="training",
    model="hf",
    uniform_rows=True,
    loss_resolution=RESOLUTION,
    cases=3,
    configure=lambda options: configured(options, SFTTrainer, SFTConfig, FEATURES, SFT_LACKS),
)
@isoloss.subject(
    variant="evaluation",
    focus="state/evaluation*",
    model="hf",
    uniform_rows=True,
    loss_resolution=RESOLUTION,
    configure=lambda options: configured(options, SFTTrainer, SFTConfig, ("evaluation",), SFT_LACKS),
)
def train(case: isoloss.Case) -> None:
    run(case, build)
