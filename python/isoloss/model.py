"""The case model in plain PyTorch: a tiny Llama with the parameter names of `LlamaForCausalLM`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isoloss.objectives.means import causal_lm_loss

NORM_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    tied: bool = False
    skip: bool = False
    table: bool = False
    value_head: bool = False
    rare_parameter: bool = False
    overflows: bool = False
    returns: str = "logits"


@dataclasses.dataclass(frozen=True)
class Slice:
    """The positions that a context rank holds, and what joins the ranks' values for them along a dimension."""

    positions: Tensor
    join: Callable[[Tensor, int], Tensor]


class Attention(nn.Module):
    """It has as many heads as its projections give, so a tensor rank may hold only some."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_size = config.hidden_size // config.heads
        self.slice: Slice | None = None
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(config.hidden_size, config.hidden_size, bias=False) for _ in range(4)
        )

    def forward(self, hidden: Tensor, attention_mask: Tensor) -> Tensor:
        query, key, value = (
            projection(hidden).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        length, half = query.shape[2], query.shape[3] // 2
        position = (self.slice.positions if self.slice else torch.arange(length, device=hidden.device))[:, None]
        angle = (position / 10000 ** (torch.arange(half, device=hidden.device) / half)).repeat(1, 2)
        cos, sin = angle.cos().to(query.dtype), angle.sin().to(query.dtype)
        query, key = (x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin for x in (query, key))
        if self.slice:
            key, value = self.slice.join(torch.stack((key, value)), 3)
            attention_mask = self.slice.join(attention_mask.int(), 1)

        # A position always sees itself, which keeps padded rows finite.
        other = torch.arange(key.shape[2], device=hidden.device)
        visible = (attention_mask.bool()[:, None, None, :] & (position > other)) | (position == other)
        mixed = F.scaled_dot_product_attention(query, key, value, visible)
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(F.silu(self.gate_proj(hidden)) * self.up_proj(hidden))
        return output


class Norm(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))

    def forward(self, hidden: Tensor) -> Tensor:
        wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + NORM_EPSILON)).to(hidden.dtype)


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = Norm(config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = Norm(config)
        self.mlp = FeedForward(config)

    def forward(self, hidden: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), attention_mask)
        output: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return output


class Backbone(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.skip = config.skip
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = Norm(config)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = embedded = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = layer(hidden, attention_mask)
        output: Tensor = self.norm(hidden + embedded if self.skip else hidden)
        return output


class OneHot(nn.Module):
    """In the place of the backbone, this makes each head a lookup table, whose outputs are exact in any dtype."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.vocab_size = config.vocab_size

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return F.one_hot(input_ids, self.vocab_size)


class Rare(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, logits: Tensor, where: Tensor) -> Tensor:
        return logits + where[..., None] * self.weight


def overflow(gradient: Tensor) -> Tensor:
    return gradient.index_fill(-1, torch.zeros(1, dtype=torch.long, device=gradient.device), torch.inf)


class CaseModel(nn.Module):
    """`model(input_ids, attention_mask)` gives logits [B, T, V], unless a declared feature asks for more."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.case_config = config
        self.vocab_size = config.vocab_size
        self.model = OneHot(config) if config.table else Backbone(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tied:
            self.lm_head.weight = self.model.get_parameter("embed_tokens.weight")
        if config.value_head:
            self.value_head = nn.Linear(config.hidden_size, 1, bias=False)
        if config.rare_parameter:
            self.rare = Rare(config)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None) -> Any:
        config = self.case_config
        hidden = self.model(input_ids, torch.ones_like(input_ids) if attention_mask is None else attention_mask)
        if config.table:
            hidden = hidden.to(self.lm_head.weight.dtype)
        logits = self.lm_head(hidden)
        if config.rare_parameter and self.vocab_size - 1 in input_ids:
            logits = self.rare(logits, input_ids == self.vocab_size - 1)
        if config.overflows and self.vocab_size - 1 in input_ids:
            logits.register_hook(overflow)
        if config.value_head:
            return logits, self.value_head(hidden).squeeze(-1)
        if config.returns == "logits":
            return logits
        if labels is None:
            raise TypeError("this model computes its own loss: call model(input_ids, attention_mask, labels)")
        loss = causal_lm_loss(logits, labels)
        return {"scalar": loss, "tuple": (loss, logits), "dict": {"loss": loss, "logits": logits}}[config.returns]
