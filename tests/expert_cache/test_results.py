"""A model with a cache of experts gives the tokens and logits of one GPU."""

import copy
import threading
from unittest import mock

import pytest
import torch

import simulated_gpus
from sweep import entries, tiny_configs
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.decoding.graphs.recording import Recording
from transformers.integrations import finegrained_fp8
from transformers.modeling_outputs import MoEModelOutput
from transformers.placement.blocks import routed_experts_in
from transformers.placement.expert_cache.attachment import caches_in
from transformers.placement.expert_cache.layers import expert_layers

from ..matrices import costly_matrix, matrix
from ..placement_utils import DECODER, blurred, build, reloaded, tiny_model
from ..planning.test_offloading import tiny_dbrx, tiny_jetmoe
from ..quantization import formats, packed_experts_utils
from ..quantization.test_packed_experts_placement import packed_model
from .utils import (
    IDS,
    IN_RAM,
    LAYERS,
    OPTIONS,
    ROUTES,
    assert_same_logits,
    cached,
    counts_traffic,
    expert_size,
    fetched,
    logged_warnings,
    logits,
    mixture,
    needs_gpus,
)


pytestmark = needs_gpus
ROWS = (IDS + torch.arange(5)[:, None]) % 60
DRAFTING = {"num_assistant_tokens": 3, "assistant_confidence_threshold": 0}


def plays():
    return mock.patch.object(Recording, "play", autospec=True, side_effect=Recording.play)


@pytest.mark.parametrize(
    "route,implementation,slots", matrix(ROUTES, ["auto", "eager", "batched_mm", "grouped_mm"], [2, 6, 16])
)
def test_logits_and_tokens(route, implementation, slots):
    reference = reloaded(mixture(), device_map=0, experts_implementation=implementation)
    model = cached(mixture(), slots, route, experts_implementation=implementation)
    assert len(caches_in(model)) == LAYERS
    assert_same_logits(model, reference)
    for ids in (IDS, ROWS):
        assert model.generate(ids, **OPTIONS).tolist() == reference.generate(ids.to(0), **OPTIONS).tolist()


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_half_precision_is_equal_to_the_bit_whatever_the_slots_hold(implementation):
    options = {"experts_implementation": implementation, "dtype": torch.bfloat16}
    plain = mixture(num_experts_per_tok=4).bfloat16()
    reference, model = reloaded(plain, device_map=0, **options), cached(plain, 5, **options)
    for ids in (*IDS.T[:, None], IDS):
        assert torch.equal(logits(model, ids), logits(reference, ids))


@pytest.mark.parametrize(
    "dtype,work,device_map",
    matrix([torch.float32, torch.float16], ["one row", "rows", "draft"], [IN_RAM, IN_RAM | {"model.layers.1": 1}]),
)
def test_replayed(dtype, work, device_map):
    plain = mixture().to(dtype)
    ids = ROWS if work == "rows" else IDS
    options = OPTIONS | (DRAFTING | {"assistant_model": blurred(plain, 0.01).to(1)} if work == "draft" else {})
    expected = reloaded(plain, device_map=0).generate(ids.to(0), **options, use_cuda_graph=True)
    model = cached(plain, device_map=device_map)
    for _ in range(2):
        with logged_warnings() as warnings, plays() as play:
            assert model.generate(ids, **options, use_cuda_graph=True).tolist() == expected.tolist()
        assert play.called and not [text for text in warnings if "use_cuda_graph" in text]


@pytest.mark.parametrize("route", ROUTES[1:])
def test_the_host_says_once_that_steps_are_not_replayed(route):
    expected = mixture().to(0).generate(IDS.to(0), **OPTIONS)
    with logged_warnings() as warnings, plays() as play:
        model = cached(mixture(), route=route)
        for _ in range(2):
            assert model.generate(IDS, **OPTIONS, use_cuda_graph=True).tolist() == expected.tolist()
    assert not play.called
    (said,) = [text for text in warnings if "not replayed" in text]
    assert ("Triton" in said) == (route == "no Triton")


@pytest.mark.parametrize("kind,place", costly_matrix(["nf4", "nested", "int8", "mxfp4"], ["cpu", "disk"]))
def test_packed_experts(kind, place):
    reference, model = packed_model(kind), packed_model(kind)
    device_map = {"": 0, "model.layers.*.mlp.experts": place}
    model.set_device_map(device_map, expert_cache=3 * LAYERS * expert_size(model))
    assert_same_logits(model, reference)
    expected = reference.generate(ROWS[:3].to(0), **OPTIONS)
    with plays() as play:
        assert model.generate(ROWS[:3], **OPTIONS, use_cuda_graph=True).tolist() == expected.tolist()
    assert play.called == (place == "cpu")
    assert_same_logits(model.dequantize(), reference.dequantize())


def test_quantized_while_loading():
    plain = packed_experts_utils.mixture("qwen")
    settings = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
    reference = reloaded(plain, device_map=0, **settings)
    size = 3 * LAYERS * expert_size(reference)
    assert_same_logits(reloaded(plain, device_map=IN_RAM, expert_cache=size, **settings), reference)


