"""Moves the weights of a model one at a time, in an order that frees before it fills, and back after an error."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import TypeAlias, cast

import torch
from torch import Tensor, nn

from . import formats, optimizer_state
from .direct_copies import check_pairs
from .formats.base import is_mapped
from .formats.wrappers import is_wrapper, largest_inner_tensor, rebuilt, stored_bytes
from .offload import disk, pinned
from .offload.folders import OwnFolder
from .offload.watching import WatchedWeight, make_plain_parameter, stop_watching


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
        self.size = stored_bytes(tensor)
        self._pinned_to = tensor.device if pinned.is_pinned(tensor) else None
        self._mapping = tensor.detach() if disk.is_on_disk(tensor) else None
        self.origin: Home = tensor.device
        if self._mapping is not None:
            self.origin = "disk"
        elif self._pinned_to is not None:
            self.origin = CPU

    @property
    def is_weight(self) -> bool:
        """Whether it is offloaded with its module, which a buffer is not unless it holds a quantized weight."""
        if isinstance(self.tensor, nn.Parameter):
            return True
        own = formats.format_of(self.holders[self.name])
        return own is not None and own.has_weights_in_buffers and self.is_saved

    @property
    def is_saved(self) -> bool:
        return self.name.rpartition(".")[2] not in self.holders[self.name]._non_persistent_buffers_set

    @property
    def is_large(self) -> bool:
        """Norms, biases and buffers are not. They are read more often than once, and so are never pinned."""
        return self.is_weight and self.tensor.ndim > 1 and self.tensor.numel() > 0

    @property
    def is_of_a_known_class(self) -> bool:
        is_plain = type(self.tensor) in (Tensor, nn.Parameter, WatchedWeight, pinned.PinnedWeight)
        return is_plain or formats.format_of(self.holders[self.name]) is not None

    @property
    def changes_place(self) -> bool:
        return not self.stays_pinned if self._pinned_to is not None else self.target != self.origin

    def move(self, folder: OwnFolder | None) -> None:
        if self.target == CPU and self.values_in_ram is not None:
            self.send(CPU, self.values_in_ram)
        elif self._pinned_to is not None and self.stays_pinned:
            return
        elif self.target == self.origin == CPU and self.leaves_its_file and _is_mapped(self.tensor):
            self.send(CPU, rebuilt(self.tensor.detach(), Tensor.clone))
        elif self.target == self.origin and self._pinned_to is None:
            return
        elif isinstance(self.target, torch.device):
            self.send(self.target)
        else:
            assert folder is not None
            values = self.tensor.detach()
            values = _in_plain_memory(values, CPU) if is_wrapper(values) else pinned.on_host(values)
            self.send(CPU, disk.written(values, self.name, folder))

    def move_back(self) -> None:
        """From any point of `move`."""
        if self._mapping is not None:
            self.send(CPU, self._mapping)
        elif self._pinned_to is not None:
            self.pin(self._pinned_to)
        elif isinstance(self.origin, torch.device):
            self.send(self.origin)

    def pin(self, gpu: torch.device) -> None:
        if not is_wrapper(self.tensor):
            pinned.pin(self.tensor, gpu)
        elif not pinned.is_pinned(self.tensor) or self.tensor.device != gpu:
            self._replace(pinned.pinned_wrapper(self.tensor, gpu))
        self._settle()

    def hold(self, tensor: Tensor) -> None:
        """Puts another object in its place, under each of its names."""
        self.tensor = tensor
        for name, module in self.holders.items():
            leaf = name.rpartition(".")[2]
            if leaf in module._buffers:
                module._buffers[leaf] = tensor
            else:
                module._parameters[leaf] = cast(nn.Parameter, tensor)

    def send(self, device: torch.device, values: Tensor | None = None) -> None:
        """Puts it on `device`, with its gradient and its scales. `values` are its own, if they are there already."""
        tensor = self.tensor
        if values is None:
            values = _in_plain_memory(tensor, device)
        if is_wrapper(tensor) or not isinstance(tensor, nn.Parameter):
            self._replace(values)
            return self._settle()

        optimizer_state.note_move(tensor)
        stop_watching(tensor)
        if isinstance(tensor, pinned.PinnedWeight):
            make_plain_parameter(tensor)
        gradient = tensor.grad
        tensor.data = values
        if gradient is not None:
            gradient.data = _in_plain_memory(gradient, device)
        self._settle()

    def _replace(self, values: Tensor) -> None:
        """For a buffer, and for a wrapper, whose `.data` cannot be assigned."""
        is_parameter = isinstance(self.tensor, nn.Parameter)
        replacement = nn.Parameter(values, self.tensor.requires_grad) if is_parameter else values
        if hasattr(self.tensor, "_is_hf_initialized"):  # or the loader would initialize it
            vars(replacement)["_is_hf_initialized"] = self.tensor._is_hf_initialized
        self.hold(replacement)

    def _settle(self) -> None:
        for module in self.holders.values():
            formats.settle(module)


def _is_mapped(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and is_mapped(largest_inner_tensor(tensor))


def _in_plain_memory(tensor: Tensor, device: torch.device) -> Tensor:
    is_elsewhere = pinned.is_pinned(tensor) or disk.is_on_disk(tensor)
    if is_wrapper(tensor):
        return (rebuilt(tensor.detach(), Tensor.clone) if is_elsewhere else tensor.detach()).to(device)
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
        check_pairs(place for weight in self._weights for place in (weight.tensor.device, weight.target))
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
