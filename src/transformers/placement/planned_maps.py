"""A map that the planner wrote knows more than its entries, and `from_pretrained` reads that too."""

from typing import Any

from torch import nn

from .blocks import entry_for
from .choices import Choices
from .places import Place


class PlannedMap(dict):
    choices = Choices()
    # Where the last states are, for a head that the plan does not know
    last_device: Place | None = None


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
