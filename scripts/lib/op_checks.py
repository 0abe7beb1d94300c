"""Every op on one device, against float64. It needs only torch:  op_checks.py cpu|cuda float64|small|sharded|graph"""

import itertools
import sys
import tempfile
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from isoloss import ops
from isoloss.losses import call, named

EPSILON = {torch.float32: 2**-23, torch.bfloat16: 2**-7, torch.float16: 2**-10}
PLAIN = {
    "rows": 5,
    "seed": 1,
    "spread": 3,
    "centre": 0,
    "masked": 0,
    "ignored": 1,
    "poisoned": True,
    "strides": "dense",
}
PLAIN |= {"upstream": 4096, "shards": 1, "uneven_shards": False, "weight": False, "normalizer": 0, **call.DEFAULTS}
VARIATIONS: list[dict[str, Any]] = [
    {},
    {"strides": "padded", "masked": 0.5, "centre": -200},
    {"strides": "transposed", "shift": True, "normalizer": 11},
    {"weight": True, "label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 30},
]


def require_near(what: object, got: Tensor, want: Tensor, slack: float) -> None:
    bound = want.abs() * EPSILON[got.dtype] + slack + (2**-24 if got.dtype == torch.float16 else 0)
    error = (got.detach().cpu() - want).abs()
    if not (error <= bound).all():
        raise SystemExit(f"{what}: off by {float((error / bound).max()):.3g} times the bound")


def cross_entropies(names: list[str], device: str, small: bool) -> None:
    vocabularies = (37, 9001, 50257) if small else (3, 37, 1021, 9001, 32000, 50257, 128256, 151936, 262144)
    cases = [
        PLAIN | {"dtype": d, "vocab": v} | more
        for d, v, more in itertools.product(call.DTYPES, vocabularies, VARIATIONS)
    ]
    cases.append(PLAIN | {"dtype": "bf16", "vocab": 37, "rows": 1500 if not small else 70})
    if not small:
        cases.append(PLAIN | {"dtype": "bf16", "vocab": 50257, "rows": 3, "strides": "far"})
    for case in (SimpleNamespace(**each) for each in cases):
        inputs = call.draw(case)
        loss, gradient = call.exact(case, inputs)
        bound = 1e-6 * max(1, float(loss), float(inputs.logits.nan_to_num(0, 0, 0).abs().max()))
        for name in names:
            got = call.call(named.function_named(name), case, 0, device)
            require_near((name, case), got.loss.float(), loss, bound)
            require_near((name, case), got.gradient, gradient, bound * case.upstream / (case.rows - 2))


def compare(ours: Any, exact: Any, inputs: list[Tensor], device: str, slack: float) -> None:
    """The result and the gradient of each input."""
    results = []
    for function, where, dtype in ((ours, device, inputs[0].dtype), (exact, "cpu", torch.float64)):
        leaves = [each.to(where, dtype, copy=True).requires_grad_() for each in inputs]
        value = function(*leaves)
        results.append([value, *torch.autograd.grad(value.sum(), leaves)])
    for got, want in zip(*results, strict=True):
        require_near(f"{ours.__name__} in {inputs[0].dtype}", got, want.detach(), slack)


def small_losses(device: str, dtype: torch.dtype) -> None:
    labels = torch.randint(300, (70,)).masked_fill(torch.rand(70) < 0.3, -100)
    old, goal = torch.randn(2, 3, 5000).to(dtype) * 0.3
    response = torch.rand(3, 5000) < 0.7
    there = [each.to(device) for each in (old, goal, response)]
    ids = torch.tensor([[[5] * 300 + [6] * 100 + [0] * 100], [[5] * 300 + [7] * 200]], device=device)

    def linear(hidden: Tensor, weight: Tensor) -> Tensor:
        return ops.linear_cross_entropy(hidden, weight, labels.to(device), chunk_rows=16)

    def with_entropy(hidden: Tensor, weight: Tensor) -> Tensor:
        both = ops.linear_token_log_probs(hidden, weight, labels.to(device), temperature=2, entropy=True)
        return (both[0] + both[1]).mean()

    def exact_with_entropy(hidden: Tensor, weight: Tensor) -> Tensor:
        logs = (hidden @ weight.T / 2).log_softmax(1)
        return -(F.nll_loss(logs, labels, reduction="none") + (logs.exp() * logs).sum(1) * (labels != -100)).mean()

    def log_probs(logits: Tensor) -> Tensor:
        return ops.token_log_probs(logits, labels.to(device))

    def actor(current: Tensor) -> Tensor:
        return ops.ppo_actor_loss(current, *there, clip=0.25)

    def critic(current: Tensor) -> Tensor:
        return ops.ppo_critic_loss(current, *there, clip=100)

    def pairwise(chosen: Tensor, rejected: Tensor) -> Tensor:
        return ops.pairwise_reward_loss(ids[0], ids[1], chosen, rejected, pad_token=0).loss

    def exact_actor(current: Tensor) -> Tensor:
        ratio = (current - old).exp()
        return torch.maximum(-goal * ratio, -goal * ratio.clamp(0.75, 1.25))[response].mean()

    # Small multiples of 1/4 have exact products.
    head = [(torch.randint(-4, 5, (rows, 8)) / 4).to(dtype) for rows in (70, 300)]
    compare(linear, lambda h, w: F.cross_entropy(h @ w.T, labels), head, device, 1e-5 + EPSILON[dtype] / 8)
    compare(with_entropy, exact_with_entropy, head, device, 1e-5 + EPSILON[dtype] / 8)
    logits = [torch.randn(70, 300).to(dtype)]
    compare(log_probs, lambda z: -F.cross_entropy(z, labels, reduction="none"), logits, device, 1e-5)
    current = [(torch.randn(3, 5000) * 0.3).to(dtype)]
    compare(actor, exact_actor, current, device, 1e-7)
    compare(critic, lambda v: (v - goal).square()[response].mean() / 2, current, device, 1e-7)
    compare(
        pairwise, lambda c, r: -F.logsigmoid(c - r)[:, 300:].mean(), [*torch.randn(2, 1, 500).to(dtype)], device, 1e-6
    )


def lists_of_tensors(device: str, dtype: torch.dtype) -> None:
    values = torch.randn(140_000).to(dtype)
    sizes = [101] * 200 + [119_800]
    memory, sums = values.to(device, copy=True), torch.ones(140_000, device=device)
    non_finite, squares = ops.unscale_check_norm(memory.split(sizes), 0.25)
    torch.ops.isoloss.scale_accumulate(sums.split(sizes), memory.split(sizes), 2.0, True)
    require_near("unscale_check_norm", memory, values.double() / 4, 0)
    require_near("its norm", squares.float() + non_finite, memory.cpu().double().square().sum(), 0)
    require_near("scale_accumulate", sums, 1 + 2 * memory.cpu().double(), 1e-7)

    scale, steps = torch.full((), 8.0, device=device), torch.zeros((), dtype=torch.int32, device=device)
    memory[77_777] = torch.inf
    ops.update_scale(scale, steps, ops.unscale_check_norm([memory], 1.0).non_finite)
    require_near("update_scale", scale, torch.tensor(4.0), 0)

    sent = [sums, sums.view(200, -1).T[1:], sums > 1, values.to(device)[3::7]]
    if not all(map(torch.equal, sent, torch.ops.isoloss.unpack(torch.ops.isoloss.pack(sent, sums.device)))):
        raise SystemExit("unpack does not give back what was packed")


def in_a_graph() -> None:
    """Capture fails if an op waits for the device, or launches on another stream than the current one."""
    hidden, weight = (torch.randn(rows, 64, device="cuda", requires_grad=True) for rows in (40, 5003))
    labels = torch.randint(5003, (40,), device="cuda")

    def step() -> Tensor:
        loss = ops.cross_entropy(hidden @ weight.T, labels, normalizer=50) + ops.linear_cross_entropy(
            hidden, weight, labels
        )
        return ops.unscale_check_norm(torch.autograd.grad(loss, (hidden, weight)), 0.5).sum_of_squares

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    labels.copy_(labels.roll(1))
    graph.replay()
    require_near("a step in a CUDA graph", captured.float(), step().cpu(), 1e-4 * captured.item())

    count = torch.tensor(50)
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            ops.cross_entropy(hidden @ weight.T, labels, normalizer=count)
    except ValueError:
        return
    raise SystemExit("a normalizer on the CPU was frozen into a CUDA graph")


def sharded(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=0, world_size=1)
        cross_entropies(["vocab_parallel_cross_entropy"], device, small=True)
        dist.destroy_process_group()


def unsharded(device: str, small: bool) -> None:
    """It starts no NCCL, whose trouble would say nothing about the kernels."""
    cross_entropies(["cross_entropy", "cross_entropy_and_grad"], device, small)
    # The last GPU is not the current one, where there are several.
    last = f"cuda:{torch.cuda.device_count() - 1}" if device == "cuda" else device
    for dtype in EPSILON:
        small_losses(last, dtype)
        lists_of_tensors(last, dtype)


def main() -> None:
    device, check = sys.argv[1:]
    torch.manual_seed(0)
    if check == "graph":
        in_a_graph()
    elif check == "sharded":
        sharded(device)
    else:
        unsharded(device, small=check == "small")


if __name__ == "__main__":
    main()
