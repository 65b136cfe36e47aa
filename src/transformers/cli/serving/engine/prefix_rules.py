"""For which models and requests the cache of an earlier text gives the tokens of a fresh one."""

import hashlib
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ....cache_utils import Cache, DynamicCache
from ....generation.configuration_utils import GenerationConfig, GenerationMode
from ....generation.decoding.capabilities.blocks import longest_block, obstacle_to_blocks
from ....generation.decoding.capabilities.model_names import Quirk, has_quirk
from ....generation.decoding.capabilities.positions import first_rescaling
from ....generation.decoding.capabilities.vocabulary import PLACEHOLDER_NAMES
from ....generation.originals import is_from_library, is_original


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

# The inputs that have a value for each token. All others are taken to be images, video or audio.
PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.ASSISTED_GENERATION)
# Of the largest logit. Rounding stays below, and a wrong position or mask does not.
TOLERANCE_IN_FLOAT32 = 1e-3
TOLERANCE_IN_HALF = 0.1


def obstacle_to_reuse(model: "PreTrainedModel") -> str | None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        return "it is not a decoder-only language model"
    if has_quirk(model, Quirk.NO_BLOCK_STEPS) or not model._supports_default_dynamic_cache():
        return "its cache cannot be continued by several tokens"
    if has_quirk(model, Quirk.IMAGE_ONLY_IN_CACHE):
        return "its cache may be longer than its text"
    if hasattr(model, "has_talker") or not is_original(model._prepare_cache_for_generation):
        return "it makes a cache of its own"
    if not is_from_library(model.prepare_inputs_for_generation):
        return "it prepares its inputs by code of its own"
    if found := obstacle_to_blocks(model):
        return found.reason
    if longest_block(model) < sys.maxsize:
        return "its experts drop tokens by the size of a pass"
    return None


def prefill(model: "PreTrainedModel", inputs: dict[str, Tensor], length: int, cache: Cache) -> Tensor:
    """Feeds `cache` what it lacks of the first `length` tokens of a text, and returns the logits of the last."""
    start = {name: value[..., :length] for name, value in inputs.items()}
    settings = {"max_new_tokens": 1, "do_sample": False, "num_beams": 1, "use_cuda_graph": False, "use_cache": True}
    return model.generate(**start, **settings, cache=cache, return_dict_in_generate=True, output_logits=True).logits[0]


def try_out(model: "PreTrainedModel") -> Cache:
    """Reads a short text whole and in two parts. Returns its cache, or raises if the two differ."""
    ids = torch.arange(5, 13, device=model.device)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    whole = prefill(model, inputs, 8, DynamicCache(config=model.config))
    cache = DynamicCache(config=model.config)
    prefill(model, inputs, 5, cache)
    continued = prefill(model, inputs, 8, cache)
    tolerance = TOLERANCE_IN_FLOAT32 if model.dtype.itemsize >= 4 else TOLERANCE_IN_HALF
    are_close = torch.allclose(continued, whole, rtol=0, atol=tolerance * float(whole.nan_to_num(0, 0, 0).abs().max()))
    if cache.get_seq_length() != 8 or not are_close:
        raise ValueError("it reads a text otherwise in two parts than whole")
    return cache


def can_reuse(model: "PreTrainedModel", inputs: dict[str, Any], config: GenerationConfig) -> bool:
    """`config` is the request's."""
    has_plain_cache = config.use_cache is not False and config.cache_implementation is None
    has_one_row = config.get_generation_mode() in MODES and (config.num_return_sequences or 1) == 1
    if not has_plain_cache or not has_one_row or config.token_healing:
        return False
    rescaling = first_rescaling(model.config)
    if rescaling is not None and inputs["input_ids"].shape[1] + (config.max_new_tokens or rescaling) >= rescaling:
        return False
    # With token types, some models let earlier tokens attend to later ones.
    token_types = inputs.get("token_type_ids")
    media = media_in(inputs)
    if token_types is not None and (media or token_types.any()):
        return False
    are_tensors = all(isinstance(value, Tensor) for value in media.values())
    has_cross_attention = getattr(model.config.get_text_config(), "cross_attention_layers", None)
    return not media or (are_tensors and not has_cross_attention and end_of_media(model, inputs) > 0)


def media_in(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in PER_TOKEN and value is not None}


def end_of_media(model: "PreTrainedModel", inputs: dict[str, Any]) -> int:
    """The length of the text up to its last placeholder for an image, video or audio."""
    placeholders = {getattr(model.config, name, None) for name in PLACEHOLDER_NAMES}
    ids = inputs["input_ids"][0].tolist()
    return max((position + 1 for position, token in enumerate(ids) if token in placeholders), default=0)


def digest_of(media: dict[str, Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name, value in sorted(media.items()):
        digest.update(f"{name} {value.shape} {value.dtype}".encode())
        digest.update(value.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
