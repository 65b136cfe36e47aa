"""An MXFP4 checkpoint stays packed without the Hub's kernels."""

import unittest
from contextlib import contextmanager
from unittest import mock

import torch
from parameterized import parameterized

from transformers import AutoModel, GptOssForCausalLM, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.packed_experts import mxfp4_quantizer
from transformers.packed_experts.mxfp4_format import Mxfp4
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.testing_utils import require_peft, require_torch_gpu

from .packed_experts_utils import assert_close, assert_equal, experts_in, logits, mxfp4_checkpoint, saved, tensors_in


EXPERTS = "model.layers.*.mlp.experts"


class UsedHubKernels(Exception):
    pass


@contextmanager
def hub_kernels(available=True, error=UsedHubKernels):
    """They cannot be fetched here, so the attempt raises `error`."""
    with (
        mock.patch.object(mxfp4_quantizer, "has_hub_kernels", return_value=available),
        mock.patch.object(Mxfp4HfQuantizer, "validate_environment"),
        mock.patch("transformers.integrations.hub_kernels.get_kernel", side_effect=error),
    ):
        yield


def is_packed(model):
    return all(experts.down_proj.dtype == torch.uint8 for experts in experts_in(model))


@require_torch_gpu
class Mxfp4Test(unittest.TestCase):
    def setUp(self):
        self.folder, self.plain = mxfp4_checkpoint()
        self.enterContext(hub_kernels(available=False))

    def load(self, **options):
        return GptOssForCausalLM.from_pretrained(self.folder, **options)

    @parameterized.expand([(torch.float32,), (torch.bfloat16,)])
    def test_every_code_with_every_scale(self, dtype):
        blocks = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).repeat(1, 250, 1, 1)
        scales = torch.arange(2, 252, dtype=torch.uint8).view(1, 250, 1).repeat(1, 1, 16)
        expected = convert_moe_packed_tensors(blocks, scales, dtype=dtype).mT
        assert_equal(Mxfp4().unpack({"": blocks, "_scales": scales}, None, dtype), expected)

    @parameterized.expand([(None,), (0,), ("auto",), ({"": 0, EXPERTS: "cpu"},), ({"": 0, EXPERTS: "disk"},)])
    def test_it_stays_packed_and_is_saved_as_it_came(self, device_map):
        model = self.load(device_map=device_map)
        self.assertTrue(is_packed(model))
        assert_close(logits(model), logits(self.plain))
        folder = saved(model)
        assert_equal(tensors_in(folder), tensors_in(self.folder))
        assert_close(logits(GptOssForCausalLM.from_pretrained(folder)), logits(self.plain))

        model.dequantize()
        assert_equal(model.state_dict(), self.plain.state_dict())
        assert_close(logits(model), logits(self.plain))

    def test_the_base_model_loads(self):
        self.assertTrue(is_packed(AutoModel.from_pretrained(self.folder)))

    def test_the_base_model_is_saved_alone(self):
        model = self.load().model
        assert_equal(AutoModel.from_pretrained(saved(model)).state_dict(), model.state_dict())

    def test_it_is_unpacked_on_request(self):
        model = self.load(quantization_config=Mxfp4Config(dequantize=True))
        assert_equal(model.state_dict(), self.plain.state_dict())

    def test_a_cast_leaves_the_experts_alone(self):
        model = self.load()
        before = experts_in(model)[0].down_proj_scales.clone()
        assert_equal(experts_in(model.to(torch.bfloat16))[0].down_proj_scales, before)
        self.assertEqual(logits(model).dtype, torch.bfloat16)

    @parameterized.expand([(None,), (0,), ("auto",), ({"": 0, "model.embed_tokens": "cpu"},)])
    def test_the_hubs_kernels_are_used_where_they_can_be(self, device_map):
        with hub_kernels(), self.assertRaises(UsedHubKernels):
            self.load(device_map=device_map)

    @parameterized.expand(
        [
            ({"device_map": "cpu"},),
            ({"device_map": {"": 0, EXPERTS: "cpu"}},),
            ({"device_map": {"": 0, "model.layers.1": "disk"}},),
            ({"device_map": {"": 0, EXPERTS: "cpu"}, "offload_pinned": True},),
            ({"device_map": "auto", "max_memory": {0: "300KB", "cpu": "1GB"}},),
        ]
    )
    def test_offloaded_experts_do_without_the_hubs_kernels(self, options):
        with hub_kernels():
            model = self.load(**options)
        self.assertTrue(is_packed(model))
        assert_close(logits(model), logits(self.plain))

    def test_kernels_that_cannot_be_fetched(self):
        with hub_kernels(error=FileNotFoundError):
            self.assertTrue(is_packed(self.load(device_map=0)))

    @require_peft
    def test_an_adapter_on_the_experts_is_refused(self):
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(target_modules=["q_proj"], target_parameters=["mlp.experts.gate_up_proj"])
        with self.assertRaisesRegex(ValueError, "dequantize=True"):
            get_peft_model(self.load(), config)
