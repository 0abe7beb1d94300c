"""The case model as megatron-core's GPTModel, and the way between the two models' weights."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from torch import Tensor

import isoloss
from isoloss.model import NORM_EPSILON, CaseModel, Config

EMBEDDING = "model.embed_tokens.weight"
# Each weight of a layer, and the case model's weights that it is made of.
OF_LAYER = {
    "input_layernorm": ("input_layernorm",),
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.linear_proj": ("self_attn.o_proj",),
    "pre_mlp_layernorm": ("post_attention_layernorm",),
    "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.linear_fc2": ("mlp.down_proj",),
}


def config_for(case: isoloss.Case, model: CaseModel, chunks: int, **settings: Any) -> Any:
    shape, plan = model.case_config, case.pipeline.chunked(model, chunks) if chunks > 1 else case.pipeline
    layout = "|".join("t" * (end - start) for start, end in itertools.pairwise([0, *plan.cuts, shape.layers]))
    return TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden_size,
        ffn_hidden_size=shape.intermediate_size,
        num_attention_heads=shape.heads,
        normalization="RMSNorm",
        layernorm_epsilon=NORM_EPSILON,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=case.mesh.size("tensor"),
        pipeline_model_parallel_size=case.pipeline.stages,
        virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
        pipeline_model_parallel_layout=f"E{layout}L" if plan.cuts else None,
        pipeline_dtype=torch.float32,
        **settings,
    )


def chunk_of(config: Any, shape: Config, index: int | None) -> Any:
    place = {"ignore_virtual": False, "vp_stage": index}
    return GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=shape.vocab_size,
        max_sequence_length=4096,
        pre_process=parallel_state.is_pipeline_first_stage(**place),
        post_process=parallel_state.is_pipeline_last_stage(**place),
        share_embeddings_and_output_weights=shape.tied,
        position_embedding_type="rope",
        vp_stage=index,
    )


def views_of(chunk: Any, shape: Config) -> dict[str, Tensor]:
    """This rank's part of each of the case model's weights, as a view that may have more dimensions."""
    views = {}
    if chunk.pre_process:
        views[EMBEDDING] = chunk.embedding.word_embeddings.weight.data
    if chunk.post_process:
        views["model.norm.weight"] = chunk.decoder.final_layernorm.weight.data
        if chunk.output_layer.weight is not None:
            views[EMBEDDING if shape.tied else "lm_head.weight"] = chunk.output_layer.weight.data
    for layer, (name, parts) in itertools.product(chunk.decoder.layers, OF_LAYER.items()):
        weight = layer.get_submodule(name).weight.data
        # A head's query, key and value lie together.
        rows = (-1, 3, shape.hidden_size // shape.heads) if len(parts) == 3 else (1, len(parts), -1)
        for part, view in zip(parts, weight.unflatten(0, rows).unbind(1), strict=True):
            views[f"model.layers.{layer.layer_number - 1}.{part}.weight"] = view
    return views


def load(case: isoloss.Case, views: dict[str, Tensor], whole: dict[str, Tensor]) -> None:
    for name, view in views.items():
        weight = whole[name]
        if weight.dim() == 2:
            dim = int(name.endswith(("o_proj.weight", "down_proj.weight")))
            weight = weight.chunk(case.mesh.size("tensor"), dim)[case.mesh.index("tensor")]
        view.copy_(weight.reshape(view.shape))


def held(views: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: view.flatten(0, 1) if ".layers." in name else view for name, view in views.items()}
