"""What the three routes that generate text share: from a request's fields to its jobs, and its usage."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from ..jobs import Answer, Job
from ..tokenizer import tokenizer_of
from ..utils import BaseHandler, EventStream, Modality, prompt_length
from . import fields
from .choices import Choice, Piece, Pieces
from .constraints import Schema, constraint_of
from .fields import Body
from .limits import MAX_CHOICES, require_short_text


if TYPE_CHECKING:
    from ..model_manager import EngineClient

# Below this, dividing by it overflows.
LEAST_TEMPERATURE = 1e-5
MOST_TOKENS = 2**63 - 1
MAX_TOP_LOGPROBS = 20
TEXT_PARTS = {"text", "input_text", "output_text"}
VISUAL_PARTS = {"image_url", "input_image", "video_url"}
PARTS_BY_MODALITY = {
    Modality.VLM: TEXT_PARTS | VISUAL_PARTS,
    Modality.MULTIMODAL: TEXT_PARTS | VISUAL_PARTS | {"input_audio", "audio_url"},
}


class TextHandler(BaseHandler):
    def job(self, engine: "EngineClient", inputs: dict[str, Any], body: Body, max_tokens: int | None) -> Job:
        """With the fields that all routes have in common."""
        length = prompt_length(inputs)
        if not length:
            raise ValueError("The prompt is empty.")
        self._check_prompt_length(engine, inputs)
        settings = self._settings(engine, body)
        if max_tokens is not None:
            settings["max_new_tokens"] = max_tokens
        if (context := self.generation_state.context_length(engine.model_config)) is not None:
            asked = settings["max_new_tokens"]
            settings["max_new_tokens"] = context - length if asked is None else min(asked, context - length)

        seed = settings.pop("seed", None)
        stops = settings.pop("stop_strings", None)
        return Job(
            dict(inputs),
            settings,
            seed,
            stops=fields.stop_strings(stops if body.get("stop") is None else body["stop"]),
            logit_bias=fields.logit_bias(body, engine.model_config.get_text_config().vocab_size),
            frequency_penalty=fields.number(body, "frequency_penalty", -2, 2) or 0.0,
            presence_penalty=fields.number(body, "presence_penalty", -2, 2) or 0.0,
        )

    def chat_choice(
        self,
        engine: "EngineClient",
        messages: Any,
        body: Body,
        max_tokens: int | None,
        schema: Schema | None,
        field: str,
    ) -> Choice:
        """It tokenizes and compiles, and so belongs in a thread. `schema` is that of the answer, from `field`."""
        require_short_text([messages, body.get("tools")], self.generation_state.context_length(engine.model_config))
        constraint = constraint_of(schema, field, body.get("tools"), body.get("tool_choice"))
        tools = None if body.get("tool_choice") == "none" else self._normalize_tools(body.get("tools"))
        inputs = self._rendered(engine, messages, body | {"tools": tools})
        job = self.job(engine, inputs, body, max_tokens)
        if constraint is not None:
            # A grammar ends its text by such a token, which a generation config may lack.
            eos = job.eos_tokens or tokenizer_of(engine.processor).eos_token_id
            job = replace(job, grammar=constraint.grammar, settings=job.settings | {"eos_token_id": eos})
        return Choice(engine, job, True, tools, constraint, _max_calls(body))

    def log(self, request_id: str, choice: Choice, body: Body) -> None:
        job = choice.job
        self._log_request(request_id, choice.engine, job.inputs, job.settings, body.get("stream"), body)

    def _settings(self, engine: "EngineClient", body: Body) -> dict[str, Any]:
        own_settings = _generation_config_of(body)
        checked = {
            "temperature": fields.number(body, "temperature", 0, 100),
            "top_p": fields.number(body, "top_p", 0, 1),
            "seed": fields.integer(body, "seed", -(2**63), 2**63),
        }
        settings = self._build_generation_kwargs(body | checked, engine.generation_config)
        settings |= {
            "temperature": fields.number(settings, "temperature", 0, 100),
            "top_p": fields.number(settings, "top_p", 0, 1),
            "top_k": fields.integer(settings, "top_k", 0, 2**31 - 1),
            "max_new_tokens": fields.integer(settings, "max_new_tokens", 1, MOST_TOKENS),
            "seed": fields.integer(settings, "seed", -(2**63), 2**63),
            "eos_token_id": fields.token_ids(settings, "eos_token_id"),
        }

        for name in own_settings.keys() & {"num_beams", "num_return_sequences", "prefill_chunk_size"}:
            settings[name] = fields.integer(settings, name, 1, MOST_TOKENS)
        if own_settings.get("cache_implementation") == "paged":
            raise ValueError(
                "A paged `cache_implementation` is the server's `--continuous-batching`, not a request's."
            )

        # A model's config may be greedy. For OpenAI's API, each of these asks for a sample from the whole vocabulary.
        asks_for_samples = checked["temperature"] or checked["top_p"] not in (None, 1) or count_of_choices(body) > 1
        if asks_for_samples and "do_sample" not in own_settings:
            settings["do_sample"] = True
            settings["top_k"] = settings["top_k"] or 0
        if settings["temperature"] is not None and settings["temperature"] < LEAST_TEMPERATURE:
            settings["do_sample"] = False
        return settings

    def _rendered(self, engine: "EngineClient", messages: Any, body: Body) -> dict[str, Any]:
        readable = PARTS_BY_MODALITY.get(engine.modality, TEXT_PARTS)
        try:
            for message in messages:
                for part in message["content"] if isinstance(message.get("content"), list) else ():
                    if part["type"] not in readable:
                        raise ValueError(f"{engine.model_id} cannot read content of the type {part['type']!r:.80}.")
            return self.render_messages(engine, messages, body)
        except (AttributeError, LookupError, TemplateError, TypeError) as error:
            raise ValueError(f"The `messages` cannot be read: {type(error).__name__}: {error}") from error


def count_of_choices(body: Body) -> int:
    return fields.integer(body, "n", 1, MAX_CHOICES) or 1


def repeated(choice: Choice, count: int) -> list[Choice]:
    """Under a seed, each draws by one of its own."""
    if choice.job.seed is None:
        return [choice] * count
    return [replace(choice, job=replace(choice.job, seed=choice.job.seed + index)) for index in range(count)]


def usage_of(choices: list[Choice], answers: list[Answer], per_prompt: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompt_tokens = sum(prompt_length(choice.job.inputs) for choice in choices[::per_prompt])
    completion_tokens = sum(len(answer.tokens) for answer in answers)
    usage: dict[str, Any] = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(answer.cached_tokens for answer in answers[::per_prompt])},
    }
    if counts := [answer.draft for answer in answers if answer.draft is not None]:
        usage["completion_tokens_details"] = {
            "accepted_prediction_tokens": sum(each.accepted for each in counts),
            "rejected_prediction_tokens": sum(each.rejected for each in counts),
        }
    return usage


def event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content, ensure_ascii=False, separators=(',', ':'))}\n\n"


def event_stream(
    stream: AsyncGenerator[Pieces, None],
    first: str,
    write: Callable[[int, Piece], str],
    write_error: Callable[[str], str] = lambda message: event({"error": message}),
) -> EventStream:
    """`write` gives the events for one piece of the choice with that index."""

    async def events() -> AsyncGenerator[str, None]:
        async with aclosing(stream):
            yield first
            async for pieces in stream:
                yield "".join(
                    write_error(str(piece)) if isinstance(piece, Exception) else write(index, piece)
                    for index, piece in pieces
                )

    return EventStream(events(), media_type="text/event-stream")


def _max_calls(body: Body) -> int | None:
    if body.get("tool_choice") == "none":
        return 0
    return None if fields.flag(body, "parallel_tool_calls", default=True) else 1


def _generation_config_of(body: Body) -> dict[str, Any]:
    written = body.get("generation_config")
    try:
        settings = {} if written is None else json.loads(written)
    except (TypeError, ValueError):
        settings = None
    if not isinstance(settings, dict):
        raise ValueError("`generation_config` must be a string that holds a JSON object.")
    return settings
