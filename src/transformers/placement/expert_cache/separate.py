"""
Experts that are modules of their own, as in NLLB-MoE, Switch Transformers and GPTQ's mixtures.

Their block calls them one by one, so the host knows the routing. A slot has copies of one expert's large tensors, and
each layer of that expert runs on a view with them.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats.wrappers import inner_tensors, is_wrapper, rebuilt
from ..offload.fetching import FetchOperands
from ..offload.views import FetchedView
from ..offload.watching import WATCH, stamp_of, values_of
from ..refusals import No
from .base import Forward, LayerCache, view_with
from .directory import ABSENT, Directory
from .tally import Counts, Tally
from .turns import Turns


class _Copy(NamedTuple):
    stamp: Hashable
    values: Tensor


class SeparateExperts:
    """The slots of one block's experts."""

    def __init__(self, experts: int, top_k: int, slots: int, expert_size: int) -> None:
        self._settings = experts, top_k, slots, expert_size
        self._top_k = top_k
        self._expert_size = expert_size
        self._may_evict = True
        self._used_in_pass: set[int] = set()
        with torch.inference_mode(False):
            self._directory = Directory(experts, slots, torch.device("cpu"))
        self._copies: dict[int, dict[str, _Copy]] = defaultdict(dict)

    def __reduce__(self) -> tuple[type["SeparateExperts"], tuple[int, ...]]:
        return SeparateExperts, self._settings

    def note_pass(self, block: nn.Module, args: tuple) -> None:
        """The block's forward pre-hook. A pass that may need more experts than there are slots evicts none."""
        self._used_in_pass.clear()
        if args and isinstance(args[0], Tensor):
            pairs = self._top_k * args[0].shape[:-1].numel()
            self._may_evict = pairs <= self._directory.slots

    def held_bytes(self, expert: int, path: str) -> int:
        """For one layer of an expert."""
        copies = self._copies.get(expert, {})
        return sum(_size_of(copy.values) for name, copy in copies.items() if name.rpartition(".")[0] == path)

    def release(self) -> None:
        self._copies.clear()

    def copies_of(self, expert: int, weights: dict[str, Tensor], gpu: torch.device, tally: Tally) -> dict[str, Tensor]:
        """For some of an expert's tensors, by their names in it."""
        ids = torch.tensor([expert], device="cpu")
        self._directory.admit(ids, self._may_evict)
        for evicted in self._copies.keys() - set(self._directory.expert_in.tolist()):
            del self._copies[evicted]
        kept = {} if self._directory.slots_of(ids).item() == ABSENT else self._copies[expert]

        copies = {}
        fetched_bytes = 0
        for name, weight in weights.items():
            stamp = stamp_of(weight)
            if name in kept and kept[name].stamp == stamp:
                copies[name] = kept[name].values
                continue
            kept.pop(name, None)
            copies[name] = _copy_on(gpu, values_of(weight))
            fetched_bytes += _size_of(copies[name])
            size = _size_of(copies[name]) + sum(_size_of(copy.values) for copy in kept.values())
            if size <= self._expert_size:  # a cast may have made it larger than a slot
                kept[name] = _Copy(stamp, copies[name])

        is_first_layer = expert not in self._used_in_pass
        self._used_in_pass.add(expert)
        tally.add_from_host(Counts(is_first_layer, is_first_layer and fetched_bytes > 0, fetched_bytes))
        return copies


class PartCache(LayerCache):
    """For one layer of one expert, such as its first `nn.Linear`."""

    def __init__(self, turns: Turns, experts: SeparateExperts, expert: int, path: str) -> None:
        super().__init__(turns)
        self.experts = experts
        self._expert = expert
        self._path = path

    @property
    def held_bytes(self) -> int:
        return self.experts.held_bytes(self._expert, self._path)

    def release(self) -> None:
        self.experts.release()

    def prepare(self, module: nn.Module) -> None:
        """Each copy is checked as it is used."""

    def why_the_host_waits(self, module: nn.Module) -> No | None:
        return No("the experts are separate modules", "Use a checkpoint with fused experts, where there is one")

    def _run(self, forward: Forward, module: nn.Module, args: tuple) -> Any:
        weights = large_tensors_of(module)
        by_path = {f"{self._path}.{name}": weight for name, weight in weights.items()}
        copies = self.experts.copies_of(self._expert, by_path, self.turns.gpu, self.turns.tally).values()
        stand_ins = {name: _standing_for(weight, copy) for (name, weight), copy in zip(weights.items(), copies)}
        # It brings what is left, such as a bias and a format's scales.
        view = FetchedView(view_with(module, stand_ins), [""], self.turns.gpu, FetchOperands())
        return forward(view.module, *args)


def large_tensors_of(module: nn.Module) -> dict[str, Tensor]:
    tensors = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    return {name: tensor for name, tensor in tensors.items() if tensor.ndim > 1}


def _size_of(tensor: Tensor) -> int:
    return sum(inner.nbytes for inner in inner_tensors(tensor))


def _copy_on(gpu: torch.device, values: Tensor) -> Tensor:
    """A pinned weight reports that GPU already."""
    with torch.inference_mode(False):
        return values.to(gpu) if values.is_cpu else rebuilt(values, Tensor.clone)


def _standing_for(weight: Tensor, copy: Tensor) -> Tensor:
    """Libraries keep scales and flags on a weight."""
    if is_wrapper(copy):
        return copy
    stand_in = copy.detach()
    vars(stand_in).update({name: value for name, value in vars(weight).items() if name != WATCH})
    return stand_in
