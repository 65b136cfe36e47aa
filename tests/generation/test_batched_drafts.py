"""Drafts under continuous batching. The right tokens are those of plain `generate()`, one request at a time."""

import functools
import random
from collections import Counter
from unittest import mock

import pytest
import torch

from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.offloading_manager import OffloadingManager
from transformers.generation.decoding import batch_plan
from transformers.generation.decoding.rules.adaptive import AdaptiveSchedule
from transformers.generation.decoding.rules.costs import BatchCosts
from transformers.testing_utils import require_torch_multi_gpu

from ..placement_utils import DYNAMIC_ROPE, blurred, count_forwards, tiny_model
from .test_continuous_batching import by_layers, model_of, setUpModule, tearDownModule  # noqa: F401


EOS = 7
PROMPTS = [[5, 6, 8, 9, 10, 11, 12, 13, 5, 6, 8], [5, 6, 8, 9, 10, 11, 12, 13, 20, 21], [30, 31, 32], [9] * 25]


def batching(**settings):
    return ContinuousBatchingConfig(**{"page_size": 4, "max_batch_tokens": 24, "num_blocks": 96, "seed": 0} | settings)


def drafting(model, kind, noise=0.02):
    options = {"prompt_lookup_num_tokens": 5} if kind in ("lookup", "both") else {}
    if kind != "lookup":
        options["assistant_model"] = blurred(model, noise)
    return options | {"num_assistant_tokens": 4}


def plainly(model, prompt, tokens=30, eos=None):
    ids = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": tokens, "eos_token_id": eos, "attention_mask": torch.ones_like(ids)}
    return model.generate(ids, **options)[0, len(prompt) :].tolist()


def batched(model, options, config=None, prompts=PROMPTS, **generation):
    generation = GenerationConfig(**{"max_new_tokens": 30, "eos_token_id": -1} | generation)
    outputs = list(model.generate_batch(prompts, generation, config or batching(), **options).values())
    assert outputs and not any(output.error for output in outputs)
    return outputs


def counts(outputs):
    return sum((output.token_counts for output in outputs), Counter())


def assert_exact(model, options, config=None, reference=None):
    outputs = batched(model, options, config)
    assert [output.generated_tokens for output in outputs] == [plainly(reference or model, each) for each in PROMPTS]
    return counts(outputs)


@pytest.mark.parametrize(
    "architecture,kind",
    [
        ("llama", "model"),
        ("llama", "lookup"),
        ("sliding", "both"),
        ("mixed", "model"),
        ("latents", "both"),
        ("gpt2", "both"),
    ],
)
def test_greedy_tokens(architecture, kind):
    model = model_of(architecture)
    found = assert_exact(model, drafting(model, kind, noise=0.04))
    assert 0 < found["accepted"] < found["drafted"]


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
def test_a_twin_is_never_rejected_and_saves_the_passes(architecture):
    model = model_of(architecture)
    options = drafting(model, "model", noise=0)
    with count_forwards(model) as passes:
        found = counts(batched(model, options, batching(max_batch_tokens=64)))
    assert found["accepted"] == found["drafted"] > 80 and len(passes) < 14


