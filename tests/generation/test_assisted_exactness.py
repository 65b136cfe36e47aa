"""A draft changes speed and nothing else. The right value is always that of the same call without the draft."""

import copy
import functools
import unittest
import warnings
from itertools import product
from unittest import mock

import pytest
import torch
from parameterized import parameterized
from peft import PromptTuningConfig, get_peft_model

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BlipConfig,
    BlipForConditionalGeneration,
    DynamicCache,
    GenerationConfig,
    MaxLengthCriteria,
    StaticCache,
    StoppingCriteriaList,
    StopStringCriteria,
    logging,
)
from transformers.testing_utils import require_torch, require_torch_multi_gpu, slow

from ..matrices import matrix
from ..placement_utils import (
    ALL_OUTPUTS,
    DECODER,
    VISION,
    assert_same_output,
    blurred,
    cache_contents,
    count_forwards,
    generate,
    on,
    placed,
    shallow_model,
    tiny_inputs,
    tiny_model,
    tiny_tokenizer,
)
from .options import GREEDY, observed_calls


FIXED = {"num_assistant_tokens": 4, "assistant_confidence_threshold": 0}
GENERATORS = {
    "model": lambda model: {"assistant_model": blurred(model, 0.03), **FIXED},
    "other_tokenizer": lambda model: {**other_tokenizer_draft(), **FIXED},
    "prompt_lookup": lambda model: {"prompt_lookup_num_tokens": 6, "max_matching_ngram_size": 1},
    "early_exit": lambda model: {"assistant_early_exit": 3, **FIXED},
}


def other_tokenizer_draft(placement="cpu", **overrides):
    tokenizer = tiny_tokenizer(1)
    draft = placed(tiny_model("gpt2", seed=1, vocab_size=len(tokenizer) + 2, **overrides), placement)
    return {"assistant_model": draft, "assistant_tokenizer": tokenizer, "tokenizer": tiny_tokenizer()}


def snapshot(model):
    weights = {name: weight.tolist() for name, weight in model.state_dict().items()}
    return repr(model), model.config.to_dict(), model.generation_config.to_dict(), weights


class ExactnessTestCase(unittest.TestCase):
    def assert_exact(self, model, inputs, drafting, make_options=dict, **options):
        """Returns the number of target passes with the draft."""
        options = {"max_new_tokens": 16, "eos_token_id": None} | ALL_OUTPUTS | options
        plain, drafted = options | make_options(), options | make_options()
        expected = generate(model, inputs, **plain)
        with count_forwards(model) as passes:
            assert_same_output(generate(model, inputs, **drafted | drafting), expected)
        self.assertEqual(observed_calls(drafted), observed_calls(plain))
        return len(passes)


@require_torch
@pytest.mark.cpu_only
class StateTest(ExactnessTestCase):
    STATEFUL = ["own_processors", "own_stop_rule", "streamer", "guidance", "synthid", "allowed_tokens"]

    @parameterized.expand(product(GENERATORS, STATEFUL))
    def test_users_objects_see_the_calls_of_plain_decoding(self, generator, option):
        model = tiny_model("llama")
        self.assert_exact(model, tiny_inputs(model, length=40), GENERATORS[generator](model), GREEDY[option])


@require_torch
@pytest.mark.cpu_only
class StopAndSideEffectTest(ExactnessTestCase):
    @parameterized.expand(GENERATORS)
    def test_stop_strings(self, generator):
        model = tiny_model("llama")
        self.assert_exact(model, tiny_inputs(model, length=40), GENERATORS[generator](model), GREEDY["stop_strings"])

    def test_a_stop_string_inside_an_accepted_block(self):
        model, tokenizer = tiny_model("llama"), tiny_tokenizer()
        inputs = tiny_inputs(model)
        stop = tokenizer.decode(generate(model, inputs, max_new_tokens=3)[0, -2:])
        rules = StoppingCriteriaList([StopStringCriteria(tokenizer, stop)])
        self.assertEqual(
            self.assert_exact(
                model, inputs, {"assistant_model": copy.deepcopy(model), **FIXED}, stopping_criteria=rules
            ),
            1,
        )

    def test_a_users_length_rule_replaces_max_length(self):
        model = tiny_model("llama")
        rules = StoppingCriteriaList([MaxLengthCriteria(20)])
        drafting = GENERATORS["model"](model)
        self.assert_exact(model, tiny_inputs(model), drafting, max_new_tokens=3, stopping_criteria=rules)

    @parameterized.expand(product(GENERATORS, [False, True]))
    def test_models_stay_as_they_were_and_nothing_warns(self, generator, do_sample):
        model = tiny_model("llama")
        drafting = GENERATORS[generator](model)
        models = [model, drafting.get("assistant_model", model)]
        before = [snapshot(each) for each in models]
        call = functools.partial(
            generate, model, tiny_inputs(model), do_sample=do_sample, max_new_tokens=9, **drafting
        )

        logging.get_logger().warning_once.cache_clear()
        with warnings.catch_warnings(action="error"), self.assertNoLogs("transformers", "WARNING"):
            call(min_new_tokens=9)
        with models[1].register_forward_hook(mock.Mock(side_effect=KeyboardInterrupt)):
            self.assertRaises(KeyboardInterrupt, call)

        self.assertEqual([snapshot(each) for each in models], before)


