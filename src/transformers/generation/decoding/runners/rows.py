"""
Lets each row of a batch keep its own number of drafted tokens (https://huggingface.co/papers/2510.22876).

A cache has one length. So each row is shifted until the right edges meet, behind padding that the mask hides.
"""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ....cache_utils import Cache, DynamicLayer
from ....placement.module_views import has_exact_view, private_view
from ...devices import as_column
from ...originals import is_from_library, is_original
from ..capabilities.model_names import Quirk, has_quirk
from .caches import layers_of, self_attention_of
from .inputs import PER_TOKEN, Inputs


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel


def obstacle_to_shifting(model: "PreTrainedModel", inputs: Inputs, ids: Tensor, is_replayed: bool) -> str | None:
    """The cache must be plain keys and values, and a token's position must be able to differ from its column."""
    if not _has_plain_layers(self_attention_of(inputs.kwargs["cache"])):
        return "has a sliding, static, recurrent or offloading cache"
    is_known = is_from_library(model.prepare_inputs_for_generation) and not inputs.grow_by_token
    if not is_known or not _takes(model, inputs.mask_name):
        return "prepares its inputs in a way of its own"
    if has_quirk(model, Quirk.NO_DECODER_MASK):
        return "cannot mask a cached token"
    if not _can_set_positions(model, inputs, ids, is_replayed):
        return "takes a token's position from its column"
    return None


class RowShift:
    """`pads` has, for each row, the columns of padding that shifting has added. `model` is to be called with them."""

    def __init__(self, model: "PreTrainedModel", inputs: Inputs, ids: Tensor) -> None:
        self.model = model
        self.pads = [0] * len(ids)
        self._inputs = inputs
        self._prompt_length = inputs.settled + inputs.offset

        # The inputs of the prompt, from which those of any later layout follow
        columns = torch.arange(self._prompt_length, device=ids.device)[None]
        self._prompt = {inputs.mask_name: torch.ones_like(columns)}
        if _takes(model, inputs.positions_name):
            self._prompt[inputs.positions_name] = columns
        elif (embedding := _column_embedding(model)) is not None:
            self._embed = embedding.forward
            self._embed_signature = inspect.signature(embedding.forward)
            self.model, own_embedding = private_view(model, embedding)
            own_embedding.forward = self._embed_shifted_positions
        for name in (inputs.mask_name, *PER_TOKEN):
            is_the_encoders = model.config.is_encoder_decoder and name not in self._prompt
            if inputs.kwargs.get(name) is not None and not is_the_encoders:
                self._prompt[name] = inputs.kwargs[name]

    def lay_out(self, pads: list[int], ids: Tensor, length: int, old_seen: int, seen: int) -> Tensor:
        """Gives the rows new `pads`, and returns their `length` ids. The cache had `old_seen` ids, and gets `seen`."""
        inputs = self._inputs
        cache = inputs.kwargs["cache"]
        moves = [new - old for old, new in zip(self.pads, pads)]
        # Columns at the start of the cache that the mask does not cover, such as an image's, stay in place.
        fixed = cache.get_seq_length() - old_seen - inputs.offset
        _shift_cache(cache, moves, fixed, fixed + seen + inputs.offset)
        inputs.replace_per_token(length, self._per_token_inputs(pads, length + inputs.offset, ids.device))
        self.pads = pads
        # One more column to read from: a prompt of embeddings has no ids.
        return _take(pad(ids, (0, 1)), _sources(moves, length, ids.device))

    def unshifted(self, ids: Tensor) -> Tensor:
        """The tokens in their columns of plain decoding. A short row ends in repeats."""
        return _take(ids, _sources([-count for count in self.pads], ids.shape[1], ids.device))

    def _per_token_inputs(self, pads: list[int], columns: int, device: torch.device) -> dict[str, Tensor]:
        sources = _sources(pads, columns, device)
        past_prompt = (sources - self._prompt_length + 1).clamp(min=0)
        per_token = {}
        for name, of_prompt in self._prompt.items():
            values = _take(of_prompt, sources)
            if name == self._inputs.mask_name:
                values = values.masked_fill(past_prompt > 0, 1).masked_fill(sources < 0, 0)
            elif name.endswith("position_ids"):
                values = values + past_prompt
            elif name != "token_type_ids":  # those repeat, while a new token's modality is always text
                values = values.masked_fill(past_prompt > 0, 0)
            per_token[name] = values
        return per_token

    def _embed_shifted_positions(self, *args: Any, **kwargs: Any) -> Tensor:
        """The embedding counts alike for all rows, so it is called once for each number of pads."""
        output = self._embed(*args, **kwargs)
        cached = self._inputs.kwargs["cache"].get_seq_length()
        for count in set(self.pads) - {0}:
            # A draft that has paused is also fed a part of the padding, which has no position.
            fed_pads = max(count - cached, 0)
            call = self._embed_signature.bind(*args, **kwargs)
            for name in ("cache_length", "position_ids"):
                if call.arguments.get(name) is not None:
                    call.arguments[name] = call.arguments[name] - (count - fed_pads)
            has_count = as_column([each == count for each in self.pads], output.device)
            shifted = self._embed(*call.args, **call.kwargs)
            if fed_pads:
                shifted = shifted.roll(fed_pads, dims=-2)
            output = shifted.where(has_count[..., None], output)
        return output


