"""What a plan chose beside its map. A model keeps that until it is moved, and never saves it."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .places import Place
from .refusals import No


ATTRIBUTE = "_planned_choices"
# The names of the fast paths that a plan decides on
PINNING = "pinning"
EXPERT_CACHING = "cache of experts"
REPLAY = "replay"
CPU_KERNEL = "CPU kernel"
PACKED_WEIGHTS = "packed weights"


@dataclass(frozen=True)
class Choices:
    offload_pinned: bool = False
    # The bytes that the map leaves on the main GPU for a cache of experts
    expert_cache: int | None = None
    use_cuda_graph: bool = False
    # The plan has room for passes of this many tokens of a prompt.
    prefill_chunk_size: int | None = None
    cpu_kernel: bool = False
    # The calls that it has room for
    batch_size: int | None = None
    max_length: int | None = None
    draft_device: Place | None = None
    # On each device: the bytes that a call takes beside the weights, and those that are left after that
    room: dict[Place, int] = field(default_factory=dict)
    spare: dict[Place, int] = field(default_factory=dict)
    # By the name of a fast path
    left_off: dict[str, No] = field(default_factory=dict)


_planned_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def choices_of(model: Any) -> Choices | None:
    return vars(model).get(ATTRIBUTE)


def adopt(model: nn.Module, choices: Choices) -> None:
    vars(model)[ATTRIBUTE] = choices
    _planned_models.add(model)


def forget(model: nn.Module) -> None:
    """For `model`, and for a model inside it."""
    for module in model.modules():
        vars(module).pop(ATTRIBUTE, None)


def planned_models() -> dict[nn.Module, Choices]:
    """Those that live in this process."""
    return {model: choices for model in list(_planned_models) if (choices := choices_of(model))}


def prefill_chunk_of(model: Any) -> int | None:
    """The model's own setting, else its plan's."""
    planned = choices_of(model) or Choices()
    return model.generation_config.prefill_chunk_size or planned.prefill_chunk_size


def draft_device_of(model: Any) -> Any:
    """Where the model's plan has room for a draft, else beside the model."""
    choices = choices_of(model)
    return model.device if choices is None or choices.draft_device is None else choices.draft_device
