"""A weight of torchao's or quanto's is a tensor subclass with no memory of its own. Its `.to()` moves those inside."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .base import Format


class Wrappers(Format):
    methods = ("torchao", "quanto")

    def packed_tensor(self, module: nn.Module) -> Tensor | None:
        weights = (weight for weight in module._parameters.values() if weight is not None)
        return next((weight for weight in weights if is_wrapper(weight) and not hasattr(weight, "device_mesh")), None)


def is_wrapper(tensor: Tensor) -> bool:
    return is_traceable_wrapper_subclass(tensor)


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Those that hold its bytes. For a plain tensor that is itself."""
    if not is_wrapper(tensor):
        return [tensor]
    return [leaf for inner in _parts(tensor).values() for leaf in inner_tensors(inner)]


def largest_inner_tensor(tensor: Tensor) -> Tensor:
    return max(inner_tensors(tensor), key=lambda inner: inner.nbytes) if is_wrapper(tensor) else tensor


def rebuilt(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """With its bytes in other memory of the same device. The library's constructors might pack them anew."""
    if not is_wrapper(tensor):
        return convert(tensor)
    twin = Tensor._make_wrapper_subclass(
        type(tensor), tensor.shape, strides=tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    vars(twin).update(vars(tensor))
    vars(twin).update({name: rebuilt(inner, convert) for name, inner in _parts(tensor).items()})
    return twin


def _parts(tensor: Tensor) -> dict[str, Tensor]:
    names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    return {name: getattr(tensor, name) for name in names}


def stored_bytes(tensor: Tensor) -> int:
    """The size of the plain tensors that hold its values."""
    return sum(inner.numel() * inner.element_size() for inner in inner_tensors(tensor))
