"""The folder for weights that cannot be read from the checkpoint as they are."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError

from ...utils import logging


logger = logging.get_logger(__name__)


class OwnFolder(str):
    """The path of a new folder, which is removed when the last model that reads it is gone."""

    is_unannounced = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "OwnFolder":
        return self


def own_folder(parent: Any, device_map: Any) -> Any:
    """Inside the user's `offload_folder`, so that models which share that do not overwrite each other's files."""
    if not isinstance(device_map, dict) or "disk" not in device_map.values():
        return parent
    if parent is not None:
        os.makedirs(parent, exist_ok=True)
    folder = OwnFolder(os.path.abspath(tempfile.mkdtemp(prefix="offload-", dir=parent)))
    folder.is_unannounced = parent is None
    weakref.finalize(folder, _remove, folder[:] + "/", os.getpid())
    return folder


@contextmanager
def writing_to(folder: OwnFolder | str | os.PathLike, name: str) -> Iterator[None]:
    if isinstance(folder, OwnFolder) and folder.is_unannounced:
        folder.is_unannounced = False
        logger.warning(f"Offloading to {folder}, which goes with the model. Pass `offload_folder` to choose the disk.")
    try:
        yield
    except (OSError, SafetensorError) as error:
        free = f"{shutil.disk_usage(folder).free / 2**20:,.0f} MiB"
        raise OSError(
            f"Could not offload `{name}` to {folder}, where {free} are free: {error}. If the disk is full, pass an "
            "`offload_folder` on one with more space."
        ) from error


def _remove(path: str, process: int) -> None:
    if os.getpid() == process:  # not in a forked worker
        shutil.rmtree(path, ignore_errors=True)
