"""A loaded model goes from any placement to any other, and is then as if it had been loaded there."""

import contextlib
import copy
import functools
import gc
import io
import itertools
import os
import random
import weakref
from unittest import mock

import accelerate
import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

import simulated_gpus
import transformers
from simulated_gpus import memory
from transformers import BitsAndBytesConfig, set_seed
from transformers.placement.offload import disk
from transformers.placement.offload.disk import is_on_disk
from transformers.placement.offload.pinned import is_pinned

from ..interrupts import interrupt_at
from ..placement_utils import (
    auto_memory,
    loss_and_gradients,
    on,
    placed,
    placement_map,
    reloaded,
    scratch_folder,
    tiny_inputs,
    tiny_model,
)
from ..planning.test_scaling import calls_in
from .test_offload import assert_same_logits


pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
    pytest.mark.filterwarnings("ignore"),
]
needs_exact_memory = pytest.mark.skipif(not simulated_gpus.is_installed(), reason="a real allocator rounds and caches")
PLACEMENTS = ["cpu", "cuda:1", "split", "cut", "offloaded", "disk", "pinned", "auto"]


def arguments(model, placement):
    if placement == "auto":
        return {"device_map": "auto", "max_memory": auto_memory(model, 2)}
    device_map = placement_map(model, placement.replace("pinned", "offloaded"))
    return {"device_map": device_map, "offload_pinned": placement == "pinned"}


def loaded(model, placement):
    return reloaded(model, **arguments(model, placement))


def layout(model):
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    places = {name: (tensor.device, is_pinned(tensor), tensor.requires_grad) for name, tensor in tensors}
    return places, getattr(model, "hf_device_map", None), len(list(model.parameters()))


@functools.cache
def loaded_layout(placement, is_tied):
    return layout(loaded(tiny_model("llama", tie_word_embeddings=is_tied), placement))


def attributes(model):
    return {name: vars(module).keys() - {"_is_hf_initialized"} for name, module in model.named_modules()}


def assert_plain(model, reference):
    assert attributes(model) == attributes(reloaded(reference))
    torch.save(model, file := io.BytesIO())
    assert b"transformers.placement" not in file.getvalue() and b"accelerate" not in file.getvalue()


@pytest.mark.parametrize("start", PLACEMENTS)
def test_from_any_placement_to_any_other(start):
    is_tied = PLACEMENTS.index(start) % 2 == 0
    reference = tiny_model("llama", tie_word_embeddings=is_tied)
    model = loaded(reference, start)
    for end in PLACEMENTS:
        model.set_device_map(**arguments(reference, start))
        assert model.set_device_map(**arguments(reference, end)) is model
        assert layout(model) == loaded_layout(end, is_tied), end
        assert_same_logits(model, reference)


@pytest.mark.parametrize("architecture", ["mixtral", "gpt2", "t5", "llava", "hybrid"])
def test_a_tour(architecture):
    reference = tiny_model(architecture)
    model = copy.deepcopy(reference)
    for placement in ["disk", "cut", "offloaded", "pinned", "split", "disk"]:
        model.set_device_map(**arguments(reference, placement))
        assert layout(model) == layout(loaded(reference, placement)), placement
        assert_same_logits(model, reference)
    assert_same_logits(reloaded(model, device_map=0), reference)


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_adapter_and_its_optimizer_go_along(wrapped):
    def trained(placements):
        set_seed(0)
        base = loaded(tiny_model("llama"), placements[0])
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
        model = peft.get_peft_model(base, config) if wrapped else (base.add_adapter(config), base)[1]
        optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
        ids, losses = tiny_inputs(base, 2)["input_ids"], []
        for placement in placements[1:]:
            model.set_device_map(**arguments(tiny_model("llama"), placement))
            losses.append(loss_and_gradients(model, {"input_ids": ids, "labels": ids})[0])
            optimizer.step()
        return losses

    expected = trained(["cpu"] * 6)
    assert expected[-1] < expected[0]
    torch.testing.assert_close(trained(["cpu", "split", "offloaded", "disk", "pinned", "cuda:1"]), expected)


@pytest.mark.parametrize("way", ["offloaded", "disk", "pinned"])
def test_parameters_come_back_as_the_same_objects(way):
    model = loaded(tiny_model("llama", tie_word_embeddings=True), "split")
    before = list(model.parameters())
    model.set_device_map(**arguments(model, way)).set_device_map(1)
    assert list(map(id, model.parameters())) == list(map(id, before))


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized(bits):
    reference = tiny_model("llama", hidden_size=64, intermediate_size=64)
    model = reloaded(reference, device_map=0, quantization_config=BitsAndBytesConfig(**{f"load_in_{bits}bit": True}))
    inputs = tiny_inputs(reference)
    expected = model(**inputs).logits
    for placement in ["offloaded", "split", "pinned", "cuda:1"]:
        torch.testing.assert_close(model.set_device_map(**arguments(reference, placement))(**inputs).logits, expected)


