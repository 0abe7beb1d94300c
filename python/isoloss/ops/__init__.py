"""Fused fp32 losses for fp32, bf16 and fp16 inputs, on a CPU or a CUDA device. docs/kernels.md describes them."""

import importlib

import torch

from isoloss.native import native_file
from isoloss.ops.cross_entropies import (
    cross_entropy,
    cross_entropy_and_grad,
    linear_cross_entropy,
    token_log_probs,
    vocab_parallel_cross_entropy,
)
from isoloss.ops.linear_log_probs import linear_token_log_probs
from isoloss.ops.patching import patch
from isoloss.ops.rlhf import PairwiseReward, pairwise_reward_loss, ppo_actor_loss, ppo_critic_loss
from isoloss.ops.scaling import Unscaled, unscale_check_norm, update_scale

torch.ops.load_library(str(native_file("libisoloss_ops.so")))
importlib.import_module("isoloss.ops.fakes")

__all__ = [
    "PairwiseReward",
    "Unscaled",
    "cross_entropy",
    "cross_entropy_and_grad",
    "linear_cross_entropy",
    "linear_token_log_probs",
    "pairwise_reward_loss",
    "patch",
    "ppo_actor_loss",
    "ppo_critic_loss",
    "token_log_probs",
    "unscale_check_norm",
    "update_scale",
    "vocab_parallel_cross_entropy",
]
