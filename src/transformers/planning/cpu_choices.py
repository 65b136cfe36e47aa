"""Gives a planned model that computes on the CPU the faster kernel, and packed weights where the RAM allows."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ..placement import cpu_linear, cpu_packs
from ..placement.choices import CPU_KERNEL, PACKED_WEIGHTS, Choices
from ..placement.offload.disk import is_on_disk
from ..placement.ram import bytes_in_files, usable_ram
from ..placement.refusals import NO_CURE_NEEDED, No
from ..placement.sizes import format_size
from .checks import against_cpu_kernel


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


def with_cpu_kernel(model: "PreTrainedModel", choices: Choices) -> Choices:
    """For a model whose weights are in place. It packs them."""
    if no := _against_the_kernel(model):
        return replace(choices, cpu_kernel=False, left_off=choices.left_off | {CPU_KERNEL: no, PACKED_WEIGHTS: no})
    if no := _against_packing(model, choices):
        return replace(choices, cpu_kernel=True, left_off=choices.left_off | {PACKED_WEIGHTS: no})
    cpu_packs.pack(model, cpu_linear.suitable_weights(model))
    return replace(choices, cpu_kernel=True)


def _against_the_kernel(model: "PreTrainedModel") -> No | None:
    if reason := cpu_linear.obstacle_in_model(model):
        return No(reason, NO_CURE_NEEDED)
    return against_cpu_kernel()


def _against_packing(model: "PreTrainedModel", choices: Choices) -> No | None:
    if not model.can_generate():
        return No("only `generate()` uses them", NO_CURE_NEEDED)
    weights = cpu_linear.suitable_weights(model)
    need = sum(weight.nbytes for weight in weights)
    # The system counts weights that it maps from the checkpoint as free, and would drop them to make room.
    room = usable_ram() - bytes_in_files(weights) - choices.room.get("cpu", 0)
    room = min(room, choices.spare.get("cpu", room))
    if need > room or any(map(is_on_disk, weights)):
        reason = f"they take {format_size(need)} of RAM, and {format_size(max(room, 0))} are spare"
        return No(reason, 'Free some, or give "cpu" more in `max_memory`')
    return None
