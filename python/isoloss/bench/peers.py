"""The peers that run only on a GPU, and that torch does not bring."""

import importlib.util

# The module of each, and its name on PyPI.
GPU_PEERS = {"Liger": ("liger_kernel", "liger-kernel"), "QuACK": ("quack", "quack-kernels")}


def why_missing(peer: str) -> str:
    """Empty if it is installed."""
    module, package = GPU_PEERS[peer]
    return "" if importlib.util.find_spec(module) else f"not installed; `pip install {package}` adds it"
