"""Random images and audio in the layout a model expects."""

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
REALTIME_TOKENS = 8  # Realtime audio is added to the text, token by token: it must last for prompt and answer.
TOWER_CONFIGS = ("vision_config", "audio_config", "encoder_config", "encoder")


def media_inputs(model: PreTrainedModel) -> Inputs:
    if model.config.model_type == "kyutai_speech_to_text":
        # Only its `generate` takes the waveform, and it makes one token per frame.
        return {"input_values": torch.randn(1, 1, 8 * model.config.frame_size)}
    accepted = inspect.signature(model.forward).parameters
    recipe = RECIPES_BY_MODEL_TYPE.get(model.config.model_type)
    recipe = recipe or next((recipe for name, recipe in RECIPES_BY_ARGUMENT.items() if name in accepted), None)
    return {name: tensor for name, tensor in recipe(model).items() if name in accepted} if recipe else {}


def setting(model: PreTrainedModel, *names: str, default: Any = None) -> Any:
    """The first of `names` that a tower's config, or else the model's own, has."""
    # T5Gemma2 keeps its vision tower inside its encoder.
    owners = (model.config, getattr(model.config, "encoder", None))
    configs = [getattr(owner, tower, None) for owner in owners for tower in TOWER_CONFIGS] + [model.config]
    values = (getattr(config, name, None) for config in configs for name in names)
    return next((value for value in values if value is not None), default)


def _side(model: PreTrainedModel, name: str) -> int:
    size = setting(model, name, default=64)
    return size if isinstance(size, int) else size[0]


def _image(model: PreTrainedModel) -> Inputs:
    side = _side(model, "image_size")
    return {"pixel_values": torch.randn(1, 3, side, side), "image_sizes": torch.tensor([[side, side]])}


def _tiles(model: PreTrainedModel, count: int = 1) -> Inputs:
    side = _side(model, "image_size")
    return _image(model) | {"pixel_values": torch.randn(1, count, 3, side, side)}


def _patch_grid(model: PreTrainedModel) -> Inputs:
    width = 3 * setting(model, "temporal_patch_size", "patch_temporal", default=1) * _side(model, "patch_size") ** 2
    return {"pixel_values": torch.randn(SIDE**2, width), "image_grid_thw": torch.tensor([[1, SIDE, SIDE]])}


def _mel_bins(model: PreTrainedModel) -> int:
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim", "feature_size")
    return setting(model, *names, default=80)


def _with_masks(features: Tensor, frames: int) -> Inputs:
    mask = torch.ones(1, frames, dtype=torch.long)
    return {"input_features": features, "input_features_mask": mask, "feature_attention_mask": mask}


def _spectrogram(model: PreTrainedModel) -> Inputs:
    frames = 2 * setting(model, "max_source_positions", default=FRAMES // 2)
    return _with_masks(torch.randn(1, _mel_bins(model), frames), frames)


def _frames(model: PreTrainedModel) -> Inputs:
    return _with_masks(torch.randn(1, FRAMES, _mel_bins(model)), FRAMES)


def _waveform(model: PreTrainedModel) -> Inputs:
    return {"input_values": torch.randn(1, SAMPLES)}


def _channel_waveform(model: PreTrainedModel) -> Inputs:
    return {"input_values": torch.randn(1, 1, SAMPLES), "padding_mask": torch.ones(1, SAMPLES, dtype=torch.long)}


def _chunked_spectrogram(model: PreTrainedModel) -> Inputs:
    frames = 2 * setting(model, "n_window")
    return _with_masks(torch.randn(1, _mel_bins(model), frames), frames)


def _stacked_frames(model: PreTrainedModel) -> Inputs:
    return _with_masks(torch.randn(1, FRAMES, _mel_bins(model) * setting(model, "num_stacked_frames")), FRAMES)


def _unmasked_frames(model: PreTrainedModel) -> Inputs:
    return {"input_features": _frames(model)["input_features"]}


def _pixels(model: PreTrainedModel) -> Inputs:
    return {"pixel_values": _image(model)["pixel_values"]}


def _quantized_image(model: PreTrainedModel) -> Inputs:
    return {"pixel_values": torch.randn(1, 3, 8, 8), "image_sizes": torch.tensor([[8, 8]])}


def _square_patches(model: PreTrainedModel) -> Inputs:
    side = _side(model, "patch_size")
    return _patch_grid(model) | {"pixel_values": torch.randn(SIDE**2, 3, side, side)}


def _patch_sequence(model: PreTrainedModel, count: int = SIDE**2) -> Tensor:
    return torch.randn(1, count, 3 * _side(model, "patch_size") ** 2)


def _positions(side: int) -> Tensor:
    return torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]


def _positioned_patches(model: PreTrainedModel) -> Inputs:
    side = 2 * setting(model, "pooling_kernel_size")
    return {"pixel_values": _patch_sequence(model, side**2), "image_position_ids": _positions(side)}


def _merged_patches(model: PreTrainedModel) -> Inputs:
    width = 3 * setting(model, "model_patch_size") ** 2
    return {"pixel_values": torch.randn(1, 4, width), "image_position_ids": _positions(2)}


def _shaped_patches(model: PreTrainedModel) -> Inputs:
    return {
        "pixel_values": _patch_sequence(model),
        "spatial_shapes": torch.tensor([[SIDE, SIDE]]),
        "pixel_attention_mask": torch.ones(1, SIDE**2, dtype=torch.long),
    }


