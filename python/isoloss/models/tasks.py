"""What a Hugging Face model predicts, and from what, if it is no language model."""

import dataclasses
import re
from typing import Any

from isoloss.errors import Unsupported
from isoloss.models.building import is_hugging_face
from isoloss.models.inputs import Inputs, Task

_TASKS: dict[str, Task] = {
    r"For(Sequence|Image|Audio)Classification": "class",
    r"ForTokenClassification": "token-classes",
    r"ForQuestionAnswering": "span",
}
_IMAGE_SIZE = 64
_SOUND_LENGTH = 1600  # A tenth of a second, of which wav2vec 2.0 makes four frames.
_FRAMES = 16


def task_of(model: Any) -> Task:
    """transformers tells a model's task only in the name of its class."""
    names = " ".join(each.__name__ for each in type(model).__mro__) if is_hugging_face(model) else ""
    task: Task = next((task for pattern, task in _TASKS.items() if re.search(pattern, names)), "tokens")
    if task != "class":
        return task
    problem = getattr(model.config, "problem_type", None)
    if problem == "regression" or (problem is None and model.config.num_labels == 1):
        return "scores"
    return "tags" if problem == "multi_label_classification" else "class"


def input_name(model: Any) -> str:
    name = getattr(model, "main_input_name", "input_ids") if task_of(model) != "tokens" else "input_ids"
    return name if isinstance(name, str) else name[0]


def _shape(name: str, config: Any) -> list[int]:
    if name == "pixel_values":
        config = getattr(config, "vision_config", None) or config
        size = getattr(config, "image_size", None) or _IMAGE_SIZE
        return [getattr(config, "num_channels", 3), *([size, size] if isinstance(size, int) else size)]
    if name == "input_values":
        return [config.max_length, config.num_mel_bins] if hasattr(config, "num_mel_bins") else [_SOUND_LENGTH]
    if name == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return [config.num_mel_bins, 2 * config.max_source_positions]
    if name == "input_features" and hasattr(config, "feature_projection_input_dim"):
        return [_FRAMES, config.feature_projection_input_dim]
    raise Unsupported(f"the shape of its input {name} is unknown")


def inputs_for(model: Any, tokens: Inputs) -> Inputs:
    """`tokens` is what would suit a language model of the same vocabulary."""
    name, config = input_name(model), model.config
    is_pooled_at_end = getattr(config, "is_encoder_decoder", False) and task_of(model) not in ("span", "token-classes")
    end = getattr(config, "eos_token_id", None) if is_pooled_at_end else None
    return dataclasses.replace(
        tokens,
        shifts=False,
        decoder=None,
        task=task_of(model),
        classes=config.num_labels,
        name=name,
        shape=[] if name == "input_ids" else _shape(name, config),
        end=end if isinstance(end, int) else None,
    )
