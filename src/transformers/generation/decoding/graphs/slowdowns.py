"""Where a replayed step would be slower than a plain one. A wrong guess here costs speed and nothing else."""

from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from ....configuration_utils import PreTrainedConfig
from ....integrations import moe
from ....packed_experts.module import PackedExperts
from ....placement.expert_cache.base import cache_of
from ....placement.offload.pinned import is_pinned
from ....placement.refusals import NO_CURE_NEEDED, No
from ....utils.import_utils import get_device_type
from .cache_layers import has_keys, keys_of, values_of
from .redirect import CacheRedirect
from .rehearsal import as_if_captured


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel


# Both are fitted to Llama-3.1-8B's shape on an H200: 39 tokens a second plain, 129 replayed, 100 with 4,096 keys.
PYTHON_SECONDS_PER_LAYER = 0.8e-3
MASKED_SHARE_OF_BANDWIDTH = 0.5
# A dynamic layer is read and written as it grows, and read again by attention.
GROWTH_PASSES = 2
FLASH_PASSES = 1
# The estimate is coarse, so replay steps aside only for a loss beyond this factor.
MARGIN = 1.1
# Among more tokens than this, many share an expert.
MAX_TOKENS_UNPACKED_APART = 16


def slowdown(model: "PreTrainedModel", redirect: CacheRedirect, count: int, capacity: int) -> No | None:
    """Why not to replay steps of `count` tokens with a static cache of `capacity`, or None."""
    tokens = redirect.rows * count
    if tokens > 1 and any(map(_fetches_experts_by_token, model.modules())):
        reason = "on this GPU a graph would fetch a pinned expert for each token, where a plain step fetches it once"
        return No(reason, "Load it with an `expert_cache`, with which a graph does so too")
    has_packed_experts = any(isinstance(module, PackedExperts) for module in model.modules())
    if has_packed_experts and tokens > MAX_TOKENS_UNPACKED_APART:
        reason = "a graph would unpack a quantized expert for each token, where a plain step unpacks it once"
        return No(reason, f"Keep a step to {MAX_TOKENS_UNPACKED_APART} tokens over all rows")
    if _is_attention_slower(model, redirect, count, capacity):
        reason = "the text is so long that attention over a masked, static cache would cost more than replay saves"
        return No(reason, NO_CURE_NEEDED)
    return None


def _fetches_experts_by_token(module: nn.Module) -> bool:
    """Whether these are pinned experts that are read for each token in a graph alone, as by `batched_mm`."""
    if cache_of(module) is not None:
        return False
    if isinstance(module, PackedExperts):
        return any(map(is_pinned, module.parameters(recurse=False)))
    if not hasattr(module, "is_concatenated"):
        return False
    config = cast(PreTrainedConfig, module.config)
    if config._experts_implementation != "auto":
        return False
    if not any(map(is_pinned, module.parameters(recurse=False))):
        return False
    token = torch.empty(1, 1, device="meta")
    return as_if_captured(partial(moe.get_best_experts_implementation, module, token, token)) == "batched_mm"


def _is_attention_slower(model: "PreTrainedModel", redirect: CacheRedirect, count: int, capacity: int) -> bool:
    """A plain step takes as long as Python or the GPU, whichever is slower. A replayed one takes the GPU's time."""
    layers = [layer for layer in redirect.layers if has_keys(layer)]
    if not layers:
        return False
    config = model.config.get_text_config(decoder=True)
    is_plain_masked = redirect.rows * count > 1 or config._attn_implementation != "sdpa"
    # In bytes, at the GPU's full bandwidth
    weights = _dense_bytes(model)
    plain = weights
    replayed = weights
    for layer in layers:
        _, key_heads, length, _ = keys_of(layer).shape
        per_token = (keys_of(layer).nbytes + values_of(layer).nbytes) / max(length, 1)
        masked_passes = _masked_passes(config, key_heads)
        replayed += per_token * capacity * masked_passes
        attention_passes = masked_passes if is_plain_masked else FLASH_PASSES
        plain += per_token * length * (GROWTH_PASSES + attention_passes)
    python = len(redirect.layers) * PYTHON_SECONDS_PER_LAYER * _bandwidth(keys_of(layers[0]).device)
    return replayed > MARGIN * max(plain, python)


def _masked_passes(config: PreTrainedConfig, key_heads: int) -> float:
    """Under a mask, the keys that a group of query heads shares are first written out for each of them."""
    heads = getattr(config, "num_attention_heads", None)
    group = heads // key_heads if isinstance(heads, int) else 1
    passes = 1 + 2 * group if group > 1 else 1
    return passes / MASKED_SHARE_OF_BANDWIDTH


def _dense_bytes(model: nn.Module) -> float:
    """Without stacked experts, of which a step reads few."""
    return sum(weight.numel() * weight.element_size() for weight in model.parameters() if weight.ndim <= 2)


def _bandwidth(gpu: torch.device) -> float:
    """In bytes a second. A GPU that does not report it is taken to be fast."""
    bandwidth, _ = moe._DEVICE_STRATEGIES[get_device_type(gpu)](gpu)
    return bandwidth or float("inf")
