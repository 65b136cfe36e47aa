"""Checks a device map before any weight loads, and rewrites it into one that the loader and accelerate can follow."""

import difflib
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from numbers import Integral
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ..utils import logging
from ..utils.versions import require_version
from .blocks import ancestry, entry_for, tied_groups
from .patterns import expanded, is_pattern, names_in
from .planned_maps import for_any_head
from .true_maps import true_map


logger = logging.get_logger(__name__)

ACCELERATE = "accelerate>=1.16.0"


class RewrittenMap(dict):
    """The map to load with. The user finds `as_written` in `hf_device_map`, corrected where it is not true."""

    as_written: dict[str, Any]


def prepare_device_map(model: nn.Module, device_map: Mapping[str, Any]) -> Mapping[str, Any]:
    require_version(ACCELERATE, "A device map needs it, to take its hooks off again: pip install -U accelerate")
    if not device_map:
        return device_map
    written = parsed(model, for_any_head(model, device_map))
    if "disk" in written.values():  # safetensors then reads to the main device, and knows fewer spellings
        written = {e: d if isinstance(d, int) else str(d) for e, d in written.items()}
    if list(written) == [""]:
        require_devices(written)
        return written

    entries, unknown = checked_entries(model, written)
    require_devices(entries)
    if len(set(written.values())) == 1:
        return {"": next(iter(written.values()))}
    prepared = RewrittenMap(_flattened(model, "", entries))
    prepared.as_written = written
    if len(set(prepared.values())) == 1:
        # On stock, an unknown entry with a second device is enough to get the hooks, which move the inputs.
        prepared.update({entry: written[entry] for entry in unknown if not is_pattern(entry)})
    return prepared


def parsed(model: nn.Module, device_map: Mapping[str, Any]) -> dict[str, Any]:
    """With devices that torch takes, and names in place of patterns."""
    devices = {entry: parse_device(device, f"The device map entry {entry!r}") for entry, device in device_map.items()}
    return expanded(model, devices)


@contextmanager
def dispatching(model: nn.Module, device_map: Mapping[str, Any]) -> Iterator[None]:
    """Keeps the rewriting from the user, in warnings and in `hf_device_map`."""
    with warnings.catch_warnings():
        # Accelerate takes an entry for a weight to be a misspelling. The real ones have been named by now.
        warnings.filterwarnings("ignore", "The following device_map keys do not match")
        yield
    if isinstance(device_map, RewrittenMap):
        vars(model)["hf_device_map"] = true_map(model, device_map.as_written, dispatched=device_map)


def parse_device(device: Any, source: str) -> Any:
    """Keeps a spelling that torch takes, and mends case, spaces and a quoted index."""
    if re.fullmatch(r"cpu:\d+", re.sub(r"\s", "", str(device)).lower()):
        return "cpu"  # accelerate would take it for an accelerator that no tensor is ever on
    if isinstance(device, torch.device):
        return device
    if isinstance(device, Integral) and not isinstance(device, bool) and int(device) >= 0:
        return int(device)
    text = re.sub(r"\s", "", str(device)).lower()
    if isinstance(device, str):
        if text.isdecimal():
            return int(text)
        try:
            return text if text == "disk" else str(torch.device(text))
        except RuntimeError:
            pass
    index = re.search(r"(?<![-\d])\d+", text)
    nearest = f"cuda:{index[0]}" if index else _nearest(text, ["cpu", "disk", "cuda"])
    raise ValueError(f"{source} has {device!r}, which is not a device. Did you mean {nearest!r}?")


def checked_assistant_device(device: Any, assistant_model: Any) -> torch.device:
    """A pipeline's `assistant_device`, in which -1 is the CPU, as in its `device`."""
    if assistant_model is None or hasattr(assistant_model, "hf_device_map"):
        raise ValueError("`assistant_device` needs an `assistant_model` that has no device map of its own.")
    return _present_device("cpu" if device == -1 else parse_device(device, "`assistant_device`"), "`assistant_device`")


