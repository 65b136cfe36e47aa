"""Turns the inputs of a call into inputs for its draft, on the draft's device and in its dtype."""

import copy
import inspect
from typing import Any

import torch

from ....modeling_outputs import BaseModelOutput
from ...configuration_utils import GenerationConfig


def prompt_inputs(draft: Any, input_ids: torch.Tensor, inputs_tensor: Any, model_kwargs: dict) -> tuple[dict, Any]:
    """The `model_kwargs` and the config for the draft's prefill. `model_kwargs` are the target's."""
    accepted = inspect.signature(draft.forward).parameters
    target_has_encoder = model_kwargs.get("encoder_outputs") is not None
    config = GenerationConfig()

    kwargs: dict[str, Any] = {}
    if draft.config.is_encoder_decoder:
        kwargs = _encoder_inputs(draft, inputs_tensor, model_kwargs, config)
    elif target_has_encoder and "encoder_outputs" in accepted:
        kwargs["encoder_outputs"] = _shared_encoding(draft, model_kwargs)
    elif not target_has_encoder:
        kwargs = _tensors_for(draft, model_kwargs, accepted.keys() - {"input_ids"})
        embeds = kwargs.pop("inputs_embeds", None)
        # Another model's embeddings mean little to the draft, so ids are better where they cover the prompt.
        if embeds is not None and embeds.shape[1] != input_ids.shape[1] and embeds.shape[-1] == _width(draft):
            kwargs["inputs_embeds"] = embeds
    # The target's sequence may start earlier, in a cache or in embeddings that the draft does not get.
    prompt = kwargs.get("inputs_embeds", input_ids)
    config._mask_length = length = prompt.shape[1]

    prefix = "decoder_" if draft.config.is_encoder_decoder else ""
    mask = model_kwargs.get("decoder_attention_mask" if target_has_encoder else "attention_mask")
    kwargs[f"{prefix}attention_mask"] = None if mask is None else _for(draft, mask[:, mask.shape[1] - length :])
    for name in ("token_type_ids", "mm_token_type_ids"):
        if name in kwargs and (kwargs[name].shape[1] != length or not length):
            del kwargs[name]
    positions = kwargs.pop("position_ids", None)
    if "position_ids" in accepted and length and not prefix and not target_has_encoder:
        if positions is None or positions.ndim != 2 or positions.shape[1] != length:
            positions = draft._prepare_position_ids_for_generation(_for(draft, prompt), kwargs)
        kwargs["position_ids"] = positions
    if not prefix and "inputs_embeds" not in kwargs:
        kwargs = draft._maybe_prepare_encoder_kwargs_for_generation(input_ids, kwargs, None, config)
    return kwargs | {"use_cache": True} | ({"logits_to_keep": 1} if draft._supports_logits_to_keep() else {}), config


def kwargs_for_draft(target: Any, draft: Any, model_kwargs: dict, raw_kwargs: dict, copies: int) -> dict[str, Any]:
    """
    What a draft may read of the target's `model_kwargs`.

    The target has encoded its images by now. A draft of the same family encodes them again, from `raw_kwargs`. Any
    other would want another number of placeholder tokens, so it gets the text alone.
    """
    if copies > 1:  # for `num_return_sequences`, which the draft need not encode again and again
        model_kwargs = {name: each[::copies] if torch.is_tensor(each) else each for name, each in model_kwargs.items()}
        if (encoded := model_kwargs.get("encoder_outputs")) is not None:
            model_kwargs["encoder_outputs"] = BaseModelOutput(last_hidden_state=encoded[0][::copies])
    is_kin = draft is None or _input_geometry(target.config) == _input_geometry(draft.config)
    if is_kin or target.config.is_encoder_decoder:
        return raw_kwargs | model_kwargs
    text = ("attention_mask", "position_ids", "inputs_embeds")
    return {name: value for name, value in model_kwargs.items() if name in text}


def _input_geometry(config: Any) -> tuple:
    vision = getattr(config, "vision_config", None)
    return config.model_type, getattr(vision, "image_size", None), getattr(vision, "patch_size", None)


def _encoder_inputs(draft: Any, inputs_tensor: Any, model_kwargs: dict, config: GenerationConfig) -> dict[str, Any]:
    accepted = inspect.signature(draft.forward).parameters.keys() - {"input_ids", "inputs_embeds"}
    kwargs = _tensors_for(draft, model_kwargs, {name for name in accepted if not name.startswith("decoder_")})
    embeds = model_kwargs.get("inputs_embeds")
    is_foreign = embeds is not None and embeds.shape[-1] != _width(draft)
    # Given only `encoder_outputs`, `generate()` makes up ids of -100.
    if inputs_tensor is None or is_foreign or (not inputs_tensor.is_floating_point() and (inputs_tensor < 0).all()):
        return kwargs | {"encoder_outputs": _shared_encoding(draft, model_kwargs)}
    name = draft.get_encoder().main_input_name if embeds is None else "inputs_embeds"
    if name == "input_ids":
        inputs_tensor = inputs_tensor.clamp(max=draft.config.get_text_config().vocab_size - 1)
    return draft._maybe_prepare_encoder_kwargs_for_generation(_for(draft, inputs_tensor), kwargs, name, config)


def _shared_encoding(draft: Any, model_kwargs: dict[str, Any]) -> BaseModelOutput:
    states = model_kwargs["encoder_outputs"][0]
    if states.shape[-1] != _width(draft):
        raise ValueError(
            f"`assistant_model` has to read the target's `encoder_outputs` here, but their width is "
            f"{states.shape[-1]} and its own is {_width(draft)}. Pass the encoder's inputs to an encoder-decoder."
        )
    return BaseModelOutput(last_hidden_state=_for(draft, states))


def _width(draft: Any) -> int:
    return draft.get_input_embeddings().weight.shape[-1]


def _tensors_for(draft: Any, kwargs: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: _for(draft, kwargs[name]) for name in kwargs if name in names and torch.is_tensor(kwargs[name])}


def _for(draft: Any, value: torch.Tensor) -> torch.Tensor:
    return value.to(draft.device, draft.dtype if value.is_floating_point() else None)


def translator_for(translator: Any, draft: Any, target_vocab_size: int) -> Any:
    """A copy for one pair of models, as upstream caches a translator for every pair that has these tokenizers."""
    own = copy.copy(translator)
    own._assistant_model_device = draft.device
    own._assistant_to_target_input_ids = translator._assistant_to_target_input_ids.to(draft.device)
    own.target_vocab_size = target_vocab_size
    return own
