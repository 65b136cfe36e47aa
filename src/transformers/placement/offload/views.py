"""
A shallow copy of a module that holds its weights on the GPU, for one call.

The net sees only torch's functions. A Triton or C++ kernel reads a weight's address, so its module runs on a view.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import format_of
from ..hooks import EXPERT_CACHE
from .copies import fetch, fetch_slices, is_plain
from .fetching import FetchOperands


TABLES = ("_parameters", "_buffers", "_modules")


def view_of_experts(module: nn.Module, experts: list[int], gpu: torch.device) -> nn.Module:
    """For a module whose tensors all have a row for each expert."""
    view: Any = object.__new__(type(module))
    vars(view).update(vars(module), num_experts=len(experts))
    vars(view).pop(EXPERT_CACHE, None)
    for table in ("_parameters", "_buffers"):
        tensors = vars(module)[table].items()
        vars(view)[table] = {
            name: each if each is None else fetch_slices(each, experts, gpu) for name, each in tensors
        }
    return view


class FetchedView:
    def __init__(self, module: nn.Module, paths: Iterable[str], gpu: torch.device, net: FetchOperands) -> None:
        """`paths` name the parts whose own tensors are fetched. The module itself is ""."""
        self._net = net
        # For each dictionary of a view: the original's, the view's, and what the view's held before the call.
        self._tables: list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = []
        self._copies: list[tuple[Tensor, Tensor, torch.UntypedStorage]] = []
        self.module = self._view_of(module, set(paths), gpu)

    def write_back(self) -> None:
        """Gives the real module what the call has assigned to the view, or changed in place."""
        for real, viewed, before in self._tables:
            for name, value in viewed.items():
                if name not in before or before[name] is not value:
                    real[name] = value
            for name in before.keys() - viewed.keys():
                real.pop(name, None)
        for weight, copy, storage in self._copies:
            if copy.untyped_storage() is not storage:
                weight.data = copy.detach().cpu()
            elif self._net.was_written[storage]:
                weight.data.copy_(copy.detach())

    def _view_of(self, module: nn.Module, paths: set[str], gpu: torch.device) -> nn.Module:
        view = object.__new__(type(module))
        vars(view).update(vars(module))
        vars(view).update({table: dict(vars(module)[table]) for table in TABLES})
        if "" in paths:
            self._fetch_into(view._parameters, gpu)
            self._fetch_into(view._buffers, gpu)
            if (own := format_of(module)) is not None:
                own.unshare_state(view)
                own.bring_state(view, gpu)
        for name, child in module._modules.items():
            inner = {path.partition(".")[2] for path in paths if path.partition(".")[0] == name}
            if inner and child is not None:
                view._modules[name] = self._view_of(child, inner, gpu)

        self._tables.append((vars(module), vars(view), dict(vars(view))))
        for table in TABLES:
            self._tables.append((vars(module)[table], vars(view)[table], dict(vars(view)[table])))
        return view

    def _fetch_into(self, tensors: dict[str, Any], gpu: torch.device) -> None:
        for name, weight in tensors.items():
            if weight is None or not weight.is_cpu:
                continue
            copy = tensors[name] = fetch(weight, gpu)
            if is_plain(copy):
                vars(copy).update(vars(weight))  # libraries keep scales and flags on a weight
                self._copies.append((weight, copy, copy.untyped_storage()))
                self._net.was_written[copy.untyped_storage()] = False