@counts_traffic
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_fp8(place):
    def twin(experts, states, weight, scales, activation_scale=None):
        return formats.fp8_linear_twin(states, weight, scales, experts.block_size)

    folder = packed_experts_utils.saved(mixture(hidden_size=32, num_attention_heads=1, num_key_value_heads=1))
    options = {"quantization_config": formats.fp8_config(), "experts_implementation": "eager"}
    with (
        mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0)),
        mock.patch.object(finegrained_fp8, "fp8_linear", formats.fp8_linear_twin),
        mock.patch.object(finegrained_fp8.FP8Experts, "linear", twin),
    ):
        reference, model = (AutoModelForCausalLM.from_pretrained(folder, device_map=0, **options) for _ in range(2))
        model.set_device_map({"": 0, "model.layers.*.mlp.experts": place}, expert_cache=12 * expert_size(model))
        assert_same_logits(model, reference)
        assert fetched(model, lambda: logits(model, IDS[:, :1])) == 0


def tiny_llama4():
    settings = {"head_dim": 8, "intermediate_size_mlp": 32, "num_local_experts": 8, "num_hidden_layers": 2}
    return build("Llama4ForCausalLM", **DECODER | settings)


def tiny_ergo():
    """Its experts have a norm with a weight for each."""
    model = tiny_configs.tiny_model(next(entry for entry in entries.entries() if entry.model_type == "ergo"))
    for name, weight in model.named_parameters():
        if "post_expert_norm" in name:
            torch.nn.init.normal_(weight, 1, 0.5)
    return model


OTHER_KINDS = {
    "gpt-oss": lambda: packed_experts_utils.mixture("gpt_oss"),
    "Nemotron": lambda: packed_experts_utils.mixture("nemotron"),
    "Ergo": tiny_ergo,
    "DBRX": lambda: tiny_dbrx(32),
    "JetMoE": lambda: tiny_jetmoe(32),
    "Llama 4": tiny_llama4,
    "NLLB-MoE": lambda: tiny_model("nllb_moe", num_experts=8, encoder_sparse_step=1, decoder_sparse_step=1),
    "Switch": lambda: tiny_model("switch", num_experts=8, initializer_factor=1.0),
}


@counts_traffic
@pytest.mark.parametrize("name,place", matrix(OTHER_KINDS, ["cpu", "disk"]))
def test_other_kinds_of_experts(name, place):
    plain = OTHER_KINDS[name]()
    reference, layers = copy.deepcopy(plain).to(0), expert_layers(plain)
    device_map = {"": 0} | {layer.path: place for layer in layers}
    size = sum((layer.top_k + 1) * layer.expert_size for layer in layers)
    model = reloaded(plain, device_map=device_map, expert_cache=size)
    for ids in (IDS, ROWS):
        assert model.generate(ids, **OPTIONS).tolist() == reference.generate(ids.to(0), **OPTIONS).tolist()

    def step_of(model):
        inputs = {"input_ids": IDS[:, :1].to(0)}
        if model.config.is_encoder_decoder:
            states = torch.ones(1, 1, model.config.d_model, device=0)
            inputs = {
                "decoder_input_ids": IDS[:, :1].to(0),
                "encoder_outputs": MoEModelOutput(last_hidden_state=states),
            }
        return torch.no_grad()(lambda: model(**inputs).logits)

    torch.testing.assert_close(step_of(model)(), step_of(reference)(), rtol=1e-4, atol=1e-4)
    again = step_of(model)
    with simulated_gpus.count_traffic() as traffic:
        again()
    assert traffic.bytes < min(layer.expert_size for layer in layers)


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("settings", [{"load_in_4bit": True}, {"load_in_8bit": True, "llm_int8_threshold": 0.0}])
def test_separate_quantized_experts(settings, place):
    plain = tiny_model("nllb_moe", d_model=64, num_experts=4, encoder_sparse_step=1, decoder_sparse_step=1)
    config = BitsAndBytesConfig(**settings, llm_int8_skip_modules=["router", "lm_head"])
    reference = reloaded(plain, device_map=0, quantization_config=config)
    device_map = {"": 0} | dict.fromkeys(routed_experts_in(plain), place)
    model = reloaded(plain, device_map=device_map, quantization_config=config, expert_cache="30kB")
    assert caches_in(model)
    assert model.generate(IDS, **OPTIONS).tolist() == reference.generate(IDS.to(0), **OPTIONS).tolist()


@pytest.mark.parametrize("route", ["kernel", "no locked RAM"])
def test_threads_share_it(route):
    model, reference = cached(mixture(), 3, route), mixture().to(0)
    results = {}

    def answer(row):
        results[row] = model.generate(ROWS[row : row + 1], **OPTIONS, use_cuda_graph=row < 2).tolist()

    threads = [threading.Thread(target=answer, args=[row]) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {row: reference.generate(ROWS[row : row + 1].to(0), **OPTIONS).tolist() for row in range(4)}


def test_another_stream_waits_for_the_last():
    model, stream = cached(mixture()), torch.cuda.Stream(0)
    logits(model, IDS[:, :1])
    with mock.patch.object(type(stream), "wait_stream", autospec=True) as wait, torch.cuda.stream(stream):
        logits(model, IDS[:, :1])
    assert [call.args for call in wait.call_args_list] == [(stream, torch.cuda.default_stream(0))]


def test_continuous_batching():
    prompts = [row[: 4 + index].tolist() for index, row in enumerate(ROWS)]
    reference, model = mixture().to(0), cached(mixture())
    expected = [
        reference.generate(torch.tensor([ids], device=0), **OPTIONS)[0, len(ids) :].tolist() for ids in prompts
    ]
    settings = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    config = GenerationConfig(max_new_tokens=12, eos_token_id=-1, do_sample=False)
    outputs = model.generate_batch(prompts, config, continuous_batching_config=settings, progress_bar=False)
    assert [output.generated_tokens for output in outputs.values()] == expected
