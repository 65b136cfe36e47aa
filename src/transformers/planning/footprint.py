"""A model as the parts that a map may place, in the order in which they run, with the memory that each needs."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..packed_experts.products import MAX_UNPACKED_VALUES
from ..placement.expert_cache.layers import ExpertLayer, expert_layers
from ..placement.places import Place
from .empty_model import EmptyModel
from .expert_copies import expert_copies, top_k_of
from .layer_memory import FLOAT32, CacheLayer, LayerMemory, block_memory, cache_layers
from .offloading import Offloading
from .replaying import LONGEST_REPLAYED_BLOCK, graph_pools, static_cache
from .tracing import Traced, Tracer, image_shape, keeps_last_logits
from .training_needs import TrainingNeeds
from .updates import Updates
from .workload import Training, Workload


if TYPE_CHECKING:
    from peft import PeftConfig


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
    """The smallest thing that a plan puts on one device: a block, a leaf module or a lone tensor."""

    name: str
    weights: dict[str, int]  # bytes by name
    layer: LayerMemory | None  # for a block
    is_head: bool = False


class Need(NamedTuple):
    """The bytes that a part needs besides its weights."""

    cache: int
    surplus: int  # what else it holds on to during a prompt's pass, such as replay's static cache
    working: int
    # An encoder's room, which it needs while the cache is still empty
    early: int = 0
    # More working room, unless its experts are offloaded
    expert_copies: int = 0
    # What it keeps for the backward pass
    activations: int = 0


class Footprint:
    """Splits a model into parts, and estimates the memory of each. It reads no weights."""

    def __init__(
        self,
        source: Any,
        dtype: torch.dtype | None = None,
        quantization_config: Any = None,
        budgets: Mapping[Place, int] | None = None,
        *,
        adapter: "PeftConfig | None" = None,
        needs_adapter: bool = False,
    ) -> None:
        """The arguments are those of `EmptyModel`."""
        self.name = _name_of(source)
        self.empty = EmptyModel(
            source, dtype, quantization_config, budgets, adapter=adapter, needs_adapter=needs_adapter
        )
        self.model = self.empty.model
        self.offloading = Offloading(self.empty)
        self._size = sum(self.empty.sizes.values())
        self.dtype = self.model.config.dtype
        self.config = self.model.config.get_text_config(decoder=True)
        self._decoder_modules = self.empty.decoder_modules() if self.model.can_generate() else set()
        self.parts = list(self._parts("", self.model, self.model.config))
        self._modules = dict(self.model.named_modules(remove_duplicate=False))
        kinds = {part.name: self._kind(part) for part in self.parts if part.name in self._modules}
        self._tracer = Tracer(self.empty.adapted, kinds)
        self.training_needs = TrainingNeeds(self.empty, self.parts, kinds)
        self._needs: dict[Workload, list[Need]] = {}

    def length(self, workload: Workload) -> int:
        """The most tokens in a row. A model without rotary positions cannot go past its own limit."""
        if getattr(self.config, "rope_parameters", None):
            return workload.max_length
        limit = getattr(self.config, "max_target_positions", None)
        if not limit:
            limit = getattr(self.config, "max_position_embeddings", None)
        if isinstance(limit, int) and limit > 0:
            return min(workload.max_length, limit)
        return workload.max_length

    def weights_and_cache(self, workload: Workload) -> int:
        """A lower bound on the bytes that the model needs under any map."""
        if workload.training:
            return self._size + self.updates(workload).beside(self.empty.sizes)
        caches = (part.layer.cache(self.length(workload)) for part in self.parts if part.layer)
        return self._size + workload.rows * sum(caches)

    def needs(self, workload: Workload) -> list[Need]:
        """Returns the need of each of `parts`, in their order."""
        if workload not in self._needs and workload.training:
            self._needs[workload] = list(self._needs_in_training(workload, workload.training))
        if workload not in self._needs:
            traced = self._tracer.trace(workload, self.length(workload))
            self._needs[workload] = [self._need(part, traced.get(part.name), workload) for part in self.parts]
        return self._needs[workload]

    def updates(self, workload: Workload) -> Updates:
        """What the optimizer needs for each weight, which is nothing when generating."""
        return self.training_needs.updates(workload.training)

    @cached_property
    def expert_layers(self) -> list[ExpertLayer]:
        """The layers of experts that can be cached, at the sizes in which they run."""
        layers = []
        for layer in expert_layers(self.model):
            if f"{layer.path}.adapter" in self.empty.adapter_sizes:  # PEFT makes their weights anew in each pass
                continue
            names = [name for name, _ in layer.module.named_parameters(layer.path)]
            names += [name for name, _ in layer.module.named_buffers(layer.path)]
            size = sum(self.empty.sizes.get(name, 0) for name in names)
            layers.append(replace(layer, expert_size=max(size // layer.experts, 1)))
        return layers

    def load_room(self, weights: Iterable[str]) -> int:
        """The room to fetch these offloaded weights. Hooks load one module's own weights at a time."""
        by_module: Counter[str] = Counter()
        for name in weights:
            by_module[name.rpartition(".")[0]] += self.offloading.load_room(name)
        return max(by_module.values(), default=0)

    def adapter_room(self, weights: Iterable[str]) -> int:
        """The room to read the adapters among these weights from their file, before anything runs."""
        return sum(self.empty.adapter_in_file[name] for name in weights)

    def _needs_in_training(self, workload: Workload, training: Training) -> Iterator[Need]:
        """Adds to the need of each part's two passes what no trace shows, and a margin."""
        length = self.length(workload)
        tokens = workload.rows * length
        for part, step in zip(self.parts, self.training_needs.of_parts(workload, training, length)):
            working = step.working + self._unpacking_room(part, tokens) + tokens * LOOP_BYTES
            working += self._other_input_room(part, workload, tokens)
            yield Need(cache=0, surplus=0, working=int(working * MARGIN), activations=int(step.activations * MARGIN))

    def _need(self, part: Part, traced: Traced | None, workload: Workload) -> Need:
        """Adds to the need of the part's forward what generation needs around it, and a margin."""
        rows = workload.rows
        length = self.length(workload)
        pass_tokens = rows * self._pass_length(workload)
        generates = self.model.can_generate()

        if traced is None:
            forward = self._estimated_need(part, workload)
        else:
            forward = self._traced_need(part, traced, workload)
        cache = forward.cache
        surplus = forward.surplus
        working = forward.working
        if part.is_head or part is self.parts[0]:
            working += rows * self._vocabulary_size * FLOAT32 * LOGITS_COPIES * workload.block
        working += self._unpacking_room(part, pass_tokens)
        working += self._other_input_room(part, workload, pass_tokens)
        working += rows * length * LOOP_BYTES
        copies = self._expert_copies(part, workload, pass_tokens)
        if any(name in self.empty.merged for name in part.weights):
            # Pinned experts with their LoRA added are an ordinary tensor on the GPU.
            working += copies
            copies = 0

        is_encoder_block = generates and part.layer and self._modules[part.name] not in self._decoder_modules
        if is_encoder_block:
            return Need(cache, surplus, working=0, early=int((working + copies) * MARGIN))
        if generates and workload.is_replayed:
            # The graphs keep their memory through the next call's prompt.
            step_tokens = rows * min(workload.block, LONGEST_REPLAYED_BLOCK)
            logits = self._vocabulary_size * self.dtype.itemsize
            working += graph_pools(part.layer, length, workload, logits, self._unpacking_room(part, step_tokens))
            if part.layer:
                surplus += rows * static_cache(part.layer, length)
            # A graph may copy pinned experts too.
            in_graphs = min(self._expert_copies(part, workload, step_tokens), copies)
            working += in_graphs
            copies -= in_graphs
        return Need(cache, surplus, int(working * MARGIN), expert_copies=int(copies * MARGIN))

    def _traced_need(self, part: Part, traced: Traced, workload: Workload) -> Need:
        """The need of the part's forward, from the allocations in a trace."""
        length = self.length(workload)
        if not self.model.can_generate():
            cache = traced.kept
        elif part.layer:
            cache = workload.rows * part.layer.cache(length)
        else:
            cache = 0
        surplus = max(traced.kept - cache, 0)

        is_chunked = self._pass_length(workload) < length
        if is_chunked or self.model.config.is_encoder_decoder:
            # The cache grows by a copy of its own keys, or of the encoder's.
            working = traced.peak + max(traced.kept, cache - traced.kept)
        else:
            working = max(traced.peak, traced.kept)
        return Need(cache, surplus, working)

    def _estimated_need(self, part: Part, workload: Workload) -> Need:
        """The need of the part's forward, from the config, where it could not be traced."""
        rows = workload.rows
        length = self.length(workload)
        pass_length = self._pass_length(workload)
        hidden_states = rows * pass_length * self._hidden_bytes
        if part.layer:
            cache = rows * part.layer.cache(length)
            surplus = rows * part.layer.prompt_surplus(length, pass_length)
            # The embeddings, or the encoder's outputs, stay alive through all layers.
            working = rows * part.layer.working(length, pass_length, workload) + 2 * hidden_states
            return Need(cache, surplus, working)

        working = 3 * hidden_states
        if part.is_head and not keeps_last_logits(self.model) and not self.model.config.is_encoder_decoder:
            working += rows * pass_length * self._vocabulary_size * self.dtype.itemsize
        return Need(cache=0, surplus=0, working=working)

    def _pass_length(self, workload: Workload) -> int:
        """The most tokens of a row in one pass."""
        length = self.length(workload)
        return min(workload.prefill_chunk_size or length, length)

    @property
    def _hidden_bytes(self) -> int:
        """The size of one token's hidden state."""
        hidden_size = getattr(self.config, "hidden_size", None) or 0
        return hidden_size * self.dtype.itemsize

    @property
    def _vocabulary_size(self) -> int:
        """The number of logits for a token, or 0 for a model that does not generate."""
        if not self.model.can_generate():
            return 0
        return getattr(self.config, "vocab_size", 0)

    def _packed_weights(self, part: Part) -> list[Tensor]:
        """The part's weights that will be quantized, in their plain shapes."""
        return [self.model.get_parameter(name) for name in part.weights if name in self.empty.packed]

    def _expert_copies(self, part: Part, workload: Workload, tokens: int) -> int:
        """The room for the copies of plain experts that a block makes on a GPU."""
        if not part.layer or not workload.on_gpu:
            return 0
        has_packed_experts = any(weight.ndim == 3 for weight in self._packed_weights(part))
        if has_packed_experts:
            return 0
        return expert_copies(self._modules[part.name], self.config, tokens, self._size)

    def _other_input_room(self, part: Part, workload: Workload, tokens: int) -> int:
        """The room for an encoder's outputs or for images, which no trace shows."""
        config = self.model.config
        if config.is_encoder_decoder and part.layer and part.layer.cross_key_values:
            encoder_length = part.layer.encoder_length or self.length(workload)
            return workload.rows * encoder_length * self._hidden_bytes
        if hasattr(config, "vision_config") and (shape := image_shape(config)):
            pixels = workload.rows * math.prod(shape) * FLOAT32
            return pixels + tokens * self._hidden_bytes
        return 0

    def _unpacking_room(self, part: Part, tokens: int) -> int:
        """The room to unpack the part's quantized weights one at a time, which no trace shows."""
        return max((self._unpacked(weight, tokens) for weight in self._packed_weights(part)), default=0)

    def _unpacked(self, weight: Tensor, tokens: int) -> int:
        """The bytes that a product with one quantized weight allocates."""
        outputs, inputs = weight.shape[-2:]
        settings = self.empty.quantization.settings
        compute_dtype = settings.get("bnb_4bit_compute_dtype") if settings.get("load_in_4bit") else self.dtype
        compute_itemsize = FLOAT32 if "float32" in str(compute_dtype) else 2
        itemsize = max(compute_itemsize, self.dtype.itemsize)

        bytes_per_value = itemsize
        cast_activations = 0
        if itemsize != self.dtype.itemsize:
            bytes_per_value += self.dtype.itemsize
            cast_activations = tokens * (inputs + outputs) * itemsize

        if weight.ndim == 3:  # packed experts
            routed = min(tokens * top_k_of(self.config), len(weight))
            values = min(max(MAX_UNPACKED_VALUES, outputs * inputs), routed * outputs * inputs)
            return UNPACKING_BYTES * values + top_k_of(self.config) * cast_activations
        if settings.get("load_in_8bit"):  # the product is in int32
            return weight.numel() * self.dtype.itemsize + tokens * (3 * inputs + 4 * outputs)
        return outputs * inputs * bytes_per_value + cast_activations

    def _kind(self, part: Part) -> tuple | None:
        """A key that is equal for blocks that allocate alike, or None for a part that must be traced itself."""
        if part.layer is None or getattr(self.config, "num_kv_shared_layers", None):
            return None
        stack, _, index = part.name.rpartition(".")
        is_first = index == "0"  # it does not hold the embeddings beside its input
        block = self._modules[part.name]
        shapes = tuple(weight.shape for weight in block.parameters())
        adapters = tuple(self.empty.adapter_sizes[name] for name in part.weights)
        return stack, is_first, part.layer, type(block), shapes, adapters

    def _parts(self, name: str, module: nn.Module, config: Any) -> Iterator[Part]:
        """Yields the parts of `module`, in the order in which they run."""
        if hasattr(module, "base_model_prefix"):  # a model inside another has its own config
            config = getattr(module, "config", config)
        sizes = self.empty.sizes

        is_no_split = bool(name) and type(module).__name__ in self.model._no_split_modules
        if is_no_split or not module._modules or hasattr(module, "parametrizations"):
            tensors = [*module.named_parameters(name, remove_duplicate=False), *module.named_buffers(name)]
            weights = {weight: sizes.get(weight, 0) for weight, _ in tensors}
            if not weights:
                return
            is_block = is_no_split and name.rpartition(".")[2].isdecimal()
            layer = self._layer(name, module, config) if is_block else None
            yield Part(name, weights, layer, is_head=module is self.model.get_output_embeddings())
            return

        prefix = f"{name}." if name else ""
        own = [prefix + key for key, weight in (module._parameters | module._buffers).items() if weight is not None]
        adapter = {path: sizes[path] for path in own if path in self.empty.adapter_sizes}
        for path in own:
            if path not in self.empty.adapter_sizes:
                # A map cannot name what stands for an adapter, so that goes with the module's first tensor.
                yield Part(path, {path: sizes.get(path, 0)} | (adapter if path == own[0] else {}), layer=None)
        children = [(key, child) for key, child in module._modules.items() if child is not None]
        for key, child in sorted(children, key=lambda item: not RUNS_FIRST.search(item[0])):
            yield from self._parts(prefix + key, child, config)

    def _layer(self, name: str, block: nn.Module, config: Any) -> LayerMemory:
        index = int(name.rpartition(".")[2])
        has_cache = block in self._decoder_modules and index < getattr(self.config, "num_hidden_layers", 0)
        has_encoder = self.model.config.is_encoder_decoder
        if has_cache:
            return block_memory(block, self.config, self.dtype, self._cache_layers[index], has_encoder)
        if config.is_heterogeneous and index < config.num_hidden_layers:
            config = config.per_layer_config[index]
        return block_memory(block, config, self.dtype, None, has_encoder)

    @cached_property
    def _cache_layers(self) -> list[CacheLayer]:
        return cache_layers(self.config)


def _name_of(source: Any) -> str:
    """The name to show for a checkpoint or a loaded model."""
    if isinstance(source, nn.Module):
        return str(source.name_or_path or type(source).__name__)
    return str(source)
