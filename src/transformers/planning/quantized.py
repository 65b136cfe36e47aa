"""The size that each weight of a quantized checkpoint runs in, from its config. None of their runtimes is needed."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .matrices import FLOAT32, Matrix, PackedSize, matrices_of


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


INT32 = 4


def packed_sizes(model: "PreTrainedModel", settings: dict[str, Any]) -> dict[str, PackedSize]:
    """By name, for the weights that are quantized."""
    size_of = FORMATS[method_of(settings)]
    head = model.get_output_embeddings()
    # Only these two formats can quantize the head, and they say so.
    spares_head = not settings.get("lm_head") and size_of is not _compressed_tensors
    skipped = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ())]
    sizes = {}
    for name, count, matrix in matrices_of(model):
        is_head = model.get_submodule(matrix.module) is head
        if (is_head and spares_head) or _matches(matrix.module, skipped):
            continue
        if (size := size_of(matrix, settings)) is not None:
            input_groups = count * INT32 * matrix.columns if size_of is _gptq else 0
            sizes[name] = PackedSize(int(count * size), vectors=input_groups)
    return sizes


def method_of(settings: dict[str, Any]) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # early checkpoints name no method
        return "bitsandbytes"
    method = settings.get("quant_method")
    return str(getattr(method, "value", method)).lower()


def is_fp8(weights: dict[str, Any]) -> bool:
    """Of the `weights` in a group of compressed-tensors."""
    return weights.get("type") == "float" and weights.get("num_bits") == 8


def _matches(module: str, patterns: Any) -> bool:
    """Checkpoints name modules in full, by a part, by a wildcard or by "re:", and a VLM's by their former names."""
    names = {module, module.removeprefix("model."), module.replace(".language_model.", ".")}
    names.add(module.replace("model.language_model.", "language_model.model."))
    for pattern in patterns:
        if pattern.startswith("re:"):
            if any(re.match(pattern[3:], name) for name in names):
                return True
        elif "*" in pattern:
            wildcard = re.escape(pattern).replace(r"\.\*", "*").replace(r"\*", "*").replace("*", ".*")
            if any(re.search(rf"(^|\.){wildcard}($|\.)", name) for name in names):
                return True
        elif any(f".{pattern}." in f".{name}." for name in names):
            return True
    return False


def _awq(matrix: Matrix, settings: dict[str, Any]) -> float:
    bits = settings.get("bits") or settings.get("w_bit") or 4
    return matrix.packed(bits, settings.get("group_size") or settings.get("q_group_size") or 128, 2 + bits / 8)


def _gptq(matrix: Matrix, settings: dict[str, Any]) -> float | None:
    """It quantizes the blocks of the text model, and keeps each input's group."""
    is_outside = not re.search(r"\.\d+\.", matrix.module) or re.search("vis(ion|ual)|audio", matrix.module)
    listed = [name for names in settings.get("modules_in_block_to_quantize") or () for name in names]
    if (is_outside and "lm_head" not in matrix.module) or (
        listed and not matrix.is_expert and not _matches(matrix.module, listed)
    ):
        return None
    for pattern, own in (settings.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("-:").removeprefix("+:"), matrix.module):
            if pattern.startswith("-:"):
                return None
            settings = settings | own
            break
    return _awq(matrix, settings) + INT32 * matrix.columns


def _compressed_tensors(matrix: Matrix, settings: dict[str, Any]) -> float | None:
    """The first pass unpacks a weight, and keeps its scales. Fused experts load unpacked, and keep none."""
    is_fused = matrix.is_expert and matrix.module.endswith("experts")
    if is_fused or _matches(matrix.module, settings.get("ignore") or ()) or settings.get("format") == "dense":
        return None
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights")
        if not weights or not ("Linear" in group["targets"] or _matches(matrix.module, group["targets"])):
            continue
        if is_fp8(weights) and settings.get("use_optimized_inference"):
            return matrix.packed(8, None, FLOAT32)
        bits = 8 * matrix.itemsize
        if weights.get("strategy") in ("block", "tensor"):
            return matrix.in_blocks(bits, weights.get("block_structure"), matrix.itemsize)
        zero_point = 0 if weights.get("symmetric", True) else 1
        order = INT32 * matrix.columns if weights.get("actorder") == "group" else 0
        return matrix.packed(bits, weights.get("group_size"), matrix.itemsize + zero_point) + order
    return None


FORMATS: dict[str, Callable[[Matrix, dict[str, Any]], float | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": lambda matrix, settings: matrix.in_blocks(8, settings.get("weight_block_size", (128, 128)), FLOAT32),
    "fbgemm_fp8": lambda matrix, _: matrix.packed(8, None, 4),
    "mxfp4": lambda matrix, _: matrix.packed(4, 32, 1) if matrix.is_expert else None,
}
