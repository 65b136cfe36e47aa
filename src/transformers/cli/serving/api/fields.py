"""Reads the fields of a request. A 400 names one that is wrong, or would change the answer and is not honoured."""

from typing import Any

from fastapi import HTTPException

from ....generation.configuration_utils import GenerationConfig


Body = dict[str, Any]

HONOURED_EVERYWHERE = {"model", "stream", "stream_options", "temperature", "top_p", "seed", "generation_config"}
# They change no answer.
HARMLESS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# With these values a field asks for what the server does anyway.
NEUTRAL_VALUES: dict[str, list[Any]] = {
    "background": [False],
    "best_of": [1],
    "include": [["reasoning.encrypted_content"]],
    "modalities": [["text"]],
    "top_logprobs": [0],
    "truncation": ["disabled"],
    "verbosity": ["medium"],
}
MAX_STOPS = 16
MAX_STOP_LENGTH = 256


def refuse_unhonoured(body: Body, honoured: set[str], schema: type) -> None:
    """`schema` is the client's type for the route. A name that neither it nor `generate()` knows gets stock's 422."""
    others = body.keys() - honoured - HONOURED_EVERYWHERE - HARMLESS
    settings = vars(GenerationConfig()).keys()
    if unexpected := others - schema.__annotations__.keys() - settings:
        raise HTTPException(status_code=422, detail=f"Unexpected fields in the request: {unexpected}")
    for name in sorted(others):
        if name not in schema.__annotations__:
            raise ValueError(f"`{name}` is not a field of this API. Put it in the JSON of `generation_config`.")
        refuse_unless_neutral(name, body[name])


def refuse_unless_neutral(name: str, value: Any) -> None:
    if value not in (None, "", [], {}, *NEUTRAL_VALUES.get(name.rpartition(".")[2], ())):
        raise ValueError(f"`{name}` would change the answer, and this server does not support it. Leave it out.")


def number(body: Body, name: str, least: float, most: float) -> float | None:
    written = body.get(name)
    if written is None:
        return None
    value = _as_float(written)
    if value is None or not least <= value <= most:
        raise ValueError(f"`{name}` must be a number from {least} to {most}, but is {written!r:.80}.")
    return value


def integer(body: Body, name: str, least: int, most: int) -> int | None:
    value = number(body, name, least, most)
    if value is None:
        return None
    if not value.is_integer():
        raise ValueError(f"`{name}` must be a whole number, but is {body[name]!r}.")
    return body[name] if isinstance(body[name], int) else int(value)


def token_ids(body: Body, name: str) -> list[int] | None:
    written = body.get(name)
    ids = [] if written is None else written if isinstance(written, list) else [written]
    if not all(type(each) is int for each in ids):
        raise ValueError(f"`{name}` must be a token id or a list of them, but is {written!r:.80}.")
    return ids or None


def flag(body: Body, name: str, default: bool = False) -> bool:
    if body.get(name) not in (None, True, False):
        raise ValueError(f"`{name}` must be true or false, but is {body[name]!r:.80}.")
    return default if body.get(name) is None else bool(body[name])


def mapping(body: Body, name: str) -> Body:
    value = body.get(name) or {}
    if not isinstance(value, dict):
        raise ValueError(f"`{name}` must be an object, but is {value!r:.80}.")
    return value


def stop_strings(written: Any) -> tuple[str, ...]:
    stops = [] if written is None else written if isinstance(written, list) else [written]
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise ValueError(f"`stop` must be up to {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters.")
    return tuple(stop for stop in stops if stop)


def logit_bias(body: Body, vocab_size: int) -> dict[int, float]:
    biases = {}
    for token, bias in mapping(body, "logit_bias").items():
        if not token.isdecimal() or int(token) >= vocab_size:
            raise ValueError(f"`logit_bias` has the key {token!r:.80}, which is not a token id below {vocab_size}.")
        biases[int(token)] = number({"logit_bias": bias}, "logit_bias", -100, 100) or 0.0
    return biases


def _as_float(written: Any) -> float | None:
    """Stock takes a number in quotes too."""
    try:
        return None if isinstance(written, bool) else float(written)
    except (OverflowError, TypeError, ValueError):
        return None
