"""The built-in subjects. Each module has a `train(case)` that uses only the API that users get."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Adapter:
    module: str
    summary: str
    packages: tuple[str, ...] = ()  # besides torch
    # A user's subclass of a class named here may be given as the subject. It becomes the option that is named with it.
    subclasses: tuple[tuple[str, str], ...] = ()
    is_apart: bool = False  # it clashes with the other frameworks, and scripts/make-env has an environment for it


def _of_trl(module: str, trainer: str) -> Adapter:
    return Adapter(module, f"TRL {trainer}", ("trl", "transformers", "accelerate"), ((trainer, "trainer"),))


ADAPTERS = {
    "engine": Adapter("engine", "isoloss's own reference engine"),
    "ddp": Adapter("ddp", "PyTorch DistributedDataParallel"),
    "fsdp2": Adapter("fsdp2", "PyTorch fully_shard, also as HSDP"),
    "torch-tp": Adapter("torch_tp", "PyTorch tensor and sequence parallelism"),
    "hf-trainer": Adapter(
        "hf_trainer", "Hugging Face Trainer", ("transformers", "accelerate"), (("Trainer", "trainer"),)
    ),
    "trl-sft": _of_trl("trl_sft", "SFTTrainer"),
    "trl-dpo": _of_trl("trl_dpo", "DPOTrainer"),
    "trl-kto": _of_trl("trl_kto", "KTOTrainer"),
    "trl-reward": _of_trl("trl_reward", "RewardTrainer"),
    "trl-grpo": _of_trl("trl_grpo", "GRPOTrainer"),
    "trl-rloo": _of_trl("trl_rloo", "RLOOTrainer"),
    "deepspeed": Adapter("deepspeed_zero", "DeepSpeed, ZeRO stages 0 to 3", ("deepspeed",)),
    "accelerate": Adapter("accelerate_loop", "Hugging Face Accelerate", ("accelerate",)),
    "lightning": Adapter(
        "lightning_trainer", "Lightning Trainer", ("lightning", "pytorch_lightning"), (("LightningModule", "module"),)
    ),
    "hf-trainer-deepspeed": Adapter(
        "hf_trainer_deepspeed", "Hugging Face Trainer on DeepSpeed", ("transformers", "accelerate", "deepspeed")
    ),
    "torch-pipelining": Adapter("torch_pipelining", "PyTorch pipelining, with each of its schedules"),
    "deepspeed-pipeline": Adapter("deepspeed_pipeline", "DeepSpeed pipeline parallelism", ("deepspeed",)),
    "megatron": Adapter("megatron_core", "megatron-core's GPTModel", ("megatron",), is_apart=True),
    "torchtitan": Adapter("titan_trainer", "torchtitan's Trainer", ("torchtitan",), is_apart=True),
    "verl": Adapter("verl_fsdp", "verl's FSDP engine", ("verl", "transformers"), is_apart=True),
}
