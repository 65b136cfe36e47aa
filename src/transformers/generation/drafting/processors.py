"""
Which logits processors may be called out of turn.

Any other may hold state: a cache, a history, a parser. It must see exactly the calls of plain decoding, so it is never
called for a draft or for a rejected token. Types are matched exactly, as a subclass may add state.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from .. import logits_process as lp  # type: ignore[attr-defined]
from ..devices import as_column


def _kinds(suffix: str, names: str) -> frozenset[type]:
    return frozenset(getattr(lp, name + suffix) for name in names.split())


# They read one row of scores and nothing else.
ROW_WISE = _kinds("LogitsWarper", "Epsilon Eta MinP Temperature TopH TopK TopP Typical")
ROW_WISE |= {lp.InfNanRemoveLogitsProcessor, lp.LogitNormalization}
# They do not read a row's length, and pass over any id that is outside the vocabulary.
LENGTH_FREE = ROW_WISE | _kinds("LogitsProcessor", "EncoderRepetitionPenalty RepetitionPenalty SuppressTokens")
STATELESS = LENGTH_FREE | {lp.ExponentialDecayLengthPenalty}
STATELESS |= _kinds("LogitsProcessor", "ForcedBOSToken ForcedEOSToken MinLength MinNewTokensLength WhisperTimeStamp")
STATELESS |= _kinds(
    "LogitsProcessor", "EncoderNoRepeatNGram NoBadWords NoRepeatNGram SequenceBias SuppressTokensAtBegin"
)


def all_of(kinds: frozenset[type], processors: Iterable[Any]) -> bool:
    return all(type(processor) in kinds for processor in processors)


def for_draft(processors: Iterable[Any] | None, kinds: frozenset[type] = STATELESS) -> lp.LogitsProcessorList:
    """Copies, since some of them keep their tensors on the device of the latest scores."""
    return lp.LogitsProcessorList(copy.copy(processor) for processor in processors or () if type(processor) in kinds)


def process(processors: lp.LogitsProcessorList, text: torch.Tensor, lengths: list[int], raw: torch.Tensor) -> Any:
    """The scores for `raw`, `[batch, count, vocab]`, whose first position follows `lengths` tokens of `text`."""
    steps = range(raw.shape[1])
    if all_of(ROW_WISE, processors):
        return processors(text, raw.flatten(0, 1)).view_as(raw)
    if min(lengths) == max(lengths):
        return torch.stack([processors(text[:, : lengths[0] + step].contiguous(), raw[:, step]) for step in steps], 1)
    starts = as_column(lengths, raw.device)
    if all_of(LENGTH_FREE, processors):
        columns, no_token = torch.arange(text.shape[1], device=raw.device), raw.shape[-1]
        texts = (text.masked_fill(columns >= starts + step, no_token) for step in steps)
        return torch.stack([processors(ids, raw[:, step]) for step, ids in enumerate(texts)], 1)
    # The others take one length for all rows, and may hold a value per row: a call for each length.
    scores, rows = raw.clone(), torch.arange(len(lengths), device=raw.device)
    for length in sorted({start + step for start in lengths for step in steps}):
        at = (rows, (length - starts[:, 0]).clamp(0, steps[-1]))
        scores[at] = processors(text[:, :length], raw[at]).where(at[1][:, None] == length - starts, scores[at])
    return scores
