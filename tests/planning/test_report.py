"""`explain_placement`."""

import json
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

import simulated_gpus
from transformers import BitsAndBytesConfig, explain_placement
from transformers.generation import call_records
from transformers.generation.decoding.graphs import obstacles
from transformers.generation.decoding.graphs.recording import Recording

from ..cli.checkpoints import json_file
from ..generation.test_replay import spy
from ..placement_utils import blurred, on, placed, scratch_folder, tiny_inputs, tiny_model
from .planned_utils import NEW_TOKENS, load, prompt, reference, simulated, tokens_of


pytestmark = simulated
EXPERTS_IN_RAM = {"": 0, "*.experts": "cpu"}


def last_call(model):
    return explain_placement(model).to_dict()["last_call"]


def size_of(*modules, dimensions=(1, 2, 3)):
    return sum(weight.nbytes for module in modules for weight in module.parameters() if weight.ndim in dimensions)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_what_is_where(is_pinned):
    device_map = {
        "": 0,
        "model.layers.1": 1,
        "model.layers.2": "cpu",
        "model.layers.3": "cpu",
        "model.layers.4": "disk",
    }
    model = load("dense", device_map, offload_pinned=is_pinned, offload_folder=scratch_folder())
    report = explain_placement(model)
    rows = {row["device"]: row for row in json.loads(json.dumps(report.to_dict()))["devices"]}

    layers = reference("dense").model.layers
    ram = "pinned" if is_pinned else "cpu"
    assert list(rows) == [0, 1, ram, "disk"]
    assert rows[1]["weights"] == size_of(layers[1]) and rows["disk"]["weights"] == size_of(layers[4])
    assert rows[ram]["weights"] == size_of(*layers[2:4], dimensions=(2,) if is_pinned else (1, 2))
    assert sum(row["weights"] for row in rows.values()) == reference("dense").get_memory_footprint()
    assert rows[ram]["modules"] == ["model.layers.2", "model.layers.3"]
    assert "GPU 1  [" in str(report) and "model.layers.2-3" in str(report) and "No call" in str(report)


@pytest.mark.parametrize(
    ("kind", "device_map", "options", "tolerance"),
    [
        ("dense", {"": 0, "model.layers.[2-5]": "cpu", "model.embed_tokens": "cpu"}, {}, 0.001),
        (
            "dense",
            {"": 0, "model.layers.[2-5]": "cpu"},
            {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)},
            0.001,
        ),
        ("dense", {"": 0, "model.layers.[2-5]": "cpu"}, {"offload_pinned": True}, 0.001),
        ("mixture", EXPERTS_IN_RAM, {}, 0.001),
        ("mixture", EXPERTS_IN_RAM, {"expert_cache": "12MiB"}, 0.001),
        ("mixture", EXPERTS_IN_RAM, {"offload_pinned": True}, 0.15),  # modelled, with random routing
    ],
)
def test_the_bytes_are_those_that_cross(kind, device_map, options, tolerance):
    model = load(kind, device_map, **options)
    inputs = on("cuda:0", prompt())
    for _ in range(2):
        with simulated_gpus.count_traffic() as traffic:
            model.generate(**inputs, **NEW_TOKENS)
        assert last_call(model)["bytes_fetched"] == pytest.approx(traffic.bytes, rel=tolerance)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_hits_and_misses_add_up_to_the_routing(is_replayed):
    routed = []
    plain = load("mixture", "cpu")
    for layer in plain.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: routed.append(len(inputs[1].unique())))
    tokens_of(plain)

    model = load("mixture", EXPERTS_IN_RAM, expert_cache="12MiB")
    with simulated_gpus.count_traffic() as traffic:
        tokens_of(model, use_cuda_graph=is_replayed)
    model(**prompt())  # which is no part of the call
    call = last_call(model)
    expert_size = size_of(plain.model.layers[0].mlp.experts) // plain.config.num_local_experts
    assert call["expert_cache_hits"] + call["expert_cache_misses"] == sum(routed)
    assert call["expert_cache_misses"] == traffic.bytes // expert_size
    assert bool(call["steps_replayed"]) == is_replayed