@pytest.mark.parametrize(
    "architecture,seed,settings",
    [
        ("llama", 0, {}),
        ("llama", 1, {"cpu_offload_space": 0.001}),
        ("llama", 2, {"scheduler_type": "prefill_first"}),
        ("mixed", 3, {"num_blocks": 12}),
        ("sliding", 4, {"num_blocks": 12, "cpu_offload_space": 0.001}),
    ],
)
def test_random_traffic(architecture, seed, settings):
    """Requests share prefixes, join, end at a token, are cancelled and are preempted."""
    model, rng = model_of(architecture), random.Random(seed)
    starts = [[rng.randrange(3, 12) for _ in range(length)] for length in (1, 9, 26)]
    asked = {
        str(index): (
            rng.choice(starts) + [rng.randrange(3, 12) for _ in range(rng.randrange(6))],
            rng.randrange(1, 40),
        )
        for index in range(18)
    }
    cancelled = set(rng.sample(sorted(asked), 4))
    config = batching(**{"num_blocks": 22, "safety_margin": 0.0} | settings)
    outputs = {}
    preempt = mock.patch.object(
        OffloadingManager, "_offload_to_cpu", autospec=True, side_effect=OffloadingManager._offload_to_cpu
    )
    with (
        preempt as preemptions,
        model.continuous_batching_context_manager(
            GenerationConfig(eos_token_id=EOS), continuous_batching_config=config, **drafting(model, "both")
        ) as manager,
    ):
        waiting = list(asked)
        while asked.keys() - cancelled - outputs.keys():
            for name in waiting[:3]:
                manager.add_request(asked[name][0], name, asked[name][1], streaming=True)
            waiting = waiting[3:]
            output = manager.get_result(timeout=60)
            assert output.error is None
            if output.request_id in cancelled:
                manager.cancel_request(output.request_id)
            elif output.is_finished():
                outputs[output.request_id] = output

    assert preemptions.called and counts(outputs.values())["accepted"] > 0
    for name, output in outputs.items():
        assert output.generated_tokens == plainly(model, *asked[name], eos=EOS), name


def test_a_page_is_shared_only_with_the_tokens_that_were_accepted():
    model = tiny_model("llama")
    config = GenerationConfig(eos_token_id=-1)
    options = drafting(model, "model", noise=0.1)
    text = PROMPTS[0] + plainly(model, PROMPTS[0], 36)
    with model.continuous_batching_context_manager(
        config, continuous_batching_config=batching(), **options
    ) as manager:
        manager.get_result(manager.add_request(PROMPTS[0], max_new_tokens=30), timeout=60)
        second = manager.get_result(manager.add_request(text[:37], max_new_tokens=10), timeout=60)
    assert second.token_counts["cached"] == 36 and second.generated_tokens == text[37:]


def test_samples_and_their_forks_follow_the_targets_distribution():
    model = tiny_model("llama")
    settings = {"do_sample": True, "top_k": 3, "temperature": 1.5, "max_new_tokens": 3, "num_return_sequences": 30}

    @functools.cache
    def chances(text):
        values, tokens = model(torch.tensor([text])).logits[0, -1].topk(3)
        return dict(zip(tokens.tolist(), (values / 1.5).softmax(-1).tolist()))

    expected = {(): 1.0}
    for _ in range(3):
        expected = {
            (*start, token): chance * own
            for start, chance in expected.items()
            for token, own in chances((*PROMPTS[2], *start)).items()
        }
    config = batching(max_batch_tokens=128, max_requests_per_batch=30, num_blocks=256)
    outputs = batched(model, drafting(model, "model"), config, [PROMPTS[2]] * 30, **settings)
    seen = Counter(tuple(output.generated_tokens) for output in outputs)
    assert seen.keys() <= expected.keys() and 100 < counts(outputs)["accepted"] < counts(outputs)["drafted"]

    def chi_square(seen):
        return sum((seen[text] - 900 * chance) ** 2 / (900 * chance) for text, chance in expected.items())

    # The 0.999 quantile for 26 degrees of freedom. The control accepts each draft.
    always_accepted = Counter()
    for (first, _, last), count in seen.items():
        always_accepted[first, next(iter(chances((*PROMPTS[2], first)))), last] += count
    assert chi_square(seen) < 54.1 < chi_square(always_accepted)


def test_log_probabilities():
    model = tiny_model("llama")
    config = batching(return_logprobs=True)
    for with_draft, without in zip(batched(model, drafting(model, "both"), config), batched(model, {}, config)):
        torch.testing.assert_close(with_draft.logprobs, without.logprobs, atol=1e-4, rtol=0)


