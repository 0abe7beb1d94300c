"""DeepSpeed's engine, at each ZeRO stage and in each dtype: forward, backward and step for every micro-batch."""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import isoloss
from isoloss.adapters.deepspeed_options import STAGES, configure, configure_first
from isoloss.adapters.deepspeed_setup import FP16_NOTES, deepspeed


def fp16_config(case: isoloss.Case) -> dict[str, Any]:
    given: dict[str, Any] = case.options["config"].get("fp16", {})
    if case.growth_interval:
        return given | {
            "enabled": True,
            "initial_scale_power": round(math.log2(case.loss_scale or 1)),
            "loss_scale_window": max(case.growth_interval - 1, 1),  # It opens after the first clean step.
            "hysteresis": 1,
        }
    return given | {"enabled": case.dtype == torch.float16, "loss_scale": case.loss_scale or 1}


def build(case: isoloss.Case) -> Any:
    model = case.model()
    config = case.options["config"] | {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed only counts samples with it.
        "gradient_accumulation_steps": case.accumulation_steps,
        "gradient_clipping": case.max_grad_norm or 0.0,
        "zero_allow_untested_optimizer": True,
        "bf16": case.options["config"].get("bf16", {}) | {"enabled": case.dtype == torch.bfloat16},
        "fp16": fp16_config(case),
    }
    if case.variant == "monitor":
        config["csv_monitor"] = {"enabled": True, "output_path": str(case.folder), "job_name": "monitor"}
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr, momentum=case.momentum)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, case.lr_decay)
    try:
        engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)[0]
    except Exception as error:
        raise isoloss.SetupError(f"DeepSpeed {deepspeed.__version__} refused its config: {error}") from error
    if engine.dp_world_size != case.world_size:
        raise isoloss.SetupError(f"DeepSpeed uses {engine.dp_world_size} replicas, but the case has {case.world_size}")
    return engine


class FactorReader:
    """Reads the fp16 factor after each step of one case.

    DeepSpeed's first growth takes one clean step more than its later ones, so only the first can be set to the case's.
    """

    def __init__(self, case: isoloss.Case) -> None:
        self.interval = case.growth_interval
        self.clean_steps = 0

    def __call__(self, engine: Any) -> Any:
        self.clean_steps = self.clean_steps + 1 if engine.was_step_applied() else 0
        if self.interval and self.clean_steps == 2 * self.interval - 1:
            raise isoloss.Unsupported("no setting makes DeepSpeed grow its fp16 factor at the steps of this case")
        # At stage 0, recent releases keep the factor in an object of its own.
        return getattr(engine.optimizer, "loss_scale_config", engine.optimizer).cur_scale


def monitored_loss(case: isoloss.Case) -> float | None:
    """What TensorBoard or W&B would get. Only rank 0 writes it."""
    if case.rank != 0:
        return None
    return float((case.folder / "monitor/Train_Samples_train_loss.csv").read_text().rpartition(",")[2])


def token_weights(case: isoloss.Case, window: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each micro-batch's count over the step's mean count, since DeepSpeed averages over micro-batches and ranks."""
    counts = torch.stack([torch.stack([case.counts(batch)[name] for batch in window]) for name in case.terms])
    totals = counts.sum(1, keepdim=True)
    dist.all_reduce(totals)
    return dict(zip(case.terms, counts * len(window) * case.world_size / totals.clamp(min=1), strict=True))


def step(case: isoloss.Case, window: list[dict[str, Tensor]], engine: Any, factor_of: FactorReader) -> None:
    is_short = len(window) < case.accumulation_steps
    if is_short:
        engine.set_train_batch_size(len(window) * case.world_size)
    logged = []
    if case.variant == "token-count":
        weights = token_weights(case, window)
    for index, batch in enumerate(window):
        if is_short:  # DeepSpeed finds the boundary from its count of all micro-batches so far.
            engine.set_gradient_accumulation_boundary(batch is window[-1])
        output = engine(batch["input_ids"], batch["attention_mask"], batch["labels"])
        case.report_forward(output)
        means = case.losses(output, batch)
        if case.variant == "token-count":
            means = {name: mean * weights[name][index] for name, mean in means.items()}
        engine.backward(case.total(means))
        engine.step()
        logged.append(torch.stack([means[name].detach() for name in case.terms]))
    if case.variant == "monitor":
        return case.report(monitored_loss(case), engine)
    # Without a monitor DeepSpeed logs no loss, so this logs the mean over all micro-batches.
    total = torch.stack(logged).mean(0)
    dist.all_reduce(total)
    terms = dict(zip(case.terms, total / case.world_size, strict=True))
    case.report(case.total(terms), engine, terms=terms, scale=factor_of(engine) if case.loss_scale else None)


def train(case: isoloss.Case) -> None:
    engine = build(case)
    factor_of = FactorReader(case)
    for done, window in enumerate(case.windows(), start=1):
        step(case, window, engine, factor_of)
        if done == case.resume_after:
            engine.save_checkpoint(case.folder)
            engine.destroy()
            engine = build(case)
            engine.load_checkpoint(case.folder)
    engine.destroy()


# A 16-bit case's model is a lookup table, so what depends on the model's outputs is left to fp32.
FEATURES = {
    "fp32": "output-forms two-heads unused-output unused-parameter clipping momentum schedule resume",
    "bf16": "clipping momentum schedule resume",
    "fp16": "static-scale dynamic-scale clipping momentum schedule",
}
LACKS = {
    "pipeline": "the subject deepspeed-pipeline checks it",
    "scale-loss": "DeepSpeed's scale() applies the fp16 factor; it has no call for a micro-batch's share",
    "resume": "its fp16 cases grow the factor at steps that DeepSpeed cannot be set to; the other variants check it",
    "evaluation": "DeepSpeed has no evaluation loop",
    **dict.fromkeys(("output-forms", "two-heads", "unused-output", "unused-parameter"), "the fp32 variants check it"),
    **dict.fromkeys(("static-scale", "dynamic-scale"), "the fp16 variants check it"),
}

ELSEWHERE = dict.fromkeys((*FEATURES["fp32"].split(), *FEATURES["fp16"].split()), "the zero variants check it") | LACKS
WEIGHTING = (
    "DeepSpeed averages what backward is given, so multiply each micro-batch's mean by its count of targets over the "
    "step's mean count. The variant token-count is that loop."
)
ENGINE_FIXES = {"gradient-low-precision": "In DeepSpeed's config, set data_types.grad_accum_dtype to fp32."}
FIXES = dict.fromkeys(("mean-of-means", "mean-of-rank-means"), WEIGHTING) | ENGINE_FIXES


def configure_monitor(options: dict[str, Any]) -> dict[str, Any] | None:
    return None if "config" in options else configure_first(options)  # A config that enables one is refused.


isoloss.subject(
    variant="monitor",
    averages_means=True,
    focus="*-tokens-loss */short-window-loss */several-steps-loss",
    cases=3,
    lacks=ELSEWHERE,
    fixes=FIXES,
    configure=configure_monitor,
)(train)
isoloss.subject(variant="token-count", cases=2, lacks=ELSEWHERE, configure=configure_first)(train)
for stage in reversed(STAGES):
    for dtype in reversed(FEATURES):
        isoloss.subject(
            variant=f"zero{stage}-{dtype}",
            averages_means=True,
            features=FEATURES[dtype],
            dtypes=dtype,
            lacks=LACKS,
            fixes=FIXES,
            cases=2,
            configure=functools.partial(configure, stage, dtype, FP16_NOTES if dtype == "fp16" else ()),
        )(train)
