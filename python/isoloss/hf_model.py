"""The case model as the real `LlamaForCausalLM`."""

from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from isoloss.model import NORM_EPSILON, Config


def llama(config: Config) -> nn.Module:
    model: nn.Module = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            rms_norm_eps=NORM_EPSILON,
            tie_word_embeddings=config.tied,
            use_cache=False,
        )
    )
    return model
