"""What GRPOTrainer and RLOOTrainer share: the case gives the completions and the rewards, and nothing is generated."""

import contextlib
import inspect
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from safetensors.torch import save_model

import isoloss
from isoloss.adapters import trl_policy
from isoloss.adapters.option_rules import SPLIT
from isoloss.adapters.trainer_options import Fields
from isoloss.adapters.trainer_run import run
from isoloss.adapters.trl_policy import Prompt, text_of

LONGEST = 16  # of a case's answers
FEATURES = (*trl_policy.FEATURES, "rollouts")
NOTE = "Completions and rewards come from the case, and keep its order: the trainer does not shuffle or sort them."


def fields(of_objective: str) -> Fields:
    return Fields(
        honoured="disable_dropout pad_to_multiple_of cast_lm_head_to_fp32 steps_per_generation",
        of_objective="beta epsilon* temperature num_generations max_completion_length reward_weights "
        f"mask_truncated_completions router_aux_loss_coef {of_objective}",
        overridden="generation_batch_size num_iterations",
        refused={
            "the completions come from the case, and nothing is generated": "top_[pk] min_p generation_kwargs "
            "repetition_penalty cache_implementation chat_template_kwargs *vllm* *transformers_* ds3_* max_tool_*"
        },
    )


def adjusted(declared: dict[str, Any]) -> dict[str, Any]:
    """Of all lengths of a rollout, only one micro-batch means the same under every split."""
    arguments, notes = declared["options"]["arguments"], (*declared["notes"], NOTE)
    if arguments.get("steps_per_generation") == 1:
        features = tuple(each for each in declared["features"] if each != "rollouts")
        lacks = declared["lacks"] | {"rollouts": "each micro-batch has a rollout of its own"}
        return declared | {"features": features, "lacks": lacks, "notes": notes}
    if arguments.pop("steps_per_generation", None) is not None:
        notes = (*notes, f"steps_per_generation is overridden: {SPLIT}, and only 1 is kept.")
    return declared | {"notes": notes}


class Rollouts:
    """A rollout is a step's prompts, rank after rank, since the trainer gives each rank a slice of it."""

    def __init__(self, case: isoloss.Case) -> None:
        arguments = case.options["arguments"]
        self.size: int = arguments.get("num_generations", 2)
        self.masks_truncated: bool = arguments.get("mask_truncated_completions", False)
        self.reward_count = len(arguments.get("reward_weights") or [1])
        prompts, rows, ranks = trl_policy.prompts_of(case), case.micro_batch_size, case.world_size
        prompts = prompts[: len(prompts) // case.updates_per_rollout]
        batches = [prompts[start : start + rows] for start in range(0, len(prompts), rows)]
        length = arguments.get("steps_per_generation", case.accumulation_steps) * ranks
        slices = [
            [prompt for batch in batches[start + rank : start + length : ranks] for prompt in batch]
            for start in range(0, len(batches), length)
            for rank in range(ranks)
        ]
        self.prompts = [prompt for each in slices for prompt in each]
        self.due = iter(slices[case.rank :: ranks])

    def answers_to(self, prompt: Prompt) -> list[list[int]]:
        """A group of more than two repeats them, with their tokens turned round. One counts as truncated."""
        pairs = ((prompt.answers[index % 2], index // 2) for index in range(self.size))
        answers = [answer[turn:] + answer[:turn] for answer, turn in pairs]
        return [each + [0] * (self.masks_truncated and index != 1) for index, each in enumerate(answers)]

    def rows(self) -> list[dict[str, Any]]:
        return [{"prompt": text_of(each.ids), "rewards": each.rewards} for each in self.prompts]

    def complete(self, prompt_ids: list[list[int]]) -> list[list[int]]:
        due = next(self.due, [])
        if prompt_ids != [each.ids for each in due for _ in range(self.size)]:
            raise isoloss.SetupError("the trainer's loader did not give this rank the case's prompts in order")
        return [answer for each in due for answer in self.answers_to(each)]

    def reward_functions(self) -> list[Callable[..., list[float]]]:
        def function(number: int) -> Callable[..., list[float]]:
            def reward(rewards: list[list[float]], **_: Any) -> list[float]:
                places = (index % self.size for index in range(len(rewards)))
                return [
                    pair[place % 2] ** (number + 1) + place // 2 / 3
                    for pair, place in zip(rewards, places, strict=True)
                ]

            return reward

        return [function(number) for number in range(self.reward_count)]


def built(
    case: isoloss.Case, base: Any, kind: Any, rollouts: Rollouts, settings: dict[str, Any], **keywords: Any
) -> Any:
    policy = trl_policy.policy_of(case)
    settings = settings | {
        "num_generations": rollouts.size,
        "per_device_train_batch_size": rollouts.size * case.micro_batch_size,
        "num_iterations": case.updates_per_rollout,
        "max_completion_length": LONGEST,
        "shuffle_dataset": False,
    }
    # These trainers take no reference policy, but load it from the policy's path.
    with tempfile.TemporaryDirectory() as folder:
        if case.options["peft"] is None:
            reference = trl_policy.reference_for(policy)
            reference.config.architectures = [type(reference).__name__]
            reference.config.to_json_file(f"{folder}/config.json")
            save_model(reference, f"{folder}/model.safetensors")
            policy.config._name_or_path = folder
        rewards = rollouts.reward_functions()
        return trl_policy.built(
            case, base, kind, rollouts.rows(), settings, model=policy, reward_funcs=rewards, **keywords
        )


@contextlib.contextmanager
def in_order(base: Any) -> Iterator[None]:
    """The trainer would deal a rank's completions out anew, which the diagnosis could not follow."""
    kept = dict.fromkeys(("shuffle_sequence_dict", "permute_sequence_dict"), lambda batch, *_: batch)
    with mock.patch.dict(vars(inspect.getmodule(base)), kept):
        yield


def run_rollouts(case: isoloss.Case, base: Any, build: Callable[[isoloss.Case], Any]) -> None:
    with in_order(base):
        run(case, build, expect=lambda *_: None)  # Rollouts.complete checks the order.
