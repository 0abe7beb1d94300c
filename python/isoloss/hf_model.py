"""The case model as the real `LlamaForCausalLM`.

Its variants are made with hooks, not a subclass, since Trainer picks its loss by the model's class name.
"""

from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from isoloss.model import NORM_EPSILON, Config, Rare, overflow


class OneHotEmbedding(nn.Module):
    """With no layers and no norm, this makes Llama's head a lookup table, whose outputs are exact in any dtype."""

    def __init__(self, config: Config, head: nn.Module) -> None:
        super().__init__()
        self.vocab_size = config.vocab_size
        self.head = (head,)  # In a tuple, so that it does not become a submodule a second time.

    def forward(self, input_ids: Tensor) -> Tensor:
        return F.one_hot(input_ids, self.vocab_size).to(cast(Tensor, self.head[0].weight).dtype)


def extend_head(model: Any, config: Config) -> None:
    """Adds what `CaseModel` does around its head: the rare parameter, the overflow and the second head."""
    seen: dict[str, Tensor] = {}

    def note_special_tokens(_module: nn.Module, inputs: tuple[Tensor]) -> None:
        seen["special"] = inputs[0] == config.vocab_size - 1

    def after_head(_module: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        if config.value_head:
            seen["values"] = model.value_head(inputs[0]).squeeze(-1)
        if config.rare_parameter and seen["special"].any():
            logits = model.rare(logits, seen["special"])
        if config.overflows and seen["special"].any():
            logits.register_hook(overflow)
        return logits

    def add_values(_module: nn.Module, _inputs: object, output: Any) -> None:
        output["hidden_states"] = (seen.pop("values"),)  # Llama's output has no field for a second head.

    model.model.embed_tokens.register_forward_pre_hook(note_special_tokens)
    model.lm_head.register_forward_hook(after_head)
    if config.rare_parameter:
        model.rare = Rare(config)
    if config.value_head:
        model.value_head = nn.Linear(config.hidden_size, 1, bias=False)
        model.register_forward_hook(add_values)


def in_form(form: str, output: Any) -> Any:
    loss, logits = output.loss, output.logits
    return {"scalar": loss, "tuple": (loss, logits), "dict": {"loss": loss, "logits": logits}}[form]


def llama(config: Config) -> nn.Module:
    model: Any = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size + config.hidden_size % 2,  # Rotary positions need it even.
            intermediate_size=config.intermediate_size,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            rms_norm_eps=NORM_EPSILON,
            tie_word_embeddings=config.tied,
            use_cache=False,
        )
    )
    if config.table:
        model.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        model.model.embed_tokens = OneHotEmbedding(config, model.lm_head)
        model.model.norm = nn.Identity()
    if config.rare_parameter or config.overflows or config.value_head:
        extend_head(model, config)
    if config.returns != "logits":
        model.register_forward_hook(lambda _module, _inputs, output: in_form(config.returns, output))
    return cast(nn.Module, model)
