"""Two Trainer subclasses with a loss of their own, of which one is subtly wrong, and one that resumes experts.

isoloss check examples/custom_trainer.py:MeanTrainer      fails
isoloss check examples/custom_trainer.py:CountingTrainer  passes
"""

from typing import Any

import torch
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


def mean_over_targets(prediction: Any) -> dict[str, float]:
    return {"loss": float(prediction.predictions.sum() / prediction.label_ids.sum())}


class CountingTrainer(Trainer):  # type: ignore[misc]
    """Divides by the step's count of targets, and in evaluation by that of the whole data set."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, compute_metrics=mean_over_targets, **keywords)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        # The count is over all ranks, and their losses and gradients are then averaged.
        loss = cross_entropy(outputs, labels, "sum") / max(num_items_in_batch, 1) * self.args.world_size
        return (loss, outputs) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        """Each sample's sum and count, as predictions and labels, from which Trainer drops the repeated samples."""
        inputs = self._prepare_inputs(inputs)
        labels = inputs.pop("labels")
        sums = cross_entropy(model(**inputs), labels, "none").view(len(labels), -1).sum(1)
        return None, sums, (labels[:, 1:] != -100).sum(1)


class KeepsNames(Trainer):  # type: ignore[misc]
    """Saves the parameters under the names that they have in memory, which are those that resuming looks for."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            self.model.save_pretrained(output_dir or self.args.output_dir, save_original_format=False)
