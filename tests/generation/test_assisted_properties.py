"""Drafts against plain decoding, over random calls and over many samples."""

import functools
import unittest
from collections import Counter
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parameterized import parameterized
from scipy.stats import chisquare

from transformers import set_seed
from transformers.generation.drafting import acceptance
from transformers.testing_utils import require_torch, require_torch_multi_gpu

from ..placement_utils import (
    ALL_OUTPUTS,
    assert_same_output,
    blurred,
    generate,
    on,
    placed,
    tiny_inputs,
    tiny_model,
)
from .options import GREEDY, observed_calls
from .test_assisted_exactness import other_tokenizer_draft


PLACEMENTS = st.sampled_from(["cpu", "cuda:0", "cuda:1", "split", "cut", "offloaded"])
# Left out: options that upstream does not have for every architecture, or that depend on the clock.
COMBINABLE = sorted(
    GREEDY.keys() - {"static_cache", "offloaded_cache", "chunked_prefill", "token_healing", "max_time"}
)


@functools.cache
def model(architecture, placement, noise=0.0):
    return placed(blurred(tiny_model(architecture), noise), placement)


@require_torch_multi_gpu
class GreedyPropertyTest(unittest.TestCase):
    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(
        architecture=st.sampled_from(["llama", "sliding", "gpt2", "t5"]),
        names=st.sets(st.sampled_from(COMBINABLE), max_size=3),
        target=PLACEMENTS,
        draft=PLACEMENTS,
        device=st.sampled_from(["cpu", "cuda:0", "cuda:1"]),
        noise=st.sampled_from([1e-9, 0.05, 1.0]),
        drafting=st.fixed_dictionaries(
            {
                "num_assistant_tokens": st.integers(1, 7),
                "num_assistant_tokens_schedule": st.sampled_from(["constant", "heuristic_transient", "measured"]),
                "assistant_overlap": st.booleans(),
                "assistant_confidence_threshold": st.sampled_from([0, 0.3]),
            }
        ),
        new_tokens=st.integers(1, 12),
        rows=st.sampled_from([1, 1, 3]),
        records_scores=st.booleans(),
    )
    def test_equals_plain_decoding(
        self, architecture, names, target, draft, device, noise, drafting, new_tokens, rows, records_scores
    ):
        names = sorted(names - ({"guidance"} if architecture == "t5" or rows > 1 else set()))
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


class PassThrough:
    """Unknown to the verifier, so it is taken to hold state."""

    def __call__(self, input_ids, scores):
        return scores


@require_torch
class DistributionTest(unittest.TestCase):
    """The frequencies of all 3-token continuations, against the target's exact probabilities."""

    SAMPLES, TOP_K, TEMPERATURE, LENGTH = 300, 2, 2.0, 3
    PROMPT = [5, 6, 7, 5, 6]

    def setUp(self):
        self.model = tiny_model("llama", num_hidden_layers=1)
        self.draft = blurred(self.model, 0.15)

    def probabilities(self, tokens=()):
        if len(tokens) == self.LENGTH:
            return {tokens: 1.0}
        best = self.model(torch.tensor([[*self.PROMPT, *tokens]])).logits[0, -1].topk(self.TOP_K)
        return {
            continuation: p * rest
            for token, p in zip(best.indices.tolist(), (best.values / self.TEMPERATURE).softmax(-1).tolist())
            for continuation, rest in self.probabilities((*tokens, token)).items()
        }

    def p_value(self, **drafting):
        options = {"do_sample": True, "top_k": self.TOP_K, "temperature": self.TEMPERATURE, "eos_token_id": None}
        options |= {"max_new_tokens": self.LENGTH, "assistant_confidence_threshold": 0}
        set_seed(0)
        counts = Counter()
        while counts.total() < self.SAMPLES:
            output = self.model.generate(torch.tensor([self.PROMPT]), **options | drafting)
            counts.update(map(tuple, output[:, -self.LENGTH :].tolist()))
        expected = self.probabilities()
        if counts.keys() - expected.keys():
            return 0.0
        scale = counts.total() / sum(expected.values())
        return chisquare([counts[tokens] for tokens in expected], [scale * p for p in expected.values()]).pvalue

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
