"""
Saves over an earlier checkpoint without harming it: write first, then replace.

`save_pretrained` writes into a staging folder inside its destination, which is therefore on the same file system.
When all is written, the old files are renamed out of the destination and the new ones into it. No old file is opened
for writing, so a model that maps it keeps its values, and so does the target of a symbolic link.

    destination/_saving-<id>/new/    the files of this save, until they are moved in
    destination/_saving-<id>/old/    the files that they replace, until the last new one is in
"""

import functools
import inspect
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec

from ..utils import logging
from . import formats


logger = logging.get_logger(__name__)

Arguments = ParamSpec("Arguments")
Folder = str | os.PathLike[str]

# `Trainer` uploads nothing whose name starts with an underscore.
STAGING_PREFIX = "_saving-"
MODEL_CARD = "README.md"
SHARD_SUFFIX = r"-\d{5}-of-\d{5}\.safetensors"


@dataclass(frozen=True)
class WeightFiles:
    """The names that one set of weights can have, however it is sharded."""

    # A load starts from one of these: the single file, or the index of the shards.
    entry_points: tuple[str, ...]
    shard_pattern: str

    def __contains__(self, name: str) -> bool:
        return name in self.entry_points or re.fullmatch(self.shard_pattern, name) is not None


ADAPTER_FILES = WeightFiles(("adapter_model.safetensors",), f"adapter_model{SHARD_SUFFIX}")


def model_files(variant: str | None) -> WeightFiles:
    """The names of a whole model's weights. Those of other variants are not among them."""
    if variant is None:
        # One `shard-` file makes a load take the folder for a distributed checkpoint.
        shard_pattern = rf"(shard-\d{{5}}-)?model{SHARD_SUFFIX}"
        return WeightFiles(("model.safetensors", "model.safetensors.index.json"), shard_pattern)
    entry_points = (f"model.{variant}.safetensors", f"model.safetensors.index.{variant}.json")
    return WeightFiles(entry_points, re.escape(f"model.{variant}") + SHARD_SUFFIX)


class Staging:
    """One save into a destination that already holds files."""

    def __init__(self, destination: Path, weight_files: WeightFiles, writes_model_card: bool) -> None:
        self.destination = destination
        self.weight_files = weight_files
        self.writes_model_card = writes_model_card
        self.root = destination / f"{STAGING_PREFIX}{uuid.uuid4().hex}"
        self.new = self.root / "new"
        self.old = self.root / "old"
        self.is_half_swapped = False

    def create(self) -> None:
        """Makes the staging folder."""
        self.new.mkdir(parents=True)
        card = self.destination / MODEL_CARD
        if self.writes_model_card and card.is_symlink() and card.exists():
            # A push writes the card in place after the swap, so a copy takes the place of the link.
            shutil.copyfile(card, self.new / MODEL_CARD)

    def swap(self) -> None:
        """Puts the new files in the place of the old ones. After an error, the old ones are back."""
        with _locked(self.destination):
            incoming = self._entry_points_last(_files_under(self.new))
            outgoing = self._entry_points_last(self._replaced_by(incoming))
            for name in incoming:
                _keep_permissions(self.destination / name, self.new / name)
            try:
                self.is_half_swapped = True
                _move(outgoing[::-1], self.destination, self.old)
                _move(incoming, self.new, self.destination)
                self.is_half_swapped = False
            except BaseException:
                self._swap_back(incoming, outgoing)
                raise

    def remove(self) -> None:
        """Removes the staging folder, unless the earlier checkpoint needs the files in it."""
        if self.is_half_swapped:
            logger.error(
                f"The save failed, and the earlier checkpoint could not be put back. To restore it, move the files "
                f"in {self.old} to {self.destination}."
            )
        else:
            shutil.rmtree(self.root, ignore_errors=True)

    def _swap_back(self, incoming: list[str], outgoing: list[str]) -> None:
        """Undoes a swap. The folders tell how far it got, since an interrupt can come just after a rename."""
        moved_in = [name for name in incoming if not os.path.lexists(self.new / name)]
        moved_out = [name for name in outgoing if os.path.lexists(self.old / name)]
        _move(moved_in[::-1], self.destination, self.new)
        _move(moved_out, self.old, self.destination)
        self.is_half_swapped = False

    def _replaced_by(self, incoming: list[str]) -> list[str]:
        """The destination's files that have the name of a new one, or hold the earlier weights."""
        namesakes = {name for name in incoming if os.path.lexists(self.destination / name)}
        for name in namesakes:
            if (self.destination / name).is_dir():
                raise IsADirectoryError(f"Cannot save {name}, because {self.destination / name} is a folder.")
        weights = {
            path.name for path in self.destination.iterdir() if path.name in self.weight_files and not path.is_dir()
        }
        return sorted(namesakes | weights)

    def _entry_points_last(self, names: list[str]) -> list[str]:
        """Entry points leave first and arrive last, so that not even a killed process leaves a mix that loads."""
        return sorted(names, key=lambda name: name in self.weight_files.entry_points)


