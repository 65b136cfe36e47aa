"""
Loads a quantized model under a map that offloads.

Upstream's quantizers refuse such a map, or leave its layers unquantized. So they are told that every layer is on the
GPU that computes with it, and the loader sends each weight home as soon as it is packed.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..packed_experts.module import require_loaded
from ..utils.quantization_config import GgufConfig
from . import formats
from .blocks import OFFLOADED
from .device_maps import parse_device
from .offload import pinning
from .parsed_map import DeviceMap
from .patterns import expanded
from .relocation import CPU, Weight


def first_map(device_map: Any, offload_pinned: Any, config: Any, given: Any, gguf_file: str | None) -> Any:
    """`map_for_checks`, before there is a quantizer. It goes by the quantization config that upstream will choose."""
    saved = [getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    settings = saved[0] or saved[1] or given or (GgufConfig() if gguf_file else None)
    return _seen_map(device_map, offload_pinned, settings)


def map_for_checks(device_map: Any, offload_pinned: Any, quantizer: Any) -> Any:
    """The map that a quantizer is to accept. One of a format with no adapter judges the true map."""
    return _seen_map(device_map, offload_pinned, getattr(quantizer, "quantization_config", None))


def _seen_map(device_map: Any, offload_pinned: Any, settings: Any) -> Any:
    once_pinned = pinning.as_the_model_sees(device_map, offload_pinned)
    if not isinstance(device_map, dict) or formats.format_named(settings) is None:
        return once_pinned
    parsed = _parsed(device_map)
    if not parsed.has_offloading:
        return device_map
    if parsed.main == "cpu":
        return {"": "cpu"}
    return {name: parsed.computes_on(place) for name, place in parsed.entries.items()}


def preprocess(
    quantizer: Any,
    model: nn.Module,
    dtype: Any,
    device_map: Any,
    checkpoint_files: Sequence[str] | None,
    offload_pinned: Any,
    **for_experts: Any,
) -> None:
    """Has the quantizer replace the model's layers. It chooses them and their kernels by a map."""
    device_map = expanded(model, device_map)
    seen = map_for_checks(device_map, offload_pinned, quantizer)
    own = formats.format_named(quantizer.quantization_config)
    if own is None:  # it may be a user's class, which takes only upstream's arguments
        for_experts = {}
    else:
        own.adapt_quantizer(quantizer)
    if own is not None and seen is not device_map:
        offloaded = [name for name, place in _parsed(device_map).entries.items() if place in OFFLOADED]
        files = [str(file) for file in checkpoint_files or ()]
        for name in own.entries_to_reveal(quantizer, offloaded, bool(offload_pinned), files):
            seen[name] = device_map[name]
    quantizer.preprocess_model(
        model=model, dtype=dtype, device_map=seen, checkpoint_files=checkpoint_files, **for_experts
    )


def _parsed(device_map: dict[str, Any]) -> DeviceMap:
    return DeviceMap.of({name: parse_device(at, f"The device map entry {name!r}") for name, at in device_map.items()})


def finish(quantizer: Any, model: nn.Module, loading_info: Any) -> None:
    """The quantizer's last step, once the weights are in their places."""
    require_loaded(model, loading_info.missing_and_mismatched())
    own = formats.format_named(quantizer.quantization_config) or formats.Format()
    own.finish_loading(quantizer, model)


class Arrivals:
    """Tells upstream's loader where a weight is converted, and takes the result home."""

    def __init__(self, model: nn.Module, load_config: Any) -> None:
        self._model = model
        self._quantizer = load_config.hf_quantizer
        self._folder = load_config.disk_offload_folder
        self._map = DeviceMap.of(load_config.device_map or {"": "cpu"})
        has_adapter = formats.format_named(getattr(self._quantizer, "quantization_config", None)) is not None
        self._is_needed = has_adapter and self._map.has_offloading
        self._quantized_now: set[nn.Module] = set()
        if self._is_needed:
            self._require_movable_layers()

    def device_for(self, name: str, device: Any, needs_quantization: Any) -> Any:
        """A weight is quantized on the GPU, which is faster, and packs it as it would for itself."""
        if not self._is_needed or not needs_quantization or self._map.place_of(name) not in OFFLOADED:
            return device
        self._quantized_now.add(self._holder(name))
        return self._map.main

    def can_wait_on_disk(self, name: str, values: Tensor, expected: Tensor | None) -> bool:
        """Whether upstream's index of files can stand for it. That knows plain tensors of the right shape."""
        if self._quantizer is None:
            return expected is None or expected.shape == values.shape
        if not self._is_needed:
            return True
        holder = self._holder(name)
        return type(values) is Tensor and holder not in self._quantized_now and formats.format_of(holder) is None

    def send_home(self, name: str) -> None:
        """For the layer of a weight that has just been loaded."""
        if not self._is_needed or self._map.place_of(name) not in OFFLOADED:
            return
        holder = self._holder(name)
        if holder not in self._quantized_now and formats.format_of(holder) is None:
            return
        for leaf, tensor in holder._parameters.items():
            path = f"{name.rpartition('.')[0]}.{leaf}"
            if tensor is not None and not tensor.is_meta and (place := self._map.place_of(path)) in OFFLOADED:
                weight = Weight(path, tensor)
                weight.holders[path] = holder
                weight.target = "disk" if place == "disk" else CPU
                weight.move(self._folder)

    def _holder(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def _require_movable_layers(self) -> None:
        for name, module in self._model.named_modules():
            if self._map.place_of(name) in OFFLOADED:
                formats.prepare_to_move(module)
