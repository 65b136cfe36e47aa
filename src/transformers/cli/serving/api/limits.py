"""Refuses a request that is too large, or one too many, before it can slow the others."""

from collections import deque
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
MAX_BODY_BYTES = 64 * 2**20
MAX_CHOICES = 128
# A longer text is not even tokenized. For a model whose config has no context length, this one is taken.
MAX_CHARACTERS_PER_TOKEN = 32
MAX_CONTEXT = 2**18
MEDIA_FIELDS = ("image_url", "video_url", "audio_url", "input_audio")


def guard(app: FastAPI, max_queue: int) -> None:
    """Sets the limits, and gives all refusals the form that OpenAI's client reads."""

    async def refuse(request: Request, error: Exception) -> JSONResponse:
        if isinstance(error, HTTPException):
            return _refusal(error.status_code, error.detail)
        return _refusal(400, str(error))

    app.add_exception_handler(ValueError, refuse)
    app.add_exception_handler(HTTPException, refuse)
    app.add_middleware(_RequestLimits, max_queue=max_queue)


def _refusal(status: int, message: str) -> JSONResponse:
    """Stock has the message in `detail`."""
    message = str(message).encode(errors="replace").decode()  # it may quote half of a surrogate pair
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind}, "detail": message}, status)


def require_short_text(content: Any, context_length: int | None) -> None:
    limit = MAX_CHARACTERS_PER_TOKEN * max(context_length or MAX_CONTEXT, 1024)
    if (length := _text_length(content)) > limit:
        raise ValueError(f"The prompt has {length} characters, and may have {limit} (`--max-model-len`).")


def _text_length(content: Any) -> int:
    if isinstance(content, dict):
        return sum(_text_length(value) for name, value in content.items() if name not in MEDIA_FIELDS)
    if isinstance(content, list):
        return sum(map(_text_length, content))
    return len(content) if isinstance(content, str) else 1


class _RequestLimits:
    """An ASGI middleware for the routes that generate text."""

    def __init__(self, app: ASGIApp, max_queue: int) -> None:
        self._app = app
        self._max_queue = max_queue
        self._open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] not in ROUTES:
            return await self._app(scope, receive, send)
        if self._open_requests >= self._max_queue:
            message = f"The server has {self._max_queue} requests already (`--max-queue`). Try again later."
            return await _refusal(429, message)(scope, receive, send)

        self._open_requests += 1
        try:
            messages = await _body_within_limit(receive)
            if messages is None:
                refusal = _refusal(413, f"A request may have at most {MAX_BODY_BYTES // 2**20} MiB.")
                return await refusal(scope, receive, send)

            async def receive_again() -> Message:
                return messages.popleft() if messages else await receive()

            await self._app(scope, receive_again, send)
        finally:
            self._open_requests -= 1


async def _body_within_limit(receive: Receive) -> deque[Message] | None:
    messages: deque[Message] = deque()
    size = 0
    while not messages or messages[-1].get("more_body"):
        messages.append(await receive())
        size += len(messages[-1].get("body", b""))
        if size > MAX_BODY_BYTES:
            return None
    return messages
