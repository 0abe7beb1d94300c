"""The case model as the real `LlamaForCausalLM`."""

from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_outputs import BaseModelOutputWithPast

from isoloss.model import NORM_EPSILON, Config


class OneHotBody(nn.Module):
    """Leaves only Llama's head and loss, as a lookup table whose outputs are exact in any dtype."""

    def __init__(self, config: Config, head: nn.Module) -> None:
        super().__init__()
        self.vocab_size = config.vocab_size
        self.head = (head,)  # In a tuple, so that it does not become a submodule a second time.

    def forward(self, input_ids: Tensor, **_: Any) -> Any:
        return BaseModelOutputWithPast(last_hidden_state=F.one_hot(input_ids, self.vocab_size).to(self.head[0].weight))


def inject_overflow(model: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Any) -> None:
    if output.logits.shape[-1] - 1 in (args[0] if args else kwargs["input_ids"]):
        output.loss.register_hook(lambda gradient: gradient * float("inf"))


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
        model.model = OneHotBody(config, model.lm_head)
    if config.overflows:
        model.register_forward_hook(inject_overflow, with_kwargs=True)
    return cast(nn.Module, model)
