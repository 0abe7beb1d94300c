"""A platform for verl that is the CPU. Nothing here touches arithmetic."""

import os
import types
from typing import Any

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA

NOTE = "On a CPU, verl is given a platform that maps its device to the CPU, and attention is SDPA."


class PlatformCpu(PlatformCUDA):
    device_name = "cpu"
    device_module = types.SimpleNamespace(
        empty_cache=lambda: None,
        memory_allocated=lambda: 0,
        memory_reserved=lambda: 0,
        mem_get_info=lambda: (0, 0),
        **vars(torch.cpu),
    )

    def current_device(self) -> Any:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"


def install() -> None:
    """Before verl's engines are imported, since they read the device's name then."""
    os.environ["VERL_ENGINE_DEVICE"] = "cuda"
    set_platform(PlatformCpu())