def require_devices(device_map: Mapping[str, Any]) -> None:
    for device, entry in {device: entry for entry, device in device_map.items() if device != "disk"}.items():
        _present_device(device, f"The device map entry {entry!r}")


def _present_device(device: Any, source: str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        count = torch.accelerator.device_count()
        present = (
            f"{count} accelerators. Did you mean {count - 1}?" if count else "no accelerator. Did you mean 'cpu'?"
        )
        raise ValueError(f"{source} has the device {device!r}, but this machine has {present}") from error


def checked_entries(model: nn.Module, device_map: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The entries that name a part of `model`, with those added or moved that its weights need; and the others."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    buffers = dict(model.named_buffers(remove_duplicate=False))
    names = names_in(model)
    known = set(names)
    entries = {entry: device for entry, device in device_map.items() if entry in known}
    unknown = [entry for entry in device_map if entry not in known]

    _place_tied_weights(model, entries)
    exempt = tuple(getattr(model, "_no_placement_params", None) or ())
    homeless = [name for name in parameters if entry_for(name, entries) is None and not name.endswith(exempt)]
    if homeless:
        covered = {ancestor for entry in entries for ancestor in ancestry(entry)} | {""}
        gaps = dict.fromkeys([part for part in ancestry(name) if part not in covered][-1] for name in homeless)
        hint = _misspellings(unknown, names) if unknown else 'Add them, or a default such as `"": 0`.'
        raise ValueError(f"The device map gives no place to {_listed(map(repr, gaps))}. {hint}")
    if unknown:
        logger.warning(f"Some entries of the device map are ignored. {_misspellings(unknown, names)}")

    # A parametrized weight, such as a normalized one, is computed from its parts while the model still loads.
    for name, module in model.named_modules():
        if is_parametrized(module) and (inner := [entry for entry in entries if entry.startswith(f"{name}.")]):
            entries[name] = [entries.pop(entry) for entry in inner][0]
    # Nobody thinks of buffers, not even "auto". A saved one goes with the weights nearest to it.
    for name in buffers.keys() & model.state_dict().keys():
        if entry_for(name, entries) is None:
            siblings = (entry for parent in ancestry(name) for entry in entries if parent in ancestry(entry))
            entries[name] = entries[next(siblings)]
    return entries, unknown


def _place_tied_weights(model: nn.Module, entries: dict[str, Any]) -> None:
    """Tied weights are one tensor. A side that has no place, or is on disk alone, joins a side that is in memory."""
    for group in tied_groups(model):
        places = {name: entries[entry] for name in group if (entry := entry_for(name, entries)) is not None}
        if places:
            home = min(places.values(), key=lambda device: (device == "disk", device == "cpu"))
            for name in group:
                if name not in places or (places[name] == "disk" and home != "disk"):
                    owner = name.rpartition(".")[0]
                    is_leaf = next(model.get_submodule(owner).children(), None) is None
                    entries[owner if is_leaf and name not in entries else name] = home


def _flattened(module: Any, name: str, entries: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """No entry inside another: accelerate would first move all of the outer one to its device."""
    prefix = f"{name}." if name else ""
    if not any(entry != name and entry.startswith(prefix) for entry in entries):
        if (entry := entry_for(name, entries)) is not None:
            # Only a module's hook can fetch a weight from disk.
            yield name, "cpu" if isinstance(module, torch.Tensor) and entries[entry] == "disk" else entries[entry]
        return
    for part_name, part in (module._parameters | module._buffers | module._modules).items():
        if part is not None:
            yield from _flattened(part, prefix + part_name, entries)


def _misspellings(entries: list[str], names: list[str]) -> str:
    return _listed(
        (f"{entry!r} is not in the model: did you mean {_nearest(str(entry), names)!r}?" for entry in entries), " "
    )


def _nearest(text: str, options: list[str]) -> str:
    return difflib.get_close_matches(text, options, n=1, cutoff=0)[0]


def _listed(items: Iterable[str], separator: str = ", ", most: int = 5) -> str:
    shown = list(islice(items, most + 1))
    return separator.join(shown[:most] + ["(and more)"] * (len(shown) > most))
