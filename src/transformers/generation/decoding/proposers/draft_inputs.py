"""Turns the inputs of a call into inputs for its draft, on the draft's device and in its dtype."""

import inspect
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ....modeling_outputs import BaseModelOutput
from ...configuration_utils import GenerationConfig
from ..capabilities.chunks import planned_chunk
from ..types import Call


if TYPE_CHECKING:
    from ....configuration_utils import PreTrainedConfig
    from ....modeling_utils import PreTrainedModel

TEXT_INPUTS = ("attention_mask", "position_ids", "inputs_embeds")


def prompt_inputs(
    call: Call, draft: "PreTrainedModel", prompt: Tensor, shares_tokenizer: bool
) -> tuple[dict[str, Any], GenerationConfig]:
    """The `model_kwargs` and the config for the prefill of `draft` over `prompt`, which has its own ids."""
    # For `num_return_sequences`, the draft need not encode each input again and again.
    copies = call.config.num_return_sequences or 1
    offered = _offered_by(call, draft, copies)
    if not shares_tokenizer:  # the ids and masks of the target's decoder mean nothing to it
        offered = offered if draft.config.is_encoder_decoder else {}
        offered = {name: value for name, value in offered.items() if not name.startswith("decoder_")}

    config = GenerationConfig(prefill_chunk_size=planned_chunk(draft, offered | {"input_ids": prompt}))
    kwargs = _for_one_copy(draft, prompt[::copies], call.inputs_tensor, offered, config)
    has_encoder = kwargs.get("encoder_outputs") is not None
    _, kwargs = draft._expand_inputs_for_generation(
        expand_size=copies, is_encoder_decoder=has_encoder, input_ids=prompt[::copies], **kwargs
    )
    return kwargs, config


def _offered_by(call: Call, draft: "PreTrainedModel", copies: int) -> dict[str, Any]:
    """
    What a draft may read of the target's inputs.

    The target has encoded its images by now. A draft of the same family encodes them again, from the raw inputs. Any
    other would want another number of placeholder tokens, so it gets the text alone.
    """
    kwargs = dict(call.model_kwargs)
    if copies > 1:
        kwargs = {name: value[::copies] if torch.is_tensor(value) else value for name, value in kwargs.items()}
        if (encoded := kwargs.get("encoder_outputs")) is not None:
            kwargs["encoder_outputs"] = BaseModelOutput(last_hidden_state=encoded[0][::copies])
    is_kin = _input_geometry(call.model.config) == _input_geometry(draft.config)
    if is_kin or call.model.config.is_encoder_decoder:
        return (call.raw_kwargs or {}) | kwargs
    return {name: value for name, value in kwargs.items() if name in TEXT_INPUTS}


def _input_geometry(config: "PreTrainedConfig") -> tuple[Any, ...]:
    vision = getattr(config, "vision_config", None)
    return config.model_type, getattr(vision, "image_size", None), getattr(vision, "patch_size", None)


def _for_one_copy(
    draft: "PreTrainedModel",
    ids: Tensor,
    encoder_input: Tensor | None,
    offered: dict[str, Any],
    config: GenerationConfig,
) -> dict[str, Any]:
    """It notes the prompt's length in `config`, as upstream does."""
    accepted = inspect.signature(draft.forward).parameters.keys()
    has_own_encoder = draft.config.is_encoder_decoder
    target_has_encoder = offered.get("encoder_outputs") is not None
    kwargs: dict[str, Any] = {}
    if has_own_encoder:
        kwargs = _encoded_by_the_draft(draft, encoder_input, offered, config)
    elif not target_has_encoder:
        kwargs = _decoder_only_inputs(draft, ids, offered)
    elif "encoder_outputs" in accepted:
        kwargs["encoder_outputs"] = _encoded_by_the_target(draft, offered)

    # The target's sequence may start earlier, in a cache or in embeddings that the draft does not get.
    prompt = kwargs.get("inputs_embeds", ids)
    length = prompt.shape[1]
    config._mask_length = length
    mask = offered.get("decoder_attention_mask" if target_has_encoder else "attention_mask")
    mask_name = "decoder_attention_mask" if has_own_encoder else "attention_mask"
    kwargs[mask_name] = None if mask is None else _for(draft, mask[:, mask.shape[1] - length :])
    for name in ("token_type_ids", "mm_token_type_ids"):
        if name in kwargs and (kwargs[name].shape[1] != length or not length):
            del kwargs[name]

    positions = kwargs.pop("position_ids", None)
    if "position_ids" in accepted and length and not has_own_encoder and not target_has_encoder:
        if positions is None or positions.ndim != 2 or positions.shape[1] != length:
            positions = draft._prepare_position_ids_for_generation(_for(draft, prompt), kwargs)
        kwargs["position_ids"] = positions

    if not has_own_encoder and "inputs_embeds" not in kwargs:  # its images and audio
        kwargs = draft._maybe_prepare_encoder_kwargs_for_generation(ids, kwargs, None, config)
    kwargs["use_cache"] = True
    if draft._supports_logits_to_keep():
        kwargs["logits_to_keep"] = 1
    return kwargs


