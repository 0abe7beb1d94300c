"""TRL's DPOTrainer, from text to update, with each of its loss types."""

from typing import Any

from trl import DPOConfig, DPOTrainer

import isoloss
from isoloss.adapters import trl_policy
from isoloss.adapters.trainer_options import Fields
from isoloss.adapters.trainer_run import run
from isoloss.adapters.trl_policy import text_of

FIELDS = Fields(
    honoured="disable_dropout precompute_ref_* pad_to_multiple_of",
    of_objective="loss_weights ld_alpha f_*divergence_* label_smoothing beta use_weighting discopop_tau "
    "router_aux_loss_coef",
    refused={"DPOTrainer falls back to padding": "padding_free"},
)


def rows_of(case: isoloss.Case) -> list[dict[str, Any]]:
    return [
        {"prompt": text_of(each.ids), "chosen": text_of(each.answers[0]), "rejected": text_of(each.answers[1])}
        for each in trl_policy.prompts_of(case)
    ]


def build(case: isoloss.Case) -> Any:
    rows, policy = rows_of(case), trl_policy.policy_of(case)
    reference = trl_policy.reference_for(policy)
    return trl_policy.built(case, DPOTrainer, DPOConfig, rows, {"max_length": None}, model=policy, ref_model=reference)


def train(case: isoloss.Case) -> None:
    run(case, build, expect=trl_policy.expect_places)


VARIANTS = trl_policy.Variants(
    DPOTrainer,
    DPOConfig,
    FIELDS,
    inputs="dpo",
    references={"sigmoid": "dpo"},
    needs={name: {"label_smoothing": 0.1} for name in ("exo_pair", "robust", "udpo")},
    may_combine=True,
)
VARIANTS.declare(train, short_batches=True)
