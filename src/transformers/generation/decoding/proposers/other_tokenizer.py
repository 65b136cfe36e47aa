"""A draft model with a tokenizer of its own. It serves one request."""

import math
import weakref
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...candidate_generator import (
    AssistantToTargetTranslator,
    AssistantVocabTranslatorCache,
    AssistedCandidateGeneratorDifferentTokenizers,
)
from ..settings import DraftSettings
from ..types import Call, Proposal, Quota, Request
from .base import DraftModelProposer
from .draft import Draft


if TYPE_CHECKING:
    from ....tokenization_utils_base import PreTrainedTokenizerBase


class _OtherTokenizer(DraftModelProposer):
    def __init__(self, draft: Draft, is_timed: bool) -> None:
        super().__init__(draft.device, draft.clock)
        self._draft = draft
        self._is_timed = is_timed

    def propose(self, quota: Quota, room: int) -> Proposal:
        count = min(quota.model_tokens, room)
        if not count:
            return self._draft.propose(0)
        self._draft.follow(self._text_in_draft_ids())
        proposal = self._draft.propose(count, quota.min_confidence, waits=self._is_timed)
        return self._in_target_ids(proposal).part(0, room)

    def pass_over(self, tokens: Tensor) -> None:
        self.idle()

    def idle(self) -> None:
        self._draft.propose(0)

    def end(self, text: Tensor) -> None:
        self._draft.close(text)

    @abstractmethod
    def _text_in_draft_ids(self) -> Tensor: ...

    @abstractmethod
    def _in_target_ids(self, proposal: Proposal) -> Proposal: ...


class ThroughText(_OtherTokenizer):
    """For greedy decoding. The end of each side's ids is decoded, and encoded with the other tokenizer."""

    def __init__(self, draft: Draft, call: Call, settings: DraftSettings, text: Callable[[], Tensor]) -> None:
        super().__init__(draft, is_timed=settings.schedule == "measured")
        self._windows = _Windows(call, settings)
        self._text = text

    def _text_in_draft_ids(self) -> Tensor:
        return self._windows.to_draft(self._text()).to(self.device)

    def _in_target_ids(self, proposal: Proposal) -> Proposal:
        return Proposal(self._windows.to_target(self._text(), proposal.tokens))


class _Windows(AssistedCandidateGeneratorDifferentTokenizers):
    """Upstream's alignment of two tokenizations, without the model that its class would run."""

    def __init__(self, call: Call, settings: DraftSettings) -> None:
        self.target_tokenizer = call.tokenizer
        self.assistant_tokenizer = call.draft_tokenizer
        self.target_lookbehind = settings.target_lookbehind
        self.assistant_lookbehind = settings.draft_lookbehind
        self.main_model_max_length = call.max_length
        self.prev_target_ids_len: int | None = None
        self.prev_assistant_ids: Tensor | None = None

    def to_draft(self, text: Tensor) -> Tensor:
        ids, _ = self._prepare_assistant_input_ids(text)
        self.prev_assistant_ids = ids
        return ids

    def to_target(self, text: Tensor, drafted: Tensor) -> Tensor:
        """What follows `text`, for the tokens that the draft has put after `to_draft(text)`."""
        assert self.prev_assistant_ids is not None
        drafts_text = torch.cat([self.prev_assistant_ids, drafted.to(text.device)], dim=1)
        longer = self._process_assistant_outputs(text, drafts_text)
        self.prev_target_ids_len = text.shape[1]
        self.prev_assistant_ids = drafts_text
        return longer[:, text.shape[1] :]

    def convert_source_tokens_to_target_tokens(
        self,
        input_ids: Tensor,
        source_tokenizer: "PreTrainedTokenizerBase",
        destination_tokenizer: "PreTrainedTokenizerBase",
    ) -> Tensor:
        """Upstream's removes spaces from the text, and gives floats for an empty one."""
        text = source_tokenizer.decode(input_ids, skip_special_tokens=True)
        ids = destination_tokenizer(text, add_special_tokens=True, return_tensors="pt")["input_ids"]
        return ids.to(input_ids.device, torch.long)


class SharedTokens:
    """The tokens that both vocabularies have. A draft that samples is kept to these."""

    def __init__(self, call: Call, device: torch.device) -> None:
        translator = _Translators.get_translator(call.tokenizer, call.draft_tokenizer, call.vocab_size)
        self.draft_id_of: dict[int, int] = translator.target_to_assistant_input_ids
        target_ids = translator._assistant_to_target_input_ids
        is_shared = (target_ids != AssistantToTargetTranslator.SUPPRESS_TOKEN_ID) & (target_ids < call.vocab_size)
        self.draft_vocab_size = len(target_ids)
        self._target_vocab_size = call.vocab_size
        self._target_ids = target_ids.to(device)
        self._is_shared = is_shared.to(device)
        self._shared = is_shared.nonzero().flatten().to(device)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        """As the draft's first logits processor."""
        return scores.where(self._is_shared, -math.inf)

    def in_target_ids(self, proposal: Proposal) -> Proposal:
        if proposal.scores is None:
            return proposal
        scores = proposal.scores.new_full((*proposal.scores.shape[:2], self._target_vocab_size), -math.inf)
        scores[..., self._target_ids[self._shared]] = proposal.scores[..., self._shared]
        return Proposal(self._target_ids[proposal.tokens], scores)


class _Translators(AssistantVocabTranslatorCache):
    """Apart from upstream's, whose translators are for a draft with a pruned head."""

    _cache: "weakref.WeakKeyDictionary[PreTrainedTokenizerBase, object]" = weakref.WeakKeyDictionary()


class TokenByToken(_OtherTokenizer):
    """For sampling, which needs the draft's distribution over the target's tokens (arXiv 2502.05202)."""

    def __init__(self, draft: Draft, call: Call, settings: DraftSettings, shared: SharedTokens) -> None:
        super().__init__(draft, is_timed=settings.schedule == "measured")
        self._call = call
        self._shared = shared
        self._draft_ids: list[int] = []
        # How many of the request's new tokens `_draft_ids` has
        self._translated = 0

    def begin(self, requests: list[Request]) -> None:
        (self._request,) = requests
        self._draft_ids = self._through_text(self._request.prompt.tolist())

    def _text_in_draft_ids(self) -> Tensor:
        for token in self._request.new_tokens[self._translated :]:
            own = self._shared.draft_id_of.get(token)
            self._draft_ids += self._through_text([token]) if own is None else [own]
        self._translated = len(self._request.new_tokens)
        return torch.tensor([self._draft_ids], dtype=torch.long, device="cpu")

    def _in_target_ids(self, proposal: Proposal) -> Proposal:
        return self._shared.in_target_ids(proposal)

    def _through_text(self, tokens: list[int]) -> list[int]:
        assert self._call.tokenizer is not None and self._call.draft_tokenizer is not None
        text = self._call.tokenizer.decode(tokens, skip_special_tokens=True)
        return self._call.draft_tokenizer(text, add_special_tokens=False)["input_ids"]
