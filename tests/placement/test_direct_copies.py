"""On a board that corrupts direct copies between GPUs, a model still gives the results of one device."""

import copy
from contextlib import contextmanager
from itertools import permutations
from unittest import mock

import pytest
import torch
from accelerate import dispatch_model

import simulated_gpus
from simulated_gpus import faults
from transformers.placement import host_route
from transformers.placement.direct_copies import SIZES, check_pairs

from ..expert_cache.utils import logged_warnings
from ..faulty_machines import as_a_new_process, needs_faults
from ..generation.test_continuous_batching import batched, plain_tokens
from ..generation.test_replay import counted
from ..placement_utils import (
    ALL_OUTPUTS,
    assert_same_output,
    assert_same_tokens,
    blurred,
    generate,
    loss_and_gradients,
    on,
    one_device_result,
    placed,
    placement_map,
    tiny_inputs,
    tiny_model,
)


pytestmark = needs_faults
GPUS = [torch.device("cuda", index) for index in range(4)]
OPTIONS = {"max_new_tokens": 5, "eos_token_id": None}


@pytest.fixture(autouse=True)
def new_process(checked_gpus):
    with as_a_new_process():
        yield


@contextmanager
def bad_board():
    """Gives the warnings that are logged on it."""
    with faults.corrupt_copies(*permutations(range(4), 2)), logged_warnings() as warnings:
        yield warnings


def split_by(way, model):
    """A copy. All ways but the first move its weights from one GPU to another."""
    if way == "from_pretrained":
        return placed(model, "split")
    on_gpu, device_map = placed(model, "cuda:2"), placement_map(model, "split")
    return on_gpu.set_device_map(device_map) if way == "set_device_map" else dispatch_model(on_gpu, device_map)


def labelled(model):
    inputs = on(0, tiny_inputs(model))
    return inputs | {"labels": inputs["input_ids"]}


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("way", ["from_pretrained", "set_device_map", "dispatch_model"])
def test_a_split_model_gives_the_tokens_logits_and_gradients_of_one_gpu(way):
    model = tiny_model("llama")
    inputs = on(0, tiny_inputs(model, 2))
    expected = one_device_result(model, inputs, 0, **OPTIONS, **ALL_OUTPUTS)
    expected_gradients = loss_and_gradients(placed(model, 0), labelled(model))
    with bad_board() as warnings:
        split = split_by(way, model)
        assert_same_output(generate(split, inputs, **OPTIONS, **ALL_OUTPUTS), expected)
        torch.testing.assert_close(loss_and_gradients(split, labelled(model)), expected_gradients)
    (warning,) = warnings
    assert "cuda:0 and cuda:1" in warning and "IOMMU" in warning


def test_without_the_way_through_the_host_it_does_not():
    model = tiny_model("llama")
    inputs = on(0, tiny_inputs(model))
    expected_loss, _ = loss_and_gradients(placed(model, 0), labelled(model))
    with bad_board(), mock.patch.object(host_route, "add"):
        split = placed(model, "split")
        assert generate(split, inputs, **OPTIONS).tolist() != one_device_result(model, inputs, 0, **OPTIONS).tolist()
        assert loss_and_gradients(split, labelled(model))[0] != expected_loss


@pytest.mark.parametrize("architecture", ["mixtral", "llava", "t5"])
def test_beams_under_a_map_that_cuts_blocks(architecture):
    model = tiny_model(architecture)
    inputs = on(0, tiny_inputs(model))
    expected = one_device_result(model, inputs, 0, num_beams=2, **OPTIONS)
    with bad_board():
        assert_same_tokens(generate(placed(model, "cut"), inputs, num_beams=2, **OPTIONS), expected)


def test_gradients_with_checkpoints():
    model = tiny_model("llama")
    expected = loss_and_gradients(placed(model, 0), labelled(model))
    with bad_board():
        cut = placed(model, "cut").train()
        cut.gradient_checkpointing_enable()
        torch.testing.assert_close(loss_and_gradients(cut, labelled(model)), expected)


@pytest.mark.parametrize("start", ["split", "cuda:0"])
def test_to_takes_the_weights_to_a_third_gpu(start):
    model = tiny_model("llama")
    with bad_board():
        assert_same_weights(placed(model, start).to("cuda:3"), model)


@pytest.mark.parametrize("use_cuda_graph", [False, True])
@pytest.mark.parametrize(("draft_gpu", "inputs_gpu"), [(1, 0), (None, 1)])
def test_a_draft_or_inputs_on_another_gpu(draft_gpu, inputs_gpu, use_cuda_graph):
    model = tiny_model("llama")
    inputs = on(inputs_gpu, tiny_inputs(model))
    options = {"max_new_tokens": 16, "eos_token_id": None, "return_dict_in_generate": True}
    expected = one_device_result(model, inputs, inputs_gpu, **options)
    if draft_gpu is not None:
        options["assistant_model"] = blurred(model, 0.01).to(draft_gpu)
    with bad_board() as warnings:
        output = generate(placed(model, 0), inputs, use_cuda_graph=use_cuda_graph, **options)
    assert_same_tokens(output.sequences, expected.sequences)
    assert draft_gpu is None or output.draft_stats.accepted > 4
    assert len(warnings) == 1


