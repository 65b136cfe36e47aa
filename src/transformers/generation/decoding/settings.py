"""How to draft: the call's settings, then those in the draft's generation config, then defaults."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...utils import logging
from ..configuration_utils import GenerationConfig


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel

logger = logging.get_logger(__name__)

LENGTH = "num_assistant_tokens"
SCHEDULE = "num_assistant_tokens_schedule"
THRESHOLD = "assistant_confidence_threshold"
SETTINGS = (LENGTH, SCHEDULE, THRESHOLD, "assistant_overlap", "assistant_lookbehind", "target_lookbehind")
# These weigh costs against acceptance, and the others are upstream's.
ADAPTIVE_SCHEDULES = ("auto", "measured")
SCHEDULES = (*ADAPTIVE_SCHEDULES, "constant", "heuristic", "heuristic_transient")
# One length, so that all rounds share a graph, and no threshold, which makes the host wait after each drafted token.
DEFAULTS_WITH_REPLAY = {LENGTH: 3, THRESHOLD: 0}
DEFAULT_LOOKUP_TOKENS = 15


@dataclass(frozen=True)
class DraftSettings:
    schedule: str
    # The most tokens that a model drafts in a round
    length: int
    min_confidence: float
    # The most tokens that are looked up in a round, or 0
    lookup_tokens: int
    overlap: bool
    draft_lookbehind: int
    target_lookbehind: int
    # Whether the last length goes into the draft's generation config, as upstream documents for "heuristic"
    remembers_length: bool

    @property
    def is_adaptive(self) -> bool:
        return self.schedule in ADAPTIVE_SCHEDULES


def note_call_settings(config: GenerationConfig, kwargs: dict[str, Any]) -> None:
    """Records what the caller set, before upstream's defaults fill the rest. A config may be prepared again."""
    noted = getattr(config, "_call_draft_settings", None)
    if noted is None:
        noted = _set_in(config)
    config._call_draft_settings = noted | {name: kwargs[name] for name in SETTINGS if name in kwargs}


def draft_settings(
    config: GenerationConfig, draft: "PreTrainedModel | None", may_adapt: bool = True, is_replayed: bool = False
) -> DraftSettings:
    """Without `may_adapt`, the default schedule is upstream's. It raises for a value that makes no sense."""
    from_draft = _set_in(getattr(draft, "generation_config", None))
    from_call = call_settings(config)
    chosen = from_draft | from_call

    defaults = GenerationConfig._get_default_generation_params() | {"assistant_overlap": False}
    if may_adapt and chosen.keys().isdisjoint([LENGTH, SCHEDULE, THRESHOLD]):
        defaults[SCHEDULE] = "auto"
    schedule = _known_schedule((defaults | chosen)[SCHEDULE])
    if schedule in ADAPTIVE_SCHEDULES:
        defaults[THRESHOLD] = 0
    elif is_replayed:
        defaults |= DEFAULTS_WITH_REPLAY
    values = defaults | chosen

    lookup_tokens = config.prompt_lookup_num_tokens
    if lookup_tokens is None:
        lookup_tokens = DEFAULT_LOOKUP_TOKENS if may_adapt and schedule in ADAPTIVE_SCHEDULES else 0
    if values["assistant_overlap"] not in (True, False):
        raise ValueError(f"`assistant_overlap` must be True or False, but is {values['assistant_overlap']!r}.")
    return DraftSettings(
        schedule=schedule,
        length=int(_number(LENGTH, values[LENGTH])),
        min_confidence=_number(THRESHOLD, values[THRESHOLD]),
        lookup_tokens=int(_number("prompt_lookup_num_tokens", lookup_tokens)),
        overlap=bool(values["assistant_overlap"]),
        draft_lookbehind=values["assistant_lookbehind"],
        target_lookbehind=values["target_lookbehind"],
        remembers_length=schedule == "heuristic" and from_call.keys().isdisjoint([LENGTH, SCHEDULE]),
    )


def _set_in(config: GenerationConfig | None) -> dict[str, Any]:
    values = {name: getattr(config, name, None) for name in SETTINGS}
    return {name: value for name, value in values.items() if value is not None}


def call_settings(config: GenerationConfig) -> dict[str, Any]:
    """Those that the caller has set."""
    noted = getattr(config, "_call_draft_settings", {})
    values = {name: value for name, value in noted.items() if value is not None}
    # None turns the threshold off, where the other settings have no such meaning.
    if THRESHOLD in noted:
        values.setdefault(THRESHOLD, 0)
    return values


def _known_schedule(written: object) -> str:
    schedule = str(written).strip().lower()
    if schedule in SCHEDULES:
        return schedule
    # No error, as it is none on stock
    logger.warning_once(f"`{SCHEDULE}={schedule!r}` is none of {SCHEDULES}: using 'constant'. Name one of them.")
    return "constant"


def _number(name: str, value: Any) -> float:
    if isinstance(value, str) or value < 0:
        raise ValueError(f"`{name}` must be a number that is 0 or more, but is {value!r}.")
    return value
