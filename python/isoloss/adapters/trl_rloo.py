"""TRL's RLOOTrainer."""

from typing import Any

from trl import RLOOConfig, RLOOTrainer

import isoloss
from isoloss.adapters import trl_policy, trl_rollouts


def build(case: isoloss.Case) -> Any:
    rollouts = trl_rollouts.Rollouts(case)
    trainer = trl_rollouts.built(case, RLOOTrainer, RLOOConfig, rollouts, {})
    if not hasattr(trainer, "_generate_single_turn"):
        raise isoloss.SetupError("this release of RLOOTrainer has no _generate_single_turn to give the completions to")
    trainer._generate_single_turn = lambda prompt_ids, *_, **__: rollouts.complete(prompt_ids)
    return trainer


def train(case: isoloss.Case) -> None:
    trl_rollouts.run_rollouts(case, RLOOTrainer, build)


VARIANTS = trl_policy.Variants(
    RLOOTrainer,
    RLOOConfig,
    trl_rollouts.fields("normalize_advantages reward_clip_range"),
    inputs="grpo-sequence",
    fixes={},
    features=trl_rollouts.FEATURES,
    adjust=trl_rollouts.adjusted,
)
VARIANTS.declare(train, on_policy=True, short_windows=False)
