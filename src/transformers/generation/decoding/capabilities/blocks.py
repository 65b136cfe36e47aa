"""
Whether a model scores a block of tokens as it would score them one at a time.

Causal attention does. A layer that looks at all the tokens of a pass does not, and a draft would then change the text.
"""

import sys
from typing import TYPE_CHECKING, Any

import torch

from ....placement.refusals import No
from .model_names import Quirk, has_quirk


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

# These keep activations in floating point, or scale them token by token, or by a stored scale.
TOKEN_WISE_METHODS = frozenset(
    ["aqlm", "auto-round", "awq", "bitnet", "eetq", "fbgemm_fp8", "fp8", "gemma", "gguf", "gptq"]
    + ["higgs", "hqq", "metal", "mxfp4", "mxfp8", "quanto", "sinq", "spqr", "vptq"]
)
# These have both kinds of layer, so each layer is asked.
MIXED_METHODS = frozenset(["bitsandbytes", "compressed-tensors", "torchao"])
TOKEN_WISE_GRANULARITIES = ("PerRow", "PerToken", "PerGroup")


SHARED_SCALE = No(
    "its quantized layers give the activations of all tokens of a pass one scale",
    "Scale them per token, or quantize the weights alone",
)


def obstacle_to_blocks(model: "PreTrainedModel") -> No | None:
    """Why `model` scores no block as it would single tokens, or None if it does."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None:
        method = quantizer.quantization_config.quant_method
        name = getattr(method, "value", method)
        if name not in TOKEN_WISE_METHODS | MIXED_METHODS:
            return No(f"{name} quantization is not known to treat each token of a pass alone", "Use another format")
    if has_activated_lora(model):
        return No("activated LoRA adapts only the last tokens of each pass", "Delete that adapter")
    if has_quirk(model, Quirk.ROUTES_ACROSS_TOKENS) and model.config.is_moe:
        return No("its router mixes the scores of all tokens of a pass", "Leave the draft out")
    for module in _decoding_modules(model):
        if found := _obstacle_in(module):
            return found
    return None


def longest_block(model: "PreTrainedModel") -> int:
    """The most tokens that one pass scores as single steps would."""
    if not has_quirk(model, Quirk.EXPERT_CAPACITY):
        return sys.maxsize
    return min(getattr(module, "expert_capacity", sys.maxsize) for module in _decoding_modules(model))


def has_activated_lora(model: "PreTrainedModel") -> bool:
    """Any loaded adapter counts, since a call can choose one for each row."""
    adapters = getattr(model, "peft_config", {})
    return any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters.values())


def has_learned_prompt(model: "PreTrainedModel") -> bool:
    """In a call of `generate()`. For the length of one, PEFT puts a method of its wrapper on the model."""
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", None)
    adapter = getattr(wrapper, "active_peft_config", None)
    return getattr(adapter, "is_prompt_learning", False)


def _decoding_modules(model: "PreTrainedModel") -> list[torch.nn.Module]:
    """All but an encoder's, which runs once whether there is a draft or not."""
    if not model.config.is_encoder_decoder:
        return list(model.modules())
    encoder = model.get_encoder()
    skipped = set() if encoder is model else set(encoder.modules())
    return [module for module in model.modules() if module not in skipped]


def _obstacle_in(module: torch.nn.Module) -> No | None:
    # A module's own fields are read from its `__dict__`, as a missing attribute is slow to report.
    fields = vars(module)
    if getattr(fields.get("state"), "threshold", 0) > 0:
        return No(
            "its 8-bit layers choose outlier columns over all tokens of a pass",
            "Load it in 4 bits, or with `llm_int8_threshold=0`, to use a draft",
        )
    if fields.get("moe_eval_capacity_token_fraction", 1) < 1:
        return No(
            "its experts drop tokens by the size of a pass, as `moe_eval_capacity_token_fraction` is below 1",
            "Leave that at 1",
        )
    if ".quantized.dynamic." in type(module).__module__:  # from torch's `quantize_dynamic`
        return SHARED_SCALE
    if _compressed_tensors_shares_scale(fields.get("quantization_scheme")):
        return SHARED_SCALE
    if any(_torchao_shares_scale(weight) for weight in module._parameters.values()):
        return SHARED_SCALE
    return None


def _compressed_tensors_shares_scale(scheme: Any) -> bool:
    sides = [getattr(scheme, name, None) for name in ("input_activations", "output_activations")]
    return any(side is not None and side.dynamic and side.strategy == "tensor" for side in sides)


def _torchao_shares_scale(weight: torch.Tensor | None) -> bool:
    settings = getattr(weight, "act_quant_kwargs", None)
    if settings is None or getattr(weight, "act_quant_scale", None) is not None:
        return False
    return type(getattr(settings, "granularity", None)).__name__ not in TOKEN_WISE_GRANULARITIES
