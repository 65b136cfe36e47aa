"""Tiny, randomly initialised models, derived from each class's default config."""

import dataclasses
import re
from typing import Any

import torch

import transformers
from sweep.entries import Entry
from sweep.tiny_overrides import OVERRIDES
from sweep.tiny_sizes import CAPS, DEPTH_NAMES, HEAD_WIDTH, KEPT, LAYERS, REQUIRED, VOCABULARY
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel


RANDOMNESS = re.compile(r"dropout|layerdrop|pdrop|drop_?path|drop_rate|noise|jitter|mask_(time|feature)_prob")
TOKEN_ID = re.compile(r".*token_(id|ids|index)|.*_(start|end|newline|patch|subpatch|res|loc|mask|col)_id")
FIRST_REMAPPED_ID = 64
PLACEHOLDERS = {
    "image_token_id": 61,
    "image_token_index": 61,
    "audio_token_id": 62,
    "video_token_id": 63,
    "video_token_index": 63,
}
WRAPPED_ENCODERS = {"encoder-decoder": "bert", "vision-encoder-decoder": "vit", "speech-encoder-decoder": "wav2vec2"}
PATCHES_PER_SIDE = 4


def tiny_config(entry: Entry) -> PreTrainedConfig:
    if entry.model_type in WRAPPED_ENCODERS:
        return _wrapper_config(entry.model_type)
    config_class = getattr(transformers, entry.class_name).config_class
    overrides = {}
    if entry.kind == "causal" and "is_decoder" in _defaults(config_class):
        overrides["is_decoder"] = True
    return _shrink(config_class, {}, overrides, {})


def tiny_model(entry: Entry, config: PreTrainedConfig | None = None) -> PreTrainedModel:
    config = config or tiny_config(entry)
    torch.manual_seed(0)
    # In deterministic mode `torch.empty` is filled with NaN, which shows what a model leaves uninitialised.
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        model = getattr(transformers, entry.class_name)(config)
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
    model = model.float().eval()
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point() and tensor.isnan().any():
                tensor.normal_(std=0.02)
        for parameter in model.parameters():
            # A gate or projection that starts at zero would hide its whole branch from a comparison of outputs.
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(std=0.02)
    if entry.model_type == "musicgen":
        # Its own `generate` does not fill in this default.
        model.generation_config.num_return_sequences = 1
    if entry.model_type == "pop2piano":
        composers = range(model.config.composer_vocab_size)
        model.generation_config.composer_to_feature_token = {f"composer{i + 1}": i for i in composers}
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def _wrapper_config(model_type: str) -> PreTrainedConfig:
    encoder = _shrink(CONFIG_MAPPING[WRAPPED_ENCODERS[model_type]], {}, {}, {})
    decoder = _shrink(CONFIG_MAPPING["bert"], {}, {}, {})
    return CONFIG_MAPPING[model_type].from_encoder_decoder_configs(
        encoder, decoder, decoder_start_token_id=1, pad_token_id=0
    )


def _defaults(config_class: type[PreTrainedConfig]) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(config_class)}


