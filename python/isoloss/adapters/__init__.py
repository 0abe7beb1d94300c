"""The built-in subjects. Each module has a `train(case)` that uses only the API that users get."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Adapter:
    module: str
    summary: str
    packages: tuple[str, ...] = ()  # besides torch
    # A user's subclass of a class named here may be given as the subject. It becomes the option that is named with it.
    subclasses: tuple[tuple[str, str], ...] = ()


ADAPTERS = {
    "engine": Adapter("engine", "isoloss's own reference engine"),
    "ddp": Adapter("ddp", "PyTorch DistributedDataParallel"),
    "hf-trainer": Adapter("hf_trainer", "Hugging Face Trainer", ("transformers", "accelerate")),
    "torch-pipelining": Adapter("torch_pipelining", "PyTorch pipelining, manual and traced"),
    "deepspeed-pipeline": Adapter("deepspeed_pipeline", "DeepSpeed pipeline parallelism", ("deepspeed",)),
}
