"""What offloading a weight does: how much of it leaves the GPU, and how much of it a decoded token fetches."""

import re

from torch import Tensor, nn

from ..placement.blocks import entry_for, routed_experts_in, top_k_of
from .empty_model import EmptyModel
from .matrices import PackedSize


# The encoder's keys and values are computed once, and then cached.
CROSS_ATTENTION = re.compile(r"(encoder_attn|EncDecAttention|cross_attn)\.[kv](_proj)?\.")
EXPERT_COUNT = ("num_experts", "num_routed_experts", "total_experts", "moe_num_experts")


class Offloading:
    def __init__(self, empty: EmptyModel) -> None:
        self._empty = empty
        model = empty.model
        self.experts = routed_experts_in(model)
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._generates = model.can_generate()
        self._decoding = empty.decoder_modules()

    def is_possible(self, name: str) -> bool:
        return self._empty.quantization.can_offload or name not in self._empty.packed

    def staying(self, name: str) -> int:
        """The bytes that remain on the GPU: buffers, and the formats that cannot leave it."""
        if name in self._empty.adapter_sizes or (name in self._parameters and self.is_possible(name)):
            return 0
        return self._empty.sizes.get(name, 0)

    def stored(self, name: str) -> int:
        if self._empty.quantization.spares_offloaded and name in self._empty.packed:
            return self._empty.plain_sizes[name]
        return self._empty.sizes.get(name, 0) - self.staying(name)

    def pinning_room(self, name: str) -> int:
        """Of the stored bytes, the vectors and adapters, which pinning keeps on the GPU. A plan holds either way."""
        if name in self._empty.adapter_sizes or (name in self._parameters and self._parameters[name].ndim < 2):
            return self.stored(name)
        return self._packed(name).vectors

    def never_on_disk(self, name: str) -> int:
        """Of the stored bytes, those that are in RAM when the map says "disk"."""
        return self._empty.adapter_sizes.get(name) or self._packed(name).never_on_disk

    def _packed(self, name: str) -> PackedSize:
        """The packed tensors that an offloaded weight has."""
        if self._empty.quantization.spares_offloaded:
            return PackedSize(0)
        return self._empty.packed.get(name, PackedSize(0))

    def load_room(self, name: str) -> int:
        """On the GPU, while its module runs. Of a table only rows come."""
        return 0 if self.is_table(name) else self._own(name)

    def fetched(self, name: str, rows: int) -> float:
        """In a step that decodes one token in each of `rows` rows."""
        path = name.rpartition(".")[0]
        if CROSS_ATTENTION.search(name) or (self._generates and self._modules[path] not in self._decoding):
            return 0
        if name in self._empty.adapter_sizes:
            return 0 if self.is_table(name) else self.stored(name)
        if (weight := self._parameters.get(name)) is None:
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
        experts = self.experts[entry]
        if isinstance(experts, (nn.ModuleDict, nn.ModuleList)):
            count = sum(next(each.parameters(), None) is not None for each in experts.children())
        else:
            count = _experts_stacked_in(weight, self._modules[owner])
        return min(top_k_of(self._empty.model, entry) / count, 1)


def _experts_stacked_in(weight: Tensor, owner: nn.Module) -> int:
    """How many experts have a slice of their own in `weight`. It is 1 if all read the whole of it."""
    counts = [count for name in EXPERT_COUNT if isinstance(count := getattr(owner, name, None), int)]
    if weight.ndim == 3 or (weight.ndim == 2 and getattr(owner, "has_bias", False)):
        return len(weight) if len(weight) in counts else 1
    if weight.ndim == 2 and hasattr(owner, "moe_num_experts"):  # DBRX's matrices, one below the other
        return counts[-1]
    return 1
