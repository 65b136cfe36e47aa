"""A torch function mode that brings the operands of each call to one device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.overrides import TorchFunctionMode

from .destinations import destinations_of
from .nested_tensors import tensors_in


# These take tensors from several devices on purpose: as data to copy, or for a shape, a size or a type.
MIXES_DEVICES = frozenset(
    """
    __get__ __set__ to type_as copy_ expand_as view_as reshape_as resize_as_ is_same_size result_type set_
    view reshape expand repeat narrow split split_with_sizes tensor_split topk pad roll unflatten
    tensor as_tensor arange linspace full zeros ones empty randint full_like new_tensor new_full new_zeros new_ones
    new_empty ctc_loss _pack_padded_sequence backward grad _has_compatible_shallow_copy_type
    _foreach_copy_ module_load
    """.split()
)
INDEXING = frozenset(["__getitem__", "__setitem__", "index_put", "index_put_"])
# They may take a factor for each index, in one tensor that must be on the CPU.
TAKE_CPU_FACTORS = frozenset(["_foreach_addcdiv", "_foreach_addcdiv_", "_foreach_addcmul", "_foreach_addcmul_"])
# A cache grows by these, and it comes first.
CONCATENATIONS = frozenset(["cat", "concat", "concatenate"])


class AlignOperands(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.was_needed = False
        # Whether a part with a hook has computed for the code under this net.
        self.has_used_the_map = False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]  # an overload is named as in `add_.Tensor`
        # Checkpoints and custom functions run the caller's code again in the backward pass.
        if name == "backward" and hasattr(torch.overrides, "redispatch_function"):
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if func is Tensor.backward and type(args[0]) is Tensor and args[0].requires_grad:
            # torch 2.11 lacks that function. A pass that starts from an edge does not come back to this mode.
            with self:
                edge = torch.autograd.graph.get_gradient_edge(args[0])
                return torch.autograd.backward([edge], [kwargs.pop("gradient", None)], **kwargs)
        return self._call(func, name, args, kwargs)

    def _call(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        if name in MIXES_DEVICES:
            return func(*args, **kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        if len(tensors) < 2 or len({tensor.device for tensor in tensors}) == 1 or _is_collective(func):
            return func(*args, **kwargs)

        call = self._call_for_each_index if name.startswith("_foreach_") else self._call_on_one_device
        return call(func, name, args, kwargs)

    def _call_on_one_device(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        destinations = destinations_of(func, name, args, kwargs)
        if len({tensor.device for tensor in destinations}) > 1:
            return func(*args, **kwargs)
        device = (destinations[0] if destinations else _anchor(name, tensors_in((*args, *kwargs.values())))).device
        stay = tensors_in(args[1:2]) if name in INDEXING else []
        if name in TAKE_CPU_FACTORS:
            stay = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]

        def align(tensor: Tensor) -> Tensor:
            if tensor.device == device or "meta" in (device.type, tensor.device.type):
                return tensor
            if tensor.is_cpu and (tensor.dim() == 0 or any(tensor is each for each in stay)):
                return tensor
            self.was_needed = True
            return self._copy(tensor, device, name)

        return func(*_map_tensors(align, args), **{key: _map_tensors(align, value) for key, value in kwargs.items()})

    def _call_for_each_index(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A `_foreach_` function is one operation for each index of its lists, and each may have its own device."""
        lists = [value for value in (*args, *kwargs.values()) if type(value) in (list, tuple)]
        if len({len(each) for each in lists}) != 1:
            return func(*args, **kwargs)  # torch says what is wrong

        def at(index: int, value: Any) -> Any:
            has_items = type(value) in (list, tuple) or (name in TAKE_CPU_FACTORS and isinstance(value, Tensor))
            return value[index : index + 1] if has_items else value

        shared = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and not value.is_cpu]
        if all(len({tensor.device for tensor in tensors_in([items, shared])}) == 1 for items in zip(*lists)):
            return func(*args, **kwargs)
        results = []
        for index in range(len(lists[0])):
            own_args = tuple(at(index, value) for value in args)
            own_kwargs = {key: at(index, value) for key, value in kwargs.items()}
            results.append(self._call_on_one_device(func, name, own_args, own_kwargs))
        if results[0] is None:
            return None
        return type(results[0])(tensor for result in results for tensor in result)

    def _copy(self, tensor: Tensor, device: torch.device, name: str) -> Tensor:
        """An operand of the function `name`, on the device where that runs."""
        return tensor.to(device)


# Traced code passes through the net. Compiled by itself, the net would take one attribute's getter for another's.
eval_frame.set_code_exec_strategy(
    AlignOperands.__torch_function__.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
)


def _is_collective(func: Any) -> bool:
    """It fills buffers, and its name does not say which."""
    return (getattr(func, "__module__", None) or "").startswith("torch.distributed")


def _anchor(name: str, tensors: list[Tensor]) -> Tensor:
    """The operand that stays where it is, in a call that writes to none."""
    if name in INDEXING:
        return tensors[0]
    on_accelerators = [tensor for tensor in tensors if not tensor.is_cpu] or tensors
    if name in CONCATENATIONS:
        return on_accelerators[0]
    # A weight, else the largest, which is also the cache in attention. In a tie the later one is usually the output
    # of the latest module, and so is where the next module runs.
    return max(reversed(on_accelerators), key=lambda tensor: (is_weight(tensor), tensor.numel()))


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value
