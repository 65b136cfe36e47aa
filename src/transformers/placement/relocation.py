"""Moves the weights of a model one at a time, in an order that frees before it fills, and back after an error."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch import Tensor, nn

from . import optimizer_state
from .offload import disk, pinned
from .offload.copies import is_plain
from .offload.folders import OwnFolder


CPU = torch.device("cpu")
Home: TypeAlias = torch.device | str  # or "disk"


class Weight:
    """A parameter or a buffer. A parameter stays one object wherever it goes, for its ties and optimizers."""

    target: Home
    # Whether it may stay in locked RAM, if it is there.
    stays_pinned = False
    # Whether it must be copied into RAM if it still is the loader's mapping, which a write to the checkpoint changes.
    leaves_its_file = False
    # Its values in RAM, if someone has copied them there already.
    values_in_ram: Tensor | None = None

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name = name
        self.tensor = tensor
        self.holders: dict[str, nn.Module] = {}
        self.size = tensor.numel() * tensor.element_size()
        self._pinned_to = tensor.device if pinned.is_pinned(tensor) else None
        self._mapping = tensor.detach() if disk.is_on_disk(tensor) else None
        self.origin: Home = tensor.device
        if self._mapping is not None:
            self.origin = "disk"
        elif self._pinned_to is not None:
            self.origin = CPU

    def move(self, folder: OwnFolder | None) -> None:
        if self.target == CPU and self.values_in_ram is not None:
            self.send(CPU, self.values_in_ram)
        elif self._pinned_to is not None and self.stays_pinned:
            return
        elif self.target == self.origin == CPU and self.leaves_its_file and _is_mapped(self.tensor):
            self.send(CPU, self.tensor.detach().clone())
        elif self.target == self.origin and self._pinned_to is None:
            return
        elif isinstance(self.target, torch.device):
            self.send(self.target)
        else:
            assert folder is not None
            self.send(CPU, disk.written(pinned.on_host(self.tensor.detach()), self.name, folder))

    def move_back(self) -> None:
        """From any point of `move`."""
        if self._mapping is not None:
            self.send(CPU, self._mapping)
        elif self._pinned_to is not None:
            self.pin(self._pinned_to)
        elif isinstance(self.origin, torch.device):
            self.send(self.origin)

    def pin(self, gpu: torch.device) -> None:
        pinned.pin(self.tensor, gpu)
        pinned.move_quantization_state(self.tensor, gpu, *self.holders.values())

    def hold(self, tensor: Tensor) -> None:
        """Puts another object in its place, under each of its names."""
        self.tensor = tensor
        for name, module in self.holders.items():
            leaf = name.rpartition(".")[2]
            table = module._buffers if leaf in module._buffers else module._parameters
            table[leaf] = tensor

    def send(self, device: torch.device, values: Tensor | None = None) -> None:
        """Puts it on `device`, with its gradient and its scales. `values` are its own, if they are there already."""
        tensor = self.tensor
        if torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor):  # as torchao's, with inner tensors
            sent = tensor.to(device)
            return self.hold(nn.Parameter(sent, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else sent)
        if values is None:
            values = _in_plain_memory(tensor, device)
        if not isinstance(tensor, nn.Parameter):
            return self.hold(values)

        optimizer_state.note_move(tensor)
        if isinstance(tensor, pinned.PinnedWeight):
            tensor.__class__ = nn.Parameter
        gradient = tensor.grad
        tensor.data = values
        if gradient is not None:
            gradient.data = _in_plain_memory(gradient, device)
        pinned.move_quantization_state(tensor, device, *self.holders.values())


def _is_mapped(tensor: Tensor) -> bool:
    """torch can resize only the memory that it has allocated."""
    return is_plain(tensor) and not tensor.untyped_storage().resizable()


def _in_plain_memory(tensor: Tensor, device: torch.device) -> Tensor:
    is_elsewhere = pinned.is_pinned(tensor) or disk.is_on_disk(tensor)
    return pinned.on_host(tensor.detach()).to(device, copy=is_elsewhere)


def weights_of(model: nn.Module) -> list[Weight]:
    weights: dict[int, Weight] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for leaf, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                name = f"{path}.{leaf}".lstrip(".")
                if id(tensor) not in weights:
                    weights[id(tensor)] = Weight(name, tensor)
                weights[id(tensor)].holders[name] = module
    return list(weights.values())


class Relocation:
    """Takes weights to their targets. The way back passes only through states that did fit."""

    def __init__(self, weights: list[Weight], folder: OwnFolder | None) -> None:
        self._weights = weights
        self._folder = folder
        self._begun: list[Weight] = []

    def run(self) -> None:
        for weight in _in_order(self._weights):
            self._begun.append(weight)
            try:
                weight.move(self._folder)
            except torch.OutOfMemoryError as error:
                failure = f"{weight.target} ran out of memory when `{weight.name}` was to move there."
                raise torch.OutOfMemoryError(f"{failure} {self._whereabouts()}\n{error}") from None

    def undo(self, error: BaseException) -> None:
        for weight in reversed(self._begun):
            weight.move_back()
        if self._whereabouts() not in str(error):
            error.add_note(self._whereabouts())

    def _whereabouts(self) -> str:
        shares: Counter[Home] = Counter()
        for weight in self._weights:
            shares[weight.origin] += weight.size
        listed = ", ".join(f"{size / 2**20:,.1f} MiB on {place}" for place, size in shares.items())
        return f"The model still works, and is where it was: {listed}."


def _in_order(weights: list[Weight]) -> Iterator[Weight]:
    """The place that is furthest below its new share gets the next weight, so none is ever more than one above."""
    arriving: dict[Home, deque[Weight]] = defaultdict(deque)
    shortfall: Counter[Home] = Counter()
    for weight in weights:
        arriving[weight.target].append(weight)
        shortfall[weight.target] += weight.size
        shortfall[weight.origin] -= weight.size
    while places := [place for place, queue in arriving.items() if queue]:
        weight = arriving[max(places, key=shortfall.__getitem__)].popleft()
        shortfall[weight.target] -= weight.size
        shortfall[weight.origin] += weight.size
        yield weight