def test_steps_and_tokens():
    model = placed(tiny_model("llama"), "cuda:0")
    draft = placed(blurred(model, 0.05), "cuda:1")
    options = {"max_new_tokens": 40, "eos_token_id": None, "use_cuda_graph": True, "return_dict_in_generate": True}
    with spy(Recording, "play") as play:
        stats = model.generate(
            **tiny_inputs(model), assistant_model=draft, num_assistant_tokens=3, **options
        ).draft_stats
    call = last_call(model)
    assert (call["steps"], call["tokens_drafted"], call["tokens_accepted"]) == (
        stats.rounds,
        stats.drafted,
        stats.accepted,
    )
    assert 0 < call["steps_replayed"] < call["draft_steps_replayed"]
    assert call["steps_replayed"] + call["draft_steps_replayed"] == play.call_count
    assert f"{stats.accepted} of {stats.drafted} (" in str(explain_placement(model))


def test_collecting_adds_no_wait_and_asking_empties_no_cache():
    def traffic_of_a_second_call(between):
        model = load("mixture", EXPERTS_IN_RAM, expert_cache="24MiB")
        inputs = on("cuda:0", prompt())
        model.generate(**inputs, **NEW_TOKENS, use_cuda_graph=True)
        between(model)
        with simulated_gpus.count_traffic() as traffic:
            model.generate(**inputs, **NEW_TOKENS, use_cuda_graph=True)
        return traffic.syncs, traffic.bytes

    with mock.patch.object(call_records, "recording", mock.MagicMock()):
        unrecorded = traffic_of_a_second_call(between=lambda _: None)
    assert traffic_of_a_second_call(between=explain_placement) == unrecorded


def test_the_cures_work():
    model = load("mixture", EXPERTS_IN_RAM)
    verdicts = explain_placement(model).to_dict()["fast_paths"]
    assert not any(verdict["on"] for verdict in verdicts.values())
    assert all(verdict["reason"] and verdict["cure"] for verdict in verdicts.values())
    assert "`expert_cache`" in verdicts["cache of experts"]["cure"]

    model.set_device_map(EXPERTS_IN_RAM, expert_cache="12MiB")
    assert "`use_cuda_graph=True`" in explain_placement(model).to_dict()["fast_paths"]["replay"]["cure"]
    tokens_of(model, use_cuda_graph=True)
    verdicts = explain_placement(model).to_dict()["fast_paths"]
    assert [name for name, verdict in verdicts.items() if not verdict["on"]] == ["draft"]


@pytest.mark.parametrize(("options", "word"), [({"num_beams": 2}, "beams"), ({}, "forward hooks")])
def test_why_the_last_call_was_not_replayed(options, word):
    model = load("dense")
    model.lm_head.register_forward_hook(lambda *_: None)
    with mock.patch.object(obstacles.logger, "warning_once") as warning:
        tokens_of(model, **options)
        assert not warning.called  # the plan asked, and not the user
        verdict = explain_placement(model).to_dict()["fast_paths"]["replay"]
        tokens_of(model, use_cuda_graph=True, **options)
    assert word in verdict["reason"]
    assert warning.call_args[0][0].endswith(f"{verdict['reason']}. {verdict['cure']}.")


def test_a_wrapped_model_and_what_is_no_model():
    wrapped = get_peft_model(load("dense"), LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    tokens_of(wrapped)
    assert last_call(wrapped)["steps"] == NEW_TOKENS["max_new_tokens"]
    for other in ("a name", torch.nn.Linear(1, 1)):
        with pytest.raises(TypeError, match="plan_placement"):
            explain_placement(other)


def test_experts_that_lie_apart_go_by_their_own_name():
    model = load("mixture", {"": 0, "model.layers.[12].mlp.experts": "cpu", "model.layers.3": "cpu"})
    on_gpu, in_ram = (row["modules"] for row in explain_placement(model).to_dict()["devices"])
    assert in_ram == ["model.layers.1.mlp.experts", "model.layers.2.mlp.experts", "model.layers.3"]
    assert [name for name in on_gpu if "layers" in name] == ["model.layers.0", "model.layers.1", "model.layers.2"]


def test_a_file_of_an_earlier_release_is_not_said_to_lack_room_for_a_cache():
    model = load("mixture", json_file({"device_map": EXPERTS_IN_RAM}))
    assert (
        explain_placement(model).to_dict()["fast_paths"]["cache of experts"]["reason"] == "the plan's file names none"
    )