def _takes(model: nn.Module, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _has_plain_layers(cache: Cache) -> bool:
    # Some caches make their layers only in the first pass.
    kinds: list[Any] = [type(layer) for layer in layers_of(cache)] or [
        getattr(cache, "layer_class_to_replicate", None)
    ]
    return all(kind is DynamicLayer for kind in kinds) and not cache.offloading


def _can_set_positions(model: "PreTrainedModel", inputs: Inputs, ids: Tensor, is_replayed: bool) -> bool:
    config = model.config.get_text_config(decoder=True)
    if hasattr(config, "relative_attention_num_buckets") or has_quirk(model, Quirk.ALIBI):
        return True  # only distances count
    if not _takes(model, inputs.positions_name):
        embedding = _column_embedding(model)
        # Its view takes the pads from Python, which a graph would not run.
        return embedding is not None and not is_replayed and has_exact_view(model, embedding)
    prepare = model.prepare_inputs_for_generation
    if is_original(prepare):
        return True
    # Some models take positions, but drop them when they prepare their inputs.
    kwargs = {inputs.positions_name: torch.zeros_like(ids), "is_first_iteration": True} | inputs.kwargs
    return prepare(ids, **kwargs).get(inputs.positions_name) is not None


def _column_embedding(model: "PreTrainedModel") -> nn.Module | None:
    """Some models take no positions, and have a module that counts on from the cache's length."""
    embedding = getattr(model.get_decoder(), "embed_positions", None)
    return embedding if isinstance(embedding, nn.Module) and _takes(embedding, "cache_length") else None


def _shift_cache(cache: Cache, moves: list[int], start: int, end: int) -> None:
    """Moves each row's columns from `start` on to the right, and leaves `end` columns."""
    sources_on: dict[torch.device, Tensor] = {}
    for layer in layers_of(cache):
        if not layer.is_initialized:
            continue
        if not any(moves):
            layer.crop(min(end - layer.get_seq_length(), 0))
            continue
        device = layer.keys.device
        if device not in sources_on:
            sources_on[device] = _sources(moves, end, device)
            sources_on[device][:, :start] = torch.arange(start, device=device)
        index = sources_on[device].clamp(0, layer.get_seq_length() - 1)[:, None, :, None]
        # Both are read first: under replay, new keys set the length of the values too.
        keys = layer.keys.take_along_dim(index, dim=2)
        values = layer.values.take_along_dim(index, dim=2)
        layer.keys = keys
        layer.values = values


def _sources(moves: list[int], columns: int, device: torch.device) -> Tensor:
    """`[rows, columns]`: the column that each one is read from, when a row moves to the right."""
    return torch.arange(columns, device=device) - as_column(moves, device)


def _take(values: Tensor, sources: Tensor) -> Tensor:
    index = sources.clamp(0, values.shape[-1] - 1)
    leading_dims = (None,) * (values.ndim - 2)
    return values.take_along_dim(index[leading_dims], dim=-1)