def _decoder_only_inputs(draft: "PreTrainedModel", ids: Tensor, offered: dict[str, Any]) -> dict[str, Any]:
    kwargs = _tensors_for(draft, offered, inspect.signature(draft.forward).parameters.keys() - {"input_ids"})
    embeds = kwargs.pop("inputs_embeds", None)
    # Another model's embeddings mean little to the draft, so ids are better where they cover the prompt.
    if embeds is not None and embeds.shape[1] != ids.shape[1] and embeds.shape[-1] == _width(draft):
        kwargs["inputs_embeds"] = embeds
    return kwargs


def _encoded_by_the_draft(
    draft: "PreTrainedModel", encoder_input: Tensor | None, offered: dict[str, Any], config: GenerationConfig
) -> dict[str, Any]:
    """Or by the target, where the draft cannot read the encoder's input."""
    accepted = inspect.signature(draft.forward).parameters.keys() - {"input_ids", "inputs_embeds"}
    kwargs = _tensors_for(draft, offered, {name for name in accepted if not name.startswith("decoder_")})
    embeds = offered.get("inputs_embeds")
    has_foreign_embeds = embeds is not None and embeds.shape[-1] != _width(draft)
    if encoder_input is None or has_foreign_embeds or _is_made_up(encoder_input):
        return kwargs | {"encoder_outputs": _encoded_by_the_target(draft, offered)}
    main_name = getattr(draft.get_encoder(), "main_input_name", draft.main_input_name)  # FSMT's is a plain module
    name = main_name if embeds is None else "inputs_embeds"
    if name == "input_ids":
        encoder_input = encoder_input.clamp(max=draft.config.get_text_config().vocab_size - 1)
    return draft._maybe_prepare_encoder_kwargs_for_generation(_for(draft, encoder_input), kwargs, name, config)


def _is_made_up(encoder_input: Tensor) -> bool:
    """Given only `encoder_outputs`, `generate()` makes up ids of -100."""
    return not encoder_input.is_floating_point() and bool((encoder_input < 0).all())


def _encoded_by_the_target(draft: "PreTrainedModel", offered: dict[str, Any]) -> BaseModelOutput:
    states = offered["encoder_outputs"][0]
    if states.shape[-1] != _width(draft):
        raise ValueError(
            f"`assistant_model` has to read the target's `encoder_outputs` here, but their width is "
            f"{states.shape[-1]} and its own is {_width(draft)}. Pass the encoder's inputs to an encoder-decoder."
        )
    return BaseModelOutput(last_hidden_state=_for(draft, states))


def _width(draft: "PreTrainedModel") -> int:
    return draft.get_input_embeddings().weight.shape[-1]


def _tensors_for(draft: "PreTrainedModel", kwargs: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: _for(draft, value) for name, value in kwargs.items() if name in names and torch.is_tensor(value)}


def _for(draft: "PreTrainedModel", value: Tensor) -> Tensor:
    return value.to(draft.device, draft.dtype if value.is_floating_point() else None)
