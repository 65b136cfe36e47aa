"""
Models the time of a model's pass from its size and its placement. It reads no clock, and asks the machine nothing.

Only ratios between two models matter, so the figures are those of one typical GPU and one typical CPU.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from ....placement.blocks import routed_experts_in, top_k_of
from ....placement.formats.wrappers import stored_bytes
from ....placement.hooks import EXPERT_CACHE
from ....placement.offload.pinned import is_pinned


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel


class Hardware(NamedTuple):
    bytes_per_second: float
    products_per_second: float
    # For a layer's Python and its small operations
    seconds_per_layer: float


GPU = Hardware(1e12, 25e12, 0.8e-3)
REPLAYED_GPU = GPU._replace(seconds_per_layer=0.05e-3)
CPU = Hardware(40e9, 75e9, 0.45e-3)
# In bytes a second: from locked RAM, and from other RAM
BUS = 25e9
PAGEABLE_BUS = BUS / 9
# The share of its experts that a pass is taken to fetch past a cache of them
CACHE_MISSES = 0.3


class Weights(NamedTuple):
    """A kind of weight."""

    bytes_per_second: float
    # Below 1 for routed experts
    share_per_token: float


@dataclass(frozen=True)
class Speed:
    hardware: Hardware
    layers: float
    bytes_by_kind: dict[Weights, float]
    products_per_token: float
    # Whether the host queues work ahead of the device, so that only the slower of the two counts
    is_queued: bool

    def seconds(self, tokens: int) -> float:
        """For a pass of so many tokens, over all rows."""
        reading = 0.0
        for kind, size in self.bytes_by_kind.items():
            share_read = 1 - (1 - kind.share_per_token) ** tokens
            reading += size * share_read / kind.bytes_per_second
        # The first token's products hide behind the reading.
        computing = (tokens - 1) * self.products_per_token / self.hardware.products_per_second
        python = self.layers * self.hardware.seconds_per_layer
        return max(python, reading + computing) if self.is_queued else python + reading + computing


def speed_of(
    model: "PreTrainedModel", is_replayed: bool = False, layers: int | None = None, bytes_share: float = 1.0
) -> Speed:
    """
    Args:
        layers: If only so many of its layers run.
        bytes_share: Below 1 if its kernel reads a smaller copy of the weights.
    """
    is_on_cpu = model.device.type == "cpu"
    hardware = CPU if is_on_cpu else REPLAYED_GPU if is_replayed else GPU
    depth = _depth(model)
    share_of_layers = 1.0 if layers is None else layers / depth
    head = model.get_output_embeddings()
    shares = shares_of_experts(model)

    bytes_by_kind: dict[Weights, float] = defaultdict(float)
    products = 0.0
    for module in model.get_decoder().modules() if model.config.is_encoder_decoder else model.modules():
        if module is head or isinstance(module, nn.Embedding):
            continue
        for weight in _matrices_of(module):
            kind = Weights(_bandwidth(weight, module, hardware), shares.get(module, 1.0))
            bytes_by_kind[kind] += stored_bytes(weight) * bytes_share * share_of_layers
            products += weight.numel() * kind.share_per_token * share_of_layers
    for weight in _matrices_of(head) if head is not None else []:
        bytes_by_kind[Weights(_bandwidth(weight, head, hardware), 1.0)] += stored_bytes(weight) * bytes_share
        products += weight.numel()
    return Speed(hardware, depth * share_of_layers, bytes_by_kind, products, not is_on_cpu and not is_replayed)


def _depth(model: "PreTrainedModel") -> int:
    config = model.config.get_text_config(decoder=True)
    return getattr(config, "num_decoder_layers", None) or getattr(config, "num_hidden_layers", None) or 1


def _matrices_of(module: nn.Module) -> list[Tensor]:
    """GPTQ has its weights in buffers. Other buffers, such as a mask, are not saved."""
    saved = [buffer for name, buffer in module._buffers.items() if name not in module._non_persistent_buffers_set]
    return [each for each in [*module._parameters.values(), *saved] if each is not None and each.ndim > 1]


def _bandwidth(weight: Tensor, module: nn.Module, hardware: Hardware) -> float:
    if hardware is CPU:
        return hardware.bytes_per_second
    if weight.device == torch.device("cpu"):
        bus = PAGEABLE_BUS
    elif is_pinned(weight):
        bus = BUS
    else:
        return hardware.bytes_per_second
    return bus / CACHE_MISSES if EXPERT_CACHE in vars(module) else bus


def shares_of_experts(model: "PreTrainedModel") -> dict[nn.Module, float]:
    """For each module that holds routed experts, the share of it that a token reads."""
    shares: dict[nn.Module, float] = {}
    for path, holder in routed_experts_in(model).items():
        count = getattr(holder, "num_experts", None) or len(holder._modules) or 1
        shares |= dict.fromkeys(holder.modules(), min(top_k_of(model, path) / count, 1.0))
    return shares
