"""Seeded inputs for a tiny model, with a real image or recording where it takes one."""

import inspect

import torch
from torch import Tensor

from sweep.media import media_inputs
from sweep.placeholders import placeholder_id, placeholder_ids
from transformers import PreTrainedModel


TEXT_IDS = [21, 22, 23, 24, 25, 26]

# Multimodal model types that are given text alone, and why.
TEXT_ONLY: dict[str, str] = {
    "evolla": "its other input is a protein, for which there is no recipe",
    "mistral4": "the class is a text model, although the image-text mapping lists it",
}

# Encoder-decoders whose encoder reads a prompt as well as the image.
PROMPTED_ENCODERS = {"florence2", "t5gemma2", "udop"}


def generation_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    """Call this while `model` is on the CPU: its tower is run to count the placeholder tokens."""
    model_type = model.config.model_type
    accepted = inspect.signature(model.forward).parameters
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        media = {} if model_type in TEXT_ONLY else media_inputs(model)
        if media and model.config.is_encoder_decoder and model_type not in PROMPTED_ENCODERS:
            needs_prompt = model_type == "cohere_asr_v2"
            return media | ({"decoder_input_ids": torch.tensor([TEXT_IDS])} if needs_prompt else {})
        placeholders = placeholder_ids(model, media)
    if model_type == "kyutai_speech_to_text":
        return media

    input_ids = torch.tensor([TEXT_IDS[:2] + placeholders + TEXT_IDS[2:]])
    ones = torch.ones_like(input_ids)
    companions = {"attention_mask": ones}
    if placeholders:
        is_media = (input_ids == placeholder_id(model, media)).long()
        marks = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids", "image_embeds_position_mask")
        companions |= dict.fromkeys(marks, is_media)
    if media:
        companions["qformer_input_ids"] = torch.tensor([TEXT_IDS])
        companions["bbox"] = ones[..., None] * torch.tensor([0.1, 0.1, 0.2, 0.2])
        companions["image_attention_mask"] = ones[..., None]
    if "aspect_ratio_mask" in media:
        companions["cross_attention_mask"] = ones[..., None, None] * media["aspect_ratio_mask"]
    if model_type in ("musicgen_decoder", "musicgen_melody_decoder"):
        input_ids = input_ids.repeat(model.config.num_codebooks, 1)
    return {"input_ids": input_ids} | {name: value for name, value in companions.items() if name in accepted} | media


def loss_inputs(model: PreTrainedModel, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    model_type = model.config.model_type
    text = torch.tensor([TEXT_IDS])
    if model_type in ("musicgen_decoder", "musicgen_melody_decoder"):
        return inputs | {"labels": inputs["input_ids"].T[None]}
    if model_type == "dia":
        codes = text[..., None].repeat(1, 1, model.config.decoder_config.num_channels)
        return inputs | {"labels": codes[0].T.contiguous(), "decoder_input_ids": codes.roll(1, dims=1)}
    if model_type == "voxtral_realtime":
        frames = len(TEXT_IDS) * model.config.audio_length_per_tok
        return inputs | {"input_features": inputs["input_features"][..., :frames], "labels": text}
    if model_type == "kyutai_speech_to_text":
        # Its codec runs only in `generate`; `forward` takes the codes next to each text token.
        return {"input_ids": text[..., None].repeat(1, 1, 1 + model.config.num_codebooks), "labels": text}
    if model.config.is_encoder_decoder:
        return inputs | {"labels": text, "decoder_input_ids": text.roll(1)}
    # Some heads have no logit for a placeholder token.
    return inputs | {"labels": inputs["input_ids"].clamp(TEXT_IDS[0], TEXT_IDS[-1])}
