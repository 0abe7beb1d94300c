"""TRL's KTOTrainer. Each of a prompt's two answers is a row, which its reward makes desirable or not."""

from typing import Any
from unittest import mock

from datasets import Dataset
from trl import KTOConfig, KTOTrainer

import isoloss
from isoloss.adapters import trl_policy
from isoloss.adapters.trainer_options import Fields
from isoloss.adapters.trainer_run import run
from isoloss.adapters.trl_policy import text_of

FIELDS = Fields(
    honoured="disable_dropout precompute_ref_* pad_to_multiple_of",
    of_objective="beta *desirable_weight router_aux_loss_coef",
)
ROWS_PER_PROMPT = 2
# KTO's estimate of the divergence is clamped at 0, so it shows only beside a reference that is worse than the policy.
SLOPE = 1 / 2


def rows_of(case: isoloss.Case) -> list[dict[str, Any]]:
    """That estimate pairs each prompt with its neighbour's answer. With one prompt, their order does not matter."""
    prompts = trl_policy.prompts_of(case)
    prompt = text_of([case.ordinary_token])
    return [
        {"prompt": prompt, "completion": text_of(answer), "label": reward > 0.5}
        for each in prompts
        for answer, reward in zip(each.answers, each.rewards, strict=True)
    ]


def build(case: isoloss.Case) -> Any:
    rows, policy = rows_of(case), trl_policy.policy_of(case)
    settings = {"max_length": None, "per_device_train_batch_size": ROWS_PER_PROMPT * case.micro_batch_size}
    reference = trl_policy.reference_for(policy, SLOPE)
    with mock.patch.object(Dataset, "shuffle", lambda rows, **_: rows):  # The order is the case's.
        return trl_policy.built(case, KTOTrainer, KTOConfig, rows, settings, model=policy, ref_model=reference)


def train(case: isoloss.Case) -> None:
    run(case, build, expect=trl_policy.expect_places)


VARIANTS = trl_policy.Variants(KTOTrainer, KTOConfig, FIELDS, inputs="dpo")
VARIANTS.declare(train, short_batches=True)
