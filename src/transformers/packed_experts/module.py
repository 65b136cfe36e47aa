"""The module that takes the place of a layer's fused experts."""

from collections.abc import Callable, Collection
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from ..utils.import_utils import is_cuda_stream_capturing
from .layout import Format, Projection, projection_names, projections_of
from .products import Groups, PackedStack, product


class _ExpertCache(Protocol):
    """What a cache of experts offers the module that it serves."""

    def call(self, forward: Callable[..., Tensor], module: nn.Module, /, *args: Tensor) -> Tensor: ...


class PackedExperts(nn.Module):
    """
    Made from plain experts in place, by `pack`. It keeps their settings, biases, activation and norm.

    A projection's quantized values have the name of its plain weight, and its scales add a suffix to that name.
    """

    _reads_weights_through_torch = True

    plain_class: type[Any]  # an architecture's own, with the methods that upstream's interface for experts adds
    packing: Format
    projections: dict[str, Projection]
    suffixes: tuple[str, ...]
    act_fn: Callable[[Tensor], Tensor]
    _expert_cache: _ExpertCache

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not isinstance(self, PackedExperts):  # a device hook still calls this function after `unpack`
            return type(self).forward(self, hidden_states, top_k_index, top_k_weights)
        if "_expert_cache" in vars(self):  # as upstream's interface does for plain experts
            return self._expert_cache.call(PackedExperts._compute, self, hidden_states, top_k_index, top_k_weights)
        return self._compute(hidden_states, top_k_index, top_k_weights)

    def _compute(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if top_k_index.numel() == 0:
            return torch.zeros_like(hidden_states)

        tokens, top_k = top_k_index.shape
        expert_ids = top_k_index.flatten().long()
        if tokens == 1 or is_cuda_stream_capturing():
            # An expert is unpacked for each token that it gets. That needs no wait for the GPU.
            outputs = self._run(hidden_states.repeat_interleave(top_k, dim=0), expert_ids, Groups(expert_ids))
        else:
            sorted_ids, order = expert_ids.sort(stable=True)
            routed, counts = sorted_ids.unique_consecutive(return_counts=True)
            outputs = self._run(hidden_states[order // top_k], sorted_ids, Groups(routed, counts.tolist()))
            outputs = outputs[order.argsort()]
        weighted = outputs.view(tokens, top_k, -1) * top_k_weights.unsqueeze(-1)
        return weighted.sum(dim=1).to(hidden_states.dtype)

    def _run(self, states: Tensor, expert_ids: Tensor, groups: Groups) -> Tensor:
        """`states` and `expert_ids` have a row for each pair of a token and one of its experts."""
        up, down = projection_names(self)
        states = self._project(up, states, expert_ids, groups)
        states = self.plain_class._apply_gate(self, states) if self.has_gate else self.act_fn(states)
        states = self._project(down, states, expert_ids, groups)
        if self.has_post_expert_norm:
            states = self._apply_post_expert_norm(states, expert_ids)
        return states

    def _apply_post_expert_norm(self, states: Tensor, expert_ids: Tensor) -> Tensor:
        return self.plain_class._apply_post_expert_norm(self, states, expert_ids)

    def _project(self, name: str, states: Tensor, expert_ids: Tensor, groups: Groups) -> Tensor:
        states = product(states, self.stack(name), groups)
        if self.has_bias:
            states = states + self._weight(f"{name}_bias")[expert_ids].to(states.dtype)
        return states

    def stack(self, name: str) -> PackedStack:
        tensors = {suffix: self._weight(name + suffix) for suffix in self.suffixes}
        return PackedStack(self.projections[name], self.packing, tensors)

    def _weight(self, name: str) -> Tensor:
        return cast(Tensor, self._parameters[name])

    def extra_repr(self) -> str:
        return f"{self.plain_class.__name__} in {type(self.packing).__name__}"


def packed_experts_in(model: nn.Module) -> dict[str, PackedExperts]:
    return {path: module for path, module in model.named_modules() if isinstance(module, PackedExperts)}


def require_loaded(model: nn.Module, missing: Collection[str]) -> None:
    """Raises if one of the weights that a checkpoint lacks belongs to packed experts."""
    for path, experts in packed_experts_in(model).items():
        for name, _ in experts.named_parameters(path, recurse=False):
            if name in missing:
                raise ValueError(
                    f"The checkpoint has no `{name}` of the right shape, and quantized experts cannot be "
                    "initialized at random. Load the model without quantization, and save it first."
                )


def pack(module: nn.Module, packing: Format) -> None:
    """Turns plain experts on `meta` into `PackedExperts`, whose values the loader then fills in."""
    experts = cast(PackedExperts, module)
    experts.plain_class = type(module)
    experts.packing = packing
    experts.projections = projections_of(experts)
    experts.__class__ = PackedExperts
    for name, projection in experts.projections.items():
        tensors = packing.empty(projection, "meta")
        experts.suffixes = tuple(tensors)
        for suffix, tensor in tensors.items():
            weight = nn.Parameter(tensor, requires_grad=False)
            vars(weight)["_is_hf_initialized"] = True  # or a model's `_init_weights` would draw floats for it
            experts.register_parameter(name + suffix, weight)


@torch.no_grad()
def unpack(experts: PackedExperts, dtype: torch.dtype) -> None:
    """Turns them back into plain experts, on the device on which they are."""
    for name in experts.projections:
        stack = experts.stack(name)
        projection = stack.projection
        device = experts.get_parameter(name).device
        weight = torch.empty(projection.experts, projection.outputs, projection.inputs, dtype=dtype, device=device)
        for ids in torch.arange(projection.experts, device=device).split(stack.experts_at_a_time):
            weight[ids] = stack.matrices_without_net(ids, dtype)
        for suffix in experts.suffixes:
            delattr(experts, name + suffix)
        experts.register_parameter(name, nn.Parameter(weight.mT.contiguous() if experts.is_transposed else weight))
    for weight in experts.parameters(recurse=False):
        weight.requires_grad_(True)
    experts.__class__ = experts.plain_class
    del experts.plain_class, experts.packing, experts.projections, experts.suffixes
