"""A model as the parts that a map may place, in the order in which they run, with the memory that each needs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..placement.blocks import entry_for
from .empty_model import empty_model
from .layer_memory import FLOAT32, LayerMemory, block_memory


# Parts with such names run before their stack's layers, wherever they were registered.
RUNS_FIRST = re.compile(r"emb|rotary|^wte$|^wpe$|^shared$|^conv\d$")
# The logits of a token, and the copies that processors and sampling make of them.
LOGITS_COPIES = 8


@dataclass(frozen=True)
class Workload:
    batch_size: int
    max_length: int
    num_beams: int = 1
    # The positions that get logits in one pass: more than one when a draft is verified.
    block: int = 1


@dataclass(frozen=True)
class Part:
    name: str
    weights: dict[str, int]  # bytes by name
    layer: LayerMemory | None  # for a block
    is_head: bool = False

    @property
    def size(self) -> int:
        return sum(self.weights.values())


class Footprint:
    def __init__(self, name_or_path: Any, dtype: Any = None, quantization_config: Any = None) -> None:
        self.name = str(name_or_path)
        self.model, self.sizes = empty_model(name_or_path, dtype, quantization_config)
        self.dtype = self.model.config.dtype
        self.config = self.model.config.get_text_config(decoder=True)
        self._decoder_modules = set(self.model.get_decoder().modules())
        self.parts = list(self._parts("", self.model, self.model.config))
        self.tied = self.model.all_tied_weights_keys  # the source of each tied weight

    def length(self, workload: Workload) -> int:
        """A model without rotary positions cannot go past its own."""
        limit = getattr(self.config, "max_target_positions", None) or getattr(
            self.config, "max_position_embeddings", None
        )
        is_limited = isinstance(limit, int) and limit > 0 and not getattr(self.config, "rope_parameters", None)
        return min(workload.max_length, limit) if is_limited and limit else workload.max_length

    def needs(self, workload: Workload) -> list[tuple[int, int, int]]:
        """For each part: its cache, what else it holds on to during a prompt's pass, and its room to work in."""
        rows, length = workload.batch_size * workload.num_beams, self.length(workload)
        hidden = self.dtype.itemsize * (getattr(self.config, "hidden_size", None) or 0) * length
        logits = self.config.vocab_size * FLOAT32 * LOGITS_COPIES * workload.block
        if not self.model._supports_logits_to_keep() and not self.model.config.is_encoder_decoder:
            logits += self.config.vocab_size * self.dtype.itemsize * length
        needs = []
        for part in self.parts:
            cache, surplus, copies, working = 0, 0, 0, 6 * hidden + logits * (part.is_head or part is self.parts[0])
            if part.layer:
                cache, surplus = part.layer.cache(length), part.layer.prompt_surplus(length)
                # The embeddings, or the encoder's outputs, stay alive through all layers.
                working = part.layer.working(length) + 2 * hidden
                copies = min(rows * length * part.layer.expert_copies, part.layer.most_expert_copies)
            needs.append((rows * cache, rows * surplus, rows * working + copies))
        return needs

    def home_of(self, weight: str) -> int:
        """The index of the part that holds `weight`."""
        indices = {part.name: index for index, part in enumerate(self.parts)}
        return indices[entry_for(weight, indices) or ""]

    def _parts(self, name: str, module: nn.Module, config: Any) -> Iterator[Part]:
        config = getattr(module, "config", config) if hasattr(module, "base_model_prefix") else config
        prefix = f"{name}." if name else ""
        is_listed = bool(name) and type(module).__name__ in self.model._no_split_modules
        if is_listed or not module._modules or hasattr(module, "parametrizations"):
            names = [*dict(module.named_parameters(name, remove_duplicate=False)), *dict(module.named_buffers(name))]
            weights = {weight: self.sizes.get(weight, 0) for weight in names}
            is_block = is_listed and name.rpartition(".")[2].isdecimal() and bool(weights)
            layer = self._layer(name, module, config) if is_block else None
            if weights:
                yield Part(name, weights, layer, is_head=module is self.model.get_output_embeddings())
            return
        for own, weight in (module._parameters | module._buffers).items():
            if weight is not None:
                yield Part(prefix + own, {prefix + own: self.sizes.get(prefix + own, 0)}, None)
        children = [(key, child) for key, child in module._modules.items() if child is not None]
        for key, child in sorted(children, key=lambda item: not RUNS_FIRST.search(item[0])):
            yield from self._parts(prefix + key, child, config)

    def _layer(self, name: str, block: nn.Module, config: Any) -> LayerMemory:
        index = int(name.rpartition(".")[2])
        has_cache = block in self._decoder_modules and index < self.config.num_hidden_layers
        has_encoder = self.model.config.is_encoder_decoder
        return block_memory(
            block, self.config if has_cache else config, self.dtype.itemsize, index if has_cache else None, has_encoder
        )
