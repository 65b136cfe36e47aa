"""Moves and dispatches under an allocator that keeps segments and reuses addresses, and SDPA's choice of kernel."""

import copy
import gc
import weakref
from unittest import mock

import accelerate
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import simulated_gpus
from transformers.placement import attention_kernels, compaction

from ..placement_utils import reloaded, shallow_model
from .test_offload import assert_same_logits


pytestmark = [
    pytest.mark.skipif(not simulated_gpus.is_installed(), reason="tests/hardware has these for a real GPU"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture
def cache():
    gc.collect()
    with simulated_gpus.caching_allocator():
        yield


def assert_same_weights(model, reference):
    weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
    torch.testing.assert_close(weights, dict(reference.state_dict()), rtol=0, atol=0)


def bytes_on_gpu_0(model):
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()) if each.device == torch.device(0))


@pytest.mark.parametrize("place", ["cpu", "pinned", 1])
def test_a_partial_move_gives_the_driver_what_it_frees(cache, place):
    reference = shallow_model("llama", tie_word_embeddings=True)
    model = reloaded(reference, device_map={"": 0, "model.norm": 1})
    identities = list(map(id, model.model.layers[0].self_attn.parameters()))
    free, leaving = torch.cuda.mem_get_info(0)[0], sum(bytes_on_gpu_0(each.mlp) for each in model.model.layers)

    device_map = {"": 0, "model.norm": 1, "model.layers.*.mlp": "cpu" if place == "pinned" else place}
    model.set_device_map(device_map, offload_pinned=place == "pinned")

    assert torch.cuda.mem_get_info(0)[0] - free >= 0.95 * leaving
    assert identities == list(map(id, model.model.layers[0].self_attn.parameters()))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_logits(model, reference)


@pytest.mark.parametrize("obstacle", ["RAM has no room", "other tensors"])
def test_a_move_says_what_it_cannot_give_back(cache, obstacle):
    reference = shallow_model("llama")
    model = reloaded(reference, device_map=0)
    held = model.lm_head.weight.detach() if obstacle == "other tensors" else None
    room = 2**40 if held is not None else 0
    with mock.patch.multiple(compaction, usable_ram=lambda: room, MIN_BYTES_TO_WARN=0, logger=mock.DEFAULT) as mocks:
        model.set_device_map({"": 0, "model.layers.1": 1})
    assert obstacle in mocks["logger"].warning.call_args[0][0]
    assert_same_logits(model, reference)


def test_weights_that_share_a_storage_still_do(cache):
    model = reloaded(shallow_model("llama"), device_map=0)
    model.lm_head.weight.data = model.model.embed_tokens.weight.data
    model.set_device_map({"": 0, "model.layers.1": 1})
    assert model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.data_ptr()


def test_an_interrupt_while_the_weights_wait_in_ram_brings_all_back(cache):
    reference = shallow_model("llama")
    model = reloaded(reference, device_map=0)
    with mock.patch("torch.cuda.empty_cache", side_effect=[None, KeyboardInterrupt]), pytest.raises(KeyboardInterrupt):
        model.set_device_map({"": 0, "model.layers.1": 1})
    assert {weight.device for weight in model.parameters()} == {torch.device(0)}
    assert_same_logits(model, reference)


def with_two_ties():
    """accelerate happens to hold one of the tied weights that it finds."""
    model = shallow_model("llama")
    block = model.model.layers[0]
    block.self_attn.v_proj = block.self_attn.k_proj
    block.mlp.up_proj = block.mlp.gate_proj
    return model


@pytest.mark.parametrize(
    "device_map",
    [
        {"": 0, "model": 1, "model.layers": 0},
        {"model.layers.0": 0, "model.layers.1": 1, "model.layers.1.self_attn": 0, "model.layers.1.mlp": 0}
        | dict.fromkeys(["model.embed_tokens", "model.norm", "lm_head"], 1),
    ],
    ids=["freed_by_the_roots_hook", "freed_later"],
)
def test_accelerate_puts_no_tied_weight_in_anothers_place(cache, device_map):
    """Under these maps other weights pass through the addresses that the tied ones have left."""
    reference = with_two_ties()
    model = copy.deepcopy(reference).to(1)
    model.model.layers[1].to(0)
    assert_same_weights(accelerate.dispatch_model(model, device_map), reference)


@pytest.mark.parametrize("way", ["from_pretrained", "set_device_map"])
def test_hooks_know_no_tied_weight_by_a_freed_address(cache, way):
    """A module that replaces another, as in a resize, gets its hook and that hook's table."""
    reference, device_map = shallow_model("llama", tie_word_embeddings=True), {"": 0, "model.layers.1": 1}
    model = reloaded(reference, device_map=device_map) if way == "from_pretrained" else reference
    model = model.set_device_map(device_map) if way == "set_device_map" else model
    hook, old_address = model._hf_hook, model.lm_head.weight.data_ptr()
    model.lm_head.weight.data = model.lm_head.weight.data.clone()
    newcomer = torch.nn.Embedding(2, 2, _weight=torch.ones(2, 2, device=0))
    assert newcomer.weight.data_ptr() == old_address
    hook.init_hook(newcomer)
    assert newcomer.weight.tolist() == [[1, 1], [1, 1]]


def test_tied_weights_are_freed_with_their_model():
    model = reloaded(shallow_model("llama", tie_word_embeddings=True), device_map={"": 0, "model.layers.1": 1})
    storage = weakref.ref(model.lm_head.weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(("capability", "is_fused"), [((8, 6), False), ((9, 0), True), ((12, 0), False)])
def test_without_flash_attention_only_some_gpus_take_cudnn(capability, is_fused):
    batch = torch.ones(2, 4, 8, 64, dtype=torch.float16, device=0)
    kernels = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(kernels), mock.patch("torch.cuda.get_device_capability", return_value=capability):
        assert attention_kernels.fuses_grouped_queries(torch.float16, 64) == is_fused
        assert attention_kernels.batch_needs_repeated_keys(batch) != is_fused


def test_a_build_whose_flash_kernel_is_enabled_and_missing():
    with mock.patch("torch._fused_sdp_choice", return_value=SDPBackend.MATH.value):
        assert not attention_kernels.fuses_grouped_queries(torch.float16, 64)
        assert not attention_kernels.is_fused(torch.float16, 64, has_mask=False)


def test_a_full_gpu_is_taken_for_a_usual_one():
    with simulated_gpus.free_memory({0: 0}):
        assert attention_kernels.fuses_grouped_queries(torch.float16, 64)
        assert not attention_kernels.fuses_grouped_queries(torch.float32, 64)
