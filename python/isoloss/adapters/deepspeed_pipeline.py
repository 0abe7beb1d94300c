"""DeepSpeed's PipelineModule and train_batch. Whatever a later stage needs travels in the layers' tuples."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import isoloss
from isoloss.adapters.deepspeed_setup import deepspeed


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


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
        loss_fn=None if "labels" in relay else mean_loss,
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


@isoloss.subject(
    reduction="batch-mean",
    stages=4,
    schedules="1f1b",
    features="tied-stages clipping checkpointing",
    cases=2,
)
def train(case: isoloss.Case) -> None:
    if case.pipeline.mask_at == "readers":
        raise isoloss.Unsupported("DeepSpeed loads inputs on the first stage only")
    relay = ("attention_mask", "labels") if case.pipeline.labels_at == "first" else ("attention_mask",)
    engine = build(case, relay)
    for window in case.windows():
        if len(window) != case.accumulation_steps:
            engine.set_train_batch_size(len(window) * case.pipeline.replicas)
        loss = engine.train_batch(iter([loaded(case, batch, relay) for batch in window]))
        case.report(loss, engine)
