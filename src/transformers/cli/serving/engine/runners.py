"""Upstream's two runners, which here take jobs."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from ....generation.configuration_utils import ContinuousBatchingConfig
from ....generation.decoding.settings import SETTINGS
from ....placement.choices import prefill_chunk_of
from ....placement.sizes import format_size
from ..drafting import draft_of
from ..jobs import Answer, DraftCounts, Job, Token
from ..utils import CBGenerateRunner, GenerateRunner, GenerationState
from . import cache_copies, prefix_rules
from .batch_sampling import manager_for_requests, sampling_arguments
from .prefix_cache import PrefixCache
from .report import log_setup
from .sequential import Answerer
from .turns import Turns
from .writer import AnswerWriter


if TYPE_CHECKING:
    from ....generation.continuous_batching import ContinuousBatchingManager
    from ....generation.continuous_batching.requests import GenerationOutput
    from ....modeling_utils import PreTrainedModel

SendResults = Callable[[list[int], list[Any], list[tuple[int | None, Any]]], None]

# The settings that each request of a batch can have for itself, and those that do not change its tokens
BATCHED_SETTINGS = {"do_sample", "eos_token_id", "max_new_tokens", "temperature", "top_k", "top_p"}
IDLE_SETTINGS = {
    *SETTINGS,
    "_from_model_config",
    "bos_token_id",
    "cache_implementation",
    "max_length",
    "pad_token_id",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "transformers_version",
    "use_cache",
    "use_cuda_graph",
}


def make_runner(
    model: "PreTrainedModel",
    processor: Any,
    send_results: SendResults,
    state: GenerationState,
    context_length: int | None,
) -> "JobRunner | BatchRunner":
    if state.use_continuous_batching(model.config, processor):
        runner = BatchRunner(model, processor, send_results, state.cb_config, context_length)
        shares = runner.manager.batch_processor.cache.use_prefix_sharing
        prefixes = "on, by pages of the batch's cache" if shares else "off, as sliding layers cannot share pages"
        log_setup(model, prefixes, runner.manager)
        return runner
    prefix_cache, prefixes = _prefix_cache(model, state.prefix_cache_size)
    log_setup(model, prefixes, manager=None)
    return JobRunner(model, processor, send_results, prefix_cache)


def _prefix_cache(model: "PreTrainedModel", capacity: int) -> tuple[PrefixCache | None, str]:
    """With the words for the log."""
    if not capacity:
        return None, "off, as `--prefix-cache` or the plan leaves it no memory"
    if reason := prefix_rules.obstacle_to_reuse(model):
        return None, f"off, as {reason}"
    # A thread keeps its OpenMP workers until it ends. With more workers than cores, all sleep between operations.
    with ThreadPoolExecutor(1) as thread:
        trial = thread.submit(prefix_rules.try_out, model)
    if (error := trial.exception()) is not None:
        return None, f"off, as a trial failed: {error}"
    cache = PrefixCache(model, capacity, cache_copies.bytes_per_token(trial.result()))
    return cache, f"on, with up to {format_size(capacity)} of RAM"


class _AnswersInTurn(GenerateRunner):
    answerer: Answerer
    turns: Turns

    def answer_in_turn(self, request_id: int, job: Job, stream: bool) -> None:
        """Queues it for the runner's thread."""

        def send(tokens: list[Token]) -> None:
            self.count_tokens(generated=len(tokens))
            if stream and tokens:
                self.send_results([request_id] * len(tokens), tokens, [])

        def is_cancelled() -> bool:
            self.turns.give_way()  # this is asked between any two passes
            return request_id in self.cancelled_request_ids

        def run(model: "PreTrainedModel", processor: Any) -> Answer:
            with self.turns:
                return self.answerer.answer(job, send, is_cancelled)

        self.count_tokens(prompt=len(job.prompt))
        self.submit(request_id, run, (), stream=False)


class JobRunner(_AnswersInTurn):
    def __init__(
        self, model: "PreTrainedModel", processor: Any, send_results: SendResults, prefixes: PrefixCache | None
    ) -> None:
        super().__init__(model, processor, send_results)
        self.answerer = Answerer(model, processor, prefixes)
        self.turns = Turns()

    def answer(self, request_id: int, job: Job, stream: bool) -> None:
        self.answer_in_turn(request_id, job, stream)


