"""Models and processors for which a block of tokens is not the same as single steps."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from parameterized import parameterized

from transformers import BitsAndBytesConfig, LogitsProcessorList, RepetitionPenaltyLogitsProcessor
from transformers.generation.decoding import entry
from transformers.testing_utils import require_bitsandbytes, require_peft, require_torch

from ..placement_utils import (
    DECODER,
    assert_same_tokens,
    blurred,
    build,
    generate,
    reloaded,
    shallow_model,
    tiny_inputs,
    tiny_model,
)
from .test_assisted_exactness import FIXED, GENERATORS, ExactnessTestCase


NEW_TOKENS = 16


def in_8_bits(model, threshold):
    config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=threshold)
    return reloaded(model, quantization_config=config, device_map="cpu")


@require_torch
@pytest.mark.cpu_only
class BlockTest(ExactnessTestCase):
    def assert_steps_aside(self, model, inputs, drafting, reason):
        with mock.patch.object(entry.logger, "warning_once") as warning:
            self.assert_exact(model, inputs, drafting)
        warning.assert_called_once()
        self.assertIn(reason, warning.call_args.args[0])

    def assert_drafts(self, model, inputs, draft):
        self.assertLess(self.assert_exact(model, inputs, {"assistant_model": draft, **FIXED}), NEW_TOKENS)

    @parameterized.expand(GENERATORS)
    @require_bitsandbytes
    def test_outlier_columns_of_8_bit_layers(self, generator):
        model = tiny_model("llama")
        target = in_8_bits(model, threshold=2.0)
        self.assert_steps_aside(target, tiny_inputs(model, length=40), GENERATORS[generator](model), "outlier")

    @require_bitsandbytes
    def test_a_batch_without_its_draft_still_has_statistics(self):
        model = shallow_model("llama")
        target, inputs = in_8_bits(model, threshold=2.0), tiny_inputs(model, 3)
        options = {"max_new_tokens": 8, "eos_token_id": [2, 7, 21, 40]}
        output = generate(target, inputs, assistant_model=model, return_dict_in_generate=True, **options)
        assert_same_tokens(output.sequences, generate(target, inputs, **options))
        self.assertEqual(output.draft_stats.drafted, 0)

    @require_bitsandbytes
    def test_formats_that_treat_each_token_alone_keep_their_draft(self):
        model = shallow_model("llama", hidden_size=64, intermediate_size=64)
        config = BitsAndBytesConfig(load_in_4bit=True)
        for target in (in_8_bits(model, threshold=0.0), reloaded(model, quantization_config=config, device_map="cpu")):
            self.assert_drafts(target, tiny_inputs(model), draft=copy.deepcopy(target))

    def test_dynamic_quantization_of_torch(self):
        model = shallow_model("llama")
        target = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
        self.assert_steps_aside(target, tiny_inputs(model), {"assistant_model": model, **FIXED}, "one scale")

    def test_a_format_that_is_not_known_to_treat_each_token_alone(self):
        model = shallow_model("llama")
        model.hf_quantizer = SimpleNamespace(quantization_config=SimpleNamespace(quant_method="nvfp4"))
        model.hf_quantizer.is_compileable = False
        self.assert_steps_aside(model, tiny_inputs(model), {"assistant_model": shallow_model("llama")}, "nvfp4")

    @require_peft
    def test_activated_lora(self):
        from peft import LoraConfig, get_peft_model

        inputs = tiny_inputs(shallow_model("llama"))
        invocation = inputs["input_ids"][0, -2:].tolist()
        config = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=invocation, init_lora_weights=False)
        model = get_peft_model(shallow_model("llama"), config)
        self.assert_steps_aside(model, inputs, {"assistant_model": shallow_model("llama"), **FIXED}, "activated LoRA")

    @parameterized.expand([(0.25,), (-1.0,)])
    def test_nllb_moe_with_experts_that_fill_up(self, fraction):
        model = tiny_model(
            "nllb_moe", decoder_sparse_step=1, expert_capacity=1, moe_eval_capacity_token_fraction=fraction
        )
        self.assert_steps_aside(model, tiny_inputs(model), {"assistant_model": blurred(model, 0), **FIXED}, "drop")

    def test_doge_with_experts(self):
        model = build("DogeForCausalLM", **DECODER, is_moe=True, num_experts=16, num_experts_per_tok=2)
        self.assert_steps_aside(model, tiny_inputs(model), {"assistant_model": blurred(model, 0), **FIXED}, "router")

    @parameterized.expand([(1,), (3,)])
    def test_switch_blocks_fit_in_an_expert(self, batch_size):
        model = tiny_model("switch", expert_capacity=2).double()
        self.assert_drafts(model, tiny_inputs(model, batch_size), blurred(model, 0.002))

    @parameterized.expand([("one_length", 14), ("a_length_per_row", torch.tensor([14, 2, 11, 17]))])
    def test_a_repetition_penalty_that_starts_after_the_prompt(self, _, ignored):
        penalty = RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=ignored)
        options = {"max_new_tokens": 12, "eos_token_id": None, "logits_processor": LogitsProcessorList([penalty])}
        for seed in range(4):
            model = shallow_model("llama", seed=seed, vocab_size=8, initializer_range=0.3).double()
            inputs = {"input_ids": torch.randint(1, 8, (4, 8))}
            drafted = generate(model, inputs, assistant_model=blurred(model, 0.3), **FIXED, **options)
            assert_same_tokens(drafted, generate(model, inputs, **options))
