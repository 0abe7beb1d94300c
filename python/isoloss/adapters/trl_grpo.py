"""TRL's GRPOTrainer, with each of its loss types."""

import dataclasses
import os
from typing import Any

from trl import GRPOConfig, GRPOTrainer

import isoloss
from isoloss.adapters import trl_policy, trl_rollouts

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"  # Each case would warn of rollout_func.


def settings_of(case: isoloss.Case) -> dict[str, Any]:
    """By default there is no reference policy, and so much of the loss would not run. The paper's has no correction."""
    can_correct = any(each.name == "use_bias_correction_kl" for each in dataclasses.fields(GRPOConfig))
    return {"beta": 0.04} | ({"use_bias_correction_kl": False} if can_correct and not case.is_own_reference else {})


def build(case: isoloss.Case) -> Any:
    rollouts = trl_rollouts.Rollouts(case)

    def roll_out(prompts: list[str], trainer: Any) -> dict[str, Any]:
        ids = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": ids, "completion_ids": rollouts.complete(ids), "logprobs": None}

    return trl_rollouts.built(case, GRPOTrainer, GRPOConfig, rollouts, settings_of(case), rollout_func=roll_out)


def train(case: isoloss.Case) -> None:
    trl_rollouts.run_rollouts(case, GRPOTrainer, build)


VARIANTS = trl_policy.Variants(
    GRPOTrainer,
    GRPOConfig,
    trl_rollouts.fields(
        "delta sapo_* vespo_* importance_sampling_level multi_objective_aggregation scale_rewards top_entropy_quantile "
        "entropy_* use_adaptive_entropy off_policy_mask_threshold use_bias_correction_kl"
    ),
    inputs="grpo-token",
    references={"dapo": "grpo-token", "bnpo": "grpo-token", "grpo": "grpo-sequence", "dr_grpo": "grpo-constant"},
    needs={"luspo": {"importance_sampling_level": "sequence"}},
    fixes={"mean-of-means": "loss_type=dapo does so, with the default steps_per_generation and without entropy_coef."},
    features=trl_rollouts.FEATURES,
    adjust=trl_rollouts.adjusted,
)
VARIANTS.declare(train, on_policy=True, short_windows=False)
