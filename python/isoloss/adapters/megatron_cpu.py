"""Lets megatron-core start without a GPU. Nothing here touches arithmetic."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

NOTE = (
    "On a CPU, megatron-core's device `cuda` is mapped to the CPU, and its streams, its synchronize and its random "
    "tracker's fork do nothing. Its fused functions are not compiled."
)


def is_cuda(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.device and args[:1] == ("cuda",):
            return function("cpu")
        if function is torch.Tensor.to and args[1:] and is_cuda(args[1]):
            args = (args[0], "cpu", *args[2:])
        kwargs = kwargs or {}
        return function(*args, **(kwargs | {"device": "cpu"} if is_cuda(kwargs.get("device")) else kwargs))


def install() -> None:
    """Before megatron-core is imported."""
    torch._dynamo.config.disable = True
    cuda: Any = torch.cuda
    cuda.current_device, cuda.is_current_stream_capturing = lambda: 0, lambda: False
    cuda.Stream, cuda.current_stream, cuda.stream = torch.cpu.Stream, torch.cpu.current_stream, torch.cpu.stream
    cuda.synchronize = torch.cpu.synchronize
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    contextlib.ExitStack().enter_context(CudaIsCpu())