@dataclass
class _Batched:
    writer: AnswerWriter
    streams: bool


class BatchRunner(CBGenerateRunner, _AnswersInTurn):
    """A job that the batch cannot answer as it asks goes through `generate()`, and takes turns with it."""

    def __init__(
        self,
        model: "PreTrainedModel",
        processor: Any,
        send_results: SendResults,
        config: ContinuousBatchingConfig | None,
        context_length: int | None,
    ) -> None:
        self._batched: dict[int, _Batched] = {}
        self._seeds = random.Random(torch.initial_seed())
        self._has_draft = draft_of(model) is not None
        config = config or ContinuousBatchingConfig()
        config.max_batch_tokens = config.max_batch_tokens or prefill_chunk_of(model)
        super().__init__(model, processor, send_results, config, context_length)
        self.answerer = Answerer(model, processor, prefixes=None)
        self.turns = Turns()
        batches = self.manager.batch_processor
        batches.prepare_next_batch = self.turns.around(batches.prepare_next_batch)
        batches._generation_step = self.turns.around(batches._generation_step)

    def answer(self, request_id: int, job: Job, stream: bool) -> None:
        if not self._can_batch(job):
            # A replayed call would keep a static cache, for which the batch's has left no room.
            job.settings["use_cuda_graph"] = False
            self.answer_in_turn(request_id, job, stream)
            return
        seed = self._seeds.getrandbits(64) if job.seed is None else job.seed
        arguments = {"max_new_tokens": self._most_new_tokens(job), "eos_token_id": job.eos_tokens}
        arguments |= sampling_arguments(job.settings, seed)
        self._batched[request_id] = _Batched(AnswerWriter(job, self.processor), stream)
        try:
            self.generate(request_id, job.inputs, arguments, stream=stream or bool(job.stops))
        except ValueError:
            del self._batched[request_id]
            raise

    def cancel(self, request_id: int) -> None:
        self._batched.pop(request_id, None)
        super().cancel(request_id)

    def _can_batch(self, job: Job) -> bool:
        others = job.settings.keys() - BATCHED_SETTINGS - IDLE_SETTINGS
        # Also if they are the model's, of which the batch drops some
        has_own_settings = any(job.settings[name] is not None for name in others)
        return not job.reads_logits and not has_own_settings and bool(job.settings.get("max_new_tokens"))

    def _most_new_tokens(self, job: Job) -> int:
        """An answer that fills the cache ends there, as at any other limit."""
        cache = self.manager.batch_processor.cache
        asked = job.settings["max_new_tokens"]
        if cache.can_hold_request(len(job.prompt) + asked):
            return asked
        return cache.max_single_request_tokens - len(job.prompt)

    def _build_continuous_batching_kwargs(self, generation_kwargs: dict[str, Any]) -> dict[str, Any]:
        return generation_kwargs

    def _start_continuous_batching(
        self, model: "PreTrainedModel", config: ContinuousBatchingConfig, context_length: int | None
    ) -> "ContinuousBatchingManager":
        draft = draft_of(model)
        options = {} if draft is None else draft.options_for_batches()
        maker = SimpleNamespace(init_continuous_batching=partial(manager_for_requests, model, options))
        return super()._start_continuous_batching(maker, config, context_length)

    def _collect_output(
        self, output: "GenerationOutput", ids: list[int], tokens: list[Any], finished: list[tuple[int, Any]]
    ) -> None:
        request_id = int(output.request_id)
        ended: list[tuple[int, Any]] = []
        super()._collect_output(output, [], [], ended)
        batched = self._batched.get(request_id)
        if batched is None:
            return
        if output.error is not None:
            self._batched.pop(request_id, None)
            finished += ended
            return

        writer = batched.writer
        new = writer.add([Token(each) for each in output.generated_tokens[len(writer.tokens) :]])
        if batched.streams:
            ids += [request_id] * len(new)
            tokens += new
        if ended or writer.has_stopped:
            self.cancel(request_id)
            counts = output.token_counts
            draft = DraftCounts(counts["accepted"], counts["drafted"] - counts["accepted"])
            finished.append((request_id, writer.answer(counts["cached"], draft if self._has_draft else None)))
