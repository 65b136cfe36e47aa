"""Entries of a device map such as `model.layers.*.mlp.experts`."""

import re
from collections.abc import Mapping
from fnmatch import translate
from typing import TypeVar

from torch import nn

from .blocks import entry_for
from .places import Spelling, canonical, parse_device


Written = TypeVar("Written")


def expanded(model: nn.Module, device_map: Written) -> Written | dict[str, Spelling]:
    """Any `device_map` argument. If it has patterns, they are spelled out."""
    if isinstance(device_map, Mapping) and any(map(is_pattern, device_map)):
        return spelled_out(model, device_map)
    return device_map


def spelled_out(model: nn.Module, written: Mapping[str, object]) -> dict[str, Spelling]:
    """
    The map with devices that torch takes, and with the names that each pattern matches in its place.

    A pattern that matches nothing stays, as a wrong name does.
    """
    names = names_in(model) if any(map(is_pattern, written)) else []
    entries: dict[str, Spelling] = {}
    first_patterns: dict[str, str] = {}
    for entry, value in written.items():
        if not isinstance(entry, str):
            raise ValueError(
                f"The device map has the key {entry!r}, which is not a name. A key is the name of a module or a "
                "weight, a pattern of such names, or '' for the whole model."
            )
        device = parse_device(value, f"The device map entry {entry!r}")
        matches = outermost_matches(entry, names) if is_pattern(entry) else []
        if not matches:
            entries[entry] = device
        for name in matches:
            if name in written:  # an exact name wins
                continue
            if name not in entries:
                entries[name] = device
                first_patterns[name] = entry
            elif canonical(entries[name]) != canonical(device):
                raise ValueError(
                    f"The device map's patterns {first_patterns[name]!r} and {entry!r} disagree on {name!r}: "
                    f"{entries[name]!r} and {device!r}. Narrow one, or add an entry with that exact name."
                )
    return entries


def names_in(model: nn.Module) -> list[str]:
    """All that an entry may name: modules, parameters and buffers."""
    named = (model.named_modules, model.named_parameters, model.named_buffers)
    return [name for each in named for name, _ in each(remove_duplicate=False)]


def is_pattern(entry: object) -> bool:
    return isinstance(entry, str) and any(sign in entry for sign in "*?[")


def outermost_matches(pattern: str, names: list[str]) -> list[str]:
    """`layers.*` names the layers and not their parts, or no other entry could place one of those."""
    matches: dict[str, None] = {}
    for name in filter(re.compile(translate(pattern)).match, names):
        if entry_for(name, matches) is None:
            matches[name] = None
    return list(matches)
