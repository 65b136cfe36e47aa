"""Drafts against plain decoding, over random calls and over many samples."""

import functools
import unittest
from collections import Counter
from contextlib import suppress
from itertools import chain, repeat
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from parameterized import parameterized
from torch.nn.functional import pad

from transformers import DynamicCache, EncoderDecoderCache, set_seed
from transformers.generation.decoding.engines import assembly
from transformers.generation.decoding.engines import generate as engine
from transformers.generation.decoding.rules import acceptance
from transformers.testing_utils import require_torch, require_torch_multi_gpu

from ..matrices import IS_PAIRWISE
from ..placement_utils import (
    ALL_OUTPUTS,
    assert_same_output,
    blurred,
    generate,
    on,
    placed,
    shallow_model,
    tiny_inputs,
    tiny_model,
)
from .options import GREEDY, Interrupter, observed_calls
from .test_assisted_exactness import other_tokenizer_draft


PLACEMENTS = st.sampled_from(["cpu", "cuda:0", "cuda:1", "split", "cut", "offloaded"])
# Left out: options that upstream does not have for every architecture, or that depend on the clock.
COMBINABLE = sorted(
    GREEDY.keys() - {"static_cache", "offloaded_cache", "chunked_prefill", "token_healing", "max_time"}
)

ARCHITECTURES = ["llama", "sliding", "hybrid", "gpt2", "t5", "bart", "dynamic_rope", "longrope", "phi3", "yarn"]
DRAFTING = st.fixed_dictionaries(
    {
        "num_assistant_tokens": st.integers(1, 7),
        "num_assistant_tokens_schedule": st.sampled_from(["constant", "heuristic_transient", "measured"]),
        "assistant_overlap": st.booleans(),
        "assistant_confidence_threshold": st.sampled_from([0, 0.3]),
    }
)


@functools.cache
def model(architecture, placement, noise=0.0):
    """In float64, since the measured schedule picks other blocks in each run, and those round differently."""
    return placed(blurred(tiny_model(architecture), noise).double(), placement)


@functools.cache
def shallow(architecture):
    return shallow_model(architecture).double()


@require_torch_multi_gpu
class GreedyPropertyTest(unittest.TestCase):
    @settings(max_examples=40 if IS_PAIRWISE else 100, derandomize=True, deadline=None, database=None)
    @given(
        architecture=st.sampled_from(ARCHITECTURES),
        names=st.sets(st.sampled_from(COMBINABLE), max_size=3),
        target=PLACEMENTS,
        draft=PLACEMENTS,
        device=st.sampled_from(["cpu", "cuda:0", "cuda:1"]),
        noise=st.sampled_from([1e-9, 0.05, 1.0]),
        drafting=DRAFTING,
        new_tokens=st.integers(1, 12),
        rows=st.sampled_from([1, 1, 3]),
        records_scores=st.booleans(),
    )
    def test_equals_plain_decoding(
        self, architecture, names, target, draft, device, noise, drafting, new_tokens, rows, records_scores
    ):
        names = sorted(names - ({"guidance"} if architecture in ("t5", "bart") or rows > 1 else set()))
        outputs = ALL_OUTPUTS if records_scores else {"return_dict_in_generate": True}
        plain, drafted = ({"max_new_tokens": new_tokens, **outputs} for _ in range(2))
        for name in names:
            plain |= GREEDY[name]()
            drafted |= GREEDY[name]()
        inputs = on(device, tiny_inputs(model(architecture, "cpu"), rows))

        output = generate(
            model(architecture, target),
            inputs,
            assistant_model=model(architecture, draft, noise),
            **drafted,
            **drafting,
        )

        assert_same_output(output, generate(model(architecture, device), inputs, **plain))
        self.assertEqual(observed_calls(drafted), observed_calls(plain))


@require_torch
@pytest.mark.cpu_only
class InterruptPropertyTest(unittest.TestCase):
    @settings(
        max_examples=40 if IS_PAIRWISE else 80, phases=[Phase.generate], derandomize=True, deadline=None, database=None
    )
    @given(
        architecture=st.sampled_from([*ARCHITECTURES, "mamba"]),
        noise=st.sampled_from([1e-9, 0.05, 1.0]),
        drafting=DRAFTING,
        rows=st.sampled_from([1, 3]),
        culprit=st.sampled_from(["streamer", "target", "draft"]),
        step=st.integers(1, 9),
        part=st.integers(0, 99),
    )
    def test_a_second_turn_goes_on_from_the_same_caches(
        self, architecture, noise, drafting, rows, culprit, step, part
    ):
        """The interrupt comes at the streamer's `step`th token, or inside a model's `step`th pass."""
        # Copies, since dynamic RoPE keeps its scale from call to call.
        target, plain, draft = (blurred(shallow(architecture), each) for each in (0.0, 0.0, noise))
        inputs, streamer = tiny_inputs(target, rows), Interrupter(step if culprit == "streamer" else 99)
        caches = {"cache": DynamicCache(config=target.config), "assistant_cache": DynamicCache(config=draft.config)}
        if has_encoder := target.config.is_encoder_decoder:
            caches = {"cache": EncoderDecoderCache(*caches.values())}
        options = {"max_new_tokens": 10, "eos_token_id": None}
        leaves = [m for m in (draft if culprit == "draft" else target).modules() if isinstance(m, torch.nn.Linear)]
        hook = mock.Mock(
            side_effect=chain([None] * (99 if culprit == "streamer" else step - 1), [KeyboardInterrupt], repeat(None))
        )
        with suppress(KeyboardInterrupt), (leaves[::-1][part % len(leaves)]).register_forward_hook(hook):
            generate(target, inputs, assistant_model=draft, streamer=streamer, **caches, **drafting, **options)

        prompt, *columns = streamer.seen[:-1]
        ids = torch.cat(
            [torch.tensor(prompt), *(torch.tensor(c)[:, None] for c in columns), torch.full((rows, 2), 7)], 1
        )
        if has_encoder:
            inputs["decoder_input_ids"] = ids
        else:
            inputs = {
                "input_ids": ids,
                "attention_mask": pad(inputs["attention_mask"], (0, ids.shape[1] - 8), value=1),
            }
        # Cached keys keep the scale that RoPE had then, so the reference also fills its cache step by step.
        reference = DynamicCache(config=target.config)
        reference = EncoderDecoderCache(reference, DynamicCache(config=target.config)) if has_encoder else reference
        if (held := int(caches["cache"].get_seq_length()) - len(prompt[0])) >= 0:
            generate(plain, tiny_inputs(target, rows), cache=reference, **options | {"max_new_tokens": held + 1})
        self.assertLessEqual(held, len(columns))
        expected = generate(plain, inputs, cache=reference, **ALL_OUTPUTS, **options)
        output = generate(target, inputs, assistant_model=draft, **caches, **drafting, **ALL_OUTPUTS, **options)
        assert_same_output(output, expected)


