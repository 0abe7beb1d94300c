"""DeepSpeed's PipelineModule and train_batch. Whatever a later stage needs travels in the layers' tuples.

The loss_fn is a micro-batch's mean, as in the manual. In the variant `token-count` it divides by the step's count.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import isoloss
from isoloss.adapters.deepspeed_setup import deepspeed

WEIGHTING = (
    "train_batch averages what loss_fn returns, so send the step's mean count of targets along with the labels, and "
    "have loss_fn divide its sum by that. The variant token-count is that loop."
)


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def share_of_loss(logits: Tensor, given: tuple[Tensor, Tensor]) -> Tensor:
    labels, mean_count = given
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum") / mean_count


class Layer(nn.Module):
    def __init__(self, stage: Any) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, inputs: tuple[Tensor, ...]) -> Any:
        outputs = self.stage(*inputs)
        if not self.stage.is_last:
            return outputs
        if "labels" in self.stage.reads:
            return mean_loss(outputs[0], inputs[self.stage.reads.index("labels")])
        return outputs[0]


class Tie(nn.Identity):
    """Holds the tied weight alone, since DeepSpeed takes every parameter of a tied layer to be replicated."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight


def require_checkpointing() -> None:
    """Releases such as 0.19 make a device stream for each checkpoint, and a CPU has none."""
    if deepspeed.get_accelerator().Stream is None:
        try:
            deepspeed.checkpointing.non_reentrant_checkpoint(torch.neg, torch.zeros(1))
        except TypeError:
            raise isoloss.Unsupported("this release checkpoints activations only on a device with streams") from None


def build(case: isoloss.Case, relay: tuple[str, ...]) -> Any:
    model = case.model()
    head = model.get_parameter("lm_head.weight")
    is_tied = head is model.get_parameter("model.embed_tokens.weight")
    layers = []  # Two for each stage, so that the uniform partition cuts where the case does.
    for stage in case.pipeline.split(model, (*relay, "embedded")):
        layers.append(case.pipeline.renamed(Layer)(stage))
        if is_tied and (stage.is_first or stage.is_last):
            layers.append(deepspeed.pipe.TiedLayerSpec("embedding", Tie, head))
        else:
            layers.append(nn.Identity())
    deepspeed.init_distributed(dist.get_backend())
    module = case.pipeline.renamed(deepspeed.PipelineModule)(
        layers,
        num_stages=case.pipeline.stages,
        loss_fn=share_of_loss if case.variant == "token-count" else None if "labels" in relay else mean_loss,
        partition_method="uniform",
        dynamic_shape=not case.uniform_shapes,
    )
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed only counts samples with it.
        "gradient_accumulation_steps": case.accumulation_steps,
        "gradient_clipping": case.max_grad_norm or 0.0,
    }
    if case.pipeline.checkpoint:
        require_checkpointing()
        # The reentrant kind gives no gradient to a first stage whose inputs are integers.
        config["pipeline"] = {"activation_checkpoint_interval": 2, "use_reentrant": False}
    optimizer = torch.optim.SGD(module.parameters(), lr=case.lr)
    return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]


def loaded(case: isoloss.Case, batch: dict[str, Tensor], relay: tuple[str, ...]) -> tuple[Any, Any]:
    """The pair that a data loader gives. The first stage takes its inputs, and the last its labels."""
    given = case.supplied(batch)
    inputs = tuple(given[name] for name in ("input_ids", *relay)) if case.pipeline.stage == 0 else None
    return inputs, given.get("labels")


def mean_count(case: isoloss.Case, window: list[dict[str, Tensor]], engine: Any) -> Tensor:
    count = torch.stack([case.counts(batch)["loss"] for batch in window]).sum()
    dist.all_reduce(count, group=engine.grid.get_data_parallel_group())
    return count.clamp(min=1) / (len(window) * case.pipeline.replicas)


declare = functools.partial(isoloss.subject, stages=4, schedules="1f1b", cases=2)


@declare(
    averages_means=True,
    features="tied-stages clipping checkpointing",
    fixes=dict.fromkeys(("mean-of-means", "mean-of-rank-means", "empty-batch-nan"), WEIGHTING),
)
@declare(variant="token-count", focus="accumulation/* world/* pipeline/split-*")
def train(case: isoloss.Case) -> None:
    if case.pipeline.mask_at == "readers":
        raise isoloss.Unsupported("DeepSpeed loads inputs on the first stage only")
    relay = ("attention_mask", "labels") if case.pipeline.labels_at == "first" else ("attention_mask",)
    if case.variant == "token-count" and "labels" in relay:
        raise isoloss.Unsupported("this variant gives the labels and their count to loss_fn")
    engine = build(case, relay)
    for window in case.windows():
        if len(window) != case.accumulation_steps:
            engine.set_train_batch_size(len(window) * case.pipeline.replicas)
        pairs = [loaded(case, batch, relay) for batch in window]
        if case.variant == "token-count":
            count = mean_count(case, window, engine)
            pairs = [(inputs, (labels, count)) for inputs, labels in pairs]
        case.report(engine.train_batch(iter(pairs)), engine)