@require_torch
@pytest.mark.cpu_only
class CacheTest(ExactnessTestCase):
    @parameterized.expand(matrix(GENERATORS, ["llama", "sliding"], [False, True]))
    def test_second_turn(self, generator, architecture, passes_only_new_tokens):
        model = tiny_model(architecture)
        outputs = []
        for drafting in ({}, GENERATORS[generator](model)):
            options = ALL_OUTPUTS | {"cache": DynamicCache(config=model.config), "max_new_tokens": 7} | drafting
            first = generate(model, tiny_inputs(model, length=30), output_hidden_states=True, **options)
            ids = torch.cat([first.sequences, torch.tensor([[7, 8, 9]])], dim=1)
            inputs = {
                "input_ids": ids[:, -4:] if passes_only_new_tokens else ids,
                "attention_mask": torch.ones_like(ids),
            }
            outputs.append(generate(model, inputs, output_hidden_states=True, **options))
            self.assertFalse(any(getattr(layer, "record_past", False) for layer in options["cache"].layers))
        assert_same_output(*outputs)

    @slow
    @pytest.mark.long
    def test_second_turn_with_gpt2(self):
        tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
        model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        texts = []
        for drafting in ({}, {"assistant_model": AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")}):
            options = {"cache": DynamicCache(), "max_new_tokens": 8, **drafting}
            ids = model.generate(**tokenizer("Hello, my name is", return_tensors="pt"), **options)
            ids = torch.cat([ids, tokenizer(" My dog", return_tensors="pt").input_ids], dim=1)
            texts.append(tokenizer.decode(model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0]))
        self.assertEqual(*texts)

    @parameterized.expand(GENERATORS)
    def test_drafts_stay_inside_a_static_cache(self, generator):
        model = tiny_model("llama")
        inputs = tiny_inputs(model, length=40)
        self.assert_exact(model, inputs, GENERATORS[generator](model), cache_implementation="static", max_new_tokens=5)

    @parameterized.expand(["model", "other_tokenizer", "prompt_lookup"])
    def test_drafts_stay_inside_the_targets_positions(self, generator):
        model = tiny_model("gpt2", n_positions=44)
        stop = lambda: {"stopping_criteria": StoppingCriteriaList([lambda ids, _: ids.shape[1] == 45])}  # noqa: E731
        self.assert_exact(model, tiny_inputs(model, length=40), GENERATORS[generator](model), stop)

    def test_early_exit_with_sliding_layers(self):
        model = tiny_model("sliding")
        self.assert_exact(model, tiny_inputs(model), {"assistant_early_exit": 2, **FIXED})

    @parameterized.expand(["llama", "sliding"])
    def test_an_error_leaves_no_drafted_token_in_the_cache(self, architecture):
        model = tiny_model(architecture)
        caches = []
        for drafting in ({}, {"assistant_model": tiny_model(architecture, seed=5), **FIXED}):
            caches.append(DynamicCache(config=model.config))
            fail = mock.Mock(side_effect=[torch.tensor([False])] * 2 + [ValueError])
            with self.assertRaises(ValueError):
                generate(
                    model, tiny_inputs(model), cache=caches[-1], stopping_criteria=[fail], max_new_tokens=9, **drafting
                )
        torch.testing.assert_close(*map(cache_contents, caches), rtol=1e-3, atol=1e-3)

    @parameterized.expand(
        [
            (lambda config: {"use_cache": False}, "use_cache=False"),
            (lambda config: {"cache": StaticCache(config, max_cache_len=30)}, "StaticSlidingWindowLayer"),
            (lambda config: {"assistant_early_exit": 9}, "from 1 to 4"),
        ]
    )
    def test_refused_by_name_before_any_forward(self, make_options, message):
        model = tiny_model("sliding")
        with count_forwards(model) as passes, self.assertRaisesRegex(ValueError, message):
            generate(model, tiny_inputs(model), assistant_model=model, max_new_tokens=9, **make_options(model.config))
        self.assertEqual(passes, [])

    def test_a_learned_prompt_is_refused(self):
        model = tiny_model("llama")
        tuned = get_peft_model(model, PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))
        with self.assertRaisesRegex(ValueError, "cannot verify with a learned prompt"):
            generate(tuned, tiny_inputs(model), prompt_lookup_num_tokens=2)

    def test_a_model_that_feeds_only_its_last_token_is_refused(self):
        """As much remote code does."""
        model = tiny_model("llama")
        model.prepare_inputs_for_generation = lambda input_ids, cache, attention_mask=None, **_: {
            "input_ids": input_ids[:, -1:] if cache.get_seq_length() else input_ids,
            "cache": cache,
        }
        with self.assertRaisesRegex(ValueError, "must pass on all new tokens"):
            generate(model, tiny_inputs(model), assistant_model=tiny_model("llama"), max_new_tokens=16, **FIXED)

    def test_a_draft_that_needs_an_image_at_each_step_is_refused(self):
        model, text = tiny_model("llama"), DECODER | {"encoder_hidden_size": 16}
        draft = BlipForConditionalGeneration(BlipConfig(text_config=text, vision_config=VISION))
        with self.assertRaisesRegex(ValueError, "BlipForConditionalGeneration cannot draft"):
            generate(model, tiny_inputs(model), assistant_model=draft)


