"""A loss function as the worker's subject."""

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from isoloss import files, weights
from isoloss.errors import Unsupported, UsageError
from isoloss.losses import call, named

# The end of a repro script. It follows the source of call.py.
_MAIN = """

def run_rank(rank, folder):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=CASE.shards)
    faulthandler.dump_traceback_later(120, exit=True)  # A rank that hangs prints its stack and ends.
    result = call(loss_function(), CASE, rank, DEVICE)
    torch.save((result.loss, result.gradient, result.changed), f"{folder}/{rank}")
    dist.barrier()


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(run_rank, (folder,), CASE.shards)
        except Exception as error:
            print(f"expected every rank to finish, observed: {error}")
            return 1
        losses, gradients, changes = zip(*(torch.load(f"{folder}/{rank}") for rank in range(CASE.shards)))
    loss, gradient = exact(CASE, draw(CASE))
    if QUANTITY == "inputs":
        print(f"expected no change of the inputs, observed: {' '.join(changes).strip() or 'none'}")
        return int(any(changes))
    if QUANTITY == "call" or losses[0].shape != loss.shape:
        print(f"loss: expected {loss.tolist()}, observed {losses[0].tolist()}")
        return int(losses[0].shape != loss.shape)
    expected = (loss if QUANTITY == "loss" else gradient).flatten()[INDEX].item()
    observed = [each.flatten()[INDEX].item() for each in (losses if QUANTITY == "loss" else [torch.cat(gradients, 1)])]
    print(f"{QUANTITY}: expected {expected}, observed {', '.join(map(str, observed))}")
    return int(not all(abs(each - expected) <= TOLERANCE for each in observed))


if __name__ == "__main__":
    sys.exit(main())
"""


def find(name: str) -> Callable[..., Any]:
    if ":" not in name:
        if name not in named.NAMES:
            raise UsageError(f"unknown loss '{name}'; give FILE.py:FUNCTION or one of {', '.join(named.NAMES)}")
        return named.function_named(name)
    function: Callable[..., Any] = files.load(name)
    try:
        signature = inspect.signature(function)
        signature.bind("logits", "labels", **({"group": None} if "group" in signature.parameters else {}))
    except TypeError:
        raise UsageError(f"'{name}' must be callable as f(logits, labels), with defaults for the rest") from None
    return function


def description(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    return {"keywords": list(inspect.signature(function).parameters)[2:], "is_ours": name in named.OURS}


def run(function: Callable[..., Any], request: dict[str, Any], rank: int, device: str) -> list[dict[str, Any]]:
    """The one step of the reply. Rank 0 adds the inputs."""
    case = SimpleNamespace(**request["case"])
    if case.strides == "far":
        try:
            call.laid_out(torch.zeros(3, 1, dtype=call.DTYPES[case.dtype], device=device), "far")
        except RuntimeError:
            raise Unsupported("there is no room for a tensor of 2^31 elements") from None
    try:
        result = call.call(function, case, rank, device)
    except NotImplementedError as error:
        raise Unsupported(str(error).partition("\n")[0] or "the function raised NotImplementedError") from None
    tensors = {"gradient": result.gradient}
    if rank == 0:
        tensors |= {name: getattr(result.inputs, name) for name in ("logits", "labels", "upstream", "weight")}
    return [
        {
            "loss": None,
            "weights": {name: weights.encode(tensor) for name, tensor in tensors.items()},
            "values": {"loss": [each if math.isfinite(each) else str(each) for each in result.loss.tolist()]},
            "texts": {"changed": result.changed},
        }
    ]


def script(name: str, device: str, request: dict[str, Any]) -> str:
    file, _, member = name.rpartition(":")
    if file:
        found = f"    sys.path.insert(0, os.path.dirname({file!r}))\n    return runpy.run_path({file!r})[{member!r}]\n"
    else:
        found = f"    from isoloss.losses.named import function_named\n\n    return function_named({name!r})\n"
    failure = request["failure"]
    imports, _, body = inspect.getsource(call).partition("\n\n")[2].partition("DTYPES =")
    return (
        f"import faulthandler\nimport os\nimport runpy\nimport sys\nimport tempfile\n{imports}"
        f"CASE = SimpleNamespace(**{request['case']!r})\n"
        f"QUANTITY, INDEX, TOLERANCE = {failure['quantity']!r}, {failure['index']}, {failure['tolerance']:.3g}\n"
        f"DEVICE = {device!r}\n\n\ndef loss_function():\n{found}\n\nDTYPES ={body}{_MAIN}"
    )
