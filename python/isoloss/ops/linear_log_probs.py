"""Each token's log-probability and entropy under a linear head, a chunk of rows at a time."""

from typing import Literal, overload

import torch
from torch import Tensor


@overload
def linear_token_log_probs(
    hidden: Tensor,
    head_weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = ...,
    temperature: float = ...,
    entropy: Literal[False] = ...,
    chunk_rows: int = ...,
    product_dtype: torch.dtype | None = ...,
) -> Tensor: ...
@overload
def linear_token_log_probs(
    hidden: Tensor,
    head_weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = ...,
    temperature: float = ...,
    entropy: Literal[True],
    chunk_rows: int = ...,
    product_dtype: torch.dtype | None = ...,
) -> tuple[Tensor, Tensor]: ...
def linear_token_log_probs(
    hidden: Tensor,
    head_weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    chunk_rows: int = 0,
    product_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`token_log_probs(F.linear(hidden, head_weight, bias) / temperature, labels)`, without ever holding all logits.

    `entropy` adds each position's entropy. Both are fp32, have a gradient, and are 0 where the label is -100.
    `chunk_rows` and `product_dtype` are as for `linear_cross_entropy`.
    """
    both: tuple[Tensor, Tensor] = torch.ops.isoloss.linear_token_log_probs(
        hidden, head_weight, labels, bias, temperature, chunk_rows, product_dtype
    )
    return both if entropy else both[0]
