"""Moves the weights of a model one at a time, in an order that frees before it fills, and back after an error."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .hooks import device_hook
from .offload import pinned, stores
from .offload.stand_ins import Source, StandIn, restored


CPU = torch.device("cpu")
Place: TypeAlias = torch.device | str  # or "disk"


class Weight:
    """A parameter or a buffer. It stays one object wherever it goes, so that ties and optimizers stay valid."""

    target: Place
    # Whether it may stay in locked RAM, if it is there
    stays_pinned = False

    def __init__(self, name: str, module: nn.Module, tensor: Tensor) -> None:
        self.holders: dict[str, nn.Module] = {}
        self.name, self.tensor = name, tensor
        self._stand_in = tensor if tensor.is_meta else None
        self._source = _source_of(name, module, tensor) if tensor.is_meta else None
        self._pinned_to = tensor.device if pinned.is_pinned(tensor) else None
        self.file = self._source and stores.file_of(self._source.hook.weights_map, self._source.name, tensor.dtype)
        in_memory = CPU if self._source or self._pinned_to else tensor.device
        self.origin: Place = in_memory if self.file is None else "disk"
        self.original = self._source and self._source.original
        self.size = tensor.numel() * tensor.element_size()

    def move(self, folder: Any) -> None:
        if self.target == "disk" and self.file:
            return
        if self._source is not None:
            self._take_from_hook(self._source)
        if self.target == "disk":
            self.file = stores.written(pinned.on_host(self.tensor.detach()), self.name, folder)
            self.send(CPU, stores.mapped(self.file))
        elif not (self.stays_pinned and self._pinned_to):
            self.send(self.target)

    def move_back(self) -> None:
        if self._pinned_to is not None:
            if not pinned.is_pinned(self.tensor):
                pinned.pin(self.tensor, self._pinned_to)
                pinned.move_quantization_state(self.tensor, self._pinned_to)
        elif self._source is None:
            self.send(self.origin)
        elif self.tensor is not self._stand_in:
            self.send(CPU, self._source.on_host() if self.origin == "disk" else None)
            if self.origin != "disk":
                stores.put(self._source.hook.weights_map, self._source.name, self.tensor.detach())
            self.hold(self._stand_in)

    def hold(self, tensor: Tensor | None, names: Any = None) -> None:
        for name in self.holders if names is None else names:
            module, leaf = self.holders[name], name.rpartition(".")[2]
            (module._buffers if leaf in module._buffers else module._parameters)[leaf] = tensor
        if names is None:
            self.tensor = tensor

    def _take_from_hook(self, source: Source) -> None:
        if isinstance(self.tensor, StandIn):
            self.hold(restored(self.tensor, CPU))
        else:
            values = source.on_host().to(CPU, self.tensor.dtype)
            self.hold(nn.Parameter(values, self.tensor.requires_grad) if type(self.tensor) is nn.Parameter else values)
        if self.origin != "disk":  # or the hook would keep the RAM
            stores.put(source.hook.weights_map, source.name, torch.empty(0, device=CPU))

    def send(self, device: Any, values: Tensor | None = None) -> None:
        """Puts it on `device`, with its gradient and its scales. `values` are its own, if they are there already."""
        tensor = self.tensor
        if torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor):  # as torchao's, with inner tensors
            sent = tensor.to(device)
            return self.hold(nn.Parameter(sent, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else sent)
        if values is None:
            values = pinned.on_host(tensor.detach()).to(device, copy=pinned.is_pinned(tensor))
        if isinstance(tensor, pinned.PinnedWeight):
            tensor.__class__ = nn.Parameter
        if isinstance(tensor, nn.Parameter):
            tensor.data = values
        else:
            self.hold(values)
        if tensor.is_leaf and tensor.grad is not None:
            tensor.grad.data = tensor.grad.data.to(device)
        pinned.move_quantization_state(tensor, device, *self.holders.values())


def weights_of(model: nn.Module) -> list[Weight]:
    weights: dict[int, Weight] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for leaf, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                name = f"{path}.{leaf}".lstrip(".")
                if id(tensor) not in weights:
                    weights[id(tensor)] = Weight(name, module, tensor)
                weights[id(tensor)].holders[name] = module
    return list(weights.values())


@contextmanager
def relocating(weights: list[Weight], folder: Any) -> Iterator[None]:
    """After an error, here or in the body, the way back passes only through states that did fit."""
    begun: list[Weight] = []
    with torch.inference_mode(False), torch.no_grad():
        try:
            for weight in _in_order(weights):
                begun.append(weight)
                try:
                    weight.move(folder)
                except torch.OutOfMemoryError as error:
                    failure = f"{weight.target} ran out of memory when `{weight.name}` was to move there."
                    raise torch.OutOfMemoryError(f"{failure} {_whereabouts(weights)}\n{error}") from None
            yield
        except BaseException as error:
            for weight in reversed(begun):
                weight.move_back()
            if _whereabouts(weights) not in str(error):
                error.add_note(_whereabouts(weights))
            raise


def _in_order(weights: list[Weight]) -> Iterator[Weight]:
    """The place that is furthest below its new share gets the next weight, so none is ever more than one above."""
    arriving: dict[Place, deque[Weight]] = defaultdict(deque)
    shortfall: Counter[Place] = Counter()
    for weight in weights:
        arriving[weight.target].append(weight)
        shortfall[weight.target] += weight.size
        shortfall[weight.origin] -= weight.size
    while places := [place for place, queue in arriving.items() if queue]:
        weight = arriving[max(places, key=shortfall.__getitem__)].popleft()
        shortfall[weight.target] -= weight.size
        shortfall[weight.origin] += weight.size
        yield weight


def _whereabouts(weights: list[Weight]) -> str:
    shares: Counter[Place] = Counter()
    for weight in weights:
        shares[weight.origin] += weight.size
    listed = ", ".join(f"{size / 2**20:,.1f} MiB on {place}" for place, size in shares.items())
    return f"The model still works, and is where it was: {listed}."


def _source_of(name: str, module: nn.Module, tensor: Tensor) -> Source:
    if isinstance(tensor, StandIn) and tensor.source.hook is not None:
        return tensor.source
    hook = device_hook(module)
    if not getattr(hook, "offload", False) or isinstance(tensor, StandIn):
        raise ValueError(f"The model cannot be moved: `{name}` is on the meta device, and has no values.")
    if type(tensor) not in (Tensor, nn.Parameter):
        raise ValueError(f"The model cannot be moved: `{name}` is quantized and offloaded. Load it with the new map.")
    return Source(name, hook, name.rpartition(".")[2])
