"""Makes a Hugging Face configuration small. No list of architectures is kept: fields are known by their names."""

import copy
import re
from collections.abc import Iterator
from typing import Any, TypeGuard

from transformers import PretrainedConfig

_VOCABULARY = 128
_WIDTH = 32
_HEADS = 2
_HEAD = _WIDTH // _HEADS
_MOST_LAYERS = 4

_DEPTH = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?(layers?|blocks)|(en|de)coder_layers|depth|.*_per_stack")
_LAYER_NUMBERS = re.compile(r".*(_layers|layer_ids|layer_indices)")
_PERIOD = re.compile(r".*_layer_(period|interval|step)|.*_sparse_step|.*_every_n_layers")
# The first pattern that matches a field's whole name gives its greatest value.
_LIMITS = [
    (re.compile(pattern), limit)
    for pattern, limit in (
        (r".*vocab_size.*|n_words", _VOCABULARY),
        (r"max_.*(positions?|position_embeddings|seq_len)|n_positions|n_ctx|context_length", 128),
        (r".*(per_tok|per_token|top_?k|top_k_experts|selected_experts)|moe_k|.*shared_experts?", 2),
        (r".*experts?(_num)?", 4),
        (r"(mamba_)?(n|num)_?groups?|topk_group|o_groups|num_expert_group", 1),
        (r".*heads?_(dim|size)|.*d_head|d_kv|kv_channels|dim_head", _HEAD),
        (r".*heads?(_kv)?", _HEADS),
        (r"rotary_dim|attention_window|.*d_state|.*state_size|.*chunk_size|.*(time_step|dt)_rank", 8),
        (r".*(hidden|intermediate|embedding|embed|ffn|bottleneck|mlp|proj|projection|pooler_fc)_(size|dim).*", _WIDTH),
        (r"d_(model|ff|inner|embed)|n_(embd|embed|inner)|dim|dff|dim_ff|emb_dim|.*_width", _WIDTH),
        (r"image_size", 64),
        (r"conv_dim|num_mel_bins|max_length|embedding_dimension", _WIDTH),
        (r"depths", 1),
        (r".*(lora_|adapter_|low)rank", _WIDTH),
    )
]


def _is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and value > 0


def _limited(name: str, value: Any) -> Any:
    limit = next((limit for pattern, limit in _LIMITS if pattern.fullmatch(name)), None)
    if limit is None or name.startswith("index_top"):
        return value
    if isinstance(value, list | tuple):
        return type(value)(min(each, limit) if _is_count(each) else each for each in value)
    return min(value, limit) if _is_count(value) else value


def _cut_layers(fields: dict[str, Any], copies: int) -> None:
    """Keeps so many layers of each kind that the configuration lists, so that a hybrid stays one."""
    depths = {name: value for name, value in fields.items() if _DEPTH.fullmatch(name) and _is_count(value)}
    per_layer = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list | tuple)
        and len(value) > 2
        and (len(value) in depths.values() or re.fullmatch(r"layers?_(block_)?types?", name))
    }
    numbered = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list) and _LAYER_NUMBERS.fullmatch(name) and name not in per_layer
        if all(type(each) is int and each >= 0 for each in value)
    }
    traits = [each for each in per_layer.values() if isinstance(each[0], str)]
    traits += [[index in each for index in range(max(depths.values(), default=0))] for each in numbered.values()]
    kinds = list(zip(*traits, strict=False))
    firsts = {index for index, kind in enumerate(kinds) if kinds[:index].count(kind) < copies}
    kept = sorted({0, 1, *firsts})[: copies * _MOST_LAYERS]
    for name, numbers in numbered.items():
        fields[name] = [kept.index(index) for index in numbers if index in kept]
    for name, value in per_layer.items():
        fields[name] = type(value)(value[index] for index in kept if index < len(value))
    for name, depth in depths.items():
        fields[name] = min(depth, len(kept))
    for name in ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"):
        if _is_count(fields.get(name)):
            fields[name] = 1
    # In other hybrids, the kinds follow from a period.
    for name, value in fields.items():
        if _PERIOD.fullmatch(name) and _is_count(value):
            fields[name] = min(value, 2)
        elif name.endswith("_layer_offset") and _is_count(value):
            fields[name] = value % 2
    if fields.get("num_kv_shared_layers"):
        fields["num_kv_shared_layers"] = 0


def _restore_relations(fields: dict[str, Any]) -> None:
    if _is_count(fields.get("qk_head_dim")):
        fields["qk_head_dim"] = fields.get("qk_nope_head_dim", 0) + fields.get("qk_rope_head_dim", 0)
    # A state-space layer's heads make up its expanded width.
    if _is_count(expansion := fields.get("mamba_expand", fields.get("expand"))):
        for name in {"mamba_n_heads", "n_mamba_heads", "mamba_num_heads", "num_heads"} & fields.keys():
            fields[name] = expansion * _HEADS
        for name in {"mamba_d_head", "mamba_headdim"} & fields.keys():
            fields[name] = _HEAD
        if fields.get("mamba_d_ssm"):
            fields["mamba_d_ssm"] = expansion * _WIDTH
    # These attend to the hidden state and the embedding side by side.
    if "attention_head_dim" in fields and "attention_hidden_size" in fields:
        fields["attention_hidden_size"], fields["attention_head_dim"] = 2 * _WIDTH, 2 * _HEAD


def _fill_gaps(fields: dict[str, Any]) -> None:
    """Some default configurations leave out what every checkpoint gives."""
    gaps = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "num_key_value_heads": _HEADS, "head_dim": _HEAD}
    gaps |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
    fields |= {name: value for name, value in gaps.items() if fields.get(name, value) is None}
    if fields.get("languages") and fields.get("default_language", "") is None:
        fields["default_language"] = fields["languages"][0]


def _shrink(config: Any, copies: int | None) -> None:
    fields = vars(config)
    fields.pop("quantization_config", None)
    if copies:
        _cut_layers(fields, copies)
    for name, value in fields.items():
        if isinstance(value, PretrainedConfig):
            _shrink(value, copies)
        elif re.fullmatch(r".*_token_(id|index)", name) and _is_count(value) and value >= _VOCABULARY:
            fields[name] = 0 if name == "pad_token_id" else _VOCABULARY - 1
        else:
            fields[name] = _limited(name, value)
    _fill_gaps(fields)
    _restore_relations(fields)


def shrunk(config: Any) -> Iterator[Any]:
    """Small forms of `config` to try in turn. Some architectures tie layers of a kind, and the last is uncut."""
    for copies in (1, 2, None):
        small = copy.deepcopy(config)
        _shrink(small, copies)
        yield small
