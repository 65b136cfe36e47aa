"""bitsandbytes quantizes fused experts, which then compute what plain ones do with the rounded values."""

import copy
import gc
import pickle
import unittest
import weakref
from unittest import mock

import pytest
import torch
from parameterized import parameterized

from sweep.entries import entries
from sweep.tiny_configs import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, MixtralForCausalLM
from transformers.integrations.accelerate import compute_module_sizes
from transformers.packed_experts import products
from transformers.packed_experts.module import PackedExperts
from transformers.quantizers import AutoHfQuantizer
from transformers.testing_utils import require_bitsandbytes, require_peft, require_torch_gpu, slow

from ..matrices import costly_matrix
from ..placement_utils import build, reloaded
from .packed_experts_utils import (
    FORMATS,
    IDS,
    MIXTURES,
    SIZES,
    assert_close,
    assert_equal,
    experts_in,
    logits,
    mixture,
    quantized,
    saved,
    with_rounded_experts,
)


def is_packed(model):
    return [isinstance(experts, PackedExperts) for experts in experts_in(model)]


def routed_states(experts, tokens):
    torch.manual_seed(0)
    weights, index = torch.randn(tokens, 12).softmax(-1).topk(2)
    states = torch.randn(tokens, experts.config.hidden_size)
    return states.to("cuda:0"), index.to("cuda:0"), weights.to("cuda:0")


