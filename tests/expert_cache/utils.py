"""Tiny mixtures with a cache of experts, and a count of what a cache has to fetch."""

import logging
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import simulated_gpus
import transformers
from transformers.placement.expert_cache.row_copies import kernel_obstacle

from ..placement_utils import DECODER, build, reloaded


needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
counts_traffic = pytest.mark.skipif(not simulated_gpus.is_installed(), reason="counts on simulated GPUs")
EXPERTS, TOP_K, LAYERS = 16, 2, 2
IN_RAM = {"": 0, "model.layers.*.mlp.experts": "cpu"}
IDS = torch.tensor([[5, 9, 33, 7, 12, 41, 20, 58, 3, 27, 50, 16]])
OPTIONS = {"max_new_tokens": 12, "eos_token_id": None, "do_sample": False}
# How the cache is managed, and where the experts are
ROUTES = ["kernel", "no Triton", "no locked RAM", "disk"]


def mixture(seed=0, **overrides):
    settings = {"num_hidden_layers": LAYERS, "num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    return build("MixtralForCausalLM", seed, **DECODER | settings | overrides)


def experts_in(model):
    return [module for path, module in model.named_modules() if path.endswith(".experts")]


def expert_size(model):
    experts = experts_in(model)[0]
    return sum(weight.nbytes for weight in experts.parameters()) // experts.num_experts


@contextmanager
def without_triton():
    kernel_obstacle.cache_clear()
    missing = {"triton": None, "transformers.placement.expert_cache.triton_kernel": None}
    kept = {name: sys.modules[name] for name in missing if name in sys.modules}
    sys.modules.update(missing)
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]
        sys.modules.update(kept)
        kernel_obstacle.cache_clear()


def cached(model, slots=6, route="kernel", device_map=IN_RAM, **options):
    """A copy of `model` with so many slots in each layer."""
    options |= {"expert_cache": slots * LAYERS * expert_size(model), "device_map": device_map}
    if route == "disk":
        options["device_map"] = {name: "disk" if place == "cpu" else place for name, place in device_map.items()}
    if route == "no Triton":
        with without_triton():
            return reloaded(model, **options)
    if route == "no locked RAM":
        with mock.patch("transformers.placement.offload.pages.usable_ram", return_value=0):
            return reloaded(model, **options)
    return reloaded(model, **options)


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids.to(0)).logits


def assert_same_logits(model, reference, ids=IDS):
    """For one token, which runs on the slots, and for a prompt, which streams."""
    for own_ids in (ids[:, :1], ids, ids[:, :1]):
        torch.testing.assert_close(logits(model, own_ids), logits(reference, own_ids), rtol=1e-4, atol=1e-4)


def fetched(model, action):
    """How many experts cross the bus during `action`. Ids and the like are far smaller than one."""
    with simulated_gpus.count_traffic() as traffic:
        action()
    return traffic.bytes // expert_size(model)


@contextmanager
def routing_of(model):
    """For each layer, the ids of each pass."""
    passes = {experts: [] for experts in experts_in(model)}
    hooks = [
        experts.register_forward_pre_hook(lambda module, args: passes[module].append(args[1].flatten().tolist()))
        for experts in passes
    ]
    yield list(passes.values())
    for hook in hooks:
        hook.remove()


def misses(passes, slots):
    """The policy in plain Python: what one layer fetches in each of these passes."""
    held, uses, counts = [], {}, []
    for ids in passes:
        needed = set(ids)
        uses = {expert: 0.95 * uses.get(expert, 0) + (expert in needed) for expert in needed | uses.keys()}
        missing = sorted(needed - set(held), key=lambda expert: (-ids.count(expert), expert))
        counts.append(len(missing))
        for expert in missing:
            if len(held) < slots:
                held.append(expert)
            elif len(needed) <= slots:
                held[held.index(min((each for each in held if each not in needed), key=uses.get))] = expert
    return counts


@contextmanager
def logged_warnings():
    transformers.logging.get_logger().warning_once.cache_clear()
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    transformers.logging.add_handler(handler)
    try:
        yield messages
    finally:
        transformers.logging.get_logger().removeHandler(handler)
