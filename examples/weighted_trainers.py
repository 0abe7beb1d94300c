"""Trainers that weigh each micro-batch's mean loss by its part of the step. All of these pass:

isoloss check examples/weighted_trainers.py:Classifier --model BertForSequenceClassification --variant training
isoloss check examples/weighted_trainers.py:Dpo
isoloss check examples/weighted_trainers.py:DpoOnTokens --option loss_type=sft
isoloss check examples/weighted_trainers.py:Kto --option loss_type=apo_zero_unpaired
isoloss check examples/weighted_trainers.py:Reward

They need a release of transformers whose Trainer reads `loss_is_scaled_for_ga`.
"""

from typing import Any

import torch
from transformers import Trainer
from trl import DPOTrainer, KTOTrainer, RewardTrainer


class Weighted(Trainer):  # type: ignore[misc]
    """For a loss that is the mean over whatever `count` counts in a micro-batch."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.model_accepts_loss_kwargs = False  # The model gives a plain mean,
        self.loss_is_scaled_for_ga = True  # and compute_loss scales it.

    def count(self, batch: Any) -> int:
        return len(next(iter(batch.values())))

    def get_batch_samples(self, *arguments: Any) -> Any:
        batches, _ = super().get_batch_samples(*arguments)
        counts = torch.tensor([self.count(batch) for batch in batches], device=self.args.device)
        # The ranks' losses and gradients are averaged later.
        per_rank = self.accelerator.reduce(counts.sum()).clamp_min(1) / self.args.world_size
        self.shares = iter(counts / per_rank)
        return batches, None

    def compute_loss(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        loss = super().compute_loss(model, *arguments, **keywords)
        return loss * next(self.shares) if model.training else loss


class Classifier(Weighted):
    """For a model that gives a mean over its samples."""


class Dpo(Weighted, DPOTrainer):  # type: ignore[misc]
    pass


class DpoOnTokens(Dpo):
    """The loss type `sft` is a mean over the tokens of the chosen answers, which are a batch's first half."""

    def count(self, batch: Any) -> int:
        return int(batch["completion_mask"].chunk(2)[0].sum())


class Kto(Weighted, KTOTrainer):  # type: ignore[misc]
    pass


class Reward(Weighted, RewardTrainer):  # type: ignore[misc]
    pass
