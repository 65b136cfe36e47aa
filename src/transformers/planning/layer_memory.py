"""What one block needs besides its weights, from its config: its cache, and a bound for when it cannot be traced."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from ..cache_utils import get_layer_types_and_kwargs
from ..configuration_utils import PreTrainedConfig
from ..placement.attention_kernels import fuses_grouped_queries
from .workload import Workload


FLOAT32 = 4
# How many tensors of each width are alive at one time in a block: residuals, norms in float32, queries, keys, values.
HIDDEN_COPIES = 10
FEED_FORWARD_COPIES = 3
SCORE_COPIES = 3
# Without fused kernels, a recurrent layer works on chunks of this many tokens, in float32.
CHUNK = 64
CHUNK_COPIES = 16


@dataclass(frozen=True)
class LayerMemory:
    """In bytes, for one row."""

    key_values: int = 0  # per token
    window: int | None = None
    cross_key_values: int = 0  # per token of the encoder
    state: int = 0
    activations: int = 0  # per token
    heads: int = 0
    group: int = 1  # the query heads that share a head of keys
    # Whether attention holds its scores: always, or on a GPU for a single row
    is_eager: bool = False
    lacks_kernel: bool = False
    # If it does not follow the text: the positions of an image or of Whisper's 30 seconds.
    fixed_length: int | None = None
    encoder_length: int | None = None

    def cache(self, length: int) -> int:
        kept = length if self.window is None else min(length, self.window - 1)
        return self.key_values * kept + self.cross_key_values * (self.encoder_length or length) + self.state

    def prompt_surplus(self, length: int, count: int) -> int:
        """Until its next step, a sliding layer's window is a view into the keys of the last `count` tokens too."""
        return 0 if self.window is None else self.key_values * max(min(length - self.window + 1, count), 0)

    def working(self, length: int, count: int, workload: Workload) -> int:
        """For a pass of `count` tokens, with the copy that the cache makes of itself as it grows."""
        length = self.fixed_length or length
        if self.fixed_length:
            count = self.fixed_length
        elif self.state:
            count = max(count, CHUNK)
        keys = max(length, self.encoder_length or 0) if self.cross_key_values else length
        has_scores = self.is_eager or (self.lacks_kernel and workload.on_gpu and workload.rows == 1)
        fills_window = bool(self.window and self.window <= length)
        has_mask = workload.batch_size > 1 or count < length or fills_window

        per_pair = 0  # of a query and a key
        if has_scores:
            per_pair += SCORE_COPIES * FLOAT32 * self.heads
        if has_mask and self.heads:
            per_pair += 1 + FLOAT32  # the mask as booleans, and as floats
        return (self.activations + per_pair * keys) * count + self.key_values * length + 4 * self.state


class CacheLayer(NamedTuple):
    """The layer of the cache that a block of the decoder has."""

    position: int
    kind: str  # such as "full_attention"
    window: int | None


def cache_layers(config: PreTrainedConfig) -> list[CacheLayer]:
    """Those of the decoder that has this config."""
    kinds, settings = get_layer_types_and_kwargs(config)
    windows = [each.get("sliding_window") for each in settings]
    return [CacheLayer(position, kind, window) for position, (kind, window) in enumerate(zip(kinds, windows))]


def block_memory(
    block: nn.Module, config: Any, dtype: Any, cached: CacheLayer | None, has_encoder: bool
) -> LayerMemory:
    """`config` is that of the block's stack. `cached` is None outside the decoder."""
    layer = config if cached is None else config.per_layer_config[cached.position]
    itemsize = dtype.itemsize
    hidden = getattr(layer, "hidden_size", None) or max(
        weight.shape[-1] for weight in block.parameters() if weight.ndim
    )
    heads = getattr(layer, "num_attention_heads", None) or getattr(layer, "num_heads", 1)
    heads = heads if isinstance(heads, int) else max(heads)  # by stage
    # Each token goes through several experts, whose weights may be stacked.
    widest = max(max(weight.shape[-2:]) for weight in block.parameters() if weight.ndim)
    experts = getattr(layer, "num_experts_per_tok", None) or 1
    activations = itemsize * (HIDDEN_COPIES * hidden + FEED_FORWARD_COPIES * widest) * experts + 2 * FLOAT32 * hidden
    key_heads = getattr(layer, "num_key_value_heads", None) or heads
    is_grouped = key_heads != heads
    group = max(heads // key_heads, 1) if isinstance(key_heads, int) else 1
    attention: dict[str, Any] = {
        "is_eager": config._attn_implementation in (None, "eager"),
        "lacks_kernel": is_grouped and not fuses_grouped_queries(dtype, 64),
    }
    audio_length = getattr(config, "max_source_positions", None)
    if cached is None:
        side = getattr(config, "image_size", None)
        patch = getattr(config, "patch_size", None)
        patches = (side // patch) ** 2 + 1 if isinstance(side, int) and isinstance(patch, int) else None
        return LayerMemory(activations=activations, heads=heads, fixed_length=audio_length or patches, **attention)

    kind = cached.kind
    state = 0
    if kind in ("conv", "linear_attention") or "hybrid" in kind:
        state = _state_bytes(block, itemsize)
    if state:
        activations += CHUNK_COPIES * FLOAT32 * widest
    key_values = 0
    if "attention" in kind.replace("linear_attention", "") or "hybrid" in kind:
        key_values = itemsize * _key_value_width(block, layer)
    return LayerMemory(
        key_values=key_values,
        window=cached.window,
        cross_key_values=key_values if has_encoder else 0,
        state=state,
        activations=activations,
        heads=heads if key_values else 0,
        group=group,
        encoder_length=audio_length,
        **attention,
    )


def _key_value_width(block: nn.Module, layer: Any) -> int:
    """The values that attention caches for a token."""
    for module in block.modules():
        if isinstance(latent := getattr(module, "kv_a_proj_with_mqa", None), nn.Linear):
            return latent.out_features
        for key, value in (("k_proj", "v_proj"), ("k", "v"), ("key", "value")):
            if isinstance(keys := getattr(module, key, None), nn.Linear):
                return keys.out_features + (getattr(module, value, None) or keys).out_features
    heads = layer.num_attention_heads
    is_multi_query = getattr(layer, "multi_query", False) and not getattr(layer, "new_decoder_architecture", False)
    key_heads = 1 if is_multi_query else getattr(layer, "num_key_value_heads", None) or heads
    return 2 * key_heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads)


def _state_bytes(block: nn.Module, itemsize: int) -> int:
    """The last inputs of each short convolution, and the recurrent state, which is in float32."""
    total = 0
    module: Any  # each architecture has its own attributes
    for module in block.modules():
        if isinstance(module, nn.Conv1d):
            total += module.in_channels * module.kernel_size[0] * itemsize
        elif (decay := getattr(module, "A_log", None)) is not None and hasattr(module, "ssm_state_size"):  # Mamba
            total += FLOAT32 * (decay.numel() if decay.ndim > 1 else module.intermediate_size * module.ssm_state_size)
        elif hasattr(module, "head_k_dim") and hasattr(module, "num_v_heads"):  # the delta rule
            total += FLOAT32 * module.num_v_heads * module.head_k_dim * module.head_v_dim
        elif decay is not None:
            total += FLOAT32 * module.num_heads * module.head_dim**2
    return total
