"""
What a model's modules hold at one moment.

It never shows that a graph is still right: only a real step can. It shows state that a step moves in Python, and
tensors that have left the addresses where a graph would read them.
"""

import weakref
from types import ModuleType
from typing import NamedTuple, TypeAlias

import torch
from torch import nn

from ....cache_utils import Cache
from ....placement.hooks import EXPERT_CACHE
from ....placement.offload.watching import unnoticed


# What every module has for torch's bookkeeping, and what no `forward` reads.
IGNORED = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers"}
IGNORED |= {"generation_config", "_cached_continuous_batching_manager", EXPERT_CACHE}
CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device)
# Objects are opened down to this depth, such as a chain of hooks and then each hook.
MAX_DEPTH = 2

# Where and how a kernel reads a tensor. It is only ever compared.
Address: TypeAlias = tuple[object, ...]


class Fingerprint(NamedTuple):
    attributes: dict[str, object]  # by name
    addresses: list[Address]  # of the modules' tensors on GPUs

    def first_difference(self, other: "Fingerprint") -> str | None:
        """The name of an attribute that the two do not have alike."""
        for name in self.attributes | other.attributes:
            if self.attributes.get(name) != other.attributes.get(name):
                return name
        return None


def fingerprint(model: nn.Module, cache: Cache | None = None) -> Fingerprint:
    """Notes the attributes of all modules. With `cache`, also what the model keeps on that, beside the layers."""
    freezer = _Freezer()
    attributes = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in IGNORED:
                attributes[f"{path}.{name}".lstrip(".")] = freezer.freeze(value)
    for name, value in getattr(cache, "__dict__", {}).items():
        if name != "layers":
            attributes[f"cache.{name}"] = _Freezer().freeze(value, MAX_DEPTH)
    return Fingerprint(attributes, freezer.addresses)


def address_of(tensor: torch.Tensor) -> Address:
    """A quantized weight may be a wrapper around other tensors, and then has the addresses of those."""
    if hasattr(tensor, "__tensor_flatten__"):
        part_names = tensor.__tensor_flatten__()[0]
        parts = [getattr(tensor, name) for name in part_names]
        return tuple(address_of(part) for part in parts if isinstance(part, torch.Tensor))
    with unnoticed():
        return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


class _Freezer:
    """Turns values into ones that can be compared later, and that keep no tensor or model alive."""

    def __init__(self) -> None:
        self.addresses: list[Address] = []
        self._opened: set[int] = set()

    def freeze(self, value: object, depth: int = 0) -> object:
        if isinstance(value, CONSTANT_TYPES):
            is_nan = value != value
            return "nan" if is_nan else value
        if isinstance(value, torch.Tensor):
            address = address_of(value)
            if value.is_cuda:
                self.addresses.append(address)
            version = None if value.is_inference() else value._version
            return address, version
        if isinstance(value, dict):
            return [(key, self.freeze(item, depth)) for key, item in list(value.items())]
        if isinstance(value, (list, tuple, set, frozenset)):
            return [self.freeze(item, depth) for item in value]
        takes_weak_references = type(value).__weakrefoffset__ != 0
        identity = _Identity(value) if takes_weak_references else id(value)
        is_data = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType)
        if not is_data or depth == MAX_DEPTH or id(value) in self._opened:
            return identity
        self._opened.add(id(value))
        return identity, self.freeze(vars(value), depth + 1)


class _Identity:
    """Equal for the same object. It does not keep that alive, and is not fooled when its address is used again."""

    def __init__(self, value: object) -> None:
        self._reference = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Identity):
            return False
        value = self._reference()
        return value is not None and value is other._reference()