class PassThrough:
    """Unknown to the verifier, so it is taken to hold state."""

    def __call__(self, input_ids, scores):
        return scores


class DistributionTestCase(unittest.TestCase):
    """The frequencies of all 3-token continuations, against the target's exact probabilities."""

    SAMPLES, TOP_K, TEMPERATURE, LENGTH = 300, 2, 2.0, 3
    PROMPT = [5, 6, 7, 5, 6]

    def setUp(self):
        self.model = tiny_model("llama", num_hidden_layers=1)
        self.draft = blurred(self.model, 0.15)

    def probabilities(self, tokens=()):
        if len(tokens) == self.LENGTH:
            return {tokens: 1.0}
        best = (
            self.model(torch.tensor([[*self.PROMPT, *tokens]], device=self.model.device))
            .logits[0, -1]
            .topk(self.TOP_K)
        )
        return {
            continuation: p * rest
            for token, p in zip(best.indices.tolist(), (best.values / self.TEMPERATURE).softmax(-1).tolist())
            for continuation, rest in self.probabilities((*tokens, token)).items()
        }

    def p_value(self, **drafting):
        options = {"do_sample": True, "top_k": self.TOP_K, "temperature": self.TEMPERATURE, "eos_token_id": None}
        options |= {"max_new_tokens": self.LENGTH, "assistant_confidence_threshold": 0}
        counts = Counter()
        while counts.total() < self.SAMPLES:
            set_seed(counts.total())
            prompt = torch.tensor([self.PROMPT], device=self.model.device)
            output = self.model.generate(prompt, **options | drafting)
            counts.update(map(tuple, output[:, -self.LENGTH :].tolist()))
        expected = self.probabilities()
        if counts.keys() - expected.keys():
            return 0.0
        scale = counts.total() / sum(expected.values())
        chi_square = sum((counts[tokens] - scale * p) ** 2 / (scale * p) for tokens, p in expected.items())
        return torch.special.gammaincc(*torch.tensor([len(expected) - 1, chi_square], dtype=torch.float64) / 2).item()


@require_torch
@pytest.mark.cpu_only
class DistributionTest(DistributionTestCase):
    @parameterized.expand(
        [
            ("one_row", {}),
            ("overlap", {"assistant_overlap": True}),
            ("ragged_rows", {"num_return_sequences": 100}),
            ("rows_together", {"num_return_sequences": 100, "logits_processor": [PassThrough()]}),
            ("rows_in_overlap", {"num_return_sequences": 3, "assistant_overlap": True}),
        ]
    )
    def test_a_draft_keeps_the_distribution(self, _, options):
        self.assertGreater(self.p_value(assistant_model=self.draft, **options), 0.01)

    def test_another_tokenizer_keeps_the_distribution(self):
        self.assertGreater(self.p_value(**other_tokenizer_draft(n_layer=1)), 0.01)

    def test_prompt_lookup_keeps_the_distribution(self):
        self.PROMPT = [*self.PROMPT, *max(self.probabilities().items(), key=lambda pair: pair[1])[0], *self.PROMPT]
        self.assertGreater(self.p_value(prompt_lookup_num_tokens=2), 0.01)

    def test_a_wrong_sampler_fails(self):
        """It draws from the target after a rejection, in place of the residual. No token is out of place."""
        with mock.patch.object(acceptance, "_residual", lambda p, q: p):
            self.assertTrue(0 < self.p_value(assistant_model=self.draft) < 1e-3)


@require_torch_multi_gpu
class NoiseTest(DistributionTestCase):
    def test_a_draft_on_a_second_gpu_does_not_share_the_targets_noise(self):
        """The bias is largest with two tokens, which the draft finds equally likely and the target does not."""
        self.PROMPT, self.LENGTH, self.TEMPERATURE = [1, 1], 2, 4.0
        self.model = tiny_model("llama", num_hidden_layers=1, vocab_size=2, eos_token_id=None).to("cuda:0")
        drafting = {"assistant_model": placed(self.model, "cuda:1")}
        drafting["assistant_model"].lm_head.weight.data.zero_()
        self.assertGreater(self.p_value(**drafting), 0.01)
        with (
            mock.patch.object(engine, "own_noise", lambda *_: None),
            mock.patch.object(assembly, "own_noise", lambda *_: None),
        ):
            self.assertLess(self.p_value(**drafting), 1e-3)
