"""Stand-ins on `meta` for a GPU's kernels, which save and allocate for the backward pass what those do."""

from typing import Any

import torch
from torch import Tensor, nn

from ..placement.attention_kernels import fuses_grouped_queries, is_fused
from .allocations import Kernels


class BackwardKernels(Kernels):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        if "grouped_mm" in name:
            return _GroupedProduct.apply(args[0], args[1])
        if name == "rand" and args in (([],), ((),), (1,)):
            return torch.ones(args[0])  # LayerDrop's draw, so that it skips no layer
        return super().__torch_function__(func, types, args, kwargs)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **options: Any
    ) -> Tensor:
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            attn_mask = query.new_empty(attn_mask.shape)
        group = query.shape[1] // key.shape[1]
        head_dim = query.shape[-1]
        lacks_kernel = self.on_gpu and group > 1 and not fuses_grouped_queries(query.dtype, head_dim)
        if self.on_gpu:
            holds_scores = not is_fused(query.dtype, head_dim, attn_mask is not None)
        else:
            holds_scores = bool(options.get("dropout_p"))

        if holds_scores or (lacks_kernel and len(query) == 1):
            return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, attn_mask, **options)[0]
        if lacks_kernel:
            key = key.repeat_interleave(group, dim=1)
            value = value.repeat_interleave(group, dim=1)
        return _FusedAttention.apply(query, key, value, attn_mask)


def save_input(layer: nn.Module, args: tuple, output: Tensor) -> Tensor:
    """A forward hook for a layer that will be quantized. In 8 bits, or offloaded, it saves its input though frozen."""
    return _SavesInput.apply(output, args[0]) if args and isinstance(output, Tensor) else output


class _SavesInput(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, states: Tensor) -> Tensor:
        context.save_for_backward(states)
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None


class _FusedAttention(torch.autograd.Function):
    """It saves its inputs, its output and one number for each query, and no scores."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        rows, heads, length, _ = query.shape
        output = query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        sums = query.new_empty(rows, heads, length, dtype=torch.float32)
        context.save_for_backward(query, key, value, mask, output, sums)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, mask, *_ = context.saved_tensors
        # The queries' gradient is summed in float32, and those of grouped keys and values are first for each head.
        scratch = [torch.empty_like(query, dtype=torch.float32)]
        if key.shape[1] < query.shape[1]:
            scratch += [each.new_empty(*query.shape[:2], *each.shape[2:]) for each in (key, value)]
        of_mask = None
        if context.needs_input_grad[3]:  # a learned bias, such as T5's
            of_mask = mask.new_empty(*query.shape[:3], key.shape[2])
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), of_mask


class _GroupedProduct(torch.autograd.Function):
    """Multiplies rows of states by their experts. It saves each factor only for the gradient of the other."""

    @staticmethod
    def forward(context: Any, states: Tensor, experts: Tensor) -> Tensor:
        trains_states, trains_experts = context.needs_input_grad
        context.shapes = states.shape, experts.shape
        context.save_for_backward(states if trains_experts else None, experts if trains_states else None)
        return states.new_empty(len(states), experts.shape[-1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        wanted = zip(context.shapes, context.needs_input_grad)
        return tuple(gradient.new_empty(shape) if is_wanted else None for shape, is_wanted in wanted)
