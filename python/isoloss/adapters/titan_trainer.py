"""torchtitan's `Trainer.train_step`, with its Llama 3, its collator, its chunked loss and its metrics."""

import dataclasses
import math
import os
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import isoloss
from isoloss.adapters import shimmed, titan_cpu
from isoloss.adapters.option_rules import is_on_cpu
from isoloss.model import CaseModel

if is_on_cpu():
    titan_cpu.install()

from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.optim.optimizer import BaseOptimizer
from torchtitan.config import Configurable, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

from isoloss.adapters import titan_model

DECLARED: dict[str, Any] = {
    "stages": 4,
    "tensor": 4,
    "schedules": "1f1b gpipe",
    "padding": "right",
    "short_windows": False,
    "features": "clipping momentum",
    "lacks": {
        "context": "torchtitan's context parallelism needs attention kernels that this adapter does not run",
        "tied-stages": "torchtitan refuses tied weights in a pipeline",
    },
    "notes": ("torchtitan has no SGD, so it is given torch's.", *[titan_cpu.NOTE] * is_on_cpu()),
    "cases": 2,
}


class Sgd(torch.optim.SGD, BaseOptimizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseOptimizer.Config):
        lr: float
        momentum: float

    def __init__(self, config: Config, *, params: Any) -> None:
        super().__init__(params, lr=config.lr, momentum=config.momentum)


class Unused(Configurable):
    """For the tokenizer and the loader, since `train_step` is handed the case's micro-batches."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        max_num_documents: None = None

    def __init__(self, **_: Any) -> None:
        pass


def parallelism_for(case: isoloss.Case, model: CaseModel) -> Any:
    stages, replicas, length = case.pipeline.stages, case.pipeline.replicas, case.accumulation_steps
    chunks = 2 if case.variant == "interleaved" else 1
    schedule = "Interleaved1F1B" if chunks > 1 else {"1f1b": "1F1B", "gpipe": "GPipe"}[case.pipeline.schedule]
    # Where it can, a window takes two steps of the schedule.
    in_flight = length // 2 if length % 2 == 0 and length >= 2 * stages else length
    if (
        stages > 1
        and schedule != "GPipe"
        and (in_flight < stages or (in_flight % (in_flight // stages) and chunks > 1))
    ):
        raise isoloss.Unsupported(f"{schedule} cannot run {in_flight} micro-batches on {stages} stages")
    copies = 1 if case.variant != "hsdp" else 2 if replicas % 2 == 0 else replicas
    return ParallelismConfig(
        data_parallel_replicate_degree=copies,
        data_parallel_shard_degree=replicas // copies,
        tensor_parallel_degree=case.mesh.size("tensor"),
        pipeline_parallel_degree=stages,
        pipeline_parallel_schedule=schedule,
        pipeline_parallel_module_fqns_per_model_part=titan_model.modules_of_stages(case, model, chunks)
        if stages > 1
        else None,
        num_pp_microbatches=in_flight if stages > 1 else 1,
    )


def trainer_for(case: isoloss.Case, model: CaseModel, tokens: int) -> Any:
    shape, parallelism = model.case_config, parallelism_for(case, model)
    return Trainer.Config(
        model=titan_model.config_for(shape, parallelism, tokens),
        loss=ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=shape.vocab_size)),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(
                optimizers=[Sgd.Config(pattern=".*", lr=case.lr, momentum=case.momentum)]
            ),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0, decay_ratio=0.0),
            max_norm=case.max_grad_norm or math.inf,
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=tokens,
            num_tokens_per_train_step=tokens * case.accumulation_steps * case.pipeline.replicas,
            max_context_length=tokens,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        parallelism=parallelism,
        metrics=MetricsProcessor.Config(log_freq=1),
        tokenizer=Unused.Config(),
        dataloader=Unused.Config(),
        hf_assets_path=None,
        dump_folder=os.fspath(case.folder),
    ).build()


def micro_batches(case: isoloss.Case, tokens: int) -> Iterator[Any]:
    context = types.SimpleNamespace(num_tokens_per_microbatch=tokens, max_context_length=tokens, num_mtp_layers=0)
    collate = TextCollator.Config().build(context=context)
    for batch in (each for window in case.windows() for each in window):
        rows = zip(
            batch["input_ids"].cpu(), batch["labels"].cpu(), batch["attention_mask"].sum(1).tolist(), strict=True
        )
        yield collate(
            [TextSequence(input_ids=ids[: end - 1].numpy(), labels=labels[1:end].numpy()) for ids, labels, end in rows]
        )


@isoloss.subject(
    focus="accumulation/* world/* state/* pipeline/split-* pipeline/clipping pipeline/ends mesh/*", **DECLARED
)
@isoloss.subject(variant="hsdp", focus="world/uneven-tokens-* world/any-split-* world/replicas-agree", **DECLARED)
@isoloss.subject(variant="interleaved", chunks=2, focus="pipeline/split-* pipeline/clipping pipeline/ends", **DECLARED)
@shimmed.running("torchtitan")
def train(case: isoloss.Case) -> None:
    model = case.model()
    if not isinstance(model, CaseModel):
        raise isoloss.Unsupported("torchtitan trains its own Llama, and no model of --model")
    if model.vocab_size % case.mesh.size("tensor"):
        raise isoloss.Unsupported("torchtitan needs a vocabulary that the tensor ranks can share evenly")
    _clear_sharding_prop_cache()  # It would hand out the last case's meshes.
    # Every micro-batch has as many tokens, which the loss's chunks and the tensor ranks must be able to share.
    most = max(
        sum(len(sample["input_ids"]) for sample in batch) for step in case._steps for window in step for batch in window
    )
    tokens = most + -most % 32
    trainer = trainer_for(case, model, tokens)
    if is_on_cpu():
        titan_cpu.reduce_with_sums(trainer.engine.model_parts)
    titan_model.load(trainer.engine, model.state_dict())
    logged: dict[str, float] = {}
    trainer.metrics_processor.logger.log = lambda metrics, _step: logged.update(metrics)
    batches = trainer.microbatch_generator(micro_batches(case, tokens))
    for _ in case.windows():
        trainer.train_step(batches)
        loss = logged["loss_metrics/global_avg_loss"] if trainer.engine.pp_has_last_stage else None
        case.report(loss, titan_model.held(trainer.engine))