@require_torch
@pytest.mark.cpu_only
class InputsTest(ExactnessTestCase):
    """A copy of the target is always right, if it gets all the inputs: 16 tokens then take 4 passes."""

    def assert_reaches_the_draft(self, model, inputs, **options):
        passes = self.assert_exact(model, inputs, {"assistant_model": copy.deepcopy(model), **FIXED}, **options)
        self.assertEqual(passes, 4)

    @parameterized.expand(["llama", "sliding", "hybrid", "gpt2", "t5", "bart", "llava"])
    def test_padded_prompt(self, architecture):
        model = tiny_model(architecture)
        self.assert_reaches_the_draft(model, {name: value[2:] for name, value in tiny_inputs(model, 3).items()})

    @parameterized.expand(["llama", "t5"])
    def test_embeddings(self, architecture):
        model = tiny_model(architecture)
        inputs = {"inputs_embeds": torch.randn(1, 6, 16)}
        self.assert_reaches_the_draft(model, inputs)

    def test_embeddings_of_another_width(self):
        draft = tiny_model("llama", hidden_size=8)
        self.assert_exact(tiny_model("llama"), {"inputs_embeds": torch.randn(1, 6, 16)}, {"assistant_model": draft})

    def test_encoder_outputs(self):
        model = tiny_model("t5")
        self.assert_reaches_the_draft(model, {"encoder_outputs": model.get_encoder()(**tiny_inputs(model))})

    def test_token_types(self):
        model = tiny_model("gpt2")
        self.assert_reaches_the_draft(model, tiny_inputs(model) | {"token_type_ids": torch.arange(8)[None]})

    def test_a_draft_with_fewer_positions_stops_drafting(self):
        model = tiny_model("gpt2")
        self.assert_exact(model, tiny_inputs(model), {"assistant_model": tiny_model("gpt2", n_positions=12), **FIXED})
        self.assert_exact(model, tiny_inputs(model), other_tokenizer_draft(n_positions=16))

    def test_a_text_draft_for_a_vision_model(self):
        model = tiny_model("llava")
        self.assert_exact(model, tiny_inputs(model), {"assistant_model": tiny_model("llama"), **FIXED})

    @parameterized.expand([torch.bfloat16, torch.float64])
    def test_a_draft_of_another_dtype(self, dtype):
        model = tiny_model("llava")
        self.assert_exact(model, tiny_inputs(model), {"assistant_model": copy.deepcopy(model).to(dtype), **FIXED})

    def test_warpers_apply_once(self):
        model = tiny_model("llama")
        options = {"do_sample": True, "temperature": 3.0, "top_p": 0.7, "max_new_tokens": 30, "eos_token_id": None}
        with count_forwards(model) as passes:
            generate(model, tiny_inputs(model), assistant_model=tiny_model("llama"), **options, **FIXED)
        self.assertEqual(len(passes), 6)


