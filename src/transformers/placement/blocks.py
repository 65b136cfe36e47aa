"""The blocks of a model that should stay on one device, and what a device map does to them."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn


def ancestry(name: str) -> Iterator[str]:
    """`a.b`, then `a`, then the model itself."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def entry_for(name: str, device_map: Mapping[str, Any]) -> str | None:
    """The most specific entry that covers the module or weight `name`."""
    return next((entry for entry in ancestry(name) if entry in device_map), None)


def cut_blocks(model: nn.Module, device_map: Mapping[str, Any]) -> dict[str, nn.Module]:
    """The outermost modules of a `_no_split_modules` class whose weights `device_map` sends to several places."""
    classes = getattr(model, "_no_split_modules", None) or ()
    cut: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if name and type(module).__name__ in classes and entry_for(name, cut) is None:
            entries = {entry_for(weight, device_map) for weight, _ in module.named_parameters(prefix=name)}
            if len({device_map[entry] for entry in entries if entry is not None}) > 1:
                cut[name] = module
    return cut
