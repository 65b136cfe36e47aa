"""Runs the jobs of a request, and reads their tokens as text, reasoning and tool calls."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tokenizers.decoders import DecodeStream

from ..characters import last_tokens, without_broken_end
from ..jobs import Answer, Job, Token
from ..stops import StopFilter, before_stop
from ..tokenizer import tokenizer_of
from ..utils import Detokenizer, ReasoningText, ToolCall, build_response_parser, parse_assistant_message
from .constraints import Constraint


if TYPE_CHECKING:
    from ..model_manager import EngineClient

# So many tokens of a prompt decide how the text that continues it is spaced.
CONTEXT_TOKENS = 4
# What upstream's parser raises for a call that it cannot read
MARKUP_ERRORS = (KeyError, TypeError, ValueError)


class Message(NamedTuple):
    content: str
    reasoning: str | None
    tool_calls: list[ToolCall]


class Ending(NamedTuple):
    answer: Answer
    reason: str


# In a stream, a token follows its text, and comes only if log probabilities were asked for.
Piece: TypeAlias = str | ReasoningText | ToolCall | Token | Ending


@dataclass(frozen=True)
class Choice:
    """A job, and how its tokens are to be read."""

    engine: "EngineClient"
    job: Job
    # A chat's answer may have the model's markup. Any other continues its prompt.
    is_chat: bool
    tools: list[dict[str, Any]] | None = None
    constraint: Constraint | None = None
    # None for any number
    max_calls: int | None = None

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_of(self.engine.processor)

    @cached_property
    def context(self) -> list[int]:
        return [] if self.is_chat else last_tokens(self.tokenizer, self.job.prompt, CONTEXT_TOKENS)

    @property
    def has_markup(self) -> bool:
        return self.is_chat and self.constraint is None

    async def answer(self, reader: "StreamReader | None" = None) -> Answer:
        return await self.engine._send_request("answer", (self.job,), streamer=reader)

    def message(self, answer: Answer) -> Message:
        ids = without_broken_end(self.tokenizer, answer.ids) if answer.is_cut else answer.ids
        text = self._text(ids)
        if self.constraint is not None:
            call = self.constraint.call_in(text)
            if call is not None or self.constraint.must_call:
                return Message("", None, [] if call is None else [call])
        if not self.has_markup:
            return Message(before_stop(text, self.job.stops), None, [])

        engine = self.engine
        try:
            content, reasoning, calls = parse_assistant_message(
                engine.processor, engine.model_config, ids, self.job.prompt, text, self.tools
            )
        except MARKUP_ERRORS:  # it reads all or nothing, and a call was cut short or badly written
            return _as_streamed(self, answer)
        calls = (calls or [])[: self.max_calls]
        reasoning = reasoning and before_stop(reasoning, self.job.stops)
        return Message(before_stop(content, self.job.stops), reasoning, calls)

    def finish_reason(self, answer: Answer, has_calls: bool) -> str:
        text = self._text(answer.ids) if self.job.stops else ""
        if answer.is_cut and before_stop(text, self.job.stops) == text:
            return "length"
        return "tool_calls" if has_calls else "stop"

    def shown_tokens(self, answer: Answer) -> list[Token]:
        """All but the end-of-sequence token, and those that lie wholly in a stop string or after it."""
        ids = answer.ids
        if ids and ids[-1] in self.job.eos_tokens:
            ids.pop()
        text = self._text(ids)
        shown = before_stop(text, self.job.stops)
        if shown == text:
            return answer.tokens[: len(ids)]
        while ids and self._text(fewer := without_broken_end(self.tokenizer, ids[:-1])).startswith(shown):
            ids = fewer
        return answer.tokens[: len(ids)]

    def _text(self, ids: list[int]) -> str:
        start = self.tokenizer.decode(self.context, skip_special_tokens=True)
        whole = self.tokenizer.decode(self.context + ids, skip_special_tokens=True)
        return whole[len(start) :] if whole.startswith(start) else self.tokenizer.decode(ids, skip_special_tokens=True)


class StreamReader:
    """Turns one choice's tokens into pieces as they come, and puts each in `queue` with `index`."""

    def __init__(self, choice: Choice, index: int, queue: "asyncio.Queue[tuple[int, Piece | Exception]]") -> None:
        self._choice = choice
        self._index = index
        self._queue = queue
        self._filter = StopFilter(choice.job.stops)
        self._kind_of_text: type[str] = str
        self._calls = 0
        self._tokens: list[Token] = []
        self._tokens_sent = 0
        # Such an answer is read at its end.
        self._may_be_a_call = choice.constraint is not None and bool(choice.constraint.tool_names)

        parser = None
        if choice.has_markup:
            engine = choice.engine
            parser = build_response_parser(engine.processor, engine.model_config, choice.job.prompt, choice.tools)
        self._decoded: asyncio.Queue = asyncio.Queue()
        self._detokenizer = self._new_detokenizer(parser, choice.context)
        # How many tokens had come when the last piece was decoded
        self._tokens_decoded = 0

    async def run(self) -> None:
        try:
            # The scores of a prompt come first in the stream, and arrive with the whole answer.
            answer = await self._choice.answer(None if self._choice.job.scores_prompt else self)
            self.end(answer)
        except Exception as error:
            self._queue.put_nowait((self._index, error))

    def put_token(self, token: Token) -> None:
        self._tokens.append(token)
        if self._may_be_a_call:
            return
        try:
            self._detokenizer.put_token(token.id)
        except MARKUP_ERRORS:
            self._go_on_as_text()
        if self._pass_on_decoded() and not self._filter.held and not self._filter.has_stopped:
            self._pass_on_tokens(self._tokens)

    def _new_detokenizer(self, parser: Any, context: list[int]) -> Detokenizer:
        detokenizer = Detokenizer(self._choice.tokenizer._tokenizer, self._decoded, parser)
        detokenizer._decode_stream = DecodeStream(context, skip_special_tokens=True)
        return detokenizer

    def _go_on_as_text(self) -> None:
        """From the start of a badly written call."""
        self._detokenizer = self._new_detokenizer(None, context=[])
        for token in self._tokens[self._tokens_decoded :]:
            self._detokenizer.put_token(token.id)

    def end(self, answer: Answer) -> None:
        """Also reads the tokens that have not come one by one."""
        for token in answer.scored_prompt:
            self._emit(token)
        for token in answer.tokens[len(self._tokens) :]:
            self.put_token(token)
        if self._may_be_a_call:
            message = self._choice.message(answer)
            for item in (message.content, *message.tool_calls):
                self._decoded.put_nowait(item)
        try:
            self._detokenizer.end()
        except MARKUP_ERRORS:
            self._go_on_as_text()
        self._pass_on_decoded()
        self._emit_text(self._filter.flush())
        if self._choice.job.top_logprobs is not None:
            self._pass_on_tokens(self._choice.shown_tokens(answer))
        self._emit(Ending(answer, self._choice.finish_reason(answer, self._calls > 0)))

    def _pass_on_decoded(self) -> bool:
        """Returns whether there was any text."""
        has_text = False
        while not self._decoded.empty():
            item = self._decoded.get_nowait()
            self._tokens_decoded = len(self._tokens)
            if isinstance(item, str):
                if type(item) is not self._kind_of_text:
                    self._emit_text(self._filter.flush())
                    self._kind_of_text = type(item)
                self._emit_text(self._filter.put(item))
                has_text = has_text or bool(item)
            elif isinstance(item, ToolCall) and self._calls != self._choice.max_calls:
                self._emit_text(self._filter.flush())
                self._emit(item)
                self._calls += 1
        return has_text

    def _pass_on_tokens(self, tokens: list[Token]) -> None:
        if self._choice.job.top_logprobs is not None:
            for token in tokens[self._tokens_sent :]:
                self._emit(token)
            self._tokens_sent = len(tokens)

    def _emit_text(self, text: str) -> None:
        if text:
            self._emit(self._kind_of_text(text))

    def _emit(self, piece: Piece) -> None:
        self._queue.put_nowait((self._index, piece))