@pytest.mark.parametrize("offload", [accelerate.cpu_offload, accelerate.disk_offload])
def test_from_accelerates_own_offloading(offload):
    reference = tiny_model("llama")
    folder = [scratch_folder()] if offload is accelerate.disk_offload else []
    model = offload(copy.deepcopy(reference), *folder, torch.device(0), offload_buffers=True)
    assert_same_logits(model.set_device_map(**arguments(reference, "disk")), reference)


def swapped(device_map, first, second):
    return {name: {first: second, second: first}[place] for name, place in device_map.items()}


@needs_exact_memory
@pytest.mark.parametrize("other", [1, "cpu", "disk"])
def test_it_frees_before_it_fills(other):
    reference = tiny_model("llama", num_hidden_layers=8, tie_word_embeddings=True)
    start = {name: other if place else 0 for name, place in placement_map(reference, "split").items()}
    gc.collect()
    model = reloaded(reference, device_map=start)
    before = [torch.cuda.memory_allocated(gpu) for gpu in (0, 1)]
    [torch.cuda.reset_peak_memory_stats(gpu) for gpu in (0, 1)]
    model.set_device_map(swapped(start, 0, other))
    largest = max(weight.nbytes for weight in reference.parameters())
    for gpu in (0, 1):
        assert torch.cuda.max_memory_allocated(gpu) <= max(before[gpu], torch.cuda.memory_allocated(gpu)) + largest


@needs_exact_memory
def test_auto_counts_the_models_own_memory_as_free():
    reference = tiny_model("llama", num_hidden_layers=8)
    size = sum(weight.nbytes for weight in reference.parameters())
    with memory.free_memory({0: 2 * size, 1: 0, 2: 0, 3: 0}):
        model = reloaded(reference, device_map=0).set_device_map("auto")
    assert layout(model) == layout(reloaded(reference, device_map=0))


@needs_exact_memory
@pytest.mark.parametrize("start", ["cpu", "split", "offloaded", "disk", "pinned"])
def test_running_out_of_memory_leaves_it_where_it_was(start):
    reference = tiny_model("llama", tie_word_embeddings=True)
    model = loaded(reference, start)
    before = layout(model)
    with memory.free_memory({3: sum(weight.nbytes for weight in reference.parameters()) * 2 // 3}):
        with pytest.raises(torch.OutOfMemoryError, match=r"cuda:3 ran out .* `model\..*where it was: .* MiB on c"):
            model.set_device_map(3) if start != "offloaded" else model.to(3)
    assert layout(model) == before
    assert_same_logits(model, reference)


def test_a_full_disk_leaves_it_where_it_was():
    reference = tiny_model("llama")
    model, real = loaded(reference, "split"), disk.save_file
    calls = itertools.count()

    def save_file(*args):
        if next(calls) == 5:
            raise OSError("No space left on device")
        real(*args)

    with (
        mock.patch.object(disk, "save_file", save_file),
        pytest.raises(OSError, match="space"),
    ):
        model.set_device_map(**arguments(reference, "disk"))
    assert layout(model) == layout(loaded(reference, "split"))
    assert_same_logits(model, reference)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"device_map": {"model": 0}}, "no place to 'lm_head'"),
        ({"device_map": {"": 0, "lm_head": 99}}, "99"),
        ({"device_map": "autp"}, "autp"),
        ({"device_map": [0, 1]}, "must be a device"),
        ({"device_map": 0, "offload_pinned": "yes"}, "offload_pinned"),
    ],
)
def test_a_bad_map_is_refused_before_anything_moves(bad, message):
    model = placed(tiny_model("llama"), "split")
    addresses = [weight.data_ptr() for weight in model.parameters()]
    with pytest.raises(ValueError, match=message):
        model.set_device_map(**bad)
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


@pytest.mark.parametrize("start", ["cut", "offloaded", "disk", "pinned"])
@pytest.mark.parametrize(
    ("gather", "device"),
    [
        (lambda model: model.cpu(), "cpu"),
        (lambda model: model.to("cuda:1") if model.device.index == 0 else model.cuda(1), "cuda:1"),
        (lambda model: model.cuda(0), "cuda:0"),
        (lambda model: torch.nn.Sequential(model).to("cpu"), "cpu"),
    ],
)
def test_gathering_leaves_a_plain_model(start, gather, device):
    reference = tiny_model("llama", tie_word_embeddings=True)
    model = loaded(reference, start)
    gather(model)
    assert layout(model) == layout(placed(reference, device))
    assert_plain(model, reference)
    assert_same_logits(model.to(0), reference)


@pytest.mark.parametrize("start", ["split", "offloaded", "disk", "pinned"])
def test_its_own_device_changes_nothing_and_a_cast_reaches_every_weight(start):
    reference = tiny_model("llama", tie_word_embeddings=True)
    model = loaded(reference, start)
    before = layout(model)
    assert layout(model.to(model.device)) == before
    for each in (model, reference):
        each.to(each.device, torch.bfloat16)
    assert layout(model) == before
    torch.testing.assert_close(reloaded(model, dtype="auto").state_dict(), reference.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.float().cpu().state_dict(), reference.float().state_dict(), rtol=0, atol=0)


