"""`expert_cache` as people write it, and where it cannot work."""

import gc
from unittest import mock

import pytest
import torch

import simulated_gpus
from transformers import PreTrainedModel
from transformers.placement.expert_cache.attachment import caches_in
from transformers.placement.offload.pinned import is_pinned

from ..placement_utils import reloaded, tiny_model
from .utils import (
    EXPERTS,
    IN_RAM,
    LAYERS,
    ROUTES,
    TOP_K,
    assert_same_logits,
    cached,
    counts_traffic,
    expert_size,
    experts_in,
    logged_warnings,
    mixture,
    needs_gpus,
)


pytestmark = needs_gpus
SIZE = expert_size(mixture())


def slot_counts(model):
    return [cache._slots.count for cache in caches_in(model).values()]


def before_any_weight():
    return mock.patch.object(PreTrainedModel, "_load_pretrained_model", side_effect=AssertionError("it loads"))


@pytest.mark.parametrize(
    "size,expected",
    [(4 * SIZE, [2, 2]), (7.5 * SIZE, [4, 3]), (f" {10 * SIZE / 1024} kib", [5, 5]), ("1GiB", [EXPERTS] * 2)],
)
def test_sizes(size, expected):
    model = reloaded(mixture(), device_map=IN_RAM, expert_cache=size)
    assert slot_counts(model) == expected
    assert is_pinned(experts_in(model)[0].down_proj)


def test_only_offloaded_layers_get_slots():
    model = reloaded(mixture(), device_map={"": 0, "model.layers.1": "cpu"}, expert_cache=5 * SIZE)
    assert slot_counts(model) == [5]
    assert_same_logits(model, mixture().to(0))


@pytest.mark.parametrize(
    "size,message",
    [
        (TOP_K * LAYERS * SIZE - 1, f"too small.*at least {TOP_K * LAYERS * SIZE} bytes"),
        ("9TiB", "GPU 0 has only"),
        ("8", "`expert_cache`.*Did you mean 8GiB"),
        ("half", "`expert_cache`.*is not a size"),
        (True, "`expert_cache`.*is not a size"),
        (-1, "`expert_cache`.*is not a size"),
    ],
)
def test_bad_sizes_are_refused_before_anything_loads_or_moves(size, message):
    with before_any_weight(), pytest.raises(ValueError, match=message):
        reloaded(mixture(), device_map=IN_RAM, expert_cache=size)
    model = mixture()
    with pytest.raises(ValueError, match=message):
        model.set_device_map(IN_RAM, expert_cache=size)
    assert all(weight.is_cpu for weight in model.parameters())


@counts_traffic
def test_the_other_weights_count_against_the_free_memory():
    dense = sum(weight.nbytes for weight in mixture().parameters()) - LAYERS * EXPERTS * SIZE
    with simulated_gpus.free_memory({0: 12 * SIZE + dense // 2}), pytest.raises(ValueError, match="has only"):
        reloaded(mixture(), device_map=IN_RAM, expert_cache=12 * SIZE)
    with simulated_gpus.free_memory({0: 13 * SIZE + dense}):
        model = reloaded(mixture(), device_map=IN_RAM, expert_cache=12 * SIZE)
        model.set_device_map(IN_RAM, expert_cache=12 * SIZE)  # the old slots make room
    assert slot_counts(model) == [6, 6]


@counts_traffic
def test_an_automatic_map_leaves_it_room():
    plain = mixture(num_hidden_layers=6)
    gc.collect()
    budget, start = 70 * SIZE, torch.cuda.memory_allocated(0)
    model = reloaded(plain, device_map="auto", max_memory={0: budget, "cpu": "1GiB"}, expert_cache=32 * SIZE)
    assert sum(slot_counts(model)) == 32
    assert torch.cuda.memory_allocated(0) - start <= budget
    assert_same_logits(model, plain.to(0))


@pytest.mark.parametrize(
    "build,device_map",
    [(mixture, None), (mixture, 0), (mixture, "cpu"), (lambda: tiny_model("llama"), {"": 0, "model.layers": "cpu"})],
)
def test_with_no_experts_in_ram_it_is_ignored(build, device_map):
    with logged_warnings() as warnings:
        model = reloaded(build(), device_map=device_map, expert_cache="1MiB")
    assert not caches_in(model)
    assert len(warnings) == 1 and "`expert_cache` is ignored" in warnings[0]


@pytest.mark.parametrize("route", ROUTES)
def test_loading_and_moving_blame_no_view_on_the_user(route):
    with logged_warnings() as warnings:
        model = cached(mixture(), route=route)
        model.set_device_map({"": 0, "model.layers.*.mlp.experts": "disk"}, expert_cache=12 * SIZE)
        assert_same_logits(model, mixture().to(0))
    assert not [text for text in warnings if "state_dict()" in text]


def test_it_says_when_larger_experts_leave_it_no_slot():
    model, reference = cached(mixture().half(), TOP_K), reloaded(mixture().half(), device_map=0)
    for each in (model, reference):
        each.double().set_experts_implementation("batched_mm")
    with logged_warnings() as warnings:
        assert_same_logits(model, reference)
    assert slot_counts(model) == [0, 0]
    assert len(warnings) == 1 and "larger `expert_cache`" in warnings[0]
