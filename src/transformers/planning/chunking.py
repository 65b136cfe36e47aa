"""The sizes of chunk in which a model may read a prompt whose pass does not fit whole."""

from dataclasses import replace
from typing import Any

from ..generation.decoding.capabilities.chunks import obstacle_in_model
from ..generation.utils import GenerationMixin
from .footprint import Footprint
from .workload import Workload


# From the fastest
CHUNKS = [8192, 4096, 2048, 1024, 512, 256, 128, 64, 32, 16]
# These scale all positions by the length so far, so a prompt's first chunks would get other keys than in one pass.
RESCALING_ROPES = ("dynamic", "longrope")


def with_smaller_chunks(target: Footprint, workload: Workload) -> list[Workload]:
    """`workload` in each chunk that is shorter than its own pass, from the longest."""
    if workload.training or target.model.config.is_encoder_decoder or not target.model.can_generate():
        return []
    longest = workload.prefill_chunk_size or target.length(workload)
    return [replace(workload, prefill_chunk_size=chunk) for chunk in CHUNKS if chunk < longest]


def may_chunk_unasked(target: Footprint) -> bool:
    """Whether `generate()` takes the model's prompts in chunks, and with the same result."""
    model = target.model
    config = target.config
    if not isinstance(model, GenerationMixin) or obstacle_in_model(model):
        return False
    quantization = target.empty.quantization.settings
    if quantization.get("load_in_8bit") and quantization.get("llm_int8_threshold") != 0:
        return False  # its outlier columns are chosen over a whole pass
    is_multimodal = config is not model.config
    if is_multimodal and not model._supports_mm_encoder_outputs():
        return False
    return getattr(config, "use_cache", True) and not _rescales(getattr(config, "rope_parameters", None))


def _rescales(rope: Any) -> bool:
    """`rope` holds the parameters, or those of each kind of layer."""
    if not isinstance(rope, dict):
        return False
    return rope.get("rope_type") in RESCALING_ROPES or any(map(_rescales, rope.values()))
