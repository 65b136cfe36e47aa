"""Whatever changes the weights, no stale slot is read. The same steps on one GPU give the right values."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize, prune

from transformers import LogitsProcessorList
from transformers.generation.decoding.graphs.recording import Recording
from transformers.placement import moves
from transformers.placement.expert_cache import slots
from transformers.placement.expert_cache.attachment import caches_in

from ..matrices import matrix
from ..placement_utils import reloaded, tiny_model
from .utils import (
    EXPERTS,
    IDS,
    IN_RAM,
    LAYERS,
    OPTIONS,
    ROUTES,
    assert_same_logits,
    cached,
    counts_traffic,
    expert_size,
    experts_in,
    fetched,
    logged_warnings,
    logits,
    mixture,
    needs_gpus,
)


pytestmark = needs_gpus


def weight_of(model):
    return experts_in(model)[-1].down_proj


def train(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3, **options)
    model(IDS.to(0), labels=IDS.to(0)).loss.backward()
    logits(model, IDS[:, :1])  # the slots fill between the two
    optimizer.step()


def merge_an_adapter(model):
    from peft import LoraConfig, get_peft_model

    targets = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    adapted = get_peft_model(model, LoraConfig(**targets))
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) / 4)
    unmerged = logits(adapted, IDS[:, :1])
    adapted.merge_and_unload()
    torch.testing.assert_close(logits(model, IDS[:, :1]), unmerged, rtol=1e-3, atol=1e-3)


def assign_data(model):
    weight_of(model).data = -weight_of(model).data


CHANGES = {
    "in place": lambda model: weight_of(model).mul_(-1),
    "through .data": lambda model: weight_of(model).data.mul_(-1),
    "through a view": lambda model: weight_of(model)[:, 1::2].zero_(),
    "out=": lambda model: torch.neg(weight_of(model).clone(), out=weight_of(model)),
    "foreach": lambda model: torch._foreach_neg_([weight_of(model)]),
    "nn.init": lambda model: torch.nn.init.constant_(weight_of(model), 0.1),
    "new .data": assign_data,
    "new parameter": lambda model: setattr(experts_in(model)[-1], "down_proj", torch.nn.Parameter(-weight_of(model))),
    "state_dict": lambda model: model.state_dict()["model.layers.1.mlp.experts.down_proj"].neg_(),
    "load": lambda model: model.load_state_dict(mixture(seed=1).state_dict()),
    "load and assign": lambda model: model.load_state_dict(mixture(seed=1).to(0).state_dict(), assign=True),
    "cast": lambda model: model.half().float(),
    "wider cast": lambda model: model.double().set_experts_implementation("batched_mm"),
    "training": torch.enable_grad()(train),
    "fused training": torch.enable_grad()(lambda model: train(model, fused=True)),
    "merge": merge_an_adapter,
}


@pytest.mark.parametrize("change,route", matrix(CHANGES, ["kernel", "no locked RAM", "disk"]))
def test_changed_between_calls(change, route):
    model, reference = cached(mixture(), 6, route), mixture().to(0)
    model.generate(IDS, **OPTIONS, use_cuda_graph=True)
    before = logits(model, IDS[:, :1])
    with torch.no_grad():
        CHANGES[change](model)
        CHANGES[change](reference)
    assert change == "wider cast" or not torch.equal(logits(reference, IDS[:, :1]), before)
    torch.testing.assert_close(logits(model, IDS[:, :1]), logits(reference, IDS[:, :1]), rtol=1e-3, atol=1e-3)
    expected = reference.generate(IDS.to(0), **OPTIONS)
    assert model.generate(IDS, **OPTIONS, use_cuda_graph=True).tolist() == expected.tolist()


@counts_traffic
@pytest.mark.parametrize("route", ROUTES)
def test_a_view_that_was_taken_earlier(route):
    model, reference = cached(mixture(), 16, route), mixture().to(0)
    view = weight_of(model).data
    for _ in range(2):
        assert model.generate(IDS, **OPTIONS).tolist() == reference.generate(IDS.to(0), **OPTIONS).tolist()
        assert_same_logits(model, reference)
        view.neg_()
        weight_of(reference).data.neg_()
    assert fetched(model, lambda: model.generate(IDS, **OPTIONS)) <= 16 * LAYERS

    with logged_warnings() as warnings:
        logits(model)
    assert "state_dict()" in warnings[0]
    view.neg_()
    weight_of(reference).data.neg_()
    del view
    assert_same_logits(model, reference)
    assert fetched(model, lambda: logits(model, IDS[:, :1])) == 0


def edit_after_a_refused_move(model):
    with pytest.raises(ValueError, match="too small"):
        model.set_device_map(IN_RAM, expert_cache=100)
    weight_of(model).data.mul_(-3)


@pytest.mark.parametrize("use_cuda_graph", [False, True])
@pytest.mark.parametrize("change", [CHANGES["through .data"], assign_data, edit_after_a_refused_move])
def test_changed_in_the_middle_of_a_call(change, use_cuda_graph):
    def answer(model, use_cuda_graph=False):
        def editing(ids, scores):
            if ids.shape[1] == IDS.shape[1] + 6:
                change(model)
            return scores

        options = {"logits_processor": LogitsProcessorList([editing]), "use_cuda_graph": use_cuda_graph}
        return model.generate(IDS.to(0), **OPTIONS, **options).tolist()

    expected = answer(mixture().to(0))
    assert answer(cached(mixture(), 16), use_cuda_graph) == expected != mixture().generate(IDS, **OPTIONS).tolist()


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_separate_experts_that_change(place):
    plain = tiny_model("nllb_moe", decoder_sparse_step=1)
    device_map = {"": 0, "model.decoder.layers.*.ffn.experts": place}
    model, reference = reloaded(plain, device_map=device_map, expert_cache="1MB"), plain.to(0)
    answers = []
    for _ in range(2):
        answers.append(reference.generate(IDS.to(0), **OPTIONS).tolist())
        assert model.generate(IDS, **OPTIONS).tolist() == answers[-1]
        for each in (model, reference):
            for expert in experts_in(each)[-1].values():
                if hasattr(expert, "fc2"):
                    expert.fc2.weight.data.mul_(-2)
    assert answers[0] != answers[1]
    assert copy.deepcopy(model).generate(IDS, **OPTIONS).tolist() == model.generate(IDS, **OPTIONS).tolist()
    model.to("cpu")
    assert not any(module._forward_pre_hooks or "forward" in vars(module) for module in model.modules())


def test_an_interrupt_before_the_copy():
    model = cached(mixture())
    with mock.patch.object(slots, "copy_rows", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        logits(model, IDS[:, :1])
    assert_same_logits(model, mixture().to(0))


def test_an_error_before_the_copy_that_replay_survives():
    model, reference = cached(mixture(), 2), mixture().to(0)
    run_for_real = Recording.run_for_real

    def failing(*args):
        with mock.patch.object(slots, "copy_rows", side_effect=torch.OutOfMemoryError):
            return run_for_real(*args)

    options = OPTIONS | {"output_logits": True, "return_dict_in_generate": True}
    with mock.patch.object(Recording, "run_for_real", autospec=True, side_effect=failing) as check:
        actual = model.generate(IDS.to(0), **options, use_cuda_graph=True)
    assert check.called
    torch.testing.assert_close(actual.logits, reference.generate(IDS.to(0), **options).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("route", ["kernel", "disk"])
def test_gradients_pass_through_frozen_experts(route):
    from peft import LoraConfig, get_peft_model

    def gradients(model):
        torch.manual_seed(0)
        adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        loss = adapted(IDS[:, :2].to(0), labels=IDS[:, :2].to(0)).loss
        answer = adapted.generate(IDS.to(0), **OPTIONS, use_cuda_graph=True)  # which refills the slots
        loss.backward()
        return answer, [weight.grad for weight in adapted.parameters() if weight.requires_grad]

    torch.testing.assert_close(
        gradients(cached(mixture(), 4, route)), gradients(mixture().to(0)), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("route", ["kernel", "no locked RAM"])
def test_saves_and_copies_read_no_slot(route):
    model, reference = cached(mixture(), 6, route), mixture().to(0)
    logits(model)
    for cache in caches_in(model).values():
        for rows in cache._slots.rows.values():
            rows.fill_(torch.nan)
    twin = copy.deepcopy(model)
    assert len(caches_in(twin)) == LAYERS
    assert_same_logits(twin, reference)
    assert_same_logits(reloaded(model, device_map=0), reference)
    state = pickle.loads(pickle.dumps(dict(model.named_parameters())))
    torch.testing.assert_close(state, dict(reference.named_parameters()), check_device=False)


@pytest.mark.parametrize("route", ["kernel", "no locked RAM"])
def test_moves(route):
    model, reference = cached(mixture(), 6, route), mixture().to(0)
    size = 4 * LAYERS * expert_size(model)
    logits(model)
    with pytest.raises(ValueError, match="too small"):
        model.set_device_map(IN_RAM, expert_cache=100)
    assert len(caches_in(model)) == LAYERS
    assert_same_logits(model, reference)

    model.set_device_map(IN_RAM | {"": 1}, expert_cache=size)
    assert {cache.turns.gpu.index for cache in caches_in(model).values()} == {1}
    assert_same_logits(model, reference)
    model.set_device_map(IN_RAM)
    assert not caches_in(model) and type(weight_of(model)) is torch.nn.Parameter
    assert_same_logits(model, reference)


def prune_weights(block):
    prune.l1_unstructured(block.experts, "down_proj", amount=0.3)


def parametrize_weights(block):
    for name in ("gate_up_proj", "down_proj"):
        parametrize.register_parametrization(block.experts, name, torch.nn.Tanh())


def keep_experts(numbers, block):
    for module, name in [(block.experts, "gate_up_proj"), (block.experts, "down_proj"), (block.gate, "weight")]:
        rows = torch.stack([getattr(module, name).detach()[number] for number in numbers])
        scales = torch.linspace(0.5, 1.5, len(rows), device=rows.device).view(-1, *[1] * (rows.ndim - 1))
        setattr(module, name, torch.nn.Parameter(rows * scales))
    block.experts.num_experts = block.gate.num_experts = len(numbers)


SURGERIES = {
    "pruned": prune_weights,
    "parametrized": parametrize_weights,
    "a counter": lambda block: block.experts.register_buffer("calls", torch.zeros((), device=0)),
    "fewer experts": partial(keep_experts, range(EXPERTS // 2)),
    "more experts": partial(keep_experts, [*range(EXPERTS)] * 2),
}


@pytest.mark.parametrize("surgery", SURGERIES)
def test_experts_that_change_their_layout(surgery):
    model, reference = cached(mixture()), mixture().to(0)
    logits(model)
    for each in (model, reference):
        SURGERIES[surgery](each.model.layers[0].mlp)
    with logged_warnings() as warnings:
        assert_same_logits(model, reference)
    assert any("not cached" in text for text in warnings) == ("experts" not in surgery)
    expected = reference.generate(IDS.to(0), **OPTIONS)
    assert model.generate(IDS, **OPTIONS, use_cuda_graph=True).tolist() == expected.tolist()


def test_accelerate_takes_experts_to_another_gpu():
    from accelerate import dispatch_model

    model, reference = cached(mixture()), mixture().to(0)
    logits(model)
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    dispatch_model(model, first | dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1))
    assert list(caches_in(model)) == experts_in(model)[:1]
    with logged_warnings() as warnings:
        answer = model.generate(IDS.to(0), **OPTIONS, use_cuda_graph=True)
    assert answer.tolist() == reference.generate(IDS.to(0), **OPTIONS).tolist()
    assert not warnings and type(weight_of(model)) is torch.nn.Parameter


@pytest.mark.parametrize("size", [0, "1MB"])
def test_an_interrupted_move_leaves_separate_experts_their_own_hooks(size):
    device_map = {"": 0, "model.decoder.layers.*.ffn.experts": "cpu"}
    model = reloaded(tiny_model("nllb_moe", decoder_sparse_step=1), device_map=device_map, expert_cache=size)
    before = [dict(module._forward_pre_hooks) for module in model.modules()]
    with mock.patch.object(moves, "record_map", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model.set_device_map(device_map, expert_cache="2MB")
    assert [dict(module._forward_pre_hooks) for module in model.modules()] == before


@pytest.mark.parametrize("route", ["kernel", "no locked RAM"])
def test_a_view_that_torch_does_not_report(route):
    model, reference = cached(mixture(), 16, route), mixture().to(0)
    logits(model)
    view = weight_of(model).as_subclass(torch.Tensor)
    view.data.neg_()
    weight_of(reference).data.neg_()
    assert_same_logits(model, reference)
