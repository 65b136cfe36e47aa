"""`/v1/chat/completions`"""

import time
from collections import Counter
from dataclasses import replace
from typing import Any

from fastapi.responses import JSONResponse, Response
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from ..jobs import Answer, Token
from ..utils import ReasoningText, ToolCall
from . import fields
from .choices import Choice, Ending, Piece, answer_all, start_streams
from .constraints import answer_schema
from .fields import Body
from .handler import (
    MAX_TOP_LOGPROBS,
    MOST_TOKENS,
    TextHandler,
    count_of_choices,
    event,
    event_stream,
    repeated,
    usage_of,
)
from .token_texts import TokenTexts, finite


HONOURED = {
    "chat_template_kwargs",
    "frequency_penalty",
    "logit_bias",
    "logprobs",
    "max_completion_tokens",
    "max_tokens",
    "messages",
    "n",
    "parallel_tool_calls",
    "presence_penalty",
    "response_format",
    "stop",
    "tool_choice",
    "tools",
    "top_logprobs",
}


class ChatHandler(TextHandler):
    async def handle_request(self, body: Body, request_id: str) -> Response:
        fields.refuse_unhonoured(body, HONOURED, CompletionCreateParamsStreaming)
        if not body.get("messages") or not isinstance(body["messages"], list):
            raise ValueError("`messages` must be a list with at least one message.")
        max_tokens = fields.integer(body, "max_completion_tokens", 1, MOST_TOKENS)
        max_tokens = max_tokens or fields.integer(body, "max_tokens", 1, MOST_TOKENS)
        schema = answer_schema(fields.mapping(body, "response_format"), "response_format")
        top_logprobs = _top_logprobs(body)
        includes_usage = fields.flag(fields.mapping(body, "stream_options"), "include_usage")

        engine = self.model_manager.get_engine(body.get("model"))
        choice = await self.run_in_thread(
            self.chat_choice, engine, body["messages"], body, max_tokens, schema, "response_format"
        )
        choice = replace(choice, job=replace(choice.job, top_logprobs=top_logprobs))
        self.log(request_id, choice, body)
        choices = repeated(choice, count_of_choices(body))
        writer = _ChatWriter(request_id, choices, includes_usage)
        if fields.flag(body, "stream"):
            return event_stream(await start_streams(choices), writer.first_chunks(), writer.chunks)
        return JSONResponse(writer.completion(await answer_all(choices)))


def _top_logprobs(body: Body) -> int | None:
    count = fields.integer(body, "top_logprobs", 0, MAX_TOP_LOGPROBS)
    if fields.flag(body, "logprobs"):
        return count or 0
    if count:
        raise ValueError("`top_logprobs` needs `logprobs` to be true.")
    return None


class _ChatWriter:
    def __init__(self, request_id: str, choices: list[Choice], includes_usage: bool) -> None:
        self._request_id = request_id
        self._choices = choices
        self._includes_usage = includes_usage
        self._header = {"id": request_id, "created": int(time.time()), "model": choices[0].engine.model_id}
        self._texts = None if choices[0].job.top_logprobs is None else TokenTexts(choices[0].tokenizer)
        # By the choice's index
        self._calls: Counter[int] = Counter()
        self._answers: dict[int, Answer] = {}

    def completion(self, answers: list[Answer]) -> dict[str, Any]:
        choices = [self._whole_choice(index, answer) for index, answer in enumerate(answers)]
        usage = usage_of(self._choices, answers, per_prompt=len(answers))
        return self._header | {"object": "chat.completion", "choices": choices, "usage": usage}

    def first_chunks(self) -> str:
        return "".join(self._chunk(index, {"role": "assistant"}) for index in range(len(self._choices)))

    def chunks(self, index: int, piece: Piece) -> str:
        if isinstance(piece, ReasoningText):
            return self._chunk(index, {"reasoning_content": piece})
        if isinstance(piece, str):
            return self._chunk(index, {"content": piece})
        if isinstance(piece, ToolCall):
            return self._chunk(index, {"tool_calls": [{"index": self._calls[index]} | self._call(index, piece)]})
        if isinstance(piece, Token):
            return self._chunk(index, {}, logprobs=self._logprobs([piece]))
        return self._last_chunks(index, piece)

    def _whole_choice(self, index: int, answer: Answer) -> dict[str, Any]:
        choice = self._choices[index]
        content, reasoning, calls = choice.message(answer)
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning is not None:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [self._call(index, call) for call in calls]
        written = {"index": index, "message": message, "finish_reason": choice.finish_reason(answer, bool(calls))}
        if self._texts is not None:
            written["logprobs"] = self._logprobs(choice.shown_tokens(answer))
        return written

    def _last_chunks(self, index: int, ending: Ending) -> str:
        self._answers[index] = ending.answer
        chunks = self._chunk(index, {}, finish_reason=ending.reason)
        if self._includes_usage and len(self._answers) == len(self._choices):
            answers = [answer for _, answer in sorted(self._answers.items())]
            chunks += self._event(choices=[], usage=usage_of(self._choices, answers, per_prompt=len(answers)))
        return chunks

    def _call(self, index: int, call: ToolCall) -> dict[str, Any]:
        call_id = f"{self._request_id}_tool_call_{self._calls.total()}"
        self._calls[index] += 1
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        content = []
        for token in tokens:
            likeliest = [self._logprob(*each) for each in token.likeliest]
            content.append(self._logprob(token.id, token.logprob) | {"top_logprobs": likeliest})
        return {"content": content}

    def _logprob(self, token: int, logprob: float | None) -> dict[str, Any]:
        assert self._texts is not None
        return {"token": self._texts.text(token), "logprob": finite(logprob), "bytes": self._texts.utf8(token)}

    def _chunk(self, index: int, delta: dict[str, Any], **others: Any) -> str:
        return self._event(choices=[{"index": index, "delta": delta, **others}])

    def _event(self, **content: Any) -> str:
        return event(self._header | {"object": "chat.completion.chunk", "system_fingerprint": ""} | content)
