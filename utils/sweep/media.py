"""Random images and audio in the layout a model expects, and the tokens that stand for them in the prompt."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transformers import PreTrainedModel


Inputs = dict[str, Tensor]
SIDE = 4  # patches along each side of an image
FRAMES = 32
SAMPLES = 3200
TOWER_CONFIGS = ("vision_config", "audio_config", "encoder_config", "encoder")


def media_inputs(model: PreTrainedModel) -> Inputs:
    accepted = inspect.signature(model.forward).parameters
    recipe = RECIPES_BY_MODEL_TYPE.get(model.config.model_type)
    recipe = recipe or next((recipe for name, recipe in RECIPES_BY_ARGUMENT.items() if name in accepted), None)
    return {name: tensor for name, tensor in recipe(model).items() if name in accepted} if recipe else {}


def placeholder_ids(model: PreTrainedModel, media: Inputs) -> list[int]:
    """One placeholder token for each embedding that the tower makes of `media`."""
    modality = "image" if any("pixel" in name or "image" in name for name in media) else "audio"
    token_id = _setting(model, f"{modality}_token_id", f"{modality}_token_index")
    if not media or token_id is None:
        return []
    getter = f"get_{modality}_features"
    get_features = getattr(model.base_model, getter, None) or getattr(model, getter)
    accepted = inspect.signature(get_features).parameters
    features = get_features(**{name: tensor for name, tensor in media.items() if name in accepted})
    features = getattr(features, "pooler_output", features)
    return [token_id] * sum(part.numel() // part.shape[-1] for part in features)


def _setting(model: PreTrainedModel, *names: str, default: Any = None) -> Any:
    """The first of `names` that a tower's config, or else the model's own, has."""
    configs = [getattr(model.config, tower, None) for tower in TOWER_CONFIGS] + [model.config]
    values = (getattr(config, name, None) for config in configs for name in names)
    return next((value for value in values if value is not None), default)


def _side(model: PreTrainedModel, name: str) -> int:
    size = _setting(model, name, default=64)
    return size if isinstance(size, int) else size[0]


def _image(model: PreTrainedModel) -> Inputs:
    side = _side(model, "image_size")
    return {"pixel_values": torch.randn(1, 3, side, side), "image_sizes": torch.tensor([[side, side]])}


def _tiles(model: PreTrainedModel, count: int = 1) -> Inputs:
    side = _side(model, "image_size")
    return _image(model) | {"pixel_values": torch.randn(1, count, 3, side, side)}


def _patch_grid(model: PreTrainedModel) -> Inputs:
    width = 3 * _setting(model, "temporal_patch_size", default=1) * _side(model, "patch_size") ** 2
    return {"pixel_values": torch.randn(SIDE**2, width), "image_grid_thw": torch.tensor([[1, SIDE, SIDE]])}


def _mel_bins(model: PreTrainedModel) -> int:
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim", "feature_size")
    return _setting(model, *names, default=80)


def _with_masks(features: Tensor, frames: int) -> Inputs:
    mask = torch.ones(1, frames, dtype=torch.long)
    return {"input_features": features, "input_features_mask": mask, "feature_attention_mask": mask}


def _spectrogram(model: PreTrainedModel) -> Inputs:
    frames = 2 * _setting(model, "max_source_positions", default=FRAMES // 2)
    return _with_masks(torch.randn(1, _mel_bins(model), frames), frames)


def _frames(model: PreTrainedModel) -> Inputs:
    return _with_masks(torch.randn(1, FRAMES, _mel_bins(model)), FRAMES)


def _waveform(model: PreTrainedModel) -> Inputs:
    return {"input_values": torch.randn(1, SAMPLES)}


# The first argument that `forward` takes decides.
RECIPES_BY_ARGUMENT: dict[str, Callable[[PreTrainedModel], Inputs]] = {
    "image_grid_thw": _patch_grid,
    "pixel_attention_mask": _tiles,
    "pixel_values": _image,
    "input_features": _spectrogram,
    "input_values": _waveform,
}
RECIPES_BY_MODEL_TYPE: dict[str, Callable[[PreTrainedModel], Inputs]] = {}
