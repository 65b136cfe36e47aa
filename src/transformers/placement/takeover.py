"""
Does the offloading for accelerate's `dispatch_model`, `cpu_offload` and `disk_offload`, for a transformers model.

They end by attaching hooks that put `meta` tensors in the place of the weights, and nothing tells the model. So the
two functions that attach them are wrapped. Any other model gets accelerate's own.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import formats, targets
from .blocks import entry_for
from .direct_copies import check_pairs, gpus_among
from .dispatch import dispatch, undispatch
from .hooks import device_hook, is_model
from .loading import give_values
from .moves import whole_or_not_at_all
from .offload import disk
from .offload.folders import OwnFolder, own_folder
from .parsed_map import DeviceMap
from .places import canonical
from .relocation import CPU, Relocation, Weight, weights_of
from .targets import Placement


ATTACHING_FUNCTIONS = ("attach_align_device_hook", "attach_align_device_hook_on_blocks")


@functools.cache
def take_over_offloading() -> None:
    from accelerate import big_modeling

    for name in ATTACHING_FUNCTIONS:
        setattr(big_modeling, name, _ours_first(getattr(big_modeling, name)))


def _ours_first(attach: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(attach)
    def attach_ours_or_theirs(*args: Any, **kwargs: Any) -> None:
        options = inspect.signature(attach).bind(*args, **kwargs).arguments
        model = options.pop("module")
        if _is_ours(model):
            _check_gpus(model, options.get("execution_device"))
            if _offload(model, options):
                return
        attach(*args, **kwargs)

    return attach_ours_or_theirs


def _is_ours(model: nn.Module) -> bool:
    return any(is_model(part) or type(part).__module__.startswith("transformers.") for part in model.modules())


def _check_gpus(model: nn.Module, execution_device: Any) -> None:
    """Those that the weights are on, and those that they go to."""
    devices = execution_device.values() if isinstance(execution_device, Mapping) else [execution_device]
    places = [canonical(device) for device in devices if device is not None]
    check_pairs([*gpus_among(places), *(weight.device for weight in model.parameters())])


class _Store:
    """accelerate's `weights_map`: tensors in RAM, and an index of files."""

    def __init__(self, weights_map: Any) -> None:
        self._weights_map = weights_map
        self.in_ram: Mapping[str, Tensor] = getattr(weights_map, "state_dict", weights_map)
        self.index: Mapping[str, Mapping[str, str]] = getattr(weights_map, "index", {})
        self.parent_folder = getattr(weights_map, "save_folder", None)

    def reader(self, folder: OwnFolder | None) -> Callable[[str], Tensor | None]:
        files = None if folder is None else disk.Files(self.index, folder)

        def values_of(name: str) -> Tensor | None:
            if name in self.in_ram:
                return None if self.in_ram[name].is_meta else self.in_ram[name].cpu()
            if name not in self.index or files is None or folder is None:
                return None
            if "safetensors_file" in self.index[name]:
                return files.mapped(name)
            # The next model that is offloaded to that folder overwrites accelerate's own files in place.
            return disk.written(self._weights_map[name], name, folder)

        return values_of


def _offload(model: nn.Module, options: dict[str, Any]) -> bool:
    """Returns whether it has placed the model."""
    # accelerate moves a quantized weight by building it anew, which it cannot do for every format.
    splits_packed_layers = isinstance(options.get("offload"), Mapping) and any(map(formats.format_of, model.modules()))
    if options.get("weights_map") is None and not splits_packed_layers:
        return False
    store = _Store(options.get("weights_map") or {})
    device_map = _device_map(options, store)
    if device_map.main == "meta":
        return False
    offloads_buffers = options.get("offload_buffers", False)
    placement = Placement(device_map, offloads_buffers=offloads_buffers)
    if any(targets.needs_accelerates_hooks(weight, placement) for weight in weights_of(model)):
        return False

    folder = own_folder(store.parent_folder, dict(device_map.entries))
    give_values(model, store.reader(folder), folder)
    weights = weights_of(model)
    targets.aim(weights, placement)
    for weight in weights:
        is_packed = formats.format_of(weight.holders[weight.name]) is not None
        if (
            weight.target == CPU
            and not is_packed
            and weight.name in store.in_ram
            and not store.in_ram[weight.name].is_meta
        ):
            _take_values(weight, store.in_ram[weight.name])

    def finish() -> None:
        undispatch(model)
        dispatch(model, device_map, options.get("skip_keys"), options.get("preload_module_classes") or ())
        _note_origins(weights, device_map)

    whole_or_not_at_all(model, Relocation(weights, folder), finish)
    return True


def _device_map(options: dict[str, Any], store: _Store) -> DeviceMap:
    devices = options["execution_device"]
    if not isinstance(devices, Mapping):
        return DeviceMap.of({"": "disk" if store.index else "cpu"}, main=devices)
    is_offloaded = options["offload"]
    in_ram = {entry_for(name, is_offloaded) for name in store.in_ram}
    on_disk = {entry_for(name, is_offloaded) for name in store.index if name not in store.in_ram}
    entries = {}
    for name in is_offloaded:
        if not is_offloaded[name]:
            entries[name] = devices[name]
        elif name in on_disk or (store.index and name not in in_ram):
            entries[name] = "disk"
        else:
            entries[name] = "cpu"
    return DeviceMap.of(entries, main=devices[""])


def _take_values(weight: Weight, values: Tensor) -> None:
    """The caller's `state_dict` decides. Where accelerate made it from the model, it spares a second copy."""
    if weight.origin != CPU or values.data_ptr() != weight.tensor.data_ptr():
        weight.values_in_ram = values.detach().to(CPU, weight.tensor.dtype, copy=disk.is_on_disk(values))


def _note_origins(weights: list[Weight], device_map: DeviceMap) -> None:
    """As with accelerate's hooks, an offloaded module returns to where it was when its hook is removed."""
    for weight in weights:
        origin = weight.origin if isinstance(weight.origin, torch.device) else CPU
        if origin == weight.tensor.device or device_map.home_of(weight.holders) not in ("cpu", "disk"):
            continue
        for name, module in weight.holders.items():
            if (hook := device_hook(module)) is not None and hasattr(hook, "moved"):
                hook.moved[name.rpartition(".")[2]] = (origin, weight.tensor.device)
