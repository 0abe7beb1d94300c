"""`train_batch` of verl's FSDP engine with its PPO loss, for each policy loss and aggregation of the release.

Each is compared with its own unsplit run. A prompt's two answers are two rows, with fixed advantages.
"""

import dataclasses
import functools
import inspect
import math
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import isoloss
from isoloss.adapters import shimmed, verl_cpu
from isoloss.adapters.option_rules import is_among, is_on_cpu, refusal

if is_on_cpu():
    verl_cpu.install()

from verl.trainer.config import CheckpointConfig
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.utils import tensordict_utils
from verl.workers.config import ActorConfig, FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig, PolicyLossConfig
from verl.workers.engine.fsdp import FSDPEngineWithLMHead
from verl.workers.utils.losses import ppo_loss

LONGEST = 16  # of a case's answers
LOSS_MODES = list(dict.fromkeys([PolicyLossConfig.loss_mode, *POLICY_LOSS_REGISTRY]))
AGGREGATIONS = list(dict.fromkeys(re.findall(r'"(\w+-[\w-]+)"', inspect.getsource(ActorConfig.__post_init__))))
OF_ACTOR = "loss_agg_mode loss_scale_factor clip_ratio* entropy_coeff tau_* use_kl_loss kl_loss_*"
OF_POLICY_LOSS = "loss_mode clip_cov_* kl_cov_ratio ppo_kl_coef dro_beta"
FOCUS = "*/equal-tokens-* */uneven-tokens-*"
FIXES = {
    "not-divided": "In verl, a policy loss does so by ending in agg_loss(..., **config.global_batch_info).",
    "mean-of-means": "In verl, seq-mean-token-sum-norm needs a loss_scale_factor.",
}


