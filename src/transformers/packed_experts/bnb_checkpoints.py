"""Which experts a checkpoint of bitsandbytes has quantized. Its config does not say."""

from collections.abc import Iterable, Mapping
from typing import Any

from safetensors import safe_open
from torch import nn

from ..conversion_mapping import get_model_conversion_mapping
from ..core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from ..modeling_utils import load_state_dict
from .bnb_formats import SCALES, BnbFormat
from .layout import CODES, is_packable, projection_names


def keys_of(checkpoint_files: list[str] | None, state_dict: Mapping[str, Any] | None) -> list[str] | None:
    """None if there is no checkpoint, as for a plan. It reads no values."""
    if state_dict is not None:
        return list(state_dict)
    if checkpoint_files is None:
        return None
    keys: list[str] = []
    for file in checkpoint_files:
        if str(file).endswith(".safetensors"):
            with safe_open(file, framework="pt") as tensors:
                keys += tensors.keys()
        else:
            keys += load_state_dict(file, map_location="meta")
    return keys


def experts_with_scales(
    model: nn.Module, keys: Iterable[str], packing: BnbFormat, key_mapping: dict[str, str] | None
) -> dict[str, nn.Module]:
    """The modules into which a weight would load that has scales beside it."""
    packable = {path: module for path, module in model.named_modules() if is_packable(module)}
    paths = {
        f"{path}.{name}{suffix}": path
        for path, module in packable.items()
        for name in projection_names(module)
        for suffix in (CODES, SCALES)
    }
    conversions = get_model_conversion_mapping(model, key_mapping)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]

    found = {}
    for key in keys:
        if key.endswith(f".{packing.saved_scales}"):  # of one expert, or of any other linear layer
            key = key.removesuffix(packing.saved_scales) + "weight"
        elif not key.endswith(SCALES):
            continue
        renamed, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, paths)
        if path := paths.get(renamed) or paths.get(key):
            found[path] = packable[path]
    return found
