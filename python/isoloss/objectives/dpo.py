"""Direct preference optimization, as a mean over pairs. A prompt's own answer is the preferred one."""

import torch
import torch.nn.functional as F

from isoloss.objectives.answers import answer_log_probs, answer_mask, of_answers
from isoloss.objectives.predictions import Batch, Forward


def counts(batch: Batch) -> dict[str, int]:
    return {"loss": len(batch["input_ids"])}


def loss_sums(forward: Forward, batch: Batch, dtype: torch.dtype) -> Batch:
    log_ratios = answer_log_probs(forward, batch, dtype) - of_answers(batch, "reference_log_probs", dtype)
    chosen, rejected = (log_ratios * answer_mask(batch)).sum(2)
    return {"loss": -F.logsigmoid(0.1 * (chosen - rejected)).sum()}
