"""`/v1/completions`"""

import re
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from fastapi.responses import JSONResponse, Response
from openai.types.completion_create_params import CompletionCreateParamsBase

from ..jobs import Answer, Token
from ..tokenizer import tokenizer_of
from . import fields
from .choices import Choice, Ending, Piece, answer_all, start_streams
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
from .limits import MAX_CHOICES, require_short_text
from .token_texts import TokenTexts, finite


if TYPE_CHECKING:
    from ..model_manager import EngineClient

HONOURED = {
    "echo",
    "frequency_penalty",
    "logit_bias",
    "logprobs",
    "max_tokens",
    "n",
    "presence_penalty",
    "prompt",
    "stop",
}

SURROGATE = re.compile("[\ud800-\udfff]")

Prompt = str | list[int]


class CompletionsHandler(TextHandler):
    async def handle_request(self, body: Body, request_id: str) -> Response:
        count = count_of_choices(body)
        # The best `n` of `n` are all of them.
        honoured = HONOURED | ({"best_of"} if body.get("best_of") == count else set())
        fields.refuse_unhonoured(body, honoured, CompletionCreateParamsBase)
        prompts = _prompts(body.get("prompt", ""))
        if len(prompts) * count > MAX_CHOICES:
            raise ValueError(f"The number of prompts times `n` is {len(prompts) * count}, and may be {MAX_CHOICES}.")
        includes_usage = fields.flag(fields.mapping(body, "stream_options"), "include_usage")

        engine = self.model_manager.get_engine(body.get("model"))
        choices = []
        echoes = []
        for prompt in prompts:
            choice = await self.run_in_thread(self._choice, engine, prompt, body)
            self.log(request_id, choice, body)
            choices += repeated(choice, count)
            echoes += [_echo(choice, prompt)] * count

        writer = _CompletionWriter(request_id, choices, echoes, fields.flag(body, "echo"), count, includes_usage)
        if fields.flag(body, "stream"):
            return event_stream(await start_streams(choices), writer.first_chunks(), writer.chunks)
        return JSONResponse(writer.completion(await answer_all(choices)))

    def _choice(self, engine: "EngineClient", prompt: Prompt, body: Body) -> Choice:
        require_short_text(prompt, self.generation_state.context_length(engine.model_config))
        if isinstance(prompt, str):
            if SURROGATE.search(prompt):
                raise ValueError("`prompt` has half of a surrogate pair.")
            tokenizer = tokenizer_of(engine.processor)
            inputs = tokenizer(prompt, return_tensors=None if engine.use_cb else "pt")
        else:
            inputs = _inputs_of_ids(engine, prompt)
        job = self.job(engine, inputs, body, fields.integer(body, "max_tokens", 0, MOST_TOKENS))
        top_logprobs = None if body.get("logprobs") is False else fields.integer(body, "logprobs", 0, MAX_TOP_LOGPROBS)
        scores_prompt = top_logprobs is not None and fields.flag(body, "echo")
        return Choice(engine, replace(job, top_logprobs=top_logprobs, scores_prompt=scores_prompt), is_chat=False)


def _prompts(written: Any) -> list[Prompt]:
    if _is_prompt(written):
        return [written]
    if not written or not isinstance(written, list) or not all(map(_is_prompt, written)):
        raise ValueError("`prompt` must be a string, a list of token ids, or a list of either.")
    return written


def _is_prompt(written: Any) -> bool:
    return isinstance(written, str) or (isinstance(written, list) and all(type(each) is int for each in written))


def _inputs_of_ids(engine: "EngineClient", ids: list[int]) -> dict[str, Any]:
    vocab_size = engine.model_config.get_text_config().vocab_size
    if not all(0 <= token < vocab_size for token in ids):
        raise ValueError(f"The token ids of `prompt` must be from 0 to {vocab_size - 1}.")
    inputs = {"input_ids": ids, "attention_mask": [1] * len(ids)}
    return inputs if engine.use_cb else {name: torch.tensor([row], device="cpu") for name, row in inputs.items()}


