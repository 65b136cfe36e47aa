import copy
import unittest
from itertools import product
from unittest import mock

import pytest
import torch
from parameterized import parameterized

from transformers import DynamicCache, LogitsProcessorList, StoppingCriteriaList
from transformers.testing_utils import require_torch, require_torch_multi_gpu

from ..matrices import costly_matrix
from ..placement_utils import (
    assert_same_output,
    assert_same_tokens,
    blurred,
    count_forwards,
    generate,
    on,
    placed,
    shallow_model,
    tiny_inputs,
    tiny_model,
)
from .options import GREEDY, CountingRule, observed_calls
from .test_assisted_exactness import FIXED, ExactnessTestCase


# Rows end at different times.
ENDINGS = {"eos_token_id": [2, 7, 21, 40], "max_new_tokens": 20}
TOKENS_AND_CACHE = {"output_scores": False, "output_logits": False}


@require_torch
@pytest.mark.cpu_only
class BatchTest(ExactnessTestCase):
    @parameterized.expand(product(["llama", "gpt2", "sliding", "hybrid", "t5", "bart", "llava"], [False, True]))
    def test_rows_that_end_at_different_times(self, architecture, records_scores):
        model = shallow_model(architecture).double()  # in float32, a GPU's rounding takes T5 past the tolerance
        options = ENDINGS | ({"output_hidden_states": True} if records_scores else TOKENS_AND_CACHE)
        self.assert_exact(model, tiny_inputs(model, 5), {"assistant_model": blurred(model, 0.04), **FIXED}, **options)

    @parameterized.expand(sorted(GREEDY.keys() - {"guidance", "offloaded_cache", "output_flags", "token_healing"}))
    def test_option(self, name):
        model = shallow_model("llama")
        drafting = {"assistant_model": blurred(model, 0.04), **FIXED}
        self.assert_exact(model, tiny_inputs(model, 3), drafting, GREEDY[name], **ENDINGS, **TOKENS_AND_CACHE)

    @parameterized.expand(costly_matrix(["llama", "gpt2", "t5", "bart", "llava"], [{}, {"repetition_penalty": 1.5}]))
    def test_each_row_keeps_its_own_gain(self, architecture, options):
        model = shallow_model(architecture)
        inputs = tiny_inputs(model, 8, length=10)
        options = options | {"assistant_model": blurred(model, 0.06), "max_new_tokens": 24, "eos_token_id": None}

        def passes(rows):
            with count_forwards(model) as calls:
                generate(model, {name: value[rows] for name, value in inputs.items()}, **options, **FIXED)
            return len(calls)

        alone = [passes(slice(row, row + 1)) for row in range(8)]
        self.assertLess(min(alone), max(alone))
        self.assertLessEqual(passes(slice(None)), 1.15 * max(alone))

    @parameterized.expand(["llama", "t5", "llava"])
    def test_num_return_sequences(self, architecture):
        model = tiny_model(architecture)
        options = {"do_sample": True, "top_k": 1, "num_return_sequences": 3} | TOKENS_AND_CACHE
        drafting = {"assistant_model": copy.deepcopy(model), **FIXED}
        self.assertEqual(self.assert_exact(model, tiny_inputs(model, 2), drafting, **options), 4)

    @parameterized.expand(product([0.0, 0.04], [1, 2, 7]))
    def test_a_stop_rule_that_fires_while_every_row_is_ahead(self, noise, calls):
        def stopping():
            return {"stopping_criteria": StoppingCriteriaList([CountingRule(calls)])}

        model = shallow_model("llama")
        drafting = {"assistant_model": blurred(model, noise), **FIXED}
        self.assert_exact(model, tiny_inputs(model, 2), drafting, stopping, **TOKENS_AND_CACHE)

    def test_embeddings_and_token_types(self):
        model = tiny_model("gpt2")
        inputs = tiny_inputs(model, 3) | {"token_type_ids": torch.arange(24).view(3, 8)}
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
        self.assert_exact(model, inputs, {"assistant_model": blurred(model, 0.04), **FIXED}, **TOKENS_AND_CACHE)

    def test_second_turn(self):
        model, outputs = tiny_model("llama"), []
        for drafting in ({}, {"assistant_model": blurred(model, 0.04), "assistant_cache": DynamicCache(), **FIXED}):
            options = {"cache": DynamicCache(), "return_dict_in_generate": True} | ENDINGS | drafting
            inputs = tiny_inputs(model, 3)
            ids = torch.cat([generate(model, inputs, **options).sequences, torch.full((3, 2), 9)], dim=1)
            outputs.append(generate(model, {"input_ids": ids, "attention_mask": (ids != 0).long()}, **options))
        assert_same_output(*outputs)

    @parameterized.expand(["t5", "bart"])
    def test_a_decoder_continues_its_cache_from_new_ids_alone(self, architecture):
        model = shallow_model(architecture).double()
        inputs = tiny_inputs(model, 4)
        options = {"max_new_tokens": 16, "eos_token_id": None, "return_dict_in_generate": True}
        outputs = []
        for drafting in ({}, {"assistant_model": blurred(model, 0.04), "prompt_lookup_num_tokens": 4, **FIXED}):
            first = generate(model, inputs, **options)
            second = inputs | {"decoder_input_ids": first.sequences[:, :4], "cache": first.cache}
            outputs.append(generate(model, second, **options, **drafting))
        assert_same_output(*outputs)

    @parameterized.expand([("repetition_penalty", 1.1), ("no_repeat_ngram_size", 4)])
    def test_processor_calls_do_not_grow_as_the_rows_spread(self, name, value):
        model = tiny_model("llama", num_hidden_layers=1)
        options = {"assistant_model": blurred(model, 0.1), name: value, "eos_token_id": None, **FIXED}
        with mock.patch.object(
            LogitsProcessorList, "__call__", autospec=True, side_effect=LogitsProcessorList.__call__
        ) as spy:
            output = generate(
                model, tiny_inputs(model, 16), max_new_tokens=120, return_dict_in_generate=True, **options
            )
        # 4 steps of the draft, 5 positions of the block, and a lead of 8
        self.assertLessEqual(spy.call_count, 17 * output.draft_stats.rounds)

    def test_other_drafts_refuse_a_batch(self):
        model = tiny_model("llama")
        with count_forwards(model) as passes, self.assertRaisesRegex(ValueError, "a batch needs lookup, or an"):
            generate(model, tiny_inputs(model, 2), assistant_early_exit=2, max_new_tokens=3)
        self.assertEqual(passes, [])


@require_torch_multi_gpu
class BatchPlacementTest(unittest.TestCase):
    @parameterized.expand(
        costly_matrix(["llama", "t5", "bart"], [("split", "cpu", "cpu"), ("offloaded", "cut", "cuda:1")])
    )
    def test_any_placement(self, architecture, placement):
        target, draft, device = placement
        model = tiny_model(architecture)
        inputs = tiny_inputs(model, 4)
        plain, drafted = (GREEDY["streamer"]() | GREEDY["bad_words"]() | ENDINGS for _ in range(2))
        drafting = {"assistant_model": placed(blurred(model, 0.04), draft), **FIXED}
        output = generate(placed(model, target), on(device, inputs), **drafted, **drafting)
        assert_same_tokens(output, generate(model, inputs, **plain).to(device))
        self.assertEqual(observed_calls(drafted), observed_calls(plain))
