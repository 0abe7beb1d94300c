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


def build(case: isoloss.Case) -> Any:
    arguments = training_arguments(
        case, SFTConfig, max_length=None, dataset_kwargs={"skip_prepare_dataset": True}, remove_unused_columns=False
    )
    model = case.model()
    # TRL's collator reads no attention mask, so it can serve only where the samples' padding can be taken off.
    collates = ignores_padding(model) and not case.options["collator"]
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
    dtypes=("fp32", "bf16"),
    cases=3,
    configure=lambda options: configured(options, SFTTrainer, SFTConfig, FEATURES, SFT_LACKS),
)
@isoloss.subject(
    variant="evaluation",
    default=False,
    model="hf",
    uniform_rows=True,
    loss_resolution=RESOLUTION,
    configure=lambda options: configured(options, SFTTrainer, SFTConfig, ("evaluation",), SFT_LACKS),
)
def train(case: isoloss.Case) -> None:
    run(case, build)