@require_torch
@pytest.mark.cpu_only
class SettingsTest(ExactnessTestCase):
    def setUp(self):
        self.model, self.draft = tiny_model("llama"), tiny_model("llama")
        self.draft.generation_config.update(num_assistant_tokens=7, assistant_confidence_threshold=0)

    def passes(self, **options):
        return self.assert_exact(self.model, tiny_inputs(self.model), {"assistant_model": self.draft, **options})

    def test_the_call_wins_over_the_drafts_config(self):
        self.assertEqual(self.passes(), 2)
        self.assertEqual(self.passes(num_assistant_tokens=1), 8)
        self.assertEqual(self.passes(num_assistant_tokens=0), 16)
        self.assertEqual(self.passes(generation_config=GenerationConfig(num_assistant_tokens=3)), 4)
        self.assertEqual(self.passes(assistant_confidence_threshold=1.0), 8)
        self.assertEqual(self.passes(num_assistant_tokens=1, num_assistant_tokens_schedule="heuristic"), 4)
        self.assertEqual(self.draft.generation_config.num_assistant_tokens, 7)

    @parameterized.expand(
        [("num_assistant_tokens", -1), ("assistant_confidence_threshold", "0.4"), ("assistant_model", "gpt2")]
    )
    def test_a_bad_value_is_refused_by_name(self, name, value):
        self.assertRaisesRegex(ValueError, f"`{name}` must be", self.passes, **{name: value})

    def test_a_schedule_as_people_type_it(self):
        self.assertEqual(self.passes(num_assistant_tokens=1, num_assistant_tokens_schedule=" Heuristic"), 4)
        with self.assertLogs("transformers", "WARNING") as logs:
            self.assertEqual(self.passes(num_assistant_tokens=1, num_assistant_tokens_schedule="heurstic"), 8)
        self.assertIn("'heurstic'` is none of", logs.output[0])

    def test_the_heuristic_schedule_of_a_drafts_config_persists_as_documented(self):
        self.draft.generation_config.num_assistant_tokens_schedule = "heuristic"
        self.passes()
        self.assertEqual(self.draft.generation_config.num_assistant_tokens, 11)

    @parameterized.expand([False, True])
    def test_an_ensemble_accepts_more(self, do_sample):
        options = {"assistant_model": tiny_model("llama", seed=3), "max_new_tokens": 20, "eos_token_id": None, **FIXED}
        with count_forwards(self.model) as passes:
            generate(
                self.model, tiny_inputs(self.model), assistant_ensemble_weight=0.01, do_sample=do_sample, **options
            )
        self.assertLess(len(passes), 7)


@require_torch
@pytest.mark.cpu_only
class PaddedVocabularyTest(ExactnessTestCase):
    @parameterized.expand([(72, 64), (64, 72)])
    def test_needs_no_tokenizers(self, target_rows, draft_rows):
        model, draft = tiny_model("llama", vocab_size=target_rows), tiny_model("llama", vocab_size=draft_rows)
        inputs = {"input_ids": torch.tensor([[5, 6, target_rows - 1]])}
        self.assert_exact(model, inputs, {"assistant_model": draft, **FIXED})
        self.assert_exact(model, inputs, {"assistant_model": draft, **FIXED}, do_sample=True, top_k=1)

    def test_other_special_tokens_still_mean_another_tokenizer(self):
        model, draft = tiny_model("llama"), tiny_model("llama", vocab_size=72, bos_token_id=7, eos_token_id=8)
        with self.assertRaisesRegex(ValueError, "different tokenizers"):
            generate(model, tiny_inputs(model), assistant_model=draft)


class OtherTokenizerTest(ExactnessTestCase):
    @parameterized.expand(matrix(["cpu", "cuda:1", "split", "offloaded"], ["cpu", "cuda:0"], [False, True]))
    @require_torch_multi_gpu
    def test_any_placement(self, draft, device, do_sample):
        model = placed(shallow_model("llama"), "cuda:0")
        drafting = other_tokenizer_draft(draft) | {"assistant_lookbehind": 3, "target_lookbehind": 3}
        options = {"do_sample": True, "top_k": 1} if do_sample else {"bad_words_ids": [[62], [5, 63]]}
        self.assert_exact(model, on(device, tiny_inputs(model)), drafting, max_new_tokens=10, **options)

    @parameterized.expand([False, True])
    def test_a_prompt_without_text(self, do_sample):
        options = {"do_sample": True, "top_k": 1} if do_sample else {}
        self.assert_exact(tiny_model("llama"), {"input_ids": torch.tensor([[1]])}, other_tokenizer_draft(), **options)

    @slow
    @pytest.mark.cpu_only
    @pytest.mark.long
    def test_real_tokenizers_save_passes(self):
        names = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
        model, draft = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names)
        tokenizer, draft_tokenizer = map(AutoTokenizer.from_pretrained, names)
        inputs = tokenizer("one, two, three, one, two, three, one, two, three, one,", return_tensors="pt")
        drafting = {"assistant_model": draft, "tokenizer": tokenizer, "assistant_tokenizer": draft_tokenizer, **FIXED}
        self.assertLess(self.assert_exact(model, inputs, drafting), 12)
        self.assertLess(self.assert_exact(model, inputs, drafting, do_sample=True, top_k=1), 12)