def _as_streamed(choice: Choice, answer: Answer) -> Message:
    queue: asyncio.Queue[tuple[int, Piece | Exception]] = asyncio.Queue()
    StreamReader(choice, 0, queue).end(answer)
    pieces = [queue.get_nowait()[1] for _ in range(queue.qsize())]
    content = "".join(piece for piece in pieces if type(piece) is str)
    reasoning = "".join(piece for piece in pieces if isinstance(piece, ReasoningText))
    return Message(content, reasoning or None, [piece for piece in pieces if isinstance(piece, ToolCall)])


Pieces: TypeAlias = list[tuple[int, Piece | Exception]]


async def answer_all(choices: list[Choice]) -> list[Answer]:
    """If one fails, or the client leaves, the others are cancelled."""
    tasks = [asyncio.create_task(choice.answer()) for choice in choices]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def start_streams(choices: list[Choice]) -> AsyncGenerator[Pieces, None]:
    """Waits for the first pieces, so that a job which is refused gets a status and not a broken stream."""
    stream = _stream(choices)
    await anext(stream)
    return stream


async def _stream(choices: list[Choice]) -> AsyncGenerator[Pieces, None]:
    """Yields nothing once it has begun, and then all pieces that are ready. An error is the last."""
    queue: asyncio.Queue[tuple[int, Piece | Exception]] = asyncio.Queue()
    readers = [StreamReader(choice, index, queue) for index, choice in enumerate(choices)]
    tasks = [asyncio.create_task(reader.run()) for reader in readers]
    try:
        pieces = [await queue.get()]
        if isinstance(error := pieces[0][1], Exception):
            raise error
        yield []
        running = len(choices)
        while running:
            pieces = pieces or [await queue.get()]
            while not queue.empty() and not isinstance(pieces[-1][1], Exception):
                pieces.append(queue.get_nowait())
            yield pieces
            if isinstance(pieces[-1][1], Exception):
                return
            running -= sum(isinstance(piece, Ending) for _, piece in pieces)
            pieces = []
    finally:
        for task in tasks:
            task.cancel()
