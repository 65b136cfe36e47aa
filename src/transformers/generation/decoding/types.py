"""What passes between the parts of a call. Nothing here does any work."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor


if TYPE_CHECKING:
    from ...cache_utils import Cache
    from ...modeling_utils import PreTrainedModel
    from ...tokenization_utils_base import PreTrainedTokenizerBase
    from ..configuration_utils import GenerationConfig
    from ..logits_process import LogitsProcessorList
    from ..stopping_criteria import StoppingCriteriaList
    from ..streamers import BaseStreamer


# In a list or tensor of token ids, a place that has none
NO_TOKEN = -1


@dataclass(frozen=True)
class Call:
    """What `generate()` hands to a decoding loop."""

    model: "PreTrainedModel"
    input_ids: Tensor
    processors: "LogitsProcessorList"
    stop_rules: "StoppingCriteriaList"
    config: "GenerationConfig"
    synced_gpus: bool
    streamer: "BaseStreamer | None"
    model_kwargs: dict[str, Any]
    # The encoder's input, or the prompt
    inputs_tensor: Tensor | None = None
    draft_model: "PreTrainedModel | None" = None
    draft_tokenizer: "PreTrainedTokenizerBase | None" = None
    tokenizer: "PreTrainedTokenizerBase | None" = None
    # `model_kwargs` before the target encoded any image or audio in them
    raw_kwargs: dict[str, Any] | None = None
    # The user's `assistant_cache`
    draft_cache: "Cache | None" = None

    @property
    def max_length(self) -> int:
        return self.stop_rules.max_length or self.config.max_length

    @property
    def vocab_size(self) -> int:
        return self.model.config.get_text_config(decoder=True).vocab_size


class DraftKind(Enum):
    NONE = auto()
    MODEL = auto()
    EARLY_EXIT = auto()
    OTHER_TOKENIZER = auto()
    LOOKUP = auto()
    # One of upstream's candidate generators that read the target's states, or a user's
    GENERATOR = auto()


@dataclass(eq=False)
class Request:
    """One text that is being decoded: in `generate()`, a row of the batch."""

    prompt: Tensor  # [length]
    prompt_mask: Tensor | None  # [length]
    new_tokens: list[int] = field(default_factory=list)
    # Whether it still needs tokens
    is_live: bool = True

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.new_tokens)


class Quota(NamedTuple):
    """What a schedule allows in one round. At most one of the two counts is above 0."""

    model_tokens: int = 0
    lookup_tokens: int = 0
    # A model stops after a token that it finds less likely.
    min_confidence: float = 0.0


@dataclass(frozen=True)
class Proposal:
    """Drafted tokens, with a row for each request. They stay on the draft's device, and only what is read crosses."""

    tokens: Tensor  # [requests, width]
    # The distributions that the tokens were drawn from, or None if chance had no part in them
    scores: Tensor | None = None  # [requests, width, vocab]
    # For each request, how many of its tokens were proposed. The rest is filler. None if there is no filler.
    counts: list[int] | None = None
    # Those of the first request, if the draft has read them
    confidences: list[float] = field(default_factory=list)
    # Whether the draft would have gone on
    is_confident: bool = True
    # With overlap: waits for one more token, which the target's pass checks but is not fed.
    next_token: Callable[[], "Proposal"] | None = None

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    def part(self, start: int, end: int | None = None) -> "Proposal":
        scores = None if self.scores is None else self.scores[:, start:end]
        return Proposal(self.tokens[:, start:end], scores, confidences=self.confidences[start:end])


class Choice(NamedTuple):
    """What the acceptance rule makes of one request's draft."""

    drafted: list[int]
    # The accepted ones, then the target's own token
    tokens: list[int]


class Verdict(NamedTuple):
    """The result of a round."""

    # The width of what was checked
    checked: int
    # For each request that had not finished: its drafted tokens, and those of them that were accepted
    drafted: list[int]
    accepted: list[int]
    # For all requests, with the new tokens
    lengths: list[int]
    last_tokens: list[int]
    scores: Tensor  # the target's, [requests, fed + 1, vocab]


class RoundReport(NamedTuple):
    """What a schedule learns from."""

    quota: Quota
    # As in `Verdict`
    drafted: list[int]
    accepted: list[int]
    # Whether the draft model has worked on this round
    was_drafted: bool = False
    # The drafted tokens that the target was fed
    fed: int = 0
    confidences: tuple[float, ...] = ()
    # Whether the target had no room for a draft, although the text had
    was_held: bool = False
    draft_steps: int = 0
    draft_seconds: float = 0.0
    # With overlap those of the whole round, and otherwise those of all but the draft
    target_seconds: float = 0.0


@dataclass
class Clock:
    """A draft's work so far."""

    steps: int = 0
    seconds: float = 0.0

    def add(self, steps: int, seconds: float) -> None:
        self.steps += steps
        self.seconds += seconds
