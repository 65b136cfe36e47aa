"""The default server reads only what is new. The right tokens are those of a server with no cache of prefixes."""

import functools
from unittest import mock

import pytest
import torch

from transformers import CLIPImageProcessorPil, GitProcessor, LlavaProcessor
from transformers.cli.serving.engine import prefix_cache, prefix_rules
from transformers.testing_utils import require_torch_multi_gpu

from ..generation.test_replay import warnings_of_replay
from ..placement_utils import LONG_ROPE, build, tiny_inputs, tiny_model, tiny_tokenizer
from .checkpoints import draft, json_file, saved, target
from .serving_utils import InProcess
from .test_serve_flags import STEADY


def inputs_of(ids):
    return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}


def text(length, seed=0):
    return torch.randint(3, 60, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@functools.cache
def fresh(folder):
    return InProcess(folder, device="cpu", prefix_cache="0")


def cached_tokens(server, ids, **settings):
    answer = server.answer(inputs_of(ids), **settings)
    assert answer.ids == fresh(server.force_model).ask(inputs_of(ids), **settings)
    return answer.cached_tokens


def chat(server, **settings):
    """Three turns, of which each finds all of the last but its final token. Returns the text."""
    ids = text(50)
    for turn in range(3):
        assert cached_tokens(server, ids, **settings) == (len(ids) - 6 if turn else 0)
        ids = ids + fresh(server.force_model).ask(inputs_of(ids), **settings) + text(5, turn)
    return ids


@pytest.mark.parametrize("has_draft", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "sliding", "hybrid", "mamba"])
def test_a_chat(architecture, has_draft):
    server = InProcess(target(architecture), device="cpu", assistant_model=draft(architecture) if has_draft else None)
    chat(server, **STEADY)


@pytest.mark.parametrize("architecture,found", [("llama", 48), ("sliding", 34), ("hybrid", 34)])
def test_a_template_that_rewrites_the_end_of_the_last_prompt(architecture, found):
    server = InProcess(target(architecture), device="cpu")
    cached_tokens(server, text(50))
    assert cached_tokens(server, text(50)[:48] + [60, 61, 62]) == found
    assert cached_tokens(server, text(50)) >= found
    assert cached_tokens(server, [61] + text(50)) == 0


def test_neither_model_reads_the_history_again():
    server = InProcess(target(), device="cpu", assistant_model=draft())
    widths = []
    for model in (server.model, server.draft):
        model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    ids = chat(server, **STEADY)
    widths.clear()
    assert cached_tokens(server, ids, **STEADY) == len(ids) - 6
    assert max(widths) <= 6 + 4


@require_torch_multi_gpu
@pytest.mark.parametrize(
    "architecture,device_map,flags",
    [
        ("llama", {"": 0, "model.layers.1": "cpu", "model.layers.2": 1, "model.layers.3": "disk"}, {}),
        ("llama", {"": 0}, {"use_cuda_graph": True, "assistant_model": draft}),
        ("sliding", {"": 0, "model.layers.1": "cpu"}, {"use_cuda_graph": True, "offload_pinned": True}),
        ("hybrid", {"": 1}, {"use_cuda_graph": True}),
    ],
)
def test_placements_and_replay(architecture, device_map, flags):
    flags = {name: value() if callable(value) else value for name, value in flags.items()}
    server = InProcess(target(architecture), device_map=json_file(device_map), **flags)
    with warnings_of_replay() as seen:
        chat(server, **STEADY)
        assert cached_tokens(server, text(50), **STEADY) > 0
    assert not seen
    for entry in server.runner.answerer.prefixes._entries:
        layers = [*entry.cache.layers, *getattr(entry.draft_cache, "layers", ())]
        leaves = torch.utils._pytree.tree_leaves([vars(layer) for layer in layers])
        assert {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim} == {"cpu"}


def test_a_hit_needs_the_same_image():
    folder = saved(tiny_model("llava"))
    LlavaProcessor(CLIPImageProcessorPil(), tiny_tokenizer(), patch_size=4).save_pretrained(folder)
    server = InProcess(folder, device="cpu")
    first = tiny_inputs(server.model)
    other = first | {"pixel_values": -first["pixel_values"]}
    longer = first | inputs_of(first["input_ids"][0].tolist() + [5, 6])
    for inputs, is_hit in [(first, False), (other, False), (longer, True)]:
        answer = server.answer(inputs)
        assert answer.ids == fresh(folder).ask(inputs) and bool(answer.cached_tokens) == is_hit


def test_a_hit_needs_the_same_weights():
    server = InProcess(target(), device="cpu")
    server.ask(inputs_of(text(20)))
    server.model.model.layers[0].self_attn.k_proj.weight.data.neg_()
    expected = server.model.generate(**inputs_of(text(20)), max_new_tokens=12)[0, 20:].tolist()
    answer = server.answer(inputs_of(text(20)))
    assert answer.ids == expected and answer.cached_tokens == 0


def test_keys_that_a_longer_text_would_scale_otherwise_are_not_reused():
    rope = LONG_ROPE | {"original_max_position_embeddings": 40}
    server = InProcess(saved(tiny_model("llama", rope_parameters=rope), tiny_tokenizer()), device="cpu")
    assert [cached_tokens(server, text(60)[:length]) for length in (20, 22, 60)] == [0, 20, 0]


@pytest.mark.parametrize("settings", [{"num_beams": 2}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_requests_that_go_without(settings):
    server = InProcess(target(), device="cpu")
    assert [cached_tokens(server, text(20), **each) for each in ({}, settings, {})] == [0, 0, 19]


def test_the_least_recently_used_go_first():
    server = InProcess(target(), device="cpu", prefix_cache=str(2 * 31 * 4 * 2 * 16 * 4) + "B")
    first, second, third = ([start] + text(19) for start in (60, 61, 62))
    found = [cached_tokens(server, ids) for ids in (first, second, first, third, first, second)]
    assert found == [0, 0, 19, 0, 19, 0]


def test_all_go_when_ram_is_short():
    server = InProcess(target(), device="cpu")
    cached_tokens(server, text(20))
    with mock.patch.object(prefix_cache, "available_ram", return_value=2**20):
        assert cached_tokens(server, text(20)) == 0


def test_a_model_that_reads_a_text_otherwise_in_two_parts_goes_without():
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(lambda _, __, states: states - states.mean(1, keepdim=True))
    with pytest.raises(ValueError, match="two parts"):
        prefix_rules.try_out(model)


def test_git_answers_a_text_that_is_longer_than_its_image():
    """Its `generate()` refuses a cache of that length, which might hold an image."""
    vision = {"image_size": 16, "patch_size": 4, "hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    sizes = {"vocab_size": 64, "hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
    model = build("GitForCausalLM", vision_config=vision, bos_token_id=1, eos_token_id=2, **sizes)
    folder = saved(model)
    GitProcessor(CLIPImageProcessorPil(), tiny_tokenizer()).save_pretrained(folder)
    server = InProcess(folder, device="cpu")
    assert [cached_tokens(server, text(length)) for length in (20, 30)] == [0, 0]
