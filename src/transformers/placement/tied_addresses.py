"""
Keeps accelerate from putting a tied weight in another weight's place.

Its hooks share a table from the address that each tied weight had before the dispatch to that weight's copies. A move
frees the address, and a weight that is given it next is taken for the tied one. Here an entry ends with its memory.
"""

import weakref
from typing import TYPE_CHECKING

from torch import nn


if TYPE_CHECKING:
    from accelerate.hooks import AlignDevicesHook


def forget_freed_addresses(model: nn.Module, hook: "AlignDevicesHook") -> None:
    """For a hook that was just put on `model`. The root's is the first of a dispatch, and may have moved weights."""
    table = getattr(hook, "tied_params_map", None)
    if not table:
        return
    weights = {weight.data_ptr(): weight for weight in model.parameters() if not weight.is_meta}
    for address in list(table):
        if address in weights:
            # The table holds weights, so a strong reference from here would keep them for good.
            storage = weights[address].untyped_storage()
            weakref.finalize(storage, _forget, weakref.ref(hook), address).atexit = False
        elif hook.io_same_device:  # only the root has all weights
            table.pop(address, None)


def _forget(hook_reference: "weakref.ref[AlignDevicesHook]", address: int) -> None:
    if (hook := hook_reference()) is not None:
        hook.tied_params_map.pop(address, None)