@require_bitsandbytes
@require_torch_gpu
class ValuesTest(unittest.TestCase):
    @parameterized.expand(costly_matrix(MIXTURES, FORMATS))
    @torch.no_grad()
    def test_outputs_and_dequantized_weights(self, name, kind):
        model, reference = quantized(mixture(name), kind), with_rounded_experts(mixture(name), kind)
        self.assertTrue(all(is_packed(model)))
        for experts, plain in zip(experts_in(model), experts_in(reference)):
            for weight in experts.parameters():
                self.assertEqual((type(weight), weight.requires_grad, len(weight)), (torch.nn.Parameter, False, 12))
                self.assertGreater(weight.ndim, 1)
            for tokens in (1, 9):
                assert_close(experts(*routed_states(plain, tokens)), plain(*routed_states(plain, tokens)))
        assert_close(logits(model), logits(reference), 0.1 if kind == "int8" else 2e-4)

        model.dequantize()
        reference.dequantize()
        self.assertEqual([*map(type, experts_in(model))], [*map(type, experts_in(reference))])
        assert_equal(model.state_dict(), reference.state_dict())
        assert_close(logits(reloaded(model)), logits(reference))

    def test_matrices_with_several_blocks_of_nested_scales(self):
        plain = mixture("mixtral", intermediate_size=600, num_hidden_layers=1)
        assert_close(logits(quantized(plain, "nested")), logits(with_rounded_experts(plain, "nested")))

    def test_only_routed_experts_are_unpacked_and_few_at_a_time(self):
        experts = experts_in(quantized(mixture("mixtral"), "nf4"))[0]
        matrices, unpacked = products.PackedStack.matrices, []

        def noting(stack, ids, dtype):
            if stack.projection.name == "gate_up_proj":
                unpacked.append(ids.tolist())
            return matrices(stack, ids, dtype)

        for tokens, limit in [(5, 3), (1, 1)]:
            inputs = routed_states(experts, tokens)
            expected = experts(*inputs)
            unpacked.clear()
            with (
                mock.patch.object(products, "MAX_UNPACKED_VALUES", limit * 2 * 96 * 64),
                mock.patch.object(products.PackedStack, "matrices", noting),
            ):
                assert_close(experts(*inputs), expected)
            self.assertEqual(max(map(len, unpacked)), limit)
            self.assertEqual(sorted(sum(unpacked, [])), inputs[1].unique().tolist())

    @parameterized.expand(
        [(["experts"], [False, False]), (["model.layers.0"], [False, True]), (["down_proj"], [False] * 2)]
    )
    def test_skipped_experts_stay_plain(self, skipped, expected):
        model = quantized(mixture("mixtral"), "nf4", llm_int8_skip_modules=[*skipped, "lm_head"])
        self.assertEqual(is_packed(model), expected)
        assert_equal(experts_in(model)[0].down_proj, experts_in(mixture("mixtral"))[0].down_proj)
        again = MixtralForCausalLM.from_pretrained(saved(model), device_map=0)
        self.assertEqual(is_packed(again), expected)
        assert_equal(logits(again), logits(model))

    def test_tied_experts_stay_plain(self):
        plain = tiny_model(next(entry for entry in entries() if entry.model_type == "diffusion_gemma"))
        self.assertEqual(set(is_packed(quantized(plain, "nf4", llm_int8_skip_modules=["lm_head"]))), {False})

    def test_experts_that_stay_plain_are_named(self):
        llama4 = build("Llama4ForCausalLM", **SIZES, num_local_experts=2, intermediate_size_mlp=32, head_dim=16)
        with mock.patch("transformers.packed_experts.bnb_quantizers.logger") as logger:
            quantized(mixture("mixtral"), "nf4")
            logger.warning_once.assert_not_called()
            quantized(llama4, "nf4")
            self.assertIn("Llama4TextExperts are not quantized", logger.warning_once.call_args.args[0])
            for_fsdp = quantized(mixture("mixtral"), "nf4", bnb_4bit_quant_storage=torch.bfloat16)
            self.assertIn("bnb_4bit_quant_storage", logger.warning_once.call_args.args[0])
        self.assertFalse(any(is_packed(for_fsdp)))

    @parameterized.expand(["nf4", "nested", "int8"])
    def test_copies_and_casts(self, kind):
        model = quantized(mixture("mixtral"), kind)
        expected = logits(model)
        assert_equal(logits(copy.deepcopy(model)), expected)

        experts, other = experts_in(model)
        inputs = routed_states(experts, 5)
        assert_equal(pickle.loads(pickle.dumps(copy.deepcopy(experts).cpu())).cuda()(*inputs), experts(*inputs))
        other.load_state_dict(experts.state_dict())
        other.half().bfloat16().float()
        assert_equal(other(*inputs), experts(*inputs))

    def test_half_precision(self):
        config = BitsAndBytesConfig(**FORMATS["nf4"], bnb_4bit_compute_dtype=torch.bfloat16)
        model = reloaded(mixture("gpt_oss"), device_map=0, dtype=torch.bfloat16, quantization_config=config)
        experts = experts_in(model)[0]
        states, index, weights = routed_states(experts, 5)
        actual = experts(states.bfloat16(), index, weights)
        model.dequantize()
        assert_close(actual, experts(states.bfloat16(), index, weights), 0.03)


