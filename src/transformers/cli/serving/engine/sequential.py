"""Answers one job with `generate()`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ....cache_utils import Cache, DynamicCache
from ....generation.configuration_utils import GenerationConfig
from ....generation.decoding.rules.acceptance import until_eos
from ....generation.logits_process import (
    LogitsProcessor,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)
from ....placement.choices import prefill_chunk_of
from ....utils import ModelOutput
from ..drafting import ServedDraft, draft_of
from ..jobs import Answer, DraftCounts, Job, Token
from ..tokenizer import tokenizer_of
from ..utils import _GenerationCancelled, set_torch_seed
from . import prefix_rules
from .prefix_cache import PrefixCache, Start
from .processors import GrammarMask, LogprobRecorder, Penalties, scored
from .writer import AnswerWriter


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

# A prompt is scored in passes of so many tokens, since each has a row of logits.
SCORING_CHUNK = 256


class _Streamer:
    """Hands `generate()`'s tokens to the writer, and those that it keeps to `send`."""

    def __init__(
        self,
        writer: AnswerWriter,
        recorder: LogprobRecorder | None,
        send: Callable[[list[Token]], None],
        is_cancelled: Callable[[], bool],
    ) -> None:
        # All new tokens, also one that came after a stop string
        self.ids: list[int] = []
        self._writer = writer
        self._recorder = recorder
        self._send = send
        self._is_cancelled = is_cancelled
        self._has_seen_the_prompt = False

    def put(self, value: Tensor) -> None:
        if self._has_seen_the_prompt:
            ids = value.flatten().tolist()
            self.ids += ids
            tokens = [self._recorder.token(each) if self._recorder else Token(each) for each in ids]
            kept = self._writer.add(tokens)
            self._send(kept)
        self._has_seen_the_prompt = True
        if self._is_cancelled():
            raise _GenerationCancelled()

    def end(self) -> None:
        pass