def test_replay_steps_aside_only_for_the_pair_that_failed():
    model = tiny_model("llama")
    inputs, options = on(0, tiny_inputs(model)), {"max_new_tokens": 10, "eos_token_id": None}
    expected = one_device_result(model, inputs, 0, **options)
    with faults.corrupt_copies((1, 0)), logged_warnings() as warnings:
        bad, good = (counted(placed(model, {"": 0, "model.layers.1": gpu})) for gpu in (1, 2))
        for split in (bad, good):
            assert_same_tokens(generate(split, inputs, use_cuda_graph=True, **options), expected)
    assert bad.passes() == 10 > good.passes()
    assert "`use_cuda_graph` is ignored" in warnings[1] and "through the host" in warnings[1]


def test_continuous_batching():
    expected = plain_tokens("llama")
    with bad_board():
        assert batched(placed(tiny_model("llama"), "split")) == expected


def written_by_index(values):
    there = torch.zeros(2, device=1)
    there[:] = values
    return there


WAYS_TO_COPY = {
    "to": lambda values: values.to(GPUS[1], torch.float64, non_blocking=True),
    "to by keyword": lambda values: values.to(device="cuda:1"),
    "to a tensor": lambda values: values.to(torch.empty(0, device=1)),
    "cuda": lambda values: values.cuda(1),
    "the current GPU": lambda values: torch.cuda.device(1)(values.cuda)(),
    "type_as": lambda values: values.type_as(torch.empty(0, device=1)),
    "as_tensor": lambda values: torch.as_tensor(values, device=1),
    "copy_": lambda values: torch.zeros(2, device=1).copy_(values),
    "an index": written_by_index,
}


@pytest.mark.parametrize("way", WAYS_TO_COPY)
def test_each_way_to_copy_goes_through_the_host_and_so_does_its_gradient(way):
    values = torch.tensor([1.0, 2.0], device=0).requires_grad_()
    with bad_board():
        assert WAYS_TO_COPY[way](values).tolist() == [0, 0]
        check_pairs(GPUS[:2])
        there = WAYS_TO_COPY[way](values)
        there.sum().backward()
    assert (there.device, there.tolist(), values.grad.tolist()) == (GPUS[1], [1, 2], [1, 1])


def test_other_copies_stay_as_they_were():
    values = torch.ones(2, device=0)
    with faults.corrupt_copies((0, 1)):
        check_pairs(GPUS)
    with simulated_gpus.count_traffic() as traffic:
        assert values.to(0) is values and values.to(torch.float64).device == GPUS[0]
        values.to(2)
    assert (traffic.copies, traffic.syncs) == (1, 0)
    with torch.device("meta"):
        assert torch.as_tensor([1]).is_meta


def test_a_fault_of_large_copies_in_one_direction_is_found():
    with faults.corrupt_copies((2, 1), from_bytes=max(SIZES)):
        check_pairs(GPUS)
    assert host_route.pairs == {(1, 2)}


def test_a_sound_pair_is_checked_once_and_nothing_changes():
    def states():
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, GPUS)]

    before, to = states(), torch.Tensor.to
    with simulated_gpus.count_traffic() as first:
        check_pairs(GPUS[:2])
    with simulated_gpus.count_traffic() as second:
        check_pairs(GPUS[:2])
    assert first.copies > second.copies == 0
    assert torch.Tensor.to is to
    torch.testing.assert_close(states(), before)


def test_a_model_on_one_gpu_is_never_checked():
    model = tiny_model("llama")
    with mock.patch("transformers.placement.direct_copies.arrives_intact") as trial:
        offloaded = placed(model, "offloaded")
        generate(offloaded, tiny_inputs(model), assistant_model=copy.deepcopy(model).to(0), **OPTIONS)
        offloaded.cuda(0).half()
    trial.assert_not_called()


def test_a_full_gpu_or_a_capture_puts_the_check_off():
    values, graph = torch.ones(1, device=0), torch.cuda.CUDAGraph()
    with faults.corrupt_copies((0, 1), from_bytes=max(SIZES)):
        with simulated_gpus.free_memory({1: 1024}):
            check_pairs(GPUS[:2])
        with torch.cuda.graph(graph):
            values += 1
            check_pairs(GPUS[:2])
        assert not host_route.pairs
        check_pairs(GPUS[:2])
    assert host_route.pairs == {(0, 1)}


@pytest.mark.parametrize("placement", ["split", "offloaded"])
def test_a_bare_call_with_inputs_on_a_gpu_outside_the_map(placement):
    model = tiny_model("llama")
    with bad_board():
        logits = placed(model, placement)(**on(3, tiny_inputs(model))).logits
    torch.testing.assert_close(logits.cpu(), model(**tiny_inputs(model)).logits)


def test_a_split_model_that_this_process_did_not_dispatch():
    model = tiny_model("llama")
    split = copy.deepcopy(placed(model, "split"))
    with as_a_new_process(), bad_board():
        logits = split(**tiny_inputs(model)).logits
    torch.testing.assert_close(logits, model(**tiny_inputs(model)).logits)