@require_bitsandbytes
@require_torch_gpu
class MemoryTest(unittest.TestCase):
    @parameterized.expand(FORMATS)
    def test_an_empty_model_has_the_true_sizes(self, kind):
        plain = mixture("mixtral")
        quantizer = AutoHfQuantizer.from_config(BitsAndBytesConfig(**FORMATS[kind]), pre_quantized=False)
        with torch.device("meta"):
            empty = MixtralForCausalLM(copy.deepcopy(plain.config))
            quantizer.preprocess_model(empty, device_map=None)
        size = compute_module_sizes(empty, quantizer)[0]["model.layers.0.mlp.experts"]
        self.assertEqual(size, sum(weight.nbytes for weight in experts_in(quantized(plain, kind))[0].parameters()))

    def test_loading_holds_one_plain_projection_at_a_time(self):
        from transformers.packed_experts.bnb_loading import Quantize

        convert, seen = Quantize.convert, []

        def checking(operation, tensors, **kwargs):
            gc.collect()
            self.assertEqual([weight() for weight in seen], [None] * len(seen))
            seen.extend(weakref.ref(weight) for name, weight in tensors.items() if ".experts." in name)
            return convert(operation, tensors, **kwargs)

        with mock.patch.object(Quantize, "convert", checking):
            quantized(mixture("mixtral"), "nf4")
        self.assertEqual(len(seen), 4)

    @slow
    @pytest.mark.large_model
    def test_granite_in_nf4(self):
        """The loss depends on the text: other topics gave 10 to 14%, of which the linear layers cause 6 to 9."""
        from pydoc_data.topics import topics

        name = "ibm-granite/granite-3.1-1b-a400m-instruct"
        ids = AutoTokenizer.from_pretrained(name)(topics["execmodel"], return_tensors="pt").input_ids[:, :512]

        @torch.no_grad()
        def measured(**options):
            model = AutoModelForCausalLM.from_pretrained(name, device_map=0, **options)
            loss = model(ids.to(model.device), labels=ids.to(model.device)).loss
            return sum(tensor.nbytes for tensor in model.state_dict().values()), loss.exp().item(), model.config

        float_bytes, float_perplexity, config = measured(dtype=torch.float32)
        size, perplexity, _ = measured(dtype=torch.bfloat16, quantization_config=BitsAndBytesConfig(**FORMATS["nf4"]))
        # The state dict has the tied embeddings twice.
        embeddings = config.vocab_size * config.hidden_size
        size, bfloat16_bytes = size - 2 * embeddings, float_bytes / 2 - 2 * embeddings
        print(f"{size / 2**20:.0f} of {bfloat16_bytes / 2**20:.0f} MiB, {perplexity=:.3f}, {float_perplexity=:.3f}")
        self.assertLess(size, 0.35 * bfloat16_bytes)
        self.assertLess(perplexity, 1.09 * float_perplexity)


@require_bitsandbytes
@require_peft
@require_torch_gpu
class AdapterTest(unittest.TestCase):
    @staticmethod
    def with_lora(model, targets=("q_proj", "v_proj")):
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))

    @parameterized.expand([("mixtral", 0), ("gpt_oss", 0), ("mixtral", "cpu"), ("gpt_oss", "disk")])
    def test_gradients_pass_through_the_experts(self, name, place):
        def gradients(model):
            model = self.with_lora(model)
            model(IDS.cuda(), labels=IDS.cuda()).loss.backward()
            return [weight.grad for weight in model.parameters() if weight.requires_grad]

        model = quantized(mixture(name), "nested", llm_int8_enable_fp32_cpu_offload=True)
        model.set_device_map({"": 0, "model.layers.*.mlp.experts": place})
        assert_close(gradients(model), gradients(with_rounded_experts(mixture(name), "nested")))

    def test_no_unpacked_expert_waits_for_the_backward_pass(self):
        experts = experts_in(quantized(mixture("mixtral"), "nf4"))[0]
        states, index, weights = routed_states(experts, 4)
        gc.collect()
        before = torch.cuda.memory_allocated(0)
        output = experts(states.requires_grad_(), index, weights)
        self.assertLess(torch.cuda.memory_allocated(0) - before, 2 * 96 * 64 * 4)
        output.sum().backward()

    @parameterized.expand([("all-linear",), (["q_proj", "w1", "w2", "w3"],)])
    def test_an_adapter_on_the_experts_is_refused(self, targets):
        with self.assertRaisesRegex(ValueError, "llm_int8_skip_modules"):
            self.with_lora(quantized(mixture("mixtral"), "nf4"), targets)
        self.with_lora(quantized(mixture("mixtral"), "nf4", llm_int8_skip_modules=["experts", "lm_head"]), targets)

    def test_an_adapter_loads_with_its_quantized_base_and_merges(self):
        base = saved(quantized(mixture("mixtral"), "nf4"))
        tuned = self.with_lora(MixtralForCausalLM.from_pretrained(base, device_map=0))
        assert_close(logits(MixtralForCausalLM.from_pretrained(saved(tuned), device_map=0)), logits(tuned))
        merged = tuned.merge_and_unload()
        assert_equal(logits(MixtralForCausalLM.from_pretrained(saved(merged), device_map=0)), logits(merged))
