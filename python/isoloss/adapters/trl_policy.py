"""What TRL's preference and policy trainers share: a case's prompts as text, a reference policy, and their variants."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import datasets
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import isoloss
from isoloss.adapters.option_rules import refusal
from isoloss.adapters.trainer_options import LACKS, WEIGHTED, Fields, configured
from isoloss.adapters.trainer_run import RESOLUTION, lora_config, trainer_class, training_arguments

FEATURES = ("clipping", "momentum", "schedule")
POLICY_LACKS = dict.fromkeys(
    (*LACKS, "output-forms", "unused-output", "unused-parameter"), "this trainer has its own loss"
)
POLICY_LACKS |= dict.fromkeys(("resume", "evaluation"), "only training is checked for this trainer")
# The loss types differ only in how they weigh the samples of a step.
FOCUS = "*/equal-tokens-* */uneven-tokens-* accumulation/short-batch-*"
_TABLE_SIZE = 37

datasets.disable_progress_bars()


@dataclasses.dataclass(frozen=True)
class Prompt:
    ids: list[int]
    answers: list[list[int]]
    rewards: list[float]


def prompts_of(case: isoloss.Case) -> list[Prompt]:
    if case.has_own_data:
        raise isoloss.SetupError(
            "--data gives no tokenizer, which this trainer needs; run your script under `isoloss vary`"
        )

    def prompt(sample: Mapping[str, Any]) -> Prompt:
        start = sample["other_mask"].index(1) + 1
        own = [label for label in sample["labels"][1:] if label != -100]
        other = sample["other_ids"][start : start + sum(sample["other_mask"])]
        return Prompt(sample["input_ids"][:start], [own, other], sample.get("rewards", []))

    return [prompt(sample) for sample in case.samples()]


def text_of(ids: list[int]) -> str:
    return "".join(f" {each}." for each in ids)


def tokenizer_for(case: isoloss.Case) -> Any:
    """Every word ends in the end-of-sequence mark, so TRL appends none, and an answer keeps the case's tokens."""
    ids = {each for sample in case.samples() for key in ("input_ids", "other_ids") for each in sample[key]}
    ids = (ids | {case.ordinary_token}) - {0}
    words = Tokenizer(models.WordLevel({".": 0} | {f"{each}.": each for each in ids}, unk_token="."))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token=".", eos_token=".", split_special_tokens=True)


def policy_of(case: isoloss.Case) -> Any:
    if not case.shifts_labels:
        raise isoloss.Unsupported("this trainer needs a causal language model")
    return case.model()


@torch.no_grad()
def reference_for(policy: Any, slope: float = 1 / 16) -> Any:
    """The table of docs/your-loop.md, as a Llama without layers."""
    size = len(policy.get_output_embeddings().weight)
    width = _TABLE_SIZE + 1  # Rotary positions need it even.
    config = LlamaConfig(vocab_size=size, hidden_size=width, num_hidden_layers=0, num_attention_heads=1)
    model: Any = LlamaForCausalLM(config)
    tokens = torch.arange(size)
    model.model.embed_tokens.weight.copy_(torch.eye(width)[tokens % _TABLE_SIZE])
    model.model.norm.weight.fill_(math.sqrt(1 / width + config.rms_norm_eps))
    model.lm_head.weight.copy_(slope * ((tokens[:, None] + 7 * torch.arange(width)) % _TABLE_SIZE))
    return model.to(policy.device)


def on_disk(case: isoloss.Case, data: Any) -> Any:
    """As a data set from the Hub is. Rank 0 leaves the reference's log-probabilities beside it for the others."""
    if case.rank == 0:
        data.save_to_disk(case.folder / "data")
    torch.distributed.barrier()
    return datasets.load_from_disk(case.folder / "data")


def built(
    case: isoloss.Case, base: Any, kind: Any, rows: list[dict[str, Any]], settings: dict[str, Any], **keywords: Any
) -> Any:
    """Each row gets its `place`, by which its order is checked."""
    if case.has_unused_parameters:
        settings = settings | {"ddp_find_unused_parameters": True}
    if case.options["peft"] is not None:
        keywords["peft_config"] = lora_config(case, keywords["model"])
        keywords.pop("ref_model", None)  # TRL then takes the model without its adapter.
    data = datasets.Dataset.from_list([row | {"place": place} for place, row in enumerate(rows)])
    return trainer_class(case, base)(
        args=training_arguments(case, kind, remove_unused_columns=False, **settings),
        train_dataset=on_disk(case, data) if case.options["arguments"].get("precompute_ref_log_probs") else data,
        processing_class=tokenizer_for(case),
        **keywords,
    )


