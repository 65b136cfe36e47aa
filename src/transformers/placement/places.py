"""How devices are spelled: what a user may write, and the one name that each device has here."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import TypeAlias

import torch

from .suggestions import near_words


# One name for each device: the index of a GPU, or else "cpu", "disk" or torch's name, such as "mps".
Place: TypeAlias = int | str
# "disk", or a device in any form that torch takes.
Spelling: TypeAlias = int | str | torch.device

# What people call each kind of device.
KINDS = {"cpu": "cpu", "disk": "disk", "cuda": "cuda", "gpu": "cuda"}


def canonical(device: Spelling) -> Place:
    """The place that `device` stands for. A bare "cuda" is the current GPU."""
    kind, _, index = str(device).partition(":")
    if kind.isdecimal():
        return int(kind)
    if kind == "cuda" and index:
        return int(index)
    if kind == "cuda":
        return torch.cuda.current_device() if torch.cuda.is_available() else 0
    return kind if kind == "cpu" else str(device)


def in_order(places: Iterable[Place]) -> list[Place]:
    """GPUs by index, and then the others by name."""
    return sorted(places, key=lambda place: (isinstance(place, str), place))


def parse_device(device: object, source: str) -> Spelling:
    """Keeps a spelling that torch takes, and mends case, spaces and a quoted index. An error names `source`."""
    text = re.sub(r"\s", "", str(device)).lower()
    if re.fullmatch(r"cpu:\d+", text):
        return "cpu"  # accelerate would take it for an accelerator that no tensor is ever on
    if isinstance(device, torch.device):
        return device
    if isinstance(device, (Integral, str)) and text.isdecimal():
        return int(text)
    if isinstance(device, str):
        try:
            return text if text == "disk" else str(torch.device(text))
        except RuntimeError:
            pass

    if isinstance(device, str) and (meant := _device_near(text)):
        hint = f"Did you mean {meant!r}?"
    else:
        hint = "Write a GPU's index such as 0, torch's name such as 'cuda:0' or 'cpu', or 'disk'."
    raise ValueError(f"{source} has {device!r}, which is not a device. {hint}")


def present_device(device: Spelling, source: str) -> torch.device:
    """The device on which torch puts a tensor that is sent to `device`."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise absence_error(device, source) from error


def accelerators() -> list[str]:
    """Torch's names for those of this machine. It only counts them, and so leaves no context on any."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    return [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]


def absence_error(device: object, source: str) -> ValueError:
    """The error for a device that this machine lacks, with those that it has."""
    present = ", ".join([*accelerators(), "cpu"])
    return ValueError(f"{source} has the device {device!r}, but this machine has only {present}.")


def _device_near(text: str) -> str | None:
    """The device that a word such as "disc", or a word and an index such as "gpu1", was meant to be."""
    match = re.fullmatch(r"([a-z]+)[-:_.]?(\d*)", text)
    if match is None:
        return None
    word, index = match.groups()
    near = near_words(word, KINDS)
    if not near:
        return None
    kind = KINDS[near[0]]
    return f"cuda:{int(index)}" if kind == "cuda" and index else kind
