"""A map that the planner wrote knows more than its entries, and `from_pretrained` reads that too."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from .blocks import entry_for
from .places import Place


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


class PlannedMap(dict):
    # Only a plan in a JSON file can ask for this.
    offload_pinned = False
    # Where the last states are, for a head that the plan does not know
    last_device: Place | None = None
    # The plan has room for passes of this many tokens of a prompt.
    prefill_chunk_size: int | None = None
    # The bytes that it has left on the main GPU for a cache of experts
    expert_cache: int | None = None


def unpacked(device_map: Any, offload_pinned: Any) -> tuple[Any, Any]:
    """`device_map` may also be the plan itself."""
    device_map = getattr(device_map, "device_map", device_map)
    return device_map, offload_pinned or getattr(device_map, "offload_pinned", False)


def with_chunk_of(planned: Mapping[str, Any], rewritten: dict[str, Any]) -> dict[str, Any]:
    """`rewritten`, which carries the chunk on if it was made from a plan that has one."""
    if not isinstance(planned, PlannedMap) or planned.prefill_chunk_size is None:
        return rewritten
    carrier = rewritten if isinstance(rewritten, PlannedMap) else PlannedMap(rewritten)
    carrier.prefill_chunk_size = planned.prefill_chunk_size
    return carrier


def adopt_chunk(model: "PreTrainedModel", device_map: PlannedMap | Mapping[str, Any] | str | None) -> None:
    """Makes `generate()` read prompts in the plan's chunks, unless the model's own are shorter."""
    if not isinstance(device_map, PlannedMap) or device_map.prefill_chunk_size is None or not model.can_generate():
        return
    config, chunk = model.generation_config, device_map.prefill_chunk_size
    if config.use_cache is not False:  # chunks need a cache
        config.prefill_chunk_size = min(chunk, config.prefill_chunk_size or chunk)


def for_any_head(model: nn.Module, device_map: Any) -> Any:
    """The plan is for the checkpoint's class, and the user may load it with another head, or with none."""
    if getattr(device_map, "last_device", None) is None:
        return device_map
    names = {*dict(model.named_modules(remove_duplicate=False)), *model.state_dict(), *dict(model.named_buffers())}
    prefix, entries = f"{model.base_model_prefix}.", {}
    for entry, device in device_map.items():
        spellings = (entry, prefix + entry, entry.removeprefix(prefix))
        if (name := next(filter(names.__contains__, spellings), None)) is not None:
            entries[name] = device
    homeless = [name for name, _ in model.named_parameters(remove_duplicate=False) if entry_for(name, entries) is None]
    # A stack of layers is no head: the plan is for another model, and the check of the map says so.
    if any(name.count(".") > 4 or ".layers." in name for name in homeless):
        return dict(device_map)
    return entries | {name.rpartition(".")[0] or name: device_map.last_device for name in homeless}
