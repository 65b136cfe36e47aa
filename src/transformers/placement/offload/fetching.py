"""
The safety net of a model with offloaded weights. It copies to the GPU only the part of a weight that a call reads.

Each rule here gives just what the call would give with the whole weight, or returns None, and all of it comes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..destinations import destinations_of
from ..operands import AlignOperands, is_weight
from .copies import count_copy, dtype_in_products, fetch, fetch_slices, forget_origin, is_plain, note_copy, note_origin


UPLOADS = frozenset(["to", "cuda", "type_as"])
PRODUCTS = frozenset("linear addmm matmul __matmul__ mm bmm baddbmm conv1d conv2d conv3d".split())


class FetchOperands(AlignOperands):
    def __init__(self) -> None:
        super().__init__()
        # Copies that stand for weights, by their storage, each with whether a call has written to it.
        self.was_written: dict[torch.UntypedStorage, bool] = {}

    def _call(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.was_written:
            for tensor in filter(is_plain, destinations_of(func, name, args, kwargs)):
                if tensor.untyped_storage() in self.was_written:
                    self.was_written[tensor.untyped_storage()] = True
                    forget_origin(tensor)
        result = super()._call(func, name, args, kwargs)
        is_upload = name in UPLOADS and args[0].is_cpu and not result.is_cpu
        if is_upload and is_weight(args[0]) and "memory_format" not in kwargs:
            note_copy(result, args[0])
        return result

    def _call_on_one_device(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        rule = RULES.get(name)
        result = None if rule is None else rule(func, args, kwargs)
        if result is None:
            return super()._call_on_one_device(func, name, args, kwargs)
        self.was_needed = True
        return result

    def _copy(self, tensor: Tensor, device: torch.device, name: str) -> Tensor:
        if not tensor.is_cpu:
            return tensor.to(device)
        return fetch(tensor, device, dtype_in_products(tensor, device) if name in PRODUCTS else None)


def _meet(weight: Any, operand: Any) -> bool:
    """Whether they are a tensor in RAM and one on a GPU."""
    if not isinstance(weight, Tensor) or not isinstance(operand, Tensor):
        return False
    return weight.is_cpu and is_plain(weight) and not operand.is_cpu and not operand.is_meta


def _rows(look_up: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    """Looks each distinct id up in RAM, and repeats its row on the GPU."""
    if ids.numel() == 1:
        return count_copy(look_up(ids.cpu()).to(ids.device))
    distinct, positions = ids.cpu().unique(return_inverse=True)
    return count_copy(look_up(distinct).to(ids.device))[positions.to(ids.device)]


def _embedded_rows(func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    if func is not functional.embedding or not _meet(args[1], args[0]):
        return None
    ids, table = args
    if kwargs.get("scale_grad_by_freq"):  # it counts the repeats
        return func(ids.cpu(), table, **kwargs).to(ids.device)
    return _rows(lambda ids: func(ids, table, **kwargs), ids)


def _indexed_rows(func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """A single index gives a view, which stays in RAM, so that an edit of it reaches the weight."""
    table, ids = args
    if not _meet(table, ids) or not (table.is_floating_point() or is_weight(table)):
        return None
    if ids.ndim == 0 or ids.dtype not in (torch.int32, torch.int64):
        return None
    rows = _rows(table.__getitem__, ids)
    if torch.is_grad_enabled():  # `batched_mm` looks up an expert for each token, and its product saves them
        kept_ids = ids.clone()
        note_origin(rows, table, lambda source: _rows(source.__getitem__, kept_ids))
    return rows


def _selected_rows(func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    if len(args) != 3 or kwargs or not _meet(args[0], args[2]):
        return None
    table, dimension, ids = args
    return count_copy(table.index_select(dimension, ids.cpu()).to(ids.device))


def _routed_groups(func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """A grouped product reads only the experts that have tokens."""
    from ...integrations.moe import _grouped_mm

    given = {name for name, value in kwargs.items() if value is not None}
    if len(args) != 2 or given != {"offs"} or not _meet(args[1], args[0]):
        return None
    states, experts = args
    if states.ndim != 2 or experts.ndim != 3:
        return None
    ends = kwargs["offs"].tolist()
    starts = [0, *ends[:-1]]
    routed = [expert for expert in range(len(ends)) if ends[expert] > starts[expert]] or [0]
    routed_ends = kwargs["offs"].new_tensor([ends[expert] for expert in routed])
    # Upstream chose its kernel for a weight on the CPU, and chooses again.
    return _grouped_mm(states, fetch_slices(experts, routed, states.device), routed_ends)


def _nonzero_batches(func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """Llama 4 gives each expert all tokens, and zeroes those that go elsewhere. Their gradient would not be zero."""
    if len(args) != 2 or kwargs or not _meet(args[1], args[0]) or args[0].requires_grad:
        return None
    states, experts = args
    routed = states.flatten(1).any(1).nonzero().flatten()
    if len(states) != len(experts) or len(routed) in (0, len(experts)):
        return None
    products = func(states[routed], fetch_slices(experts, routed.tolist(), states.device))
    return products.new_zeros(len(states), *products.shape[1:]).index_copy(0, routed, products)


def _product_without_tokens(func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """Some mixtures call each expert, also with no tokens."""
    if len(args) < 2 or kwargs or not _meet(args[1], args[0]) or args[0].numel():
        return None
    states, *weights = args

    def zeros(weight: Tensor | None) -> Tensor | None:
        if weight is None:
            return None
        if weight.requires_grad and torch.is_grad_enabled():  # its gradient is zero, and not None
            return weight[:0].sum().to(states.device).expand(weight.shape)
        return states.new_zeros((), dtype=weight.dtype).expand(weight.shape)

    return func(states, *map(zeros, weights))


RULES: dict[str, Callable[[Any, tuple, dict[str, Any]], Tensor | None]] = {
    "embedding": _embedded_rows,
    "__getitem__": _indexed_rows,
    "index_select": _selected_rows,
    "grouped_mm": _routed_groups,
    "_grouped_mm": _routed_groups,
    "grouped_mm_fallback": _routed_groups,
    "bmm": _nonzero_batches,
    "linear": _product_without_tokens,
    "matmul": _product_without_tokens,
}
