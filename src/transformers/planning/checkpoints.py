"""The names of a checkpoint's tensors, where they can be had without downloading its weights."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file


def tensor_names(name_or_path: str) -> list[str] | None:
    """From the header of a file that is on this machine, or from the index. None if neither can be read."""
    try:
        if weights := _file(name_or_path, SAFE_WEIGHTS_NAME, may_download=False):
            with safe_open(weights, "pt") as opened:
                return list(opened.keys())
        if index := _file(name_or_path, SAFE_WEIGHTS_INDEX_NAME, may_download=True):
            return list(json.loads(Path(index).read_bytes())["weight_map"])
    except (OSError, ValueError, KeyError, SafetensorError):  # such as a clone that has only Git LFS's pointers
        pass
    return None


def _file(name_or_path: str, name: str, may_download: bool) -> str | None:
    return cached_file(
        name_or_path,
        name,
        local_files_only=not may_download,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
