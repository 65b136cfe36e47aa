"""A model without weights, built as `from_pretrained` would build it, and the bytes that each weight will take."""

from typing import Any

import torch

from ..integrations.accelerate import compute_module_sizes
from ..models.auto import AutoConfig, modeling_auto
from ..quantizers.auto import AutoHfQuantizer
from ..utils import ContextManagers


GENERATING = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)
DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def parse_dtype(dtype: Any) -> torch.dtype | None:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if dtype is None or name == "auto":
        return None
    parsed = getattr(torch, DTYPE_NAMES.get(name, name), None)
    if not isinstance(parsed, torch.dtype) or not parsed.is_floating_point or parsed.itemsize < 2:
        raise ValueError(f"{dtype!r} is not a dtype to compute in. Use float32, float16 or bfloat16.")
    return parsed


def empty_model(name_or_path: Any, dtype: torch.dtype | None, quantization_config: Any) -> tuple[Any, dict[str, int]]:
    """The sizes are by weight name. A tied weight counts under its source alone."""
    config = AutoConfig.from_pretrained(name_or_path, trust_remote_code=False)
    classes = [mapping[type(config)] for mapping in GENERATING if type(config) in mapping]
    if not classes:
        raise ValueError(f"{name_or_path} is a {config.model_type} model, which cannot generate.")
    # Of a class for the whole encoder-decoder and one for its decoder, the first comes later in `GENERATING`.
    named = [cls for cls in classes if cls.__name__ in (config.architectures or ())]
    model_class = named[0] if named else classes[-1 if config.is_encoder_decoder else 0]

    quantizer = None
    if (saved := getattr(config, "quantization_config", None)) is not None:
        quantizer = AutoHfQuantizer.from_config(saved, pre_quantized=True)
    elif quantization_config is not None:
        quantizer = AutoHfQuantizer.from_config(quantization_config, pre_quantized=False)
    config.dtype = dtype = dtype or config.dtype or torch.float32
    with ContextManagers(model_class.get_init_context(dtype, quantizer is not None, False, None)):
        model = model_class(config)
        if quantizer is not None:
            quantizer.preprocess_model(model=model, dtype=dtype, device_map=None, checkpoint_files=None)
    model.is_quantized = quantizer is not None

    sizes = compute_module_sizes(model, quantizer, only_modules=False)[0]
    kept_in_float32 = model._get_dtype_plan(dtype)
    weights = {}
    for name, weight in [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]:
        weights[name] = int(sizes.get(name, 0))
        if weights[name] == weight.numel() * 2 and any(f".{part}." in f".{name}." for part in kept_in_float32):
            weights[name] *= 2
        elif type(weight).__name__ == "Params4bit":  # a scale for each 64 values, itself quantized or in float32
            weights[name] += weight.numel() // 64 * (1 if weight.compress_statistics else 4)
    return model, weights
