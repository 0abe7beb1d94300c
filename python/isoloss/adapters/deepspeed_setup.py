"""Imports DeepSpeed so that it also runs on a CPU. Adapters take `deepspeed` from here."""

import os

# DeepSpeed picks its accelerator as it is imported. The worker hides the GPUs unless it is to use them.
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed

__all__ = ["FP16_NOTES", "deepspeed"]

# On a CPU the first engine would spend over a minute compiling this optional all-reduce. Gloo's serves instead.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# DeepSpeed refuses fp16 on a CPU that has no instructions for it, though PyTorch computes it there too.
FP16_NOTES: tuple[str, ...] = ()
if deepspeed.get_accelerator().device_name() == "cpu":
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    FP16_NOTES = ("DeepSpeed's is_fp16_supported is overridden, so that fp16 runs on any CPU",)
