"""Finds the experts that a map offloads, and the kind of cache that suits each layer of them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from ..blocks import OFFLOADED, entry_for, routed_experts_in, top_k_of
from ..formats.wrappers import is_wrapper
from ..parsed_map import DeviceMap
from ..relocation import Weight
from .fused import FusedCache
from .own_layouts import CACHES_BY_CLASS
from .separate import large_tensors_of
from .stacked import StackedCache, has_interface


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel


@dataclass(frozen=True)
class ExpertLayer:
    path: str
    module: nn.Module
    experts: int
    top_k: int
    # The bytes of a slot
    expert_size: int
    # None if the experts are separate modules
    cache_class: type[StackedCache] | None


def expert_layers(model: nn.Module, quantizer: Any = None) -> list[ExpertLayer]:
    """Those that can be cached. Give the `quantizer` of a model whose weights are still to be packed."""
    holders = routed_experts_in(model)
    found = []
    for path, module in model.named_modules():
        if not _decodes(model, path):
            continue
        layer = _stacked(model, path, module)
        if layer is None and path in holders:
            layer = _separate(model, path, module, quantizer)
        if layer is not None:
            found.append(layer)
    return found


def offloaded_layers(layers: list[ExpertLayer], device_map: DeviceMap) -> list[ExpertLayer]:
    return [layer for layer in layers if _is_offloaded(layer.path, layer.module, device_map)]


def classes_left_out(model: nn.Module, layers: list[ExpertLayer], device_map: DeviceMap) -> set[str]:
    """The names of offloaded experts that are none of `layers`, and hold none."""
    holders = routed_experts_in(model)
    cached = {entry_for(layer.path, holders) for layer in layers}
    others = {path: module for path, module in holders.items() if path not in cached and _decodes(model, path)}
    return {type(module).__name__ for path, module in others.items() if _is_offloaded(path, module, device_map)}


def experts_among(holder: nn.Module) -> list[nn.Module]:
    """For separate experts. Another child may be a dropout."""
    return [child for child in holder.children() if any(map(large_tensors_of, child.modules()))]


def _decodes(model: "PreTrainedModel", path: str) -> bool:
    """An encoder runs once in a call, on all of its input."""
    return not (model.config.is_encoder_decoder and "encoder" in path.split("."))


def _is_offloaded(path: str, module: nn.Module, device_map: DeviceMap) -> bool:
    tensors = [*module.named_parameters(path), *module.named_buffers(path)]
    return any(device_map.place_of(name) in OFFLOADED for name, tensor in tensors if tensor.ndim > 1)


def _stacked(model: nn.Module, path: str, module: Any) -> ExpertLayer | None:
    cache_class = FusedCache if has_interface(module) else CACHES_BY_CLASS.get(type(module).__name__)
    experts = getattr(module, "num_experts", None)
    if cache_class is None or not isinstance(experts, int):
        return None
    # Other code may use an expert's number for anything.
    if not type(module).__module__.startswith("transformers."):
        return None
    weights = cache_class.weights_of(module).values()
    if not cache_class.has_rows(module) or any(map(is_wrapper, weights)):
        return None
    size = sum(weight.nbytes for weight in weights) // experts
    return ExpertLayer(path, module, experts, min(top_k_of(model, path), experts), size, cache_class)


def _separate(model: nn.Module, path: str, holder: nn.Module, quantizer: Any) -> ExpertLayer | None:
    experts = experts_among(holder)
    if len(experts) < 2 or len({type(expert) for expert in experts}) > 1 or large_tensors_of(holder):
        return None
    first = next(name for name, child in holder.named_children() if child is experts[0])
    size = 0.0
    for part_path, part in experts[0].named_modules(prefix=f"{path}.{first}"):
        for leaf, tensor in large_tensors_of(part).items():
            name = f"{part_path}.{leaf}"
            if quantizer is None:
                size += Weight(name, tensor).size
            else:
                size += tensor.numel() * quantizer.param_element_size(model, name, tensor)
    return ExpertLayer(path, holder, len(experts), min(top_k_of(model, path), len(experts)), int(size), None)
