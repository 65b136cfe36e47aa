"""All that a model takes beside its ids, grown as the text grows."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ....utils import ModelOutput
from ...configuration_utils import GenerationConfig
from ...devices import move_inputs, sent
from ...originals import is_original
from ..graphs.buffers import Step


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

# Inputs with one value per token, along their last dimension
PER_TOKEN = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids", "position_ids", "decoder_position_ids")
# The prefill takes these along with drafted tokens. With any other tensor it has to run on the prompt alone.
PLAIN = {"attention_mask", "position_ids", "token_type_ids", "decoder_attention_mask", "decoder_position_ids"}
# So many tokens' inputs are made ahead of time.
HORIZON = 64


class Inputs:
    """The masks and positions in `kwargs` cover `settled` ids, and `offset` earlier columns that have no ids."""

    def __init__(
        self, model: "PreTrainedModel", kwargs: dict[str, Any], length: int, config: GenerationConfig
    ) -> None:
        self._model = model
        self._device = model.device
        self.kwargs = dict(kwargs)
        self.settled = length

        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.ids_name = f"{prefix}input_ids"
        self.mask_name = f"{prefix}attention_mask"
        self.positions_name = f"{prefix}position_ids"
        mask = kwargs.get(self.mask_name)
        columns = getattr(config, "_mask_length", 0) if mask is None else mask.shape[1]
        self.offset = max(columns - length, 0)
        # With no mask to tell its length by, upstream takes all of a decoder's ids to follow what its cache holds.
        if model.config.is_encoder_decoder and not columns and kwargs.get("cache") is not None:
            self.offset = int(kwargs["cache"].get_seq_length())

        # Some models grow inputs of their own, one token at a time and from their outputs.
        self.grow_by_token = not is_original(model._update_model_kwargs_for_generation)
        self._latest_outputs: ModelOutput | dict[str, Any] = {}
        tensors = {name for name, value in kwargs.items() if isinstance(value, Tensor)}
        self.have_side_inputs = bool(tensors - PLAIN or kwargs.get("mm_encoder_outputs"))

        is_custom = self.grow_by_token or self.have_side_inputs or model.is_remote_code()
        self._only_need_slicing = is_original(model.prepare_inputs_for_generation) and not is_custom
        # Whether all that `prepare_inputs_for_generation` would do after the prefill is what `sliced` does
        self.are_sliced = False
        self._ahead: _InputsAhead | None = None

    def at(self, length: int) -> dict[str, Any]:
        """`kwargs`, grown to cover `length` ids."""
        missing = length - self.settled
        if missing <= 0:
            return dict(self.kwargs)
        kwargs = dict(self.kwargs)
        for count in [1] * missing if self.grow_by_token else [missing]:
            kwargs = self._model._update_model_kwargs_for_generation(
                self._latest_outputs,
                kwargs,
                is_encoder_decoder=self._model.config.is_encoder_decoder,
                num_new_tokens=count,
            )
        return kwargs

    def continue_from(self, outputs: ModelOutput, is_first_of_cache: bool) -> None:
        self.kwargs["cache"] = outputs.cache
        if self.grow_by_token:
            self._latest_outputs = outputs
        if is_first_of_cache:
            self.are_sliced = self._only_need_slicing and not outputs.cache.is_compileable
            self._ahead = None

    def settle(self, length: int) -> None:
        """Covers `length` ids for good."""
        self.kwargs = self.at(length)
        self.settled = length

    def replace_per_token(self, length: int, per_token: dict[str, Tensor]) -> None:
        """Covers `length` ids with these masks and positions."""
        self.kwargs = self.kwargs | per_token
        self.settled = length
        self._ahead = None

    def prepared(self, ids: Tensor, seen: int) -> dict[str, Any]:
        """The inputs of a step, as the model itself prepares them."""
        kwargs = self.at(ids.shape[1]) | {"next_sequence_length": ids.shape[1] - seen}
        return move_inputs(self._model, self._model.prepare_inputs_for_generation(ids, **kwargs))

    def sliced(self, new_ids: Tensor, seen: int, length: int) -> dict[str, Any]:
        """The same, from inputs made ahead of time. To prepare each step anew costs as much as a small layer."""
        inputs = self._ahead_of(length).cut(seen, length, self.mask_name)
        inputs[self.ids_name] = sent(new_ids, self._device).contiguous()
        return inputs

    def for_replay(self, new_ids: Tensor, length: int, overrides: dict[str, Any]) -> Step:
        """The same, for a graph to slice."""
        ahead = self._ahead_of(length)
        ids = sent(new_ids, self._device)
        return Step(ahead.kwargs, overrides, ids, self.ids_name, self.mask_name, ahead.tables, ahead.length - length)

    def _ahead_of(self, length: int) -> "_InputsAhead":
        if self._ahead is None or length >= self._ahead.length:
            later = max(length, self.settled) + HORIZON
            kwargs = self.at(later) | {"labels": None, "mm_encoder_outputs": None}
            given = {name: value for name, value in kwargs.items() if value is not None}
            self._ahead = _InputsAhead(move_inputs(self._model, given), later)
        return self._ahead


class _InputsAhead:
    """The inputs for a text of `length` ids. They may have earlier columns too, so they are cut from their end."""

    def __init__(self, kwargs: dict[str, Any], length: int) -> None:
        self.kwargs = kwargs
        self.length = length
        self.tables = tuple(name for name in PER_TOKEN if name in kwargs)
        self._single_columns: dict[str, tuple[Tensor, ...]] = {}

    def cut(self, start: int, end: int, mask_name: str) -> dict[str, Any]:
        """For a step that feeds the ids from `start` to `end`."""
        start -= self.length
        end -= self.length
        inputs = dict(self.kwargs)
        for name in self.tables:
            columns = self._last_columns_of(name)
            if start + 1 == end and -start <= len(columns):
                inputs[name] = columns[start]
            else:
                inputs[name] = inputs[name][..., start:end].contiguous()
        if mask_name in inputs:
            inputs[mask_name] = inputs[mask_name][:, :end].contiguous()
        return inputs

    def _last_columns_of(self, name: str) -> tuple[Tensor, ...]:
        """Each is ready for a step of one token, which then needs no operation."""
        if name not in self._single_columns:
            last = self.kwargs[name][..., -2 * HORIZON :]
            self._single_columns[name] = last[..., None].movedim(-2, 0).contiguous().unbind()
        return self._single_columns[name]