def _echo(choice: Choice, prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else choice.tokenizer.decode(prompt)


class _CompletionWriter:
    def __init__(
        self,
        request_id: str,
        choices: list[Choice],
        prompts: list[str],
        echoes: bool,
        per_prompt: int,
        includes_usage: bool,
    ) -> None:
        """`prompts` has the text of each choice's prompt."""
        self._choices = choices
        self._starts = prompts if echoes else [""] * len(prompts)
        self._per_prompt = per_prompt
        self._includes_usage = includes_usage
        model_id = choices[0].engine.model_id
        self._header = {"id": request_id, "object": "text_completion", "created": int(time.time()), "model": model_id}
        self._texts = None if choices[0].job.top_logprobs is None else TokenTexts(choices[0].tokenizer)
        # By the choice's index: where its next token begins, counted from the start of the prompt
        self._offsets = [len(prompt) for prompt in prompts]
        for index, choice in enumerate(choices):
            # Counted back from its end, since the tokenizer may have put a token or a space before the prompt
            if self._texts is not None and echoes:
                self._offsets[index] -= sum(map(self._texts.characters, choice.job.prompt))
        self._answers: dict[int, Answer] = {}

    def completion(self, answers: list[Answer]) -> dict[str, Any]:
        choices = [self._whole_choice(index, answer) for index, answer in enumerate(answers)]
        return self._header | {"choices": choices, "usage": usage_of(self._choices, answers, self._per_prompt)}

    def first_chunks(self) -> str:
        return "".join(self._chunk(index, start) for index, start in enumerate(self._starts) if start)

    def chunks(self, index: int, piece: Piece) -> str:
        if isinstance(piece, str):
            return self._chunk(index, piece)
        if isinstance(piece, Token):
            return self._chunk(index, logprobs=self._logprobs(index, [piece]))
        assert isinstance(piece, Ending)
        self._answers[index] = piece.answer
        chunks = self._chunk(index, finish_reason=piece.reason)
        if self._includes_usage and len(self._answers) == len(self._choices):
            answers = [answer for _, answer in sorted(self._answers.items())]
            usage = usage_of(self._choices, answers, self._per_prompt)
            chunks += event(self._header | {"choices": [], "usage": usage})
        return chunks

    def _whole_choice(self, index: int, answer: Answer) -> dict[str, Any]:
        choice = self._choices[index]
        text = self._starts[index] + choice.message(answer).content
        written = {"index": index, "text": text, "finish_reason": choice.finish_reason(answer, has_calls=False)}
        if choice.job.scores_prompt:
            # A harness drops one token from the end for each that it asked for, whatever that is.
            written["logprobs"] = self._logprobs(index, answer.scored_prompt + answer.tokens)
        elif self._texts is not None:
            written["logprobs"] = self._logprobs(index, choice.shown_tokens(answer))
        return written

    def _logprobs(self, index: int, tokens: list[Token]) -> dict[str, Any]:
        assert self._texts is not None
        texts = [self._texts.text(token.id) for token in tokens]
        offsets = []
        for token in tokens:
            offsets.append(max(self._offsets[index], 0))
            self._offsets[index] += self._texts.characters(token.id)
        return {
            "tokens": texts,
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [self._likeliest(token) for token in tokens],
            "text_offset": offsets,
        }

    def _likeliest(self, token: Token) -> dict[str, float | None] | None:
        """The chosen token is always among them. Of tokens that read alike, the likelier stands."""
        assert self._texts is not None
        if token.logprob is None:
            return None
        likeliest: dict[str, float | None] = {}
        for other, logprob in (*token.likeliest, (token.id, token.logprob)):
            likeliest.setdefault(self._texts.text(other), finite(logprob))
        return likeliest

    def _chunk(self, index: int, text: str = "", **others: Any) -> str:
        return event(self._header | {"choices": [{"index": index, "text": text, **others}]})