# The staging of the `save_pretrained` call that is running, if it has one.
_staging: ContextVar[Staging | None] = ContextVar("staging", default=None)


def writes_then_replaces(save_pretrained: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Decorates `save_pretrained`, which calls `start_writing` before its first file and `finish_writing` after."""
    signature = inspect.signature(save_pretrained)

    @functools.wraps(save_pretrained)
    def save(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        if _saves_an_adapter(call):
            # Nothing loads an adapter from shards, and their index would take the name of the base model's.
            call.arguments["max_shard_size"] = sys.maxsize
        else:
            formats.require_savable(call.arguments["self"])
        staging = _staging_for(call)
        token = _staging.set(staging)
        try:
            save_pretrained(*call.args, **call.kwargs)
        finally:
            _staging.reset(token)
            if staging is not None:
                staging.remove()

    return save


def start_writing(save_directory: Folder) -> Folder:
    """Returns the folder to write the files into."""
    staging = _staging.get()
    if staging is None:
        return save_directory
    staging.create()
    return str(staging.new)


def finish_writing(written_to: Folder) -> Folder:
    """Moves the written files to the destination of the save, and returns that."""
    staging = _staging.get()
    if staging is None:
        return written_to
    staging.swap()
    staging.remove()
    logger.info(f"Moved the saved files to {staging.destination}")
    return str(staging.destination)


def _staging_for(call: inspect.BoundArguments) -> Staging | None:
    """The staging for a call of `save_pretrained`, or `None` if that writes straight to its destination."""
    arguments = call.arguments
    if not arguments["self"].should_save_on_this_rank(arguments["is_main_process"]):
        return None
    if arguments["distributed_checkpoint"]:
        # Each rank writes files of its own, so no one process knows when the checkpoint is whole.
        return None
    destination = Path(arguments["save_directory"]).absolute()
    if not destination.is_dir() or not os.listdir(destination):
        return None
    weight_files = ADAPTER_FILES if _saves_an_adapter(call) else model_files(arguments["variant"])
    return Staging(destination, weight_files, writes_model_card=arguments["push_to_hub"])


def _saves_an_adapter(call: inspect.BoundArguments) -> bool:
    return call.arguments["self"]._hf_peft_config_loaded


def _files_under(folder: Path) -> list[str]:
    """The paths of the files at any depth, relative to `folder`. A custom config may save into a subfolder."""
    names = []
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            names += [os.path.join(path.name, name) for name in _files_under(path)]
        else:
            names.append(path.name)
    return names


def _move(names: list[str], source: Path, target: Path) -> None:
    """Renames each file in turn from one folder to the other."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source / name, target / name)


def _keep_permissions(old: Path, new: Path) -> None:
    """Gives `new` the permissions that writing over `old` would leave. safetensors always makes a new file."""
    if new.suffix == ".safetensors" or old.is_symlink() or not old.exists():
        return
    if old.stat().st_mode != new.stat().st_mode:
        shutil.copymode(old, new)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes processes and threads take turns, where the system can lock a folder."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
