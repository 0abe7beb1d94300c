"""Two Trainer subclasses with a loss of their own. One of them is subtly wrong.

isoloss check examples/custom_trainer.py:MeanTrainer      fails
isoloss check examples/custom_trainer.py:CountingTrainer  passes
"""

from typing import Any

import torch.nn.functional as F
from transformers import Trainer


def cross_entropy(outputs: Any, labels: Any, reduction: str) -> Any:
    return F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), reduction=reduction)


class MeanTrainer(Trainer):  # type: ignore[misc]
    """Ignores `num_items_in_batch`. Trainer assumes that it was used, and adds up the micro-batches' means."""

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = cross_entropy(outputs, labels, "mean")
        return (loss, outputs) if return_outputs else loss


class CountingTrainer(Trainer):  # type: ignore[misc]
    """Divides by the step's count of targets."""

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        # The count is over all ranks, and their losses and gradients are then averaged.
        loss = cross_entropy(outputs, labels, "sum") / num_items_in_batch * self.args.world_size
        return (loss, outputs) if return_outputs else loss