def expect_places(case: isoloss.Case, trainer: Any) -> None:
    collate, size = trainer.data_collator, trainer.args.per_device_train_batch_size
    starts = iter(range(case.rank * size, len(trainer.train_dataset), case.world_size * size))

    def checked(rows: list[dict[str, Any]]) -> Any:
        start = next(starts, -1)
        if [row["place"] for row in rows] != list(range(start, start + len(rows))):
            raise isoloss.SetupError("the trainer's loader did not give this rank the case's micro-batches in order")
        return collate(rows)

    trainer.data_collator = checked


def loss_types(kind: Any) -> list[str]:
    """As the installed release lists them, with its default first. A trainer with only one loss gives an empty name."""
    field = next((each for each in dataclasses.fields(kind) if each.name == "loss_type"), None)
    if field is None:
        return [""]
    default: Any = field.default_factory()[0] if callable(field.default_factory) else field.default
    listed = field.metadata.get("choices") or re.findall(r"`'(\w+)'`", field.metadata["help"])
    return list(dict.fromkeys([default, *listed]))


def asked_types(options: Mapping[str, Any], kind: Any, may_combine: bool = False) -> list[str]:
    asked, known = options["loss_type"], loss_types(kind)
    names = asked if may_combine and isinstance(asked, list) and asked else [asked]
    if known == [""] or any(name not in known for name in names):
        remedy = f"give one of {', '.join(known)}" if known != [""] else "leave it out"
        raise isoloss.UsageError(f"--option loss_type: {kind.__name__} has no loss type {asked!r}; {remedy}")
    return names


@dataclasses.dataclass(frozen=True)
class Variants:
    """One for each loss type. Those in `references` are held to that objective, and the rest to their unsplit run."""

    base: Any
    kind: Any
    fields: Fields
    inputs: str  # an objective whose samples have what the trainer needs
    references: Mapping[str, str] = dataclasses.field(default_factory=dict)
    needs: Mapping[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # settings, by loss type
    fixes: Mapping[str, str] = dataclasses.field(default_factory=lambda: {"mean-of-means": WEIGHTED})
    may_combine: bool = False
    features: tuple[str, ...] = FEATURES
    adjust: Callable[[dict[str, Any]], dict[str, Any]] = lambda declared: declared

    def configure(self, name: str, options: dict[str, Any]) -> dict[str, Any] | None:
        is_default = name == loss_types(self.kind)[0]
        if not is_default and ("loss_type" in options or "trainer" in options):
            return None
        names = asked_types(options, self.kind, self.may_combine) if "loss_type" in options else [name]
        name = "+".join(names)
        options.pop("loss_type", None)
        if "collator" in options:
            raise refusal("collator", "this trainer runs with its own; give a subclass that sets another")
        declared = configured(options, self.base, self.kind, self.features, POLICY_LACKS, self.fields)
        arguments = declared["options"]["arguments"]
        for each in names:
            arguments |= self.needs.get(each, {}) | arguments
        if name:
            arguments["loss_type"] = names if self.may_combine else name
        # A subclass may have changed the loss.
        if name not in self.references or "trainer" in options:
            declared |= {"objective": "own", "dtypes": declared["dtypes"][:1]}
        declared |= {"variant": name, "losses": self.references.get(name, self.inputs), "fixes": self.fixes}
        return self.adjust(declared | ({} if is_default else {"focus": FOCUS}))

    def declare(self, train: Callable[[isoloss.Case], None], **declared: Any) -> None:
        for name in reversed(loss_types(self.kind)):
            isoloss.subject(
                variant=name,
                model="hf",
                uniform_rows=True,
                loss_resolution=RESOLUTION,
                cases=2,
                configure=functools.partial(self.configure, name),
                **declared,
            )(train)
