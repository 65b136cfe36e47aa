"""`/v1/responses`, with upstream's events."""

import time
from typing import Any

from fastapi.responses import JSONResponse, Response
from openai.types.responses import ResponseCompletedEvent, ResponseIncompleteEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from ..jobs import Answer
from ..response import ResponseHandler, _ResponseStreamBuilder, compute_usage
from ..utils import ReasoningText, ToolCall
from . import fields
from .choices import Choice, Ending, Piece, start_streams
from .constraints import answer_schema
from .fields import Body
from .handler import MOST_TOKENS, TextHandler, event_stream, usage_of


HONOURED = {
    "input",
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
}


class ResponsesHandler(TextHandler):
    async def handle_request(self, body: Body, request_id: str) -> Response:
        fields.refuse_unhonoured(body, HONOURED, ResponseCreateParamsStreaming)
        text = fields.mapping(body, "text")
        fields.refuse_unless_neutral("text.verbosity", text.get("verbosity"))
        fields.refuse_unless_neutral("reasoning.effort", fields.mapping(body, "reasoning").get("effort"))
        schema = answer_schema(fields.mapping(text, "format"), "text.format")
        max_tokens = fields.integer(body, "max_output_tokens", 1, MOST_TOKENS)
        try:
            messages = ResponseHandler._normalize_input(body)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"The `input` cannot be read: {type(error).__name__}: {error}") from error

        engine = self.model_manager.get_engine(body.get("model"))
        choice = await self.run_in_thread(self.chat_choice, engine, messages, body, max_tokens, schema, "text.format")
        self.log(request_id, choice, body)
        writer = _ResponseWriter(request_id, choice, body)
        if fields.flag(body, "stream"):
            return event_stream(await start_streams([choice]), writer.first_events(), writer.events, writer.error)
        return JSONResponse(writer.whole(await choice.answer()))


class _ResponseWriter:
    def __init__(self, request_id: str, choice: Choice, body: Body) -> None:
        self._request_id = request_id
        self._choice = choice
        defaults = {
            "id": f"resp_{request_id}",
            "created_at": time.time(),
            "model": choice.engine.model_id,
            "object": "response",
            "tools": [],
            "parallel_tool_calls": fields.flag(body, "parallel_tool_calls"),
            "tool_choice": "auto",
        }
        self._builder = _ResponseStreamBuilder(request_id=request_id, response_defaults=defaults)

    def whole(self, answer: Answer) -> dict[str, Any]:
        """The response that a stream of the same answer ends with."""
        content, reasoning, calls = self._choice.message(answer)
        pieces: list[Piece] = [ReasoningText(reasoning)] if reasoning else []
        if content or not calls:
            pieces.append(content)
        for piece in (*pieces, *calls):
            self.events(0, piece)
        return self._response(answer).model_dump(exclude_none=True)

    def first_events(self) -> str:
        return "".join(self._builder.start_response())

    def error(self, message: str) -> str:
        return "".join(self._builder.error(message))

    def events(self, index: int, piece: Piece) -> str:
        builder = self._builder
        events = []
        if isinstance(piece, ReasoningText):
            if not builder.reasoning_open:
                events += builder.start_reasoning()
            return "".join(events + builder.reasoning_delta(piece))

        if builder.reasoning_open:
            events += builder.finish_reasoning()
        # The message has the place before the calls, also when it is empty. But an enforced call stands alone,
        # since a client would parse the empty text by the answer's schema.
        if isinstance(piece, ToolCall) and self._choice.constraint is not None:
            builder.output_index -= 1
        elif not builder.message_open and (isinstance(piece, str) or not (builder.message_item or builder.tool_calls)):
            events += builder.start_message()
        if isinstance(piece, str):
            return "".join(events + builder.text_delta(piece))

        if builder.message_open:
            events += builder.finish_message()
        if isinstance(piece, ToolCall):
            call_id = f"{self._request_id}_tool_call_{len(builder.tool_calls)}"
            events += builder.tool_call(call_id, piece.name, piece.arguments)
        elif isinstance(piece, Ending):
            events.append(self._last_event(piece.answer))
        return "".join(events)

    def _last_event(self, answer: Answer) -> str:
        kind = ResponseIncompleteEvent if answer.is_cut else ResponseCompletedEvent
        response = self._response(answer)
        content = {"type": f"response.{response.status}", "sequence_number": self._builder.seq, "response": response}
        return self._builder._emit(kind.model_validate(content))

    def _response(self, answer: Answer) -> Any:
        builder = self._builder
        if builder.message_open:
            builder.finish_message()
        counts = usage_of([self._choice], [answer], per_prompt=1)
        usage = compute_usage(counts["prompt_tokens"], counts["completion_tokens"])
        usage.input_tokens_details.cached_tokens = answer.cached_tokens
        if "completion_tokens_details" in counts:
            usage.completion_tokens_details = counts["completion_tokens_details"]

        items = (builder.reasoning_item, builder.message_item, *builder.tool_calls)
        content = {"output": [item for item in items if item is not None], "usage": usage}
        if answer.is_cut:
            return builder._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, **content)
        return builder._response("completed", **content)