class Answerer:
    def __init__(self, model: "PreTrainedModel", processor: Any, prefixes: PrefixCache | None) -> None:
        self.prefixes = prefixes
        self._model = model
        self._processor = processor
        self._tokenizer = tokenizer_of(processor)
        self._draft = draft_of(model)
        # llguidance's tokenizer, which takes a second to make, and the end-of-sequence tokens that it was made for
        self._vocabulary: tuple[Any, list[int]] | None = None

    def answer(self, job: Job, send: Callable[[list[Token]], None], is_cancelled: Callable[[], bool]) -> Answer:
        """`send` gets the tokens as they come, where the kind of decoding allows that."""
        if self.prefixes is None:
            return self._answer(job, send, is_cancelled)
        self.prefixes.before_request(len(job.prompt) + (job.settings.get("max_new_tokens") or 0))
        try:
            return self._answer(job, send, is_cancelled)
        finally:
            self.prefixes.after_request()

    def _answer(self, job: Job, send: Callable[[list[Token]], None], is_cancelled: Callable[[], bool]) -> Answer:
        if job.seed is not None:
            set_torch_seed(job.seed)
        inputs = self._inputs(job)
        settings = {name: value for name, value in job.settings.items() if value is not None}
        writer = AnswerWriter(job, self._tokenizer)
        scored_prompt, scoring_cache = self._score_prompt(job, inputs) if job.scores_prompt else ([], None)
        counts = None if self._draft is None else DraftCounts()
        if settings.get("max_new_tokens") == 0:
            return Answer([], is_cut=True, draft=counts, scored_prompt=scored_prompt)

        config, _ = self._model._prepare_generation_config(None, **settings)
        has_one_row = (config.num_beams or 1) == 1 and (config.num_return_sequences or 1) == 1
        if job.reads_logits and not has_one_row:
            raise ValueError(
                "`logprobs`, `logit_bias`, penalties and schemas cannot be used with `num_beams` or "
                "`num_return_sequences`."
            )
        recorder = None if job.top_logprobs is None else LogprobRecorder(job.top_logprobs)
        streamer = _Streamer(writer, recorder, send, is_cancelled)
        kwargs = settings | self._processors(job, config, recorder) | {"tokenizer": self._processor}
        if has_one_row:
            kwargs["streamer"] = streamer
        # A rule of ours makes the host wait for each token.
        if job.stops or not has_one_row:
            kwargs["stopping_criteria"] = [_stop_rule(lambda: writer.has_stopped or is_cancelled())]
        if self._draft is not None:
            kwargs = self._draft.added_to(kwargs, config, self._model, len(job.prompt), job.seed)

        start = None
        can_continue = "custom_generate" not in kwargs and prefix_rules.can_reuse(self._model, inputs, config)
        if can_continue and scoring_cache is not None:
            kwargs["cache"] = scoring_cache
        elif can_continue and self.prefixes is not None:
            start = self._start(self.prefixes, inputs, kwargs)
        output = self._generate(job, inputs if start is None else start.inputs, kwargs, start, streamer)

        # Beams and some custom loops give their tokens only now, with padding after a row that ended early.
        if not streamer.ids:
            ids = getattr(output, "sequences", output)[0, len(job.prompt) :].tolist()
            writer.add([Token(each) for each in until_eos(ids, job.eos_tokens)])
        if stats := getattr(output, "draft_stats", None):
            counts = DraftCounts(stats.accepted, stats.drafted - stats.accepted)
        answer = writer.answer(0 if start is None else start.cached_tokens, counts)
        answer.scored_prompt = scored_prompt
        return answer

    def _start(self, prefixes: PrefixCache, inputs: dict[str, Any], kwargs: dict[str, Any]) -> Start:
        """Adds the caches to `kwargs`."""
        draft = ServedDraft.model_with_a_cache(kwargs)
        start = prefixes.start(inputs, draft)
        kwargs["cache"] = start.cache
        if draft is not None and not prefix_rules.media_in(inputs):
            kwargs["assistant_cache"] = start.draft_cache
        return start

    def _generate(
        self, job: Job, inputs: dict[str, Any], kwargs: dict[str, Any], start: Start | None, streamer: _Streamer
    ) -> ModelOutput | Tensor:
        if hasattr(self._model, "has_talker"):  # it would write audio too
            kwargs = kwargs | {"generation_mode": "text"}
        if start is None or self.prefixes is None:
            return self._model.generate(**inputs | kwargs)
        try:
            output = self._model.generate(**inputs | kwargs)
        except _GenerationCancelled:  # it comes between two passes, so the cache is whole
            self.prefixes.keep(start, job.prompt + streamer.ids)
            raise
        self.prefixes.keep(start, job.prompt + streamer.ids)
        return output

    def _inputs(self, job: Job) -> dict[str, Any]:
        inputs = job.inputs
        if isinstance(inputs["input_ids"], list):
            inputs = {name: torch.tensor([row], device="cpu") for name, row in inputs.items()}
        device = self._model.device
        return {name: value.to(device) if hasattr(value, "to") else value for name, value in inputs.items()}

    def _processors(self, job: Job, config: GenerationConfig, recorder: LogprobRecorder | None) -> dict[str, Any]:
        """As arguments of `generate()`, which applies temperature, top-k and top-p after them."""
        kwargs: dict[str, Any] = {}
        processors: list[LogitsProcessor] = []
        if recorder is not None:
            processors.append(recorder)
            if config.repetition_penalty not in (None, 1):  # or it would come before the recorder
                kwargs["repetition_penalty"] = 1.0
                processors.append(RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
        if job.logit_bias:
            processors.append(SequenceBiasLogitsProcessor({(token,): bias for token, bias in job.logit_bias.items()}))
        if job.frequency_penalty or job.presence_penalty:
            processors.append(Penalties(len(job.prompt), job.frequency_penalty, job.presence_penalty))
        if job.grammar is not None:
            processors.append(GrammarMask(self._grammar_vocabulary(job), job.grammar, len(job.prompt)))
        return kwargs | {"logits_processor": LogitsProcessorList(processors)} if processors else kwargs

    def _grammar_vocabulary(self, job: Job) -> Any:
        from llguidance.hf import from_tokenizer

        if self._vocabulary is None or self._vocabulary[1] != job.eos_tokens:
            size = max(self._model.config.get_text_config().vocab_size, len(self._tokenizer))
            self._vocabulary = (from_tokenizer(self._tokenizer, size, job.eos_tokens), job.eos_tokens)
        return self._vocabulary[0]

    @torch.no_grad()
    def _score_prompt(self, job: Job, inputs: dict[str, Any]) -> tuple[list[Token], Cache | None]:
        """The prompt's tokens, of which the first has no score, and a cache of all but the last, if it has one."""
        model = self._model
        ids = inputs["input_ids"]
        tokens = [Token(job.prompt[0])]
        cache = None
        chunk = len(job.prompt)
        whole_prompt = GenerationConfig(max_new_tokens=1)
        if prefix_rules.obstacle_to_reuse(model) is None and prefix_rules.can_reuse(model, inputs, whole_prompt):
            cache = DynamicCache(config=model.config)
            chunk = min(SCORING_CHUNK, prefill_chunk_of(model) or SCORING_CHUNK)
        for start in range(0, len(job.prompt) - 1, chunk):
            following = ids[0, start + 1 : start + 1 + chunk]
            if cache is None:
                logits = model(input_ids=ids).logits[0, :-1]
            else:
                logits = model(input_ids=ids[:, start : start + len(following)], cache=cache, use_cache=True).logits[0]
            tokens += scored(logits, following, job.top_logprobs or 0)
        return tokens, cache


def _stop_rule(is_over: Callable[[], bool]) -> Callable[..., Tensor]:
    def rule(input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        return torch.full((len(input_ids),), is_over(), device=input_ids.device)

    return rule