def test_files_go_when_the_weights_leave_them():
    model, folder = tiny_model("llama"), scratch_folder()
    model.set_device_map(**arguments(model, "disk"), offload_folder=folder)
    assert os.listdir(folder)
    model.set_device_map(0)
    gc.collect()
    assert not os.listdir(folder)


def test_a_later_patch_of_the_class_is_called():
    model, kind = placed(tiny_model("llama"), "split"), transformers.LlamaModel
    with mock.patch.object(kind, "forward", autospec=True, side_effect=kind.forward) as spy:
        model(**tiny_inputs(model))
    assert spy.call_count == 1


@pytest.mark.parametrize("start", ["cut", "offloaded", "disk"])
def test_nothing_outlives_the_hooks(start):
    reference = tiny_model("llama", tie_word_embeddings=True)
    model = remove_hook_from_module(placed(reference, start), recurse=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.save(model, file := io.BytesIO())
    assert b"transformers.placement" not in file.getvalue()
    assert_same_logits(model.to(0), reference)


@pytest.mark.parametrize("start", ["cuda:1", "cut", "offloaded", "disk", "pinned"])
def test_deleting_it_frees_it(start):
    gc.collect()
    before = [torch.cuda.memory_allocated(gpu) for gpu in (0, 1)]
    model = loaded(tiny_model("llama"), start)
    model.generate(**on("cuda:0", tiny_inputs(model)), max_new_tokens=6, use_cuda_graph=True)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    if simulated_gpus.is_installed():  # a real GPU keeps cuBLAS's workspace
        assert [torch.cuda.memory_allocated(gpu) for gpu in (0, 1)] == before


def whole_state(model):
    """With the identity of the hooks left out, since a finished move has new ones."""
    on_disk = [is_on_disk(weight) for weight in model.parameters()]
    gradients = [(weight.grad.device, is_pinned(weight.grad)) for weight in model.parameters()]
    return layout(model), attributes(model), on_disk, gradients


@pytest.mark.parametrize(
    ("start", "end"), [("cuda:1", "disk"), ("disk", "pinned"), ("pinned", "split"), ("offloaded", "gathered")]
)
def test_an_interrupt_at_any_line_leaves_the_old_placement_or_the_new(start, end):
    reference = tiny_model("llama", num_hidden_layers=2, tie_word_embeddings=True)
    ids = tiny_inputs(reference)["input_ids"]
    model, folder, logits = loaded(reference, start), scratch_folder(), reference(ids).logits
    _, gradients = copy.deepcopy(loss_and_gradients(model, {"input_ids": ids, "labels": ids}))

    def move(placement):
        if placement == "gathered":
            return model.cuda(1)
        return model.set_device_map(**arguments(reference, placement), offload_folder=folder)

    old = whole_state(move(start))
    with interrupt_at(None) as count:
        move(end)
    new = whole_state(model)
    outcomes = set()
    for line in random.Random(0).sample(range(1, count.lines), 40):
        move(start)
        with contextlib.suppress(KeyboardInterrupt), interrupt_at(line):
            move(end)
        assert whole_state(model) in (old, new), line
        outcomes.add(whole_state(model) == old)
        torch.testing.assert_close(model(ids.to(model.device)).logits.cpu(), logits, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close({name: weight.grad.cpu() for name, weight in model.named_parameters()}, gradients)
    assert True in outcomes


class Twice(ModelHook):
    def post_forward(self, module, output):
        return output * 2


def patch_forward(module):
    module.forward = lambda states, inner=module.forward: inner(states) * 2


@pytest.mark.parametrize("start", ["cuda:1", "split", "offloaded"])
@pytest.mark.parametrize("change", [patch_forward, lambda module: add_hook_to_module(module, Twice(), append=True)])
def test_the_users_hooks_and_forwards_go_along(start, change):
    reference = tiny_model("llama")
    model = loaded(reference, start)
    for each in (model, reference):
        change(each.model.layers[1].mlp)
        change(each.model.layers[3].mlp.up_proj)
    for placement in ["disk", "cut", "pinned", "cuda:1", "offloaded"]:
        assert_same_logits(model.set_device_map(**arguments(reference, placement)), reference)
    ids = tiny_inputs(reference)["input_ids"]
    torch.testing.assert_close(model.cpu()(ids).logits, reference(ids).logits)


@pytest.mark.parametrize("work", ["offload", "cast", "gather"])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_the_work_is_linear_in_the_number_of_tensors(place, work):
    def calls(layers):
        model = tiny_model("llama", num_hidden_layers=layers)
        device_map = {"": 0} | {f"model.layers.{layer}": place for layer in range(1, layers)}
        offload = functools.partial(model.set_device_map, device_map, offload_folder=scratch_folder())
        if work == "offload":
            return calls_in(offload)
        return calls_in(offload().double if work == "cast" else offload().cpu)

    calls(2)  # the first use imports modules
    small, medium, large = map(calls, (4, 24, 44))
    assert large - medium < 1.02 * (medium - small)
