"""The losses of reward modelling and PPO. What lies outside a mask or a span reaches no result, even if it is NaN."""

from typing import NamedTuple

import torch
from torch import Tensor


class PairwiseReward(NamedTuple):
    loss: Tensor
    chosen_scores: Tensor
    rejected_scores: Tensor


def pairwise_reward_loss(
    chosen_ids: Tensor,
    rejected_ids: Tensor,
    chosen_rewards: Tensor,
    rejected_rewards: Tensor,
    *,
    pad_token: int,
    num_padding_at_beginning: int = 0,
) -> PairwiseReward:
    """For ids and rewards [P, T], the mean of -logsigmoid(chosen - rejected) where a pair differs, over the pairs.

    A sequence's score is its reward at its last token.
    """
    ids, rewards = (chosen_ids, rejected_ids), (chosen_rewards, rejected_rewards)
    return PairwiseReward(*torch.ops.isoloss.pairwise_reward_loss(*ids, *rewards, pad_token, num_padding_at_beginning))


def ppo_actor_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, response: Tensor, *, clip: float = 0.2
) -> Tensor:
    """The mean over the boolean `response` of the clipped surrogate. Only `log_probs` gets a gradient."""
    loss: Tensor = torch.ops.isoloss.ppo_actor_loss(log_probs, old_log_probs, advantages, response, clip)
    return loss


def ppo_critic_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, response: Tensor, *, clip: float = 0.2
) -> Tensor:
    """Half the mean over the boolean `response` of the clipped squared error. Only `values` gets a gradient."""
    loss: Tensor = torch.ops.isoloss.ppo_critic_loss(values, old_values, returns, response, clip)
    return loss
