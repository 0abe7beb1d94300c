"""The case model as torchtitan's Llama 3, and the way between the two models' weights."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan.models.common import ComplexRoPE
from torchtitan.models.llama3 import flavors

import isoloss
from isoloss import shards
from isoloss.model import NORM_EPSILON, CaseModel, Config


def config_for(shape: Config, parallelism: Any, length: int) -> Any:
    """Its smallest flavour, at the case's sizes."""
    small = flavors.build_model_config("debugmodel", seq_len=length, attn_backend="varlen", parallelism=parallelism)
    size, words = shape.hidden_size, shape.vocab_size
    layers = flavors._build_llama3_layers(
        n_layers=shape.layers,
        dim=size,
        n_heads=shape.heads,
        hidden_dim=shape.intermediate_size,
        rope=ComplexRoPE.Config(dim=size // shape.heads, max_context_length=length, theta=10000),
        attn_backend="varlen",
        enable_sp=parallelism.enable_sequence_parallel,
    )
    for layer in layers:
        layer.attention_norm.eps = layer.ffn_norm.eps = NORM_EPSILON
    return dataclasses.replace(
        small,
        dim=size,
        vocab_size=words,
        enable_weight_tying=shape.tied,
        tok_embeddings=dataclasses.replace(small.tok_embeddings, num_embeddings=words, embedding_dim=size),
        norm=dataclasses.replace(small.norm, normalized_shape=size, eps=NORM_EPSILON),
        lm_head=dataclasses.replace(small.lm_head, in_features=size, out_features=words),
        layers=layers,
        local_compile_regions=[],
    )


def modules_of_stages(case: isoloss.Case, model: CaseModel, chunks: int) -> list[list[str]]:
    shape, plan = model.case_config, case.pipeline.chunked(model, chunks) if chunks > 1 else case.pipeline
    stages = [
        [f"layers.{index}" for index in range(*ends)] for ends in itertools.pairwise([0, *plan.cuts, shape.layers])
    ]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", "lm_head"]
    return stages


@torch.no_grad()
def load(engine: Any, whole: dict[str, Tensor]) -> None:
    converted = engine.state_dict_adapter.from_hf(whole)
    for part in engine.model_parts:
        for name, held in part.state_dict().items():
            weight = converted[name]
            if isinstance(held, DTensor):
                weight = distribute_tensor(weight, held.device_mesh, held.placements, src_data_rank=None)
            held.copy_(weight)


def held(engine: Any) -> dict[str, Tensor]:
    whole = {name: shards.whole(each) for part in engine.model_parts for name, each in part.state_dict().items()}
    return dict(engine.state_dict_adapter.to_hf(whole))
