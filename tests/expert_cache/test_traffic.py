"""What a cache of experts fetches, held to a replay of the routing in plain Python."""

import gc
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import simulated_gpus
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.decoding.graphs.recording import Recording
from transformers.placement.expert_cache import streaming
from transformers.testing_utils import slow

from ..placement_utils import blurred, reloaded
from .utils import (
    EXPERTS,
    IDS,
    IN_RAM,
    LAYERS,
    OPTIONS,
    ROUTES,
    cached,
    counts_traffic,
    expert_size,
    experts_in,
    fetched,
    logits,
    misses,
    mixture,
    routing_of,
)


pytestmark = counts_traffic
ROWS = (IDS + torch.arange(6)[:, None]) % 60


def wide_mixture():
    """An expert is far larger than all the ids of a call."""
    return mixture(intermediate_size=512, initializer_range=0.2)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("ids", [IDS, ROWS], ids=["one row", "rows"])
def test_only_misses_are_fetched_and_each_once(route, ids):
    reference, model = wide_mixture().to(0), cached(wide_mixture(), 6, route)
    with routing_of(reference) as layers:
        for _ in range(2):
            reference.generate(ids.to(0), **OPTIONS)
    expected = sum(sum(misses(passes, slots=6)) for passes in layers)
    assert fetched(model, lambda: [model.generate(ids, **OPTIONS) for _ in range(2)]) == expected


@pytest.mark.parametrize("work", ["one row", "rows", "draft"])
def test_a_replayed_step_fetches_only_its_misses_and_never_waits(work):
    plain = wide_mixture().half()
    model, ids = cached(plain), ROWS if work == "rows" else IDS
    options = OPTIONS | {"use_cuda_graph": True, "max_new_tokens": 24}
    if work == "draft":
        options |= {"assistant_model": blurred(plain, 0.01).to(1), "num_assistant_tokens": 3}
    caches = [experts._expert_cache for experts in experts_in(model)]
    play, steps = Recording.play, []

    def counting(recording, cache):
        """A count of uses that has risen shows which experts the graph has routed to."""
        directories = [each._slots.directory for each in caches]
        before = [(each.expert_in.tolist(), each._uses.clone()) for each in directories]
        with simulated_gpus.count_traffic() as traffic:
            outputs = play(recording, cache)
        routed = [(each._uses > uses).nonzero().flatten().tolist() for each, (_, uses) in zip(directories, before)]
        missing = sum(len(set(experts) - set(held)) for experts, (held, _) in zip(routed, before))
        steps.append((traffic.bytes / expert_size(model), traffic.syncs, missing))
        return outputs

    with mock.patch.object(Recording, "play", counting):
        model.generate(ids, **options)
    assert sum(missing for *_, missing in steps) > 0
    assert [(count, syncs) for count, syncs, _ in steps] == [(missing, 0) for *_, missing in steps]


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


def test_a_replayed_token_takes_no_more_operations_or_waits():
    def per_twenty_tokens(model):
        totals = []
        for tokens in (30, 10, 30):
            with Operations() as operations, simulated_gpus.count_traffic() as traffic:
                model.generate(IDS[:, :1], **OPTIONS | {"max_new_tokens": tokens}, use_cuda_graph=True)
            totals.append((operations.count, traffic.syncs))
        return [long - short for long, short in zip(totals[2], totals[1])]

    pinned = reloaded(mixture(), device_map=IN_RAM, offload_pinned=True)
    assert per_twenty_tokens(cached(mixture())) == per_twenty_tokens(pinned)


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_evicts_nothing(route):
    model = cached(wide_mixture(), 2, route)
    assert fetched(model, lambda: logits(model, IDS[:, :1])) == 2 * LAYERS
    assert fetched(model, lambda: logits(model, ROWS)) > 8 * LAYERS
    assert fetched(model, lambda: logits(model, IDS[:, :1])) == 0


def test_a_replayed_call_leaves_the_slots_filled():
    model = cached(wide_mixture(), EXPERTS)
    counts = [fetched(model, lambda: model.generate(IDS, **OPTIONS, use_cuda_graph=True)) for _ in range(3)]
    assert counts[0] > 0 and counts[1:] == [0, 0]


def test_a_prompt_fetches_the_next_batch_on_another_stream_before_it_computes():
    model, events = cached(mixture(num_hidden_layers=1), 1), []
    copy_rows = streaming.copy_rows_from_the_host

    def copying(*args):
        events.append("copy" if torch.cuda.current_stream(0) != torch.cuda.default_stream(0) else "late copy")
        copy_rows(*args)

    with (
        mock.patch.object(streaming, "copy_rows_from_the_host", copying),
        experts_in(model)[0].act_fn.register_forward_hook(lambda *_: events.append("compute")),
    ):
        logits(model, ROWS)
    batches = events.count("compute") - 1
    assert batches > 2 and events == ["copy", "copy", "compute"] * batches + ["compute"]


def test_the_gpu_holds_the_size_asked_for_and_two_batches_of_a_prompt():
    plain = wide_mixture()
    gc.collect()
    size, start = expert_size(plain), torch.cuda.memory_allocated(0)
    model = cached(plain, 4)
    dense = sum(weight.nbytes for weight in plain.parameters()) - LAYERS * EXPERTS * size
    held = torch.cuda.memory_allocated(0)
    assert (held - start - dense) / size == pytest.approx(4 * LAYERS, abs=0.1)

    model.set_experts_implementation("grouped_mm")
    torch.cuda.reset_peak_memory_stats(0)
    logits(model)
    assert torch.cuda.max_memory_allocated(0) - held < 5.5 * size
    model.to("cpu")
    assert torch.cuda.memory_allocated(0) <= start


@slow
@pytest.mark.large_model
def test_granite_with_half_of_its_experts_cached():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map=0)
    layers, slots = len(experts_in(model)), model.config.num_local_experts // 2
    device_map = {"": 0, "model.layers.*.block_sparse_moe.experts": "cpu"}
    model.set_device_map(device_map, expert_cache=layers * slots * expert_size(model))
    questions = [
        "Explain how tides work.",
        "Write a Python function that merges two sorted lists.",
        "Draft a polite email that moves a meeting to Friday.",
        "Translate into French: the library closes early in winter. Then explain the grammar.",
    ]

    def answer_all():
        for question in questions:
            chat = [{"role": "user", "content": question}]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            model.generate(**inputs, max_new_tokens=96, do_sample=False)

    with routing_of(model) as routing:
        count = fetched(model, answer_all)
    replayed = sum(sum(misses(passes, slots)) for passes in routing)
    # Half of the layers would be on the GPU, and the others fetch what each pass routes to.
    whole_layers = sum(len(set(ids)) for passes in routing for ids in passes) / 2
    print(f"{count} experts fetched, {replayed} by the replay, {count / whole_layers:.3f} of whole layers'")
    assert count == pytest.approx(replayed, rel=0.002)
    assert count <= 0.55 * whole_layers


def test_it_stays_warm_between_the_requests_of_continuous_batching():
    model = cached(wide_mixture(), EXPERTS)
    settings = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    config = GenerationConfig(max_new_tokens=4, eos_token_id=-1, do_sample=False)
    with model.continuous_batching_context_manager(config, continuous_batching_config=settings) as manager:

        def answer():
            manager.add_request(IDS[0].tolist())
            assert manager.get_result(timeout=60).generated_tokens

        answer()
        assert fetched(model, answer) == 0
    assert fetched(model, lambda: model.generate_batch(IDS.tolist(), config, continuous_batching_config=settings)) == 0
