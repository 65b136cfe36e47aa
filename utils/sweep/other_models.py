"""Speech, audio, vision and time series models outside the generating auto classes, and how a user calls each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from transformers import GenerationConfig
from transformers.models.bark.generation_configuration_bark import BarkGenerationConfig


# Puts a tensor on the device of the inputs.
Send = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Recipe:
    class_name: str
    use: Callable[[Any, Send], Any]
    # Without them, the default config is shrunk by the sweep's rules.
    settings: dict[str, Any] = field(default_factory=dict)
    generation_config: Callable[[], GenerationConfig] | None = None
    # It draws on the device of its inputs, and the CPU's noise differs from a GPU's.
    samples: bool = False


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _ids() -> Tensor:
    return torch.tensor([[21, 22, 23, 24, 25, 26]])


def _image(model: Any) -> Tensor:
    side = model.config.vision_config.image_size
    return _noise(1, 3, side, side)


def _text_and_image(model: Any, send: Send) -> Any:
    ids, pixels = send(_ids()), send(_image(model))
    return model.get_text_features(input_ids=ids), model.get_image_features(pixel_values=pixels)


def _image_guided_detection(model: Any, send: Send) -> Any:
    output = model.image_guided_detection(send(_image(model)), send(-_image(model)))
    return output.logits, output.target_pred_boxes


def _segment_anything(model: Any, send: Send) -> Any:
    points = {"input_points": send(torch.ones(1, 1, 1, 2)), "input_labels": send(torch.ones(1, 1, 1).long())}
    return model.get_image_embeddings(send(_image(model))), model.get_prompt_embeddings(**points)


def _encodec(model: Any, send: Send) -> Any:
    encoded = model.encode(send(_noise(1, 1, 32)))
    return encoded.audio_codes, model.decode(send(encoded.audio_codes), encoded.audio_scales).audio_values


def _codec(model: Any, send: Send) -> Any:
    codes = model.encode(send(_noise(1, 1, 64))).audio_codes
    return codes, model.decode(audio_codes=send(codes)).audio_values


def _text_to_speech(model: Any, send: Send) -> Any:
    voice = send(_noise(1, model.config.speaker_embedding_dim))
    return model.generate_speech(send(_ids()), voice, maxlenratio=1.0), model.generate(
        send(_ids()), None, voice, 0.5, 0, 1
    )


def _speech_to_speech(model: Any, send: Send) -> Any:
    voice = send(_noise(1, model.config.speaker_embedding_dim))
    return model.generate_speech(send(_noise(1, 1600)), voice, maxlenratio=1.0)


def _bark(model: Any, send: Send) -> Any:
    voice = {
        "semantic_prompt": torch.arange(8),
        "coarse_prompt": torch.arange(24).view(2, 12) % 16,
        "fine_prompt": torch.arange(48).view(4, 12) % 16,
    }
    voice = {name: send(prompt) for name, prompt in voice.items()}
    return model.generate(send(_ids()), attention_mask=send(torch.ones_like(_ids())), history_prompt=voice)


def _bark_generation_config() -> GenerationConfig:
    semantic = {"eos_token_id": 20, "semantic_pad_token": 20, "semantic_vocab_size": 20, "text_encoding_offset": 24}
    semantic |= {"text_pad_token": 62, "semantic_infer_token": 63, "max_input_semantic_length": 6}
    semantic |= {"max_new_tokens": 3, "do_sample": False}
    coarse = {"coarse_semantic_pad_token": 60, "coarse_infer_token": 61, "max_coarse_input_length": 16}
    coarse |= {"max_coarse_history": 12, "sliding_window_len": 8, "do_sample": False}
    fine = {"max_fine_history_length": 16, "max_fine_input_length": 32, "n_fine_codebooks": 4, "temperature": 1.0}
    config = BarkGenerationConfig(semantic, coarse, fine, sample_rate=300, codebook_size=16)
    return GenerationConfig.from_dict(config.to_dict())


def _bark_part(vocabulary: int) -> dict[str, Any]:
    sizes = {"num_layers": 2, "num_heads": 2, "hidden_size": 16, "block_size": 64, "initializer_range": 0.2}
    return sizes | {"input_vocab_size": vocabulary, "output_vocab_size": vocabulary}


def _transcribe(model: Any, send: Send) -> Any:
    features = send(_noise(1, 32, model.config.encoder_config.num_mel_bins))
    return model.generate(input_features=features, attention_mask=send(torch.ones(1, 32).long()))


def _forecast(model: Any, send: Send) -> Any:
    length = model.config.context_length + max(model.config.lags_sequence)
    return model.generate(
        past_values=send(_noise(1, length)),
        past_time_features=send(_noise(1, length, 1)),
        past_observed_mask=send(torch.ones(1, length)),
        future_time_features=send(_noise(1, model.config.prediction_length, 1)),
    ).sequences


def _forecast_from_patches(model: Any, send: Send) -> Any:
    return model.generate(send(_noise(1, model.config.context_length, 1))).sequences


def _contacts(model: Any, send: Send) -> Any:
    model.set_attn_implementation("eager")
    return model.predict_contacts(send(_ids()), send(torch.ones_like(_ids())))


def _listen(model: Any, send: Send) -> Any:
    return model(send(_noise(1, 1600))).last_hidden_state


LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODEC = {"hidden_size": 8, "num_filters": 2, "upsampling_ratios": [2, 2], "codebook_size": 16, "num_lstm_layers": 1}
ENCODEC |= {"sampling_rate": 300, "target_bandwidths": [3.0]}  # type: ignore[dict-item]
DAC = {"encoder_hidden_size": 4, "decoder_hidden_size": 8, "downsampling_ratios": [2, 2], "n_codebooks": 2}
MIMI = LAYERS | {"num_filters": 2, "upsampling_ratios": [2, 2], "sampling_rate": 100, "num_key_value_heads": 2}
MIMI |= {"codebook_size": 16, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "num_quantizers": 2}
BARK = {
    "semantic_config": _bark_part(64),
    "coarse_acoustics_config": _bark_part(64),
    "fine_acoustics_config": _bark_part(17) | {"n_codes_total": 4},
    "codec_config": ENCODEC | {"model_type": "encodec"},
}
SERIES = {"prediction_length": 2, "context_length": 8, "lags_sequence": [1], "num_time_features": 1, "d_model": 8}
SERIES |= {"num_parallel_samples": 2, "distribution_output": "normal"}  # type: ignore[dict-item]
PATCHES = {"context_length": 8, "patch_length": 2, "patch_stride": 2, "prediction_length": 2, "d_model": 8}
PATCHES |= {"num_parallel_samples": 2, "distribution_output": "normal", "loss": "nll"}  # type: ignore[dict-item]
SAM = {
    "vision_config": LAYERS | {"image_size": 16, "patch_size": 4, "output_channels": 16, "num_pos_feats": 8},
    "prompt_encoder_config": {"hidden_size": 16, "image_size": 16, "patch_size": 4},
    "mask_decoder_config": {"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
}
PROTEINS = LAYERS | {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32}

# By model type.
RECIPES = {
    "aimv2": Recipe("Aimv2Model", _text_and_image),
    "altclip": Recipe("AltCLIPModel", _text_and_image),
    "blip": Recipe("BlipModel", _text_and_image),
    "chinese_clip": Recipe("ChineseCLIPModel", _text_and_image),
    "clip": Recipe("CLIPModel", _text_and_image),
    "clipseg": Recipe("CLIPSegModel", _text_and_image),
    "flava": Recipe("FlavaModel", lambda model, send: model.get_text_features(send(_ids()))),
    "metaclip_2": Recipe("MetaClip2Model", _text_and_image),
    "siglip": Recipe("SiglipModel", _text_and_image),
    "owlvit": Recipe("OwlViTForObjectDetection", _image_guided_detection),
    "owlv2": Recipe("Owlv2ForObjectDetection", _image_guided_detection),
    "sam": Recipe("SamModel", _segment_anything, SAM),
    "encodec": Recipe("EncodecModel", _encodec, ENCODEC),
    "dac": Recipe("DacModel", _codec, DAC | {"codebook_size": 16}),
    "mimi": Recipe("MimiModel", _codec, MIMI | {"upsample_groups": 16}),
    "speecht5": Recipe("SpeechT5ForTextToSpeech", _text_to_speech),
    "speecht5_voice": Recipe("SpeechT5ForSpeechToSpeech", _speech_to_speech),
    "bark": Recipe("BarkModel", _bark, BARK, _bark_generation_config),
    "parakeet_ctc": Recipe("ParakeetForCTC", _transcribe),
    "wavlm": Recipe("WavLMModel", _listen),
    "time_series_transformer": Recipe("TimeSeriesTransformerForPrediction", _forecast, SERIES),
    "informer": Recipe("InformerForPrediction", _forecast, SERIES | {"attention_type": "full"}),
    "autoformer": Recipe("AutoformerForPrediction", _forecast, SERIES | {"label_length": 2, "moving_average": 3}),
    "patchtst": Recipe("PatchTSTForPrediction", _forecast_from_patches, PATCHES, samples=True),
    "patchtsmixer": Recipe("PatchTSMixerForPrediction", _forecast_from_patches, PATCHES, samples=True),
    "esm": Recipe("EsmForMaskedLM", _contacts, PROTEINS),
}
