"""Packed experts give one GPU's results wherever they are, and cross the bus packed."""

import unittest
from unittest import mock

import torch
from parameterized import parameterized

import simulated_gpus
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.generation.decoding.graphs.recording import Recording
from transformers.placement.offload.disk import is_on_disk
from transformers.placement.offload.pinned import is_pinned
from transformers.testing_utils import require_bitsandbytes, require_torch_multi_gpu

from ..matrices import costly_matrix
from ..placement_utils import assert_same_tokens, blurred, generate, reloaded
from .packed_experts_utils import (
    FORMATS,
    IDS,
    assert_close,
    assert_equal,
    experts_in,
    logits,
    mixture,
    mxfp4_checkpoint,
    quantized,
    saved,
)


KINDS = ["nf4", "nested", "int8", "mxfp4"]
EXPERTS = "model.layers.*.mlp.experts"
PLACEMENTS = {
    "one_gpu": ({"": 0}, False),
    "split": ({"": 0, "model.layers.1": 1}, False),
    "other_gpu": ({"": 0, EXPERTS: 1}, False),
    "cpu": ({"": 0, EXPERTS: "cpu"}, False),
    "disk": ({"": 0, EXPERTS: "disk"}, False),
    "pinned": ({"": 0, EXPERTS: "cpu"}, True),
}
OPTIONS = {"max_new_tokens": 12, "eos_token_id": None, "do_sample": False}


def packed_model(kind, **overrides):
    if kind != "mxfp4":
        return quantized(mixture("mixtral", **overrides), kind)
    with mock.patch("transformers.packed_experts.mxfp4_quantizer.has_hub_kernels", return_value=False):
        return AutoModelForCausalLM.from_pretrained(mxfp4_checkpoint(**overrides)[0], device_map=0)


def place(model, placement):
    device_map, pinned = PLACEMENTS[placement]
    model.set_device_map(device_map, offload_pinned=pinned)


@require_bitsandbytes
@require_torch_multi_gpu
class PlacementTest(unittest.TestCase):
    @parameterized.expand(costly_matrix(KINDS, PLACEMENTS))
    def test_logits_saves_and_moves(self, kind, placement):
        model = packed_model(kind)
        expected = logits(model)
        place(model, placement)
        assert_equal(logits(model), expected)
        assert_equal(logits(AutoModelForCausalLM.from_pretrained(saved(model), device_map=0)), expected)
        place(model, "one_gpu")
        assert_equal(logits(model), expected)

    @parameterized.expand(costly_matrix(["nf4", "nested", "int8"], ["split", "cpu", "disk", "pinned"]))
    def test_loaded_straight_into_place(self, kind, placement):
        expected = packed_model(kind)
        device_map, pinned = PLACEMENTS[placement]
        options = {"device_map": device_map, "offload_pinned": pinned}
        quantized_now = reloaded(
            mixture("mixtral"), quantization_config=BitsAndBytesConfig(**FORMATS[kind]), **options
        )
        for model in (quantized_now, AutoModelForCausalLM.from_pretrained(saved(expected), **options)):
            assert_equal(logits(model), logits(expected))
            weight = experts_in(model)[0].down_proj
            self.assertEqual(weight.nbytes, experts_in(expected)[0].down_proj.nbytes)
            self.assertEqual((is_on_disk(weight), is_pinned(weight)), (placement == "disk", pinned))
            self.assertEqual(weight.is_cpu, placement in ("cpu", "disk"))

    @parameterized.expand(["other_gpu", "cpu", "disk", "pinned"])
    def test_dequantize(self, placement):
        model = packed_model("nf4")
        expected = logits(model)
        place(model, placement)
        assert_close(logits(model.dequantize()), expected)

    @parameterized.expand(costly_matrix(KINDS, ["cpu", "disk"]))
    @unittest.skipUnless(simulated_gpus.is_installed(), "counts the copies of simulated GPUs")
    def test_a_token_fetches_its_packed_experts_alone(self, kind, placement):
        model = packed_model(kind, hidden_size=128, intermediate_size=256)
        needed = sum(2 * weight[0].nbytes for experts in experts_in(model) for weight in experts.parameters())
        place(model, placement)
        token = IDS[:1, :1].cuda()
        with torch.no_grad(), simulated_gpus.count_traffic() as traffic:
            model(token)
        self.assertTrue(needed <= traffic.bytes < 1.1 * needed, traffic.bytes / needed)

    @parameterized.expand(costly_matrix(KINDS, ["one_gpu", "split", "pinned"]))
    def test_replay_and_drafts_keep_the_text(self, kind, placement):
        model = packed_model(kind)
        inputs = {"input_ids": IDS[:1].cuda()}
        expected = generate(model, inputs, **OPTIONS)
        place(model, placement)
        draft = blurred(mixture("gpt_oss" if kind == "mxfp4" else "mixtral"), 0.01).to("cuda:1")
        drafting = {"assistant_model": draft, "assistant_confidence_threshold": 0, "num_assistant_tokens": 3}
        assert_same_tokens(generate(model, inputs, **OPTIONS, **drafting), expected)
        assert_same_tokens(generate(model, inputs, **OPTIONS, **drafting, use_cuda_graph=True), expected)
        with mock.patch.object(Recording, "play", autospec=True, side_effect=Recording.play) as play:
            assert_same_tokens(generate(model, inputs, **OPTIONS, use_cuda_graph=True), expected)
        play.assert_called()

    @parameterized.expand([("one_gpu", 3, True), ("one_gpu", 17, False), ("pinned", 3, False)])
    def test_several_tokens_are_replayed_unless_that_is_slower(self, placement, rows, is_replayed):
        model = packed_model("nested")
        inputs = {"input_ids": (IDS[:1] + torch.arange(rows)[:, None]).cuda()}
        expected = generate(model, inputs, **OPTIONS)
        place(model, placement)
        with mock.patch.object(Recording, "play", autospec=True, side_effect=Recording.play) as play:
            assert_same_tokens(generate(model, inputs, **OPTIONS, use_cuda_graph=True), expected)
        self.assertEqual(play.called, is_replayed)