def _pooled_crops(model: PreTrainedModel) -> Inputs:
    return {
        "pixel_values": _patch_sequence(model),
        "image_token_pooling": torch.arange(SIDE**2).view(4, 4),
        "image_grids": torch.tensor([[2, 2, 0, 0]]),
        "image_num_crops": torch.tensor([1]),
        "image_position_ids": torch.nn.functional.pad(_positions(SIDE), (1, 0)),
    }


def _patch_strip(model: PreTrainedModel) -> Inputs:
    side = _side(model, "patch_size")
    return {"pixel_values": torch.randn(1, 3, side, side * SIDE**2), "target_sizes": torch.tensor([[SIDE, SIDE]])}


def _indexed_patches(model: PreTrainedModel) -> Inputs:
    patches = torch.randn(1, SIDE**2, setting(model, "patch_embed_hidden_size"))
    return {"flattened_patches": torch.cat([_positions(SIDE) + 1.0, patches], dim=-1)}


def _aspect_tiles(model: PreTrainedModel) -> Inputs:
    tiles = setting(model, "max_num_tiles")
    return {
        "pixel_values": _tiles(model, tiles)["pixel_values"][None],
        "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
        "aspect_ratio_mask": torch.ones(1, 1, tiles, dtype=torch.long),
    }


def _two_resolutions(model: PreTrainedModel) -> Inputs:
    side = model.config.high_res_vision_config.image_size
    return _image(model) | {"high_res_pixel_values": torch.randn(1, 3, side, side)}


def _channels_last_grid(model: PreTrainedModel) -> Inputs:
    side = _side(model, "patch_size")
    return _patch_grid(model) | {"pixel_values": torch.randn(SIDE**2, 2 * side, 2 * side, 3)}


def _channels_last_clips(model: PreTrainedModel) -> Inputs:
    side = _side(model, "patch_size")
    return {"pixel_values": torch.randn(4, setting(model, "temporal_patch_size"), side, side, 3)}


def _phi4_crops(model: PreTrainedModel) -> Inputs:
    return {
        "image_pixel_values": _tiles(model, 2)["pixel_values"],
        "image_sizes": _image(model)["image_sizes"],
        "image_attention_mask": torch.ones(1, 2, SIDE, SIDE),
    }


Recipe = Callable[[PreTrainedModel], Inputs]

# The first of these arguments that `forward` takes decides.
RECIPES_BY_ARGUMENT: dict[str, Recipe] = {
    "image_merge_sizes": lambda model: _patch_grid(model) | {"image_merge_sizes": torch.tensor([2])},
    "image_grid_thw": _patch_grid,
    "image_grid_hw": lambda model: {
        "pixel_values": _patch_sequence(model)[0],
        "image_grid_hw": torch.tensor([[SIDE, SIDE]]),
    },
    "image_token_pooling": _pooled_crops,
    "image_position_ids": _positioned_patches,
    "image_pixel_values": _phi4_crops,
    "spatial_shapes": _shaped_patches,
    "target_sizes": _patch_strip,
    "flattened_patches": _indexed_patches,
    "aspect_ratio_ids": _aspect_tiles,
    "high_res_pixel_values": _two_resolutions,
    "pixel_values_images": lambda model: {"pixel_values_images": _image(model)["pixel_values"]},
    "image_patches": lambda model: {"pixel_values": _patch_sequence(model)},
    "pixel_attention_mask": _tiles,
    "pixel_values": _image,
    "input_features": _spectrogram,
    "input_values": _waveform,
}

# For layouts that the signature does not give away.
MODEL_TYPES_BY_RECIPE: dict[Recipe, str] = {
    _pixels: "llava",
    _tiles: "idefics instructblipvideo",
    lambda model: _tiles(model, 2): "granite4_vision llava_next llava_next_video llava_onevision",
    lambda model: _tiles(model) | {"pixel_attention_mask": torch.ones(1, 1, dtype=torch.bool)}: "granite_docling",
    _quantized_image: "apertus1p5 chameleon emu3",
    _square_patches: "kimi_k25 paddleocr_vl",
    _merged_patches: "gemma4_unified",
    _channels_last_grid: "inkling2 inkling2_loop",
    _channels_last_clips: "inkling_mm_model",
    _frames: "canary cohere_asr cohere_asr_v2 seamless_m4t seamless_m4t_v2 speech_to_text",
    lambda model: _with_masks(torch.randn(1, FRAMES, setting(model, "asr_config").num_mel_bins), FRAMES): (
        "nemo_speechlm nemotron3_5_transcribe"
    ),
    _unmasked_frames: "granite_speech granite_speech_plus",
    _stacked_frames: "fun_asr_nano",
    _chunked_spectrogram: "qwen3_asr",
    _channel_waveform: "omniasr vibevoice vibevoice_asr",
    lambda model: _spectrogram(model) | {"padding_mask": torch.ones(1, SAMPLES)}: "moss_transcribe_diarize",
    lambda model: {"input_features": torch.randn(1, FRAMES, model.config.d_model)}: "pop2piano",
    lambda model: {"input_features": torch.randn(1, _mel_bins(model), 8 * REALTIME_TOKENS)}: "voxtral_realtime",
    lambda model: {"inputs": torch.randn(1, SAMPLES)}: "speech-encoder-decoder",
}
RECIPES_BY_MODEL_TYPE = {name: recipe for recipe, names in MODEL_TYPES_BY_RECIPE.items() for name in names.split()}
