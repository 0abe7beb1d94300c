"""TRL's RewardTrainer, on the real LlamaForSequenceClassification."""

import copy
from typing import Any

import torch
from transformers import LlamaForSequenceClassification
from trl import RewardConfig, RewardTrainer

import isoloss
from isoloss.adapters import trl_policy
from isoloss.adapters.trainer_options import Fields
from isoloss.adapters.trainer_run import run
from isoloss.adapters.trl_policy import text_of

FIELDS = Fields(honoured="disable_dropout pad_to_multiple_of", of_objective="center_rewards_coefficient")


def rows_of(case: isoloss.Case) -> list[dict[str, Any]]:
    return [
        {"chosen": text_of(each.ids + each.answers[0]), "rejected": text_of(each.ids + each.answers[1])}
        for each in trl_policy.prompts_of(case)
    ]


def scorer_of(case: isoloss.Case) -> Any:
    """The case model with a score in the place of its head. The model of --model has one already."""
    model: Any = case.model()
    if model.get_output_embeddings() is None:
        return model
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    scorer: Any = LlamaForSequenceClassification(config)
    scorer.model = model.model
    scorer.score = torch.nn.Linear(model.lm_head.in_features, 1, bias=False)
    torch.nn.init.normal_(scorer.score.weight, std=0.3, generator=torch.Generator().manual_seed(0))
    return scorer.to(case.device)


def build(case: isoloss.Case) -> Any:
    return trl_policy.built(
        case, RewardTrainer, RewardConfig, rows_of(case), {"max_length": None}, model=scorer_of(case)
    )


def train(case: isoloss.Case) -> None:
    run(case, build, expect=trl_policy.expect_places)


VARIANTS = trl_policy.Variants(RewardTrainer, RewardConfig, FIELDS, inputs="dpo")
VARIANTS.declare(train, short_batches=True, scores_answers=True)
