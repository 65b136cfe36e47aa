"""
Which logits processors may be called out of turn.

Any other may hold state: a cache, a history, a parser. It must see exactly the calls of plain decoding, so it is never
called for a draft or for a rejected token. Types are matched exactly, as a subclass may add state.
"""

import copy
from collections.abc import Iterable
from typing import Any

from .. import logits_process as lp


# They read one row of scores and nothing else.
ROW_WISE = frozenset(
    [
        lp.EpsilonLogitsWarper,
        lp.EtaLogitsWarper,
        lp.InfNanRemoveLogitsProcessor,
        lp.LogitNormalization,
        lp.MinPLogitsWarper,
        lp.TemperatureLogitsWarper,
        lp.TopHLogitsWarper,
        lp.TopKLogitsWarper,
        lp.TopPLogitsWarper,
        lp.TypicalLogitsWarper,
    ]
)
STATELESS = ROW_WISE | {
    lp.EncoderNoRepeatNGramLogitsProcessor,
    lp.EncoderRepetitionPenaltyLogitsProcessor,
    lp.ExponentialDecayLengthPenalty,
    lp.ForcedBOSTokenLogitsProcessor,
    lp.ForcedEOSTokenLogitsProcessor,
    lp.MinLengthLogitsProcessor,
    lp.MinNewTokensLengthLogitsProcessor,
    lp.NoBadWordsLogitsProcessor,
    lp.NoRepeatNGramLogitsProcessor,
    lp.RepetitionPenaltyLogitsProcessor,
    lp.SequenceBiasLogitsProcessor,
    lp.SuppressTokensAtBeginLogitsProcessor,
    lp.SuppressTokensLogitsProcessor,
    lp.WhisperTimeStampLogitsProcessor,
}


def all_of(kinds: frozenset[type], processors: Iterable[Any]) -> bool:
    return all(type(processor) in kinds for processor in processors)


def for_draft(processors: Iterable[Any] | None, kinds: frozenset[type] = STATELESS) -> lp.LogitsProcessorList:
    """Copies, since some of them keep their tensors on the device of the latest scores."""
    return lp.LogitsProcessorList(copy.copy(processor) for processor in processors or () if type(processor) in kinds)
