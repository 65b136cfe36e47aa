"""What offloading a weight does: how much of it leaves the GPU, and how much of it a decoded token fetches."""

import re

from torch import Tensor, nn

from ..placement.blocks import entry_for, routed_experts_in
from .empty_model import EmptyModel
from .quantized import OFFLOADABLE, method_of


# The encoder's keys and values are computed once, and then cached.
CROSS_ATTENTION = re.compile(r"(encoder_attn|EncDecAttention|cross_attn)\.[kv](_proj)?\.")
TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_selected_experts", "top_k")
EXPERT_COUNT = ("num_experts", "num_routed_experts", "total_experts", "moe_num_experts")


class Offloading:
    def __init__(self, empty: EmptyModel) -> None:
        self._empty, model, settings = empty, empty.model, empty.quantization
        self.experts = routed_experts_in(model)
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._generates = model.can_generate()
        self._decoding = empty.decoder_modules()
        is_bitsandbytes = bool(settings.get("load_in_4bit") or settings.get("load_in_8bit"))
        self._is_unpacked = bool(settings.get("llm_int8_enable_fp32_cpu_offload"))
        self.needs_pinning = is_bitsandbytes and not self._is_unpacked
        self._takes_packed = is_bitsandbytes or method_of(settings) in OFFLOADABLE

    def is_possible(self, name: str) -> bool:
        return self._takes_packed or name not in self._empty.packed

    def staying(self, name: str) -> int:
        """The bytes that remain on the GPU: buffers, and beside pinned weights their scales and all vectors."""
        size, weight = self._empty.sizes.get(name, 0), self._parameters.get(name)
        if weight is None or (self.needs_pinning and weight.ndim < 2) or not self.is_possible(name):
            return size
        if self.needs_pinning and name in self._empty.packed:
            return size - weight.numel() // (2 if self._empty.quantization.get("load_in_4bit") else 1)
        return 0

    def stored(self, name: str) -> int:
        if self._is_unpacked and name in self._empty.packed:
            return self._empty.plain_sizes[name]
        return self._empty.sizes.get(name, 0) - self.staying(name)

    def load_room(self, name: str) -> int:
        """On the GPU, while its module runs. Of a table only rows come."""
        return 0 if self.is_table(name) else self._own(name)

    def fetched(self, name: str, rows: int) -> float:
        """In a step that decodes one token in each of `rows` rows."""
        path, weight = name.rpartition(".")[0], self._parameters.get(name)
        if weight is None or CROSS_ATTENTION.search(name):
            return 0
        if self._generates and self._modules[path] not in self._decoding:
            return 0
        if self.is_table(name):
            return self._own(name) * min(rows / len(weight), 1)
        if (entry := entry_for(name, self.experts)) is None:
            return self._own(name)
        return self._own(name) * (1 - (1 - self._routed_share(entry, path, weight)) ** rows)

    def is_table(self, name: str) -> bool:
        return isinstance(self._modules.get(name.rpartition(".")[0]), nn.Embedding)

    def _own(self, name: str) -> int:
        """A tied weight is read through each of its names."""
        return self.stored(self._empty.model.all_tied_weights_keys.get(name, name))

    def _routed_share(self, entry: str, owner: str, weight: Tensor) -> float:
        """The share of a weight of the experts `entry` that one token reads. `owner` is its module."""
        experts, config = self.experts[entry], self._empty.model.config.get_text_config(decoder=True)
        if isinstance(experts, (nn.ModuleDict, nn.ModuleList)):
            count = sum(next(each.parameters(), None) is not None for each in experts.children())
        else:
            count = _experts_stacked_in(weight, self._modules[owner])
        holders = [config, self._modules[entry.rpartition(".")[0]]]
        values = (getattr(holder, name, None) for name in TOP_K for holder in holders)
        # NLLB-MoE's router always takes two.
        return min(next((value for value in values if isinstance(value, int)), 2) / count, 1)


def _experts_stacked_in(weight: Tensor, owner: nn.Module) -> int:
    """How many experts have a slice of their own in `weight`. It is 1 if all read the whole of it."""
    counts = [count for name in EXPERT_COUNT if isinstance(count := getattr(owner, name, None), int)]
    if weight.ndim == 3 or (weight.ndim == 2 and getattr(owner, "has_bias", False)):
        return len(weight) if len(weight) in counts else 1
    if weight.ndim == 2 and hasattr(owner, "moe_num_experts"):  # DBRX's matrices, one below the other
        return counts[-1]
    return 1