def _shrink(
    config_class: type[PreTrainedConfig], values: dict[str, Any], overrides: dict[str, Any], token_ids: dict[int, int]
) -> PreTrainedConfig:
    """Build a small `config_class` from full-size `values`; `token_ids` keeps ids consistent across sub-configs."""
    overrides = OVERRIDES.get(config_class.model_type, {}) | overrides
    stored = values or vars(config_class())
    stored_names = {name: config_class.attribute_map.get(name, name) for name in _defaults(config_class)}
    values = {name: stored[stored_name] for name, stored_name in stored_names.items() if stored_name in stored}
    arguments: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            arguments[name] = _shrink(type(value), vars(value), overrides.pop(name, {}), token_ids)
        elif name in config_class.sub_configs and name in overrides:
            arguments[name] = _shrink(config_class.sub_configs[name], {}, overrides.pop(name), token_ids)
        elif value is None and name in REQUIRED:
            arguments[name] = REQUIRED[name]
        elif value is None and name in PLACEHOLDERS:
            arguments[name] = PLACEHOLDERS[name]
        elif name == "initializer_range" and value:
            # SAM-like towers start at 1e-10, where the image has no effect on the output.
            arguments[name] = max(value, 0.02)
        elif TOKEN_ID.fullmatch(name):
            arguments[name] = _remap_token_ids(value, token_ids)
        elif RANDOMNESS.search(name) and type(value) in (int, float, bool):
            arguments[name] = type(value)(0)
        else:
            arguments[name] = _cap(name, value)
    arguments |= _fewer_layers(values) | _smaller_image(values)
    if values.get("is_encoder_decoder") and values.get("decoder_start_token_id") is None:
        arguments["decoder_start_token_id"] = 0
    arguments |= overrides
    if arguments.get("rope_parameters") and "rope_parameters" not in overrides:
        arguments["rope_parameters"] = _fit_rope(arguments["rope_parameters"])
    return config_class(**arguments)


def _cap(name: str, value: Any) -> Any:
    if name in KEPT:
        return value
    if isinstance(value, list | tuple) and re.search(r"(_dim|_sizes?|_heads_per_layer|num_heads|_channels)$", name):
        return type(value)(_cap(name.removesuffix("_per_layer"), item) for item in value)
    if type(value) is not int:
        return value
    return next((min(value, cap) for pattern, cap in CAPS.items() if re.fullmatch(pattern, name)), value)


def _remap_token_ids(value: Any, token_ids: dict[int, int]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_remap_token_ids(item, token_ids) for item in value)
    if type(value) is not int or value < FIRST_REMAPPED_ID:
        return value
    return token_ids.setdefault(value, VOCABULARY - 1 - len(token_ids))


def _fewer_layers(values: dict[str, Any]) -> dict[str, Any]:
    """Keep the first layer of each kind, and cut every per-layer list down to those layers."""
    depth_name = next((name for name in DEPTH_NAMES if type(values.get(name)) is int), None)
    if depth_name is None or values[depth_name] <= LAYERS:
        return {}
    depth = values[depth_name]
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    per_layer = {name: value for name, value in lists.items() if len(value) == depth}
    kept = {kinds.index(kind) for kinds in per_layer.values() if isinstance(kinds[0], str) for kind in kinds} | {0}
    if len(kept) < LAYERS:
        kept.add(1)
    changes: dict[str, Any] = {depth_name: len(kept)}
    for name, value in lists.items():
        if name in per_layer and list(value) != list(range(depth)):
            changes[name] = _cap(name, type(value)(value[index] for index in sorted(kept)))
        elif value and re.search(r"_(indexes|indices|idxs|layers|layer_ids)$", name) and type(value[0]) is int:
            changes[name] = type(value)(range(len(kept)) if name in per_layer else [len(kept) - 1])
    return changes


def _smaller_image(values: dict[str, Any]) -> dict[str, Any]:
    if type(values.get("image_size")) is int and type(values.get("patch_size")) is int:
        return {"image_size": PATCHES_PER_SIDE * values["patch_size"]}
    return {}


def _fit_rope(parameters: dict[str, Any]) -> dict[str, Any]:
    fitted: dict[str, Any] = {
        name: _fit_rope(value) if isinstance(value, dict) else value for name, value in parameters.items()
    }
    if 0 < (fitted.get("partial_rotary_factor") or 1) < 1:
        fitted["partial_rotary_factor"] = 0.5
    if sections := fitted.get("mrope_section"):
        fitted["mrope_section"] = _split(int(HEAD_WIDTH * fitted.get("partial_rotary_factor", 1)) // 2, len(sections))
    return fitted


def _split(total: int, parts: int) -> list[int]:
    return [total // parts] * (parts - 1) + [total // parts + total % parts]
