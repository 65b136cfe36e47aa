"""The faster kernel and the packed weights of a plan on the CPU."""

import copy
import functools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from transformers import AutoModelForCausalLM, explain_placement
from transformers.placement import cpu_linear, cpu_packs
from transformers.planning import checks, cpu_choices

from ..cli.checkpoints import saved
from ..placement_utils import ALL_OUTPUTS, assert_same_output, loss_and_gradients, tiny_inputs, tiny_model
from .planned_utils import unchecked_machine


pytestmark = [pytest.mark.native, pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")]
OPTIONS = {"max_new_tokens": 6, **ALL_OUTPUTS}
SIZES = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 1, "initializer_range": 0.05}


@pytest.fixture(autouse=True)
def slow_mkl():
    with unchecked_machine(), mock.patch.object(cpu_linear, "mkl_is_known_to_be_slow", lambda: True):
        yield


@functools.cache
def checkpoint():
    model = tiny_model("llama", mlp_bias=True, max_position_embeddings=64, **SIZES)
    model.model.layers[0].mlp.up_proj.bias.data.normal_()
    return saved(model)


def planned_and_plain(ram="1GiB"):
    planned = AutoModelForCausalLM.from_pretrained(checkpoint(), device_map="planned", max_memory={"cpu": ram})
    return planned, AutoModelForCausalLM.from_pretrained(checkpoint())


@contextmanager
def products():
    """For each product by oneDNN, whether its weight was packed."""
    seen = []

    def noting(states, weight, *bias):
        seen.append(weight.is_mkldnn)
        return cpu_packs.onednn_linear(states, weight, *bias)

    with mock.patch.object(cpu_linear, "onednn_linear", noting):
        yield seen


def assert_generate_alike(model, plain):
    """Returns what `products` saw. With two rows, each step is a block."""
    inputs = tiny_inputs(plain, 2)
    with products() as seen:
        output = model.generate(**inputs, **OPTIONS)
    assert_same_output(output, plain.generate(**inputs, **OPTIONS))
    return seen


def verdicts(model):
    return explain_placement(model).to_dict()["fast_paths"]


def test_every_call_gets_the_kernel_and_blocks_the_packed_weights():
    model, plain = planned_and_plain()
    assert assert_generate_alike(model, plain) == [False] * 3 + [True] * 15
    with torch.no_grad(), products() as seen:
        logits = model(**tiny_inputs(plain)).logits
    torch.testing.assert_close(logits, plain(**tiny_inputs(plain)).logits, rtol=1e-4, atol=1e-4)
    assert seen == [False] * 3
    assert verdicts(model)["CPU kernel"]["on"] and verdicts(model)["packed weights"]["on"]


def swap_two_columns(weight):
    weight.data[:, [3, 4]] = weight.data[:, [4, 3]]


@pytest.mark.parametrize("edit", [swap_two_columns, lambda weight: weight.data[7, 9].add_(3)])
def test_an_edit_that_leaves_no_sign_is_seen(edit):
    model, plain = planned_and_plain()
    assert_generate_alike(model, plain)
    for each in (model, plain):
        edit(each.model.layers[0].mlp.down_proj.weight)
    assert assert_generate_alike(model, plain).count(True) == 10
    assert assert_generate_alike(model, plain).count(True) == 15  # it is at rest, and so packed anew


def test_training_autocast_and_compiling_are_as_without_a_plan():
    model, plain = planned_and_plain()
    inputs = tiny_inputs(plain)
    labelled = inputs | {"labels": inputs["input_ids"]}
    torch.testing.assert_close(
        loss_and_gradients(model, labelled), loss_and_gradients(plain, labelled), rtol=0, atol=0
    )
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(model(**inputs).logits, plain(**inputs).logits)
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert torch.equal(compiled(**inputs).logits, plain(**inputs).logits)


def test_a_counter_of_operations_sees_all_products():
    counts = []
    for model in planned_and_plain():
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(**tiny_inputs(model))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def test_a_copy_a_cast_and_a_move():
    model, plain = planned_and_plain()
    assert assert_generate_alike(copy.deepcopy(model), plain) == [False] * 18
    assert assert_generate_alike(model.double(), plain.double()) == []
    assert explain_placement(model).to_dict()["devices"][0]["packed_weights"] == 0
    assert assert_generate_alike(model.float().set_device_map("cpu"), plain.float()) == []


@pytest.mark.parametrize(("ram", "available"), [("40MiB", 2**40), ("1GiB", 2**20)])
def test_nothing_is_packed_without_the_ram(ram, available):
    with mock.patch.object(cpu_choices, "usable_ram", lambda: available):
        model, plain = planned_and_plain(ram)
    assert assert_generate_alike(model, plain) == [False] * 18
    assert "of RAM" in verdicts(model)["packed weights"]["reason"]


@pytest.mark.parametrize(("ratio", "is_on"), [(0.5, True), (0.95, False)])
def test_on_another_cpu_it_must_be_faster(ratio, is_on):
    with (
        mock.patch.object(cpu_linear, "mkl_is_known_to_be_slow", lambda: False),
        mock.patch.object(checks, "_time_ratio", lambda *_: ratio),
    ):
        model, plain = planned_and_plain()
        assert bool(assert_generate_alike(model, plain)) == is_on == verdicts(model)["CPU kernel"]["on"]


def test_a_kernel_that_is_wrong_is_left_off():
    right = cpu_packs.onednn_linear
    with mock.patch.object(cpu_packs, "onednn_linear", lambda *operands: right(*operands) + 1):
        model, plain = planned_and_plain()
        assert assert_generate_alike(model, plain) == []
    assert "wrong result" in verdicts(model)["CPU kernel"]["reason"]