@require_torch_multi_gpu
@pytest.mark.parametrize(
    "layers,draft_device,settings",
    [
        ([0, 1, 1, 0], 1, {}),
        ([0, "cpu", "disk", 0], "cpu", {}),
        ([0] * 4, 0, {"use_cuda_graph": True, "kv_padding_interval_size": 32}),
    ],
)
def test_placements(layers, draft_device, settings):
    reference = tiny_model("llama")
    options = drafting(reference, "both")
    options["assistant_model"].to(draft_device)
    assert assert_exact(by_layers(reference, layers), options, batching(**settings), reference)["accepted"] > 0


@pytest.mark.parametrize("vocab_size", [60, 72])
def test_a_draft_whose_embeddings_are_padded_otherwise(vocab_size):
    options = {"assistant_model": tiny_model("llama", vocab_size=vocab_size), "num_assistant_tokens": 3}
    assert assert_exact(tiny_model("llama"), options)["drafted"] > 0


@pytest.mark.parametrize(
    "make_target,make_draft,settings,reason",
    [
        (lambda: tiny_model("llama"), lambda: tiny_model("mamba"), {}, "`assistant_model`"),
        (lambda: tiny_model("llama"), lambda: tiny_model("t5"), {}, "an encoder"),
        (lambda: tiny_model("llama"), lambda: tiny_model("llama", vocab_size=2000), {}, "another tokenizer"),
        (lambda: tiny_model("llama", rope_parameters=DYNAMIC_ROPE), lambda: tiny_model("llama"), {}, "RoPE"),
    ],
)
def test_what_cannot_take_a_draft_goes_without_it(make_target, make_draft, settings, reason):
    options = {"assistant_model": make_draft(), "num_assistant_tokens": 3}
    with mock.patch.object(batch_plan.logger, "warning") as warning:
        assert assert_exact(make_target(), options, batching(**settings))["drafted"] == 0
    assert reason in warning.call_args.args[0]


def test_a_kept_manager_serves_only_its_own_draft():
    model = tiny_model("llama")
    options = drafting(model, "model") | {"persistent_manager": True}
    assert counts(batched(model, options))["drafted"] > 0
    manager = model._cached_continuous_batching_manager
    assert counts(batched(model, options))["drafted"] > 0 and model._cached_continuous_batching_manager is manager
    assert counts(batched(model, {}))["drafted"] == 0


def test_an_unknown_argument_is_named():
    with pytest.raises(TypeError, match="'assistant'"):
        tiny_model("llama").init_continuous_batching(assistant=None)


def test_drafts_shorten_as_the_batch_grows():
    def seconds(tokens):
        return 1 + 0.125 * (tokens - 1)

    costs = BatchCosts(seconds, seconds, lambda tokens: 0.1 * seconds(tokens), lambda: 0)
    schedule = AdaptiveSchedule(costs, range(1, 16))
    schedule._pause = 0
    lengths = []
    for rows in (1, 4, 8, 32):
        costs.set_batch(rows, rows)
        lengths.append(schedule.quota([]).model_tokens)
    assert lengths == sorted(lengths, reverse=True) and lengths[0] >= 3 and lengths[-1] == 0


@pytest.mark.parametrize("requests,drafts", [(2, True), (40, False)])
def test_a_full_batch_costs_the_draft_no_step(requests, drafts):
    model = tiny_model("llama")
    draft = blurred(model, 0)
    config = batching(max_batch_tokens=256, num_blocks=256)
    with model.continuous_batching_context_manager(
        GenerationConfig(eos_token_id=-1), continuous_batching_config=config, assistant_model=draft
    ) as manager:
        steps = []
        with manager.pause():
            draft.register_forward_pre_hook(lambda *_: steps.append(None))
            names = manager.add_requests([[5, 6, index] for index in range(requests)], max_new_tokens=6)
        assert all(manager.get_result(timeout=60).error is None for _ in names)
    assert bool(steps) == drafts
