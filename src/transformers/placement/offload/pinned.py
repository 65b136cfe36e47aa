"""A pinned weight lies in locked RAM, where its GPU reads it. It reports that GPU as its device."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import optimizer_state
from ..formats.wrappers import is_wrapper, largest_inner_tensor, rebuilt
from .copies import dtype_in_products, note_origin, saving_origins
from .pages import host_view, mapped_copy, on_host
from .watching import WatchedWeight, make_plain_parameter, stop_watching


__all__ = ["PinnedWeight", "is_pinned", "on_host", "pin", "pinned_wrapper", "staying_pinned"]

# Above so many tokens, a product reads its weight again and again.
MAX_TOKENS_IN_PLACE = 128
# By the name of a product: the places of its input and of its weight.
PRODUCTS = {"linear": (0, 1), "addmm": (1, 2), "matmul": (0, 1), "__matmul__": (0, 1), "mm": (0, 1)}
# Optimizers make their state with these.
STATE_FACTORIES = frozenset(["zeros_like", "full_like"])


class PinnedWeight(WatchedWeight):
    """A copy of it would land on the GPU. That is wanted for a long pass, and not for a cast or a `deepcopy`."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = nn.Parameter(mapped_copy(on_host(self), self.device), self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        pin(twin, self.device)
        return twin

    @classmethod
    def _call(cls, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in PRODUCTS and _is_long_pass(name, args):
            return _with_a_copy(func, args, kwargs, position=PRODUCTS[name][1])
        result = func(*args, **kwargs)
        if name in STATE_FACTORIES and result.is_cuda and not torch.cuda.is_current_stream_capturing():
            return mapped_copy(result, result.device).requires_grad_(result.requires_grad)
        if name == "__set__" and isinstance(args[0], cls) and not is_pinned(args[0]):  # as in a cast or a move
            stop_watching(args[0])
            make_plain_parameter(args[0])
            if args[0].is_cuda:
                pin(args[0], args[0].device)
        return result


def is_pinned(tensor: Tensor) -> bool:
    return host_view(largest_inner_tensor(tensor)) is not None


def pin(weight: Tensor, gpu: torch.device) -> None:
    """In place, so that a tied weight stays one object, and a quantized one keeps its state. Its gradients follow."""
    optimizer_state.note_move(weight)
    optimizer_state.keep_state_pinned()
    gradient = weight.grad
    if not is_pinned(weight) or weight.device != gpu:
        weight.data = mapped_copy(on_host(weight.data), gpu)
    if gradient is not None and (not is_pinned(gradient) or gradient.device != gpu):
        gradient.data = mapped_copy(on_host(gradient), gpu)
    if type(weight) is nn.Parameter:
        if weight.is_floating_point() and not weight.is_inference():
            _watch_gradients(weight)
        weight.__class__ = PinnedWeight


def staying_pinned(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a cast. What it makes of a pinned weight or gradient leaves the GPU before the next one is read."""

    def convert_and_pin(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        if not is_pinned(tensor) or not result.is_cuda or is_pinned(result):
            return result
        return (pinned_wrapper if is_wrapper(result) else mapped_copy)(result, result.device)

    return convert_and_pin


def pinned_wrapper(weight: Tensor, gpu: torch.device) -> Tensor:
    """For a weight that holds other tensors. It passes through the GPU, for which its library may pack it anew."""
    on_gpu = weight.detach().to(gpu)
    largest = largest_inner_tensor(on_gpu)
    return rebuilt(on_gpu, lambda inner: _mapped_in_its_order(inner, gpu) if inner is largest else inner)


def _mapped_in_its_order(values: Tensor, gpu: torch.device) -> Tensor:
    order = values.dim_order()
    return mapped_copy(values.permute(order), gpu).permute([order.index(each) for each in range(values.ndim)])


def _watch_gradients(weight: Tensor) -> None:
    """A frozen weight may be thawed later, and torch takes the hook only from one that is not frozen."""
    if _pin_gradient in map(inspect.unwrap, (weight._post_accumulate_grad_hooks or {}).values()):
        return
    is_trained = weight.requires_grad
    try:
        weight.requires_grad_(True).register_post_accumulate_grad_hook(_pin_gradient)
    finally:
        weight.requires_grad_(is_trained)


def _pin_gradient(weight: Tensor) -> None:
    gradient = weight.grad
    if gradient is None or gradient.is_sparse or gradient.requires_grad:
        return
    if is_pinned(weight) and not is_pinned(gradient):
        weight.grad = mapped_copy(gradient, weight.device)


def _is_long_pass(name: str, args: tuple) -> bool:
    states_position, weight_position = PRODUCTS[name]
    if len(args) <= weight_position or not isinstance(args[weight_position], PinnedWeight):
        return False
    states = args[states_position]
    return states.numel() > MAX_TOKENS_IN_PLACE * states.shape[-1]


def _with_a_copy(func: Any, args: tuple, kwargs: dict[str, Any], position: int) -> Tensor:
    weight = args[position]
    dtype = dtype_in_products(weight, weight.device)
    on_gpu = weight.to(dtype, copy=True)
    note_origin(on_gpu, weight, lambda source: source.to(dtype, copy=True))
    with saving_origins():
        return func(*args[:position], on_gpu, *args[position + 1 :], **kwargs)
