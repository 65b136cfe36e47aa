"""A model as the parts that a map may place, in the order in which they run, with the memory that each needs."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from ..packed_experts.products import MAX_UNPACKED_VALUES
from ..placement.expert_cache.layers import ExpertLayer, expert_layers
from ..placement.places import Place
from .empty_model import EmptyModel
from .expert_copies import expert_copies, top_k_of
from .layer_memory import FLOAT32, CacheLayer, LayerMemory, block_memory, cache_layers
from .offloading import Offloading
from .replaying import graph_pools, static_cache
from .tracing import Traced, Tracer, image_shape, keeps_last_logits
from .workload import Workload


# Parts with such names run before their stack's layers, wherever they were registered.
RUNS_FIRST = re.compile(r"emb|rotary|^wte$|^wpe$|^shared$|^conv\d$")
# The logits of a token, and the copies that processors and sampling make of them.
LOGITS_COPIES = 8
# The ids, masks and positions that the loop holds, in bytes for each token
LOOP_BYTES = 48
# For what kernels allocate inside, which a trace does not show
MARGIN = 1.05
# The bytes for each value of packed experts that is unpacked, with the steps between
UNPACKING_BYTES = 8


@dataclass(frozen=True)
class Part:
    name: str
    weights: dict[str, int]  # bytes by name
    layer: LayerMemory | None  # for a block
    is_head: bool = False


class Need(NamedTuple):
    cache: int
    surplus: int  # what else it holds on to during a prompt's pass
    working: int
    # An encoder's room, which it needs while the cache is still empty
    early: int = 0
    # More working room, unless its experts are offloaded
    expert_copies: int = 0


class Footprint:
    def __init__(
        self,
        source: Any,
        dtype: Any = None,
        quantization_config: Any = None,
        budgets: Mapping[Place, int] | None = None,
    ) -> None:
        self.name = (source.name_or_path or type(source).__name__) if isinstance(source, nn.Module) else str(source)
        self.empty = EmptyModel(source, dtype, quantization_config, budgets)
        self.model, self.offloading = self.empty.model, Offloading(self.empty)
        self._size = sum(self.empty.sizes.values())
        self.dtype = self.model.config.dtype
        self.config = self.model.config.get_text_config(decoder=True)
        self._decoder_modules = self.empty.decoder_modules() if self.model.can_generate() else set()
        self.parts = list(self._parts("", self.model, self.model.config))
        self._modules = dict(self.model.named_modules(remove_duplicate=False))
        kinds = {part.name: self._kind(part) for part in self.parts if part.name in self._modules}
        self._tracer = Tracer(self.model, kinds)
        self._needs: dict[Workload, list[Need]] = {}

    def length(self, workload: Workload) -> int:
        """A model without rotary positions cannot go past its own."""
        limit = getattr(self.config, "max_target_positions", None) or getattr(
            self.config, "max_position_embeddings", None
        )
        is_limited = isinstance(limit, int) and limit > 0 and not getattr(self.config, "rope_parameters", None)
        return min(workload.max_length, limit) if is_limited and limit else workload.max_length

    def weights_and_cache(self, workload: Workload) -> int:
        """Less than the model needs under any map."""
        caches = (part.layer.cache(self.length(workload)) for part in self.parts if part.layer)
        return self._size + workload.rows * sum(caches)

    def needs(self, workload: Workload) -> list[Need]:
        """For each part."""
        if workload not in self._needs:
            traced = self._tracer.trace(workload, self.length(workload))
            self._needs[workload] = [self._need(part, traced.get(part.name), workload) for part in self.parts]
        return self._needs[workload]

    @cached_property
    def expert_layers(self) -> list[ExpertLayer]:
        """Those that can be cached, at the sizes in which they run."""
        layers = []
        for layer in expert_layers(self.model):
            names = [name for name, _ in layer.module.named_parameters(layer.path)]
            names += [name for name, _ in layer.module.named_buffers(layer.path)]
            size = sum(self.empty.sizes.get(name, 0) for name in names)
            layers.append(replace(layer, expert_size=max(size // layer.experts, 1)))
        return layers

    def load_room(self, weights: Any) -> int:
        """Hooks load one module's own weights at a time."""
        by_module: Counter[str] = Counter()
        for name in weights:
            by_module[name.rpartition(".")[0]] += self.offloading.load_room(name)
        return max(by_module.values(), default=0)

    def _need(self, part: Part, traced: Traced | None, workload: Workload) -> Need:
        rows, length, generates = workload.rows, self.length(workload), self.model.can_generate()
        count = min(workload.prefill_chunk_size or length, length)  # the tokens of a row in one pass
        hidden = rows * self.dtype.itemsize * (getattr(self.config, "hidden_size", None) or 0)
        vocabulary = getattr(self.config, "vocab_size", 0) if generates else 0
        cache = rows * part.layer.cache(length) if part.layer else 0
        if traced is not None:
            cache = cache if generates else traced.kept
            surplus, working = max(traced.kept - cache, 0), max(traced.peak, traced.kept)
            if count < length or self.model.config.is_encoder_decoder:
                # The cache grows by a copy of its own keys, or of the encoder's.
                working = traced.peak + max(traced.kept, cache - traced.kept)
        elif part.layer:
            # The embeddings, or the encoder's outputs, stay alive through all layers.
            surplus = rows * part.layer.prompt_surplus(length, count)
            working = rows * part.layer.working(length, count, workload) + 2 * hidden * count
        else:
            surplus, working = 0, 3 * hidden * count
            if part.is_head and not keeps_last_logits(self.model) and not self.model.config.is_encoder_decoder:
                working += rows * vocabulary * self.dtype.itemsize * count
        if part.is_head or part is self.parts[0]:
            working += rows * vocabulary * FLOAT32 * LOGITS_COPIES * workload.block
        working += self._beside(part, workload, rows * count) + rows * length * LOOP_BYTES
        copies = self._expert_copies(part, workload, rows * count)
        if generates and part.layer and self._modules[part.name] not in self._decoder_modules:
            return Need(cache, surplus, 0, early=int((working + copies) * MARGIN))
        if generates and workload.is_replayed:
            # The graphs keep their memory through the next call's prompt.
            working += graph_pools(part.layer, length, workload, vocabulary * self.dtype.itemsize)
            cache += rows * static_cache(part.layer, length) if part.layer else 0
            # A graph may copy pinned experts too.
            working, copies = working + copies, 0
        return Need(cache, surplus, int(working * MARGIN), expert_copies=int(copies * MARGIN))

    def _expert_copies(self, part: Part, workload: Workload, tokens: int) -> int:
        packed = (self.model.get_parameter(name) for name in part.weights if name in self.empty.packed)
        if not part.layer or not workload.on_gpu or any(weight.ndim == 3 for weight in packed):
            return 0
        return expert_copies(self._modules[part.name], self.config, tokens, self._size)

    def _beside(self, part: Part, workload: Workload, tokens: int) -> int:
        """What no trace has: a quantized weight as it is unpacked, and the other input."""
        config, size = self.model.config, 0
        if packed := [self.model.get_parameter(name) for name in part.weights if name in self.empty.packed]:
            size += max(self._unpacked(weight, tokens) for weight in packed)
        hidden = self.dtype.itemsize * (getattr(self.config, "hidden_size", None) or 0)
        if config.is_encoder_decoder and part.layer and part.layer.cross_key_values:
            size += workload.rows * hidden * (part.layer.encoder_length or self.length(workload))
        elif hasattr(config, "vision_config") and (shape := image_shape(config)):
            size += workload.rows * math.prod(shape) * FLOAT32 + tokens * hidden
        return size

    def _unpacked(self, weight: Any, tokens: int) -> int:
        outputs, inputs = weight.shape[-2:]
        settings = self.empty.quantization.settings
        name = str(settings.get("bnb_4bit_compute_dtype") if settings.get("load_in_4bit") else self.dtype)
        itemsize = max(FLOAT32 if "float32" in name else 2, self.dtype.itemsize)
        is_cast = itemsize != self.dtype.itemsize
        casts = tokens * (inputs + outputs) * itemsize * is_cast
        if weight.ndim == 3:
            values = min(max(MAX_UNPACKED_VALUES, outputs * inputs), weight.numel())
            return UNPACKING_BYTES * values + top_k_of(self.config) * casts
        if settings.get("load_in_8bit"):  # the product is in int32
            return weight.numel() * self.dtype.itemsize + tokens * (3 * inputs + 4 * outputs)
        return outputs * inputs * (itemsize + self.dtype.itemsize * is_cast) + casts

    def _kind(self, part: Part) -> Any:
        """Equal for blocks that allocate alike. The first of a stack does not hold the embeddings beside its input."""
        stack, _, index = part.name.rpartition(".")
        if part.layer is None or getattr(self.config, "num_kv_shared_layers", None):
            return None
        block = self._modules[part.name]
        return stack, index == "0", part.layer, type(block), tuple(weight.shape for weight in block.parameters())

    def _parts(self, name: str, module: nn.Module, config: Any) -> Iterator[Part]:
        config = getattr(module, "config", config) if hasattr(module, "base_model_prefix") else config
        prefix, sizes = f"{name}." if name else "", self.empty.sizes
        is_listed = bool(name) and type(module).__name__ in self.model._no_split_modules
        if is_listed or not module._modules or hasattr(module, "parametrizations"):
            names = [*dict(module.named_parameters(name, remove_duplicate=False)), *dict(module.named_buffers(name))]
            weights = {weight: sizes.get(weight, 0) for weight in names}
            is_block = is_listed and name.rpartition(".")[2].isdecimal() and bool(weights)
            layer = self._layer(name, module, config) if is_block else None
            if weights:
                yield Part(name, weights, layer, is_head=module is self.model.get_output_embeddings())
            return
        for own, weight in (module._parameters | module._buffers).items():
            if weight is not None:
                yield Part(prefix + own, {prefix + own: sizes.get(prefix + own, 0)}, None)
        children = [(key, child) for key, child in module._modules.items() if child is not None]
        for key, child in sorted(children, key=lambda item: not RUNS_FIRST.search(item[0])):
            yield from self._parts(prefix + key, child, config)

    def _layer(self, name: str, block: nn.Module, config: Any) -> LayerMemory:
        index = int(name.rpartition(".")[2])
        has_cache = block in self._decoder_modules and index < self.config.num_hidden_layers
        has_encoder = self.model.config.is_encoder_decoder
        if has_cache:
            return block_memory(block, self.config, self.dtype, self._cache_layers[index], has_encoder)
        return block_memory(block, config, self.dtype, None, has_encoder)

    @cached_property
    def _cache_layers(self) -> list[CacheLayer]:
        return cache_layers(self.config)
