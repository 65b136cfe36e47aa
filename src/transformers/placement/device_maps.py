"""Checks a device map before any weight loads, and rewrites it into one that the loader and accelerate can follow."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from ..utils.versions import require_version
from .blocks import entry_for
from .direct_copies import check_pairs, gpus_among
from .parsed_map import DeviceMap
from .places import Spelling, canonical, parse_device, present_device
from .planned_maps import for_any_head
from .true_maps import true_map


ACCELERATE = "accelerate>=1.16.0"


class RewrittenMap(dict):
    """The map to load with. The user finds `as_written` in `hf_device_map`, corrected where it is not true."""

    as_written: dict[str, Spelling]


def prepare_device_map(model: nn.Module, device_map: Mapping[str, Spelling]) -> Mapping[str, Spelling]:
    """The map to load `model` with, from the user's. Its devices are all on this machine."""
    require_version(ACCELERATE, "A device map needs it, to take its hooks off again: pip install -U accelerate")
    if not device_map:
        return device_map
    parsed = DeviceMap.parse(model, for_any_head(model, device_map))
    _require_devices(parsed)
    check_pairs(gpus_among(parsed.entries.values()))
    spellings = set(parsed.written.values())
    if len(spellings) == 1:
        return {"": spellings.pop()}
    prepared = RewrittenMap(parsed.entries)
    if len(set(prepared.values())) == 1:
        # As on stock, one device that is spelled in two ways gets the hooks, and so an `hf_device_map`.
        prepared.update({entry: _as_spelled(entry, parsed) for entry in prepared})
    prepared.as_written = dict(parsed.written)
    return prepared


@contextmanager
def dispatching(model: nn.Module, device_map: Mapping[str, Spelling]) -> Iterator[None]:
    """Keeps the rewriting from the user, in warnings and in `hf_device_map`."""
    with warnings.catch_warnings():
        # Accelerate takes an entry for a weight to be a misspelling. The real ones have been named by now.
        warnings.filterwarnings("ignore", "The following device_map keys do not match")
        yield
    if isinstance(device_map, RewrittenMap):
        vars(model)["hf_device_map"] = true_map(model, device_map.as_written, dispatched=device_map)


def checked_assistant_device(device: object, assistant_model: nn.Module | str | None) -> torch.device:
    """A pipeline's `assistant_device`, in which -1 is the CPU, as in its `device`."""
    if assistant_model is None or hasattr(assistant_model, "hf_device_map"):
        raise ValueError("`assistant_device` needs an `assistant_model` that has no device map of its own.")
    source = "`assistant_device`"
    return present_device("cpu" if device == -1 else parse_device(device, source), source)


def _as_spelled(entry: str, parsed: DeviceMap) -> Spelling:
    """The place of a parsed entry, in the spelling of the written entry that gave it that place."""
    place = parsed.entries[entry]
    spelling = parsed.written.get(entry_for(entry, parsed.written) or "", place)
    return spelling if canonical(spelling) == place else place


def _require_devices(parsed: DeviceMap) -> None:
    """Tries each device once. An error names one of the entries that have it."""
    entry_by_device = {device: entry for entry, device in parsed.written.items() if entry not in parsed.unknown}
    for device, entry in entry_by_device.items():
        if device != "disk":
            present_device(device, f"The device map entry {entry!r}")
