"""The frame of a repro script. Nothing imports it: script.py copies the parts that a failure needs."""

import faulthandler
import importlib
import importlib.util
import os
import runpy
import sys
import tempfile
import types
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.multiprocessing.spawn import start_processes

from isoloss import hf_model, shards, weights
from isoloss.errors import SetupError, Unsupported
from isoloss.model import CaseModel
from isoloss.models import building
from isoloss.stages import Pipeline

Reports = list[list[dict[str, Any]]]  # by rank and step

# The script has other definitions of these.
own_model: Any = transformers.AutoModel
train: Any = importlib.import_module
loss_sums: Any = None
counts: Any = None


@cache
def load(name: str) -> Any:
    file, _, member = name.rpartition(":")
    file = file if os.path.exists(file) else os.path.join(Case.origin, file)
    sys.path.insert(0, os.path.dirname(os.path.abspath(file)))
    return runpy.run_path(file)[member]


def stand_in_for_isoloss() -> None:
    if importlib.util.find_spec("isoloss") is None:
        module = sys.modules["isoloss"] = types.ModuleType("isoloss")
        vars(module).update(
            subject=lambda **_: lambda loop: loop, Case=Case, load=load, Unsupported=Unsupported, SetupError=SetupError
        )


class _Facts(type):
    def __getattr__(cls, name: str) -> Any:
        """The script spells out those that it reads."""


class Case(metaclass=_Facts):
    """Whatever is not defined here is as in isoloss/case.py."""

    def __getattr__(self, name: str) -> Any: ...

    def __init__(self, rank: int, folder: str) -> None:
        self.rank, self.folder = rank, Path(folder)
        self.device = torch.device("cuda", rank) if self.on_gpus else torch.device("cpu")
        self.reported: list[dict[str, Any]] = []
        if self.keeps_values:
            self._values: dict[str, Any] = {}
            self._texts: dict[str, str] = {}
        if self.has_stages:
            self.pipeline = Pipeline(rank, self.replicas, **self.plan, _count_forward=self._count_forward)

    def model(self) -> nn.Module:
        if self._own_model:
            torch.manual_seed(0)
            model: nn.Module = own_model().float().train()
            building._switch_off_randomness(model)
            building._switch_off_router_loss(model)
            if self.logits_only:
                model = building.LogitsOnly(model)
        else:
            model = hf_model.llama(self.config) if self.style == "hf" else CaseModel(self.config)
            generator = torch.Generator().manual_seed(self.seed)
            for name, parameter in sorted(model.named_parameters()):
                draw = torch.randint(-64, 64, parameter.shape, generator=generator) / 64
                if self.config.table:
                    parameter.data = 4 * draw if name == "lm_head.weight" else draw
                else:
                    parameter.data = 1 + draw / 2 if "norm" in name else draw / 2 if "proj" in name else draw
        if self.keeps_weights:
            weights.mark(model)
        if self._watches_outputs:
            model.register_forward_hook(lambda _module, _inputs, output: self._note_output("returned", output))
        return model.to(self.device)

    def windows(self) -> list[list[dict[str, Tensor]]]:
        """One list of this rank's micro-batches for each step."""
        return [[self.collate(samples) for samples in step[self.rank % self.replicas]] for step in self._steps]

    def expect_inputs(self, model: nn.Module) -> None:
        pass

    def _count_forward(self) -> None:
        if self.keeps_values:
            self._values.setdefault("forwards", []).append(1)

    def report_backward(self, scaled: Tensor, returned: Tensor) -> None:
        if self.keeps_values:
            self._values.setdefault("scale_loss", []).append(float(scaled))
            self._values.setdefault("backward", []).append(float(returned))

    @torch.no_grad()
    def report(self, loss: Any, model: nn.Module, *, terms: Any = None, scale: Any = None) -> None:
        step: dict[str, Any] = {"loss": None if loss is None else float(loss)}
        if self.keeps_weights:
            step["weights"] = {name: shards.whole(each).cpu().double() for name, each in weights._held_by(model)}
        if self.keeps_values:
            step |= self._values | {f"term/{name}": [float(mean)] for name, mean in (terms or {}).items()}
            step |= {"scale": [] if scale is None else [float(scale)], "texts": self._texts}
            self._values, self._texts = {}, {}
        self.reported.append(step)


def mean_loss(case: Case, model: nn.Module, samples: list[Any]) -> Any:
    batch = case.collate(samples)
    if case.objective != "causal-lm":

        def forward(input_ids: Tensor) -> Any:
            output = model(input_ids, batch["attention_mask"])
            if case.style == "hf":
                return (output.logits, *output.hidden_states) if case.config.value_head else output.logits
            return output

        sums, divisors = loss_sums(forward, batch, torch.float64), counts(batch)
        return sum(weight * sums[term] / max(1, divisors[term]) for term, weight in case.terms.items())
    if case.returns != "logits":
        output = model(**batch)
        return output if case.returns == "scalar" else output[0] if case.returns == "tuple" else output["loss"]
    logits = model(**batch).logits if case.style == "hf" else model(batch["input_ids"], batch["attention_mask"])
    if case.style != "hf" and case.config.value_head:
        logits = logits[0]
    logits, labels = (logits[:, :-1], batch["labels"][:, 1:]) if case.shifts else (logits, batch["labels"])
    if case.label_smoothing:
        total = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum", label_smoothing=case.label_smoothing)
    else:
        total = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum")
    return total / (labels != -100).sum().clamp(min=1)


