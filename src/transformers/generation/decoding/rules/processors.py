"""
Which logits processors may be called out of turn, and how a block of positions goes through them.

Any other may hold state: a cache, a history, a parser. It must see exactly the calls of plain decoding, so it is never
called for a draft or for a rejected token. Types are matched exactly, as a subclass may add state.
"""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from ... import logits_process as upstream  # type: ignore[attr-defined]
from ...devices import as_column
from ...logits_process import LogitsProcessor, LogitsProcessorList


# They read one row of scores and nothing else.
ROW_WISE = frozenset(
    [
        upstream.EpsilonLogitsWarper,
        upstream.EtaLogitsWarper,
        upstream.InfNanRemoveLogitsProcessor,
        upstream.LogitNormalization,
        upstream.MinPLogitsWarper,
        upstream.TemperatureLogitsWarper,
        upstream.TopHLogitsWarper,
        upstream.TopKLogitsWarper,
        upstream.TopPLogitsWarper,
        upstream.TypicalLogitsWarper,
    ]
)
# They do not read a row's length, and pass over any id that is outside the vocabulary.
LENGTH_FREE = ROW_WISE | {
    upstream.EncoderRepetitionPenaltyLogitsProcessor,
    upstream.RepetitionPenaltyLogitsProcessor,
    upstream.SuppressTokensLogitsProcessor,
}
STATELESS = LENGTH_FREE | {
    upstream.EncoderNoRepeatNGramLogitsProcessor,
    upstream.ExponentialDecayLengthPenalty,
    upstream.ForcedBOSTokenLogitsProcessor,
    upstream.ForcedEOSTokenLogitsProcessor,
    upstream.MinLengthLogitsProcessor,
    upstream.MinNewTokensLengthLogitsProcessor,
    upstream.NoBadWordsLogitsProcessor,
    upstream.NoRepeatNGramLogitsProcessor,
    upstream.SequenceBiasLogitsProcessor,
    upstream.SuppressTokensAtBeginLogitsProcessor,
    upstream.WhisperTimeStampLogitsProcessor,
}


def all_of(kinds: frozenset[type], processors: Iterable[LogitsProcessor]) -> bool:
    return all(type(processor) in kinds for processor in processors)


def for_draft(processors: Iterable[LogitsProcessor], kinds: frozenset[type] = STATELESS) -> LogitsProcessorList:
    """Copies of those of `kinds`, since some keep their tensors on the device of the latest scores."""
    return LogitsProcessorList(copy.copy(processor) for processor in processors if type(processor) in kinds)


def process(processors: LogitsProcessorList, text: Tensor, lengths: list[int], logits: Tensor) -> Tensor:
    """The scores for `logits`, `[rows, positions, vocab]`, whose first position follows `lengths` tokens of `text`."""
    if all_of(ROW_WISE, processors):
        return processors(text, logits.flatten(0, 1)).view_as(logits)
    if min(lengths) == max(lengths):
        return _rows_of_one_length(processors, text, lengths[0], logits)
    if all_of(LENGTH_FREE, processors):
        return _rows_with_their_ends_hidden(processors, text, lengths, logits)
    return _one_call_for_each_length(processors, text, lengths, logits)


def _rows_of_one_length(processors: LogitsProcessorList, text: Tensor, length: int, logits: Tensor) -> Tensor:
    scores = []
    for position in range(logits.shape[1]):
        scores.append(processors(text[:, : length + position].contiguous(), logits[:, position]))
    return torch.stack(scores, dim=1)


def _rows_with_their_ends_hidden(
    processors: LogitsProcessorList, text: Tensor, lengths: list[int], logits: Tensor
) -> Tensor:
    starts = as_column(lengths, logits.device)
    columns = torch.arange(text.shape[1], device=logits.device)
    outside_the_vocabulary = logits.shape[-1]
    scores = []
    for position in range(logits.shape[1]):
        ids = text.masked_fill(columns >= starts + position, outside_the_vocabulary)
        scores.append(processors(ids, logits[:, position]))
    return torch.stack(scores, dim=1)


def _one_call_for_each_length(
    processors: LogitsProcessorList, text: Tensor, lengths: list[int], logits: Tensor
) -> Tensor:
    """These take one length for all rows, and may hold a value per row. So each call has all rows."""
    positions = logits.shape[1]
    starts = as_column(lengths, logits.device)
    rows = torch.arange(len(lengths), device=logits.device)
    scores = logits.clone()
    for length in sorted({start + position for start in lengths for position in range(positions)}):
        wanted = length - starts
        nearest = wanted[:, 0].clamp(0, positions - 1)
        processed = processors(text[:, :length], logits[rows, nearest])
        scores[rows, nearest] = processed.where(nearest[:, None] == wanted, scores[rows, nearest])
    return scores