def answers_of(batch: dict[str, Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each answer's prompt, its own tokens and its advantage."""
    for index, rewards in enumerate(batch["rewards"]):
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        masks = {"input_ids": batch["labels"][index, 1:] != -100, "other_ids": batch["other_mask"][index]}
        for (name, mask), advantage in zip(masks.items(), advantages, strict=True):
            ids = batch[name][index]
            yield ids[: int(mask.nonzero().min()) + 1], ids[1:][mask.bool()], advantage


@torch.no_grad()
def row_of(policy: Any, prompt: Tensor, answer: Tensor, advantage: Tensor) -> dict[str, Tensor]:
    """The old and the reference policy are the initial one, with an error that depends on the token."""
    ids, ones = torch.cat((prompt, answer)), torch.ones_like(answer)
    log_probs = policy(ids[None]).logits[0, len(prompt) - 1 : -1].log_softmax(-1).gather(1, answer[:, None])[:, 0]
    return {
        "input_ids": ids,
        "position_ids": torch.arange(len(ids), device=ids.device),
        "prompts": prompt,
        "responses": answer,
        "response_mask": ones,
        "loss_mask": ones,
        "advantages": advantage * ones,
        "old_log_probs": log_probs + answer.sin() / 4,
        "ref_log_prob": log_probs + answer.cos() / 2,
    }


def batch_of(rows: list[dict[str, Tensor]], is_padded: bool) -> dict[str, Tensor]:
    """verl's trainers give the engine nested inputs. One pads the rest, with the prompts on the left."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    batch = {name: torch.nested.as_nested_tensor(values, layout=torch.jagged) for name, values in columns.items()}
    if not is_padded:
        return batch
    for name in columns.keys() - {"input_ids", "position_ids", "prompts"}:
        batch[name] = torch.nested.to_padded_tensor(batch[name], 0, (len(rows), LONGEST))
    batch["prompts"] = pad_sequence(columns["prompts"], batch_first=True, padding_side="left")
    is_prompt = pad_sequence(list(map(torch.ones_like, columns["prompts"])), batch_first=True, padding_side="left")
    return batch | {"attention_mask": torch.cat((is_prompt, batch["response_mask"]), 1)}


def engine_for(case: isoloss.Case, policy: Any, folder: str, is_padded: bool) -> Any:
    policy.config.architectures = [type(policy).__name__]
    policy.config.to_json_file(f"{folder}/config.json")
    save_model(policy, f"{folder}/model.safetensors")
    engine = FSDPEngineWithLMHead(
        HFModelConfig(
            path=folder,
            load_tokenizer=False,
            use_remove_padding=not is_padded,
            override_config={"attn_implementation": "sdpa"},
        ),
        FSDPEngineConfig(strategy="fsdp2", mixed_precision={"param_dtype": "fp32"}, use_torch_compile=False),
        FSDPOptimizerConfig(
            optimizer="SGD",
            lr=case.lr,
            weight_decay=0.0,
            clip_grad=case.max_grad_norm or math.inf,
            override_optimizer_config={"momentum": case.momentum},
        ),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def actor_for(options: dict[str, Any]) -> Any:
    of_loss = {name: value for name, value in options.items() if is_among(name, OF_POLICY_LOSS)}
    return ActorConfig(
        strategy="fsdp2",
        rollout_n=2,
        ppo_micro_batch_size_per_gpu=1,
        policy_loss=PolicyLossConfig(**{"dro_beta": 0.1} | of_loss),  # which has no default
        **{name: value for name, value in options.items() if name not in of_loss},
    )


@shimmed.running("verl")
def train(case: isoloss.Case) -> None:
    policy, actor, is_padded = case.model(), actor_for(case.options), case.variant.endswith("padded")
    with tempfile.TemporaryDirectory() as folder:
        engine = engine_for(case, policy, folder, is_padded)
    for window in case.windows():
        rows = [row_of(policy, *answer) for batch in window for answer in answers_of(batch)]
        settings = {
            "global_batch_size": len(rows) * case.world_size,
            "micro_batch_size_per_gpu": len(rows) // len(window),
            "use_dynamic_bsz": False,
            "use_remove_padding": not is_padded,
            "calculate_entropy": actor.entropy_coeff != 0,
            "temperature": 1.0,
        }
        with engine.train_mode():
            data = tensordict_utils.get_tensordict(batch_of(rows, is_padded), settings)
            output = engine.train_batch(data, functools.partial(ppo_loss, actor))
        # As verl's worker logs it.
        loss = torch.tensor(sum(output["loss"]) / case.world_size, device=case.device)
        dist.all_reduce(loss)
        case.report(loss, dict(engine.module.named_parameters()))


def configure(is_first: bool, given: dict[str, Any], options: dict[str, Any]) -> dict[str, Any] | None:
    """A variant that sets an option gives way to the user's own value of it."""
    fields = {each.name for kind in (ActorConfig, PolicyLossConfig) for each in dataclasses.fields(kind)}
    for name in options:
        if name not in fields:
            raise isoloss.UsageError(f"--option {name}: neither ActorConfig nor PolicyLossConfig has this field")
        if not is_among(name, f"{OF_ACTOR} {OF_POLICY_LOSS}"):
            raise refusal(name, "only the settings of the actor's loss reach this subject")
    for name, known in (("loss_mode", LOSS_MODES), ("loss_agg_mode", AGGREGATIONS)):
        if options.get(name, known[0]) not in known:
            raise isoloss.UsageError(f"--option {name}: verl has no {options[name]!r}; give one of {', '.join(known)}")
    if given and options.keys() & {"loss_mode", "loss_agg_mode"}:
        return None
    return {"options": given | options} | ({} if is_first else {"focus": FOCUS})


VARIANTS: dict[str, dict[str, str]] = {"": {}, "padded": {}}
VARIANTS |= {mode: {"loss_mode": mode} for mode in LOSS_MODES[1:]}
for aggregation in AGGREGATIONS[1:]:
    VARIANTS |= {name: {"loss_agg_mode": aggregation} for name in (aggregation, f"{aggregation}-padded")}
for variant, given in reversed(VARIANTS.items()):
    isoloss.subject(
        variant=variant,
        objective="own",
        model="hf",
        losses="grpo-token",
        features="clipping momentum",
        uniform_rows=True,
        short_windows=False,
        cases=2 if variant == "" else 1,
        fixes=FIXES,
        notes=(verl_cpu.NOTE,) if is_on_cpu() else (),
        configure=functools.partial(configure, variant == "", given),
    )(train)
