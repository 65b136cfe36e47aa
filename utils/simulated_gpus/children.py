"""Gives the processes that `multiprocessing` spawns the GPUs and the faults of their parent."""

import multiprocessing.spawn
import site
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import faults


class _CalledInChild:
    """Unpickling it makes the call."""

    def __init__(self, function: Callable[..., object], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Callable[..., object], tuple]:
        return self._call


def pass_on(install: Callable[..., None], *args: Any) -> None:
    """Has each child call `install(*args)`. It unpickles its preparation data before it imports anything else."""
    preparation_data = multiprocessing.spawn.get_preparation_data

    def with_simulated_gpus(name: str) -> dict[str, Any]:
        calls = [
            _CalledInChild(site.addsitedir, str(Path(__file__).parents[1])),  # it has no `sys.path` of ours yet
            _CalledInChild(install, *args),
            _CalledInChild(_adopt, faults.active),
        ]
        return preparation_data(name) | {"simulated_gpus": calls}

    multiprocessing.spawn.get_preparation_data = with_simulated_gpus


def _adopt(parents_faults: faults.Faults) -> None:
    vars(faults.active).update(vars(parents_faults))