def right_loss(case: Case, model: nn.Module, step: list[Any]) -> Any:
    if case.dtype != torch.float32:
        model.to(case.dtype)  # The forward pass sees rounded weights.
    if case.has_float64:
        model.double()
    if case.reduction == "token-mean":
        # The whole step as one batch.
        return mean_loss(case, model, [sample for window in step for samples in window for sample in samples])
    else:
        # The mean of the micro-batches' means, which is all that this subject promises.
        return torch.stack([mean_loss(case, model, samples) for window in step for samples in window]).mean()


def model_before(case: Case, ranks: Reports, step: int) -> nn.Module:
    model = case.model()
    for reported in ranks if step > 0 else []:
        for name, value in reported[step - 1]["weights"].items():
            model.get_parameter(name).data = value.to(case.device)
    return model


def check_loss(case: Case, ranks: Reports) -> bool:
    model = model_before(case, ranks, case.step) if case.step > 0 else case.model()
    expected = right_loss(case, model, case._steps[case.step]).item()
    if case.has_stages:
        logged = [reported[case.step]["loss"] for reported in ranks[:: case.replicas]]
        observed = next((loss for loss in logged if loss is not None), None)
    else:
        observed = ranks[0][case.step]["loss"]
    print(f"loss: expected {expected}, observed {observed}")
    return observed is not None and bool(abs(observed - expected) <= case.tolerance)


def right_gradient(case: Case, model: nn.Module, step: int) -> dict[str, Tensor]:
    right_loss(case, model, case._steps[step]).backward()
    if case.max_grad_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), case.max_grad_norm)
    return {name: each.grad.cpu() for name, each in model.named_parameters() if each.grad is not None}


def size(tensors: Any) -> float:
    return float(sum(float(each.square().sum()) for each in tensors) ** 0.5)


def check_update(case: Case, ranks: Reports) -> bool:
    model = model_before(case, ranks, case.step) if case.step > 0 else case.model()
    before = {name: each.detach().cpu().double() for name, each in model.named_parameters()}
    gradient = {} if case.is_skipped else right_gradient(case, model, case.step)
    if case.earlier_steps:
        for age, step in enumerate(case.earlier_steps[::-1], start=1):
            for name, each in right_gradient(case, model_before(case, ranks, step), step).items():
                gradient[name] = gradient.get(name, 0) + case.momentum**age * each
    lr = case.lr_of_step if case.lr_decay != 1 else case.lr
    expected = {name: -lr * gradient.get(name, torch.zeros(())) for name in before}
    errors = []
    for rank, reported in enumerate(ranks):
        observed = {name: each - before[name] for name, each in reported[case.step]["weights"].items()}
        errors.append(size(observed[name] - expected[name] for name in observed))
        sizes = f"expected {size(expected[name] for name in observed):.6g}, observed {size(observed.values()):.6g}"
        print(f"norm of the update on rank {rank}: {sizes}; they lie {errors[-1]:.3g} apart")
    tolerance = case.tolerance * size(expected.values()) if case._own_model else case.tolerance
    return all(error <= tolerance for error in errors)


def check_replicas(case: Case, ranks: Reports) -> bool:
    first, *others = (reported[case.step]["weights"] for reported in ranks)
    distances = [size(first[name] - other[name] for name in first) for other in others]
    print(f"distance of each other rank's weights from rank 0's: expected 0, observed {distances}")
    return all(distance <= case.tolerance for distance in distances)


def check_finite(case: Case, ranks: Reports) -> bool:
    held = [each for reported in ranks for step in reported for each in step["weights"].values()]
    observed = sum(int((~each.isfinite()).sum()) for each in held)
    print(f"weights that are not finite: expected 0, observed {observed}")
    return observed == 0


def check_outputs(case: Case, ranks: Reports) -> bool:
    step = ranks[case.failed_rank][case.step]
    expected, observed = ((step["texts"].get(side), step.get(side)) for side in ("returned", "received"))
    print(f"outputs and their sizes: expected {expected}, observed {observed}")
    return bool(observed == expected)


def check_forwards(case: Case, ranks: Reports) -> bool:
    expected, observed = 2 * case.accumulation_steps - 1, len(ranks[case.failed_rank][case.step].get("forwards", []))
    print(f"forwards of a stage that recomputes: expected at least {expected}, observed {observed}")
    return bool(observed >= expected)


def check_value(case: Case, ranks: Reports) -> bool:
    observed = ranks[case.failed_rank][case.step].get(case.quantity, [])
    print(f"{case.quantity} on rank {case.failed_rank}: expected {case.expected}, observed {observed}")
    return len(observed) == len(case.expected) and all(
        abs(value - right) <= case.tolerance for value, right in zip(observed, case.expected, strict=True)
    )


def check_steps(case: Case, ranks: Reports) -> bool:
    observed = [len(reported) for reported in ranks]
    print(f"steps finished by each rank: expected {len(case._steps)}, observed {observed}")
    return set(observed) == {len(case._steps)}


check: Any = check_steps


def run_rank(rank: int, folder: str) -> None:
    faulthandler.dump_traceback_later(Case.seconds, exit=True)  # A rank that hangs prints its stack and ends.
    ranks = str(Case.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    if Case.on_gpus:
        torch.cuda.set_device(rank)
    backend = "nccl" if Case.on_gpus else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=Case.world_size)
    case = Case(rank, folder)
    train(case)
    torch.save(case.reported, f"{folder}/report-{rank}")
    dist.barrier()


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        try:
            start_processes(run_rank, (folder,), Case.world_size, start_method="spawn" if Case.on_gpus else "fork")
            ranks = [torch.load(f"{folder}/report-{rank}") for rank in range(Case.world_size)]
        except Exception as error:
            print(f"expected every rank to finish, observed: {error}")
            return 1
        return 0 if check(Case(0, folder), ranks) else 1
