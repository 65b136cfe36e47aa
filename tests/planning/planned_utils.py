"""Small checkpoints, and GPUs that are too small for them."""

import functools
from contextlib import contextmanager

import pytest
import torch

import simulated_gpus
from transformers import AutoModelForCausalLM
from transformers.placement.expert_cache.row_copies import kernel_obstacle
from transformers.planning import checks

from ..cli.checkpoints import saved
from ..placement_utils import blurred, tiny_inputs, tiny_model, tiny_tokenizer


MIB = 2**20
LIMIT = 256
NEW_TOKENS = {"max_new_tokens": 24}
SIZES = {"hidden_size": 128, "max_position_embeddings": LIMIT, "initializer_range": 0.15}
EXPERTS = {"intermediate_size": 512, "num_local_experts": 16, "num_experts_per_tok": 1}
KINDS = {
    "dense": ("llama", SIZES | {"intermediate_size": 1024, "num_hidden_layers": 6}),
    "mixture": ("mixtral", SIZES | EXPERTS | {"head_dim": 8, "max_position_embeddings": 1024}),
}
# For each kind, a GPU that holds its calls but not all of its weights
SMALL_GPU = {"dense": 11 * MIB, "mixture": 44 * MIB}

simulated = pytest.mark.skipif(not simulated_gpus.is_installed(), reason="needs GPUs of a chosen size")


@functools.cache
def reference(kind):
    architecture, settings = KINDS[kind]
    return tiny_model(architecture, **settings)


@functools.cache
def checkpoint(kind):
    return saved(reference(kind), tiny_tokenizer())


@functools.cache
def draft_checkpoint():
    return saved(blurred(tiny_model("llama", num_hidden_layers=1, max_position_embeddings=LIMIT), 0), tiny_tokenizer())


def prompt(length=8):
    return tiny_inputs(reference("dense"), length=length)


@functools.cache
def expected(kind, length=8):
    """The tokens of the same model on the CPU."""
    checkpoint(kind)  # which takes away its end token
    return reference(kind).generate(**prompt(length), **NEW_TOKENS).tolist()


def tokens_of(model, length=8, **options):
    return model.generate(**prompt(length), **NEW_TOKENS, **options).tolist()


def small_machine(kind, size=None):
    """GPU 0 has just so much free, and the others nothing."""
    others = dict.fromkeys(range(1, torch.cuda.device_count()), 0)
    return simulated_gpus.free_memory({0: size or SMALL_GPU[kind]} | others)


def small_budget(kind):
    return {0: int(0.9 * SMALL_GPU[kind]), "cpu": "1GiB"}


def load(kind, device_map="planned", **options):
    return AutoModelForCausalLM.from_pretrained(checkpoint(kind), device_map=device_map, **options)


@contextmanager
def unchecked_machine():
    """As in a new process, before and after."""
    remembered = (checks.against_pinning, checks.against_replay, checks.against_cpu_kernel, kernel_obstacle)
    for check in remembered:
        check.cache_clear()
    try:
        yield
    finally:
        for check in remembered:
            check.cache_clear()
