"""`device_map="planned"`, and plans as objects and files."""

import copy
import json
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

import simulated_gpus
from simulated_gpus import faults
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    GenerationConfig,
    explain_placement,
    logging,
    pipeline,
    plan_placement,
)
from transformers.cli.transformers import app
from transformers.placement import bus
from transformers.placement.offload.pinned import is_pinned
from transformers.planning import checked, checks, hints

from ..cli.checkpoints import json_file, saved
from ..cli.serving_utils import InProcess
from ..placement_utils import count_forwards, scratch_folder, tiny_model
from .planned_utils import (
    LIMIT,
    MIB,
    NEW_TOKENS,
    SMALL_GPU,
    checkpoint,
    draft_checkpoint,
    expected,
    load,
    prompt,
    reference,
    simulated,
    small_budget,
    small_machine,
    tokens_of,
    unchecked_machine,
)
from .test_chunks import passes_of


pytestmark = simulated


def paths_on(model):
    return {name for name, verdict in explain_placement(model).to_dict()["fast_paths"].items() if verdict["on"]}


def replayed_steps(model):
    return explain_placement(model).to_dict()["last_call"]["steps_replayed"]


def has_pinned_weights(model):
    return any(map(is_pinned, model.parameters()))


def by_name(kind):
    return load(kind)


def by_moving(kind):
    return load(kind, None).set_device_map(" Planned")


def by_plan(kind):
    return load(kind, plan_placement(checkpoint(kind), max_length=reference(kind).config.max_position_embeddings))


def by_file(kind):
    length = str(reference(kind).config.max_position_embeddings)
    text = CliRunner().invoke(app, ["placement", checkpoint(kind), "--max-length", length, "--json"]).stdout
    return load(kind, Path(json_file(text, "utf-16")))


def by_pipeline(kind):
    return pipeline("text-generation", checkpoint(kind), device_map="planned").model


def by_server(kind):
    return InProcess(checkpoint(kind), device="planned").model


@pytest.mark.parametrize(
    ("way", "kind"),
    [(way, "dense") for way in (by_name, by_moving, by_plan, by_file, by_pipeline, by_server)]
    + [(by_name, "mixture"), (by_file, "mixture")],
)
def test_one_setting_gives_one_devices_tokens_replayed_on_a_gpu_that_is_too_small(way, kind):
    with small_machine(kind):
        model = way(kind)
        with simulated_gpus.count_traffic() as traffic:
            assert tokens_of(model) == tokens_of(model) == expected(kind)
    assert has_pinned_weights(model)
    assert paths_on(model) == {"pinning", "replay"} | ({"cache of experts"} if kind == "mixture" else set())
    assert replayed_steps(model) == NEW_TOKENS["max_new_tokens"] - 2  # all but the prompt's, and one that is checked
    assert traffic.syncs < 2 * (2 * NEW_TOKENS["max_new_tokens"])


def test_a_quantized_mixture():
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    whole = load("mixture", 0, quantization_config=config)
    model = load("mixture", max_memory={0: "24MiB", "cpu": "1GiB"}, quantization_config=config)
    assert tokens_of(model) == tokens_of(whole)
    assert paths_on(model) == {"pinning", "cache of experts", "replay"}


def test_the_longest_call_fits():
    length = LIMIT - NEW_TOKENS["max_new_tokens"]
    with small_machine("dense"):
        model = load("dense")
        for _ in range(2):
            assert tokens_of(model, length) == expected("dense", length)
    assert replayed_steps(model)


@pytest.mark.parametrize(("limit", "planned"), [(100, 100), (10**5, 4096)])
def test_it_plans_for_4096_tokens_or_the_models_limit(limit, planned):
    folder = saved(tiny_model("llama", max_position_embeddings=limit))
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="planned")
    assert explain_placement(model).to_dict()["max_length"] == planned


def test_a_larger_call_that_runs_out_of_memory_says_how_to_plan_for_it():
    inputs = {name: value.repeat(8, 1) for name, value in prompt(64).items()}
    with small_machine("dense"):
        model = load("dense")
        with pytest.raises(torch.OutOfMemoryError, match=f"batch_size=1 and max_length={LIMIT}.*plan_placement"):
            model.generate(**{name: value.repeat(4, 3) for name, value in inputs.items()}, max_new_tokens=1)
        model.set_device_map(plan_placement(model, batch_size=8, max_length=70))
        assert model.generate(**inputs, max_new_tokens=2).tolist() == [expected("dense", 64)[0][:66]] * 8


def test_models_that_do_not_generate_or_have_an_encoder():
    headless = AutoModel.from_pretrained(checkpoint("dense"), device_map="planned", max_memory=small_budget("dense"))
    states = reference("dense").model(**prompt()).last_hidden_state
    torch.testing.assert_close(headless(**prompt()).last_hidden_state, states, rtol=1e-4, atol=1e-4)
    t5 = tiny_model("t5")
    assert tokens_of(type(t5).from_pretrained(saved(t5), device_map="planned")) == tokens_of(t5)


def test_the_disk_is_the_last_resort():
    model = load("dense", max_memory=small_budget("dense") | {"cpu": 2 * MIB}, offload_folder=scratch_folder())
    assert "disk" in model.hf_device_map.values() and tokens_of(model) == expected("dense")
    assert "on disk" in explain_placement(model).to_dict()["fast_paths"]["replay"]["reason"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "planed"}, "Did you mean 'planned'"),
        ({"device_map": "plan"}, "Did you mean 'planned'"),
        ({"max_memory": {9: "1GiB"}}, "GPU 9, which this machine does not have"),
        ({"max_memory": {0: "1MiB"}}, "does not fit"),
        ({"offload_pinned": "yes"}, "must be True or False"),
        ({"device_map": json_file({"device_map": {"": 0}, "use_cuda_graph": "no"})}, "must be true or false"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(options, message):
    model = load("dense", max_memory=small_budget("dense"))
    before = explain_placement(model).to_dict()
    with pytest.raises(ValueError, match=message):
        model.set_device_map(**{"device_map": "planned"} | options)
    assert explain_placement(model).to_dict() == before


class TestExplicitArguments:
    @pytest.mark.parametrize("is_object", [False, True])
    def test_of_loading(self, is_object):
        budget = small_budget("mixture")
        asked = {"max_memory": budget}
        if is_object:
            asked = {"device_map": plan_placement(checkpoint("mixture"), None, budget, max_length=1024)}
        assert paths_on(load("mixture", offload_pinned=False, **asked)) == set()
        assert paths_on(load("mixture", expert_cache=0, **asked)) == {"pinning", "replay"}

    @pytest.mark.parametrize(
        "options",
        [
            {"use_cuda_graph": False},
            {"generation_config": GenerationConfig(use_cuda_graph=False, do_sample=False, **NEW_TOKENS)},
            {"cache_implementation": "static"},
            {"use_cache": False},
        ],
    )
    def test_of_a_call(self, options, caplog):
        model = load("dense")
        options = options if "generation_config" in options else options | NEW_TOKENS
        with mock.patch.object(logging.get_logger(), "propagate", True):
            assert model.generate(**prompt(), **options).tolist() == expected("dense")
        assert not replayed_steps(model) and "use_cuda_graph" not in caplog.text

    def test_chunks(self):
        model = load("dense", json_file({"device_map": {"": 0}, "prefill_chunk_size": 4}))
        lengths = passes_of(model)
        for options, longest in [
            ({}, 4),
            ({"prefill_chunk_size": 5}, 5),
            ({"prefill_chunk_size": None}, 8),
            ({"output_hidden_states": True}, 8),
            ({"cache_implementation": "static"}, 8),
        ]:
            lengths.clear()
            assert tokens_of(model, **options) == expected("dense") and max(lengths) == longest


def test_a_model_in_8_bits_reads_its_prompt_whole():
    config = BitsAndBytesConfig(load_in_8bit=True)
    model = load("dense", json_file({"device_map": {"": 0}, "prefill_chunk_size": 4}), quantization_config=config)
    lengths = passes_of(model)
    model.generate(**prompt(), max_new_tokens=1)
    assert lengths == [8]
    plans = [
        plan_placement(
            checkpoint("dense"), None, {0: "7MiB", "cpu": "1GiB"}, max_length=LIMIT, quantization_config=each
        )
        for each in (config, BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0))
    ]
    assert plans[0].prefill_chunk_size is None and plans[1].prefill_chunk_size


class TestItBelongsToThePlacement:
    def plan(self):
        return json_file({"device_map": {"": 0}, "prefill_chunk_size": 4, "use_cuda_graph": True})

    def test_nothing_is_saved(self):
        folders = []
        for device_map in (self.plan(), 0):
            pipe = pipeline("text-generation", checkpoint("dense"), device_map=device_map)
            pipe("a bad idea", max_new_tokens=2)
            folders.append(Path(scratch_folder()))
            pipe.save_pretrained(folders[-1])
        planned, plain = ({file.name: file.read_bytes() for file in folder.iterdir()} for folder in folders)
        assert planned == plain

    @pytest.mark.parametrize(
        ("change", "is_kept"),
        [
            (lambda model: model.to(1), False),
            (lambda model: model.set_device_map(0), False),
            (lambda model: model.set_device_map({"": 0, "lm_head": 1}), False),
            (lambda model: model.to(model.device), True),
            (lambda model: model.double().float(), True),
            (copy.deepcopy, True),
        ],
    )
    def test_a_move_replaces_it(self, change, is_kept):
        model = change(load("dense", self.plan()))
        assert tokens_of(model) == expected("dense")
        assert bool(replayed_steps(model)) == is_kept
        lengths = passes_of(model)
        model.generate(**prompt(), max_new_tokens=1)
        assert lengths == ([4, 4] if is_kept else [8])


class TestDrafts:
    def test_one_that_is_named_is_planned_with_the_model(self):
        with small_machine("dense"):
            pipe = pipeline(
                "text-generation", checkpoint("dense"), device_map="planned", assistant_model=draft_checkpoint()
            )
            assert pipe.assistant_model.device == torch.device(0)
            length = LIMIT - NEW_TOKENS["max_new_tokens"]
            assert tokens_of(pipe.model, length, assistant_model=pipe.assistant_model) == expected("dense", length)
        spare = pipeline(
            "text-generation", checkpoint("dense"), device_map="planned", assistant_model=draft_checkpoint()
        )
        assert spare.assistant_model.device.type == "cuda" and spare.assistant_model.device != spare.model.device

    def test_the_server_plans_its_draft_too(self):
        with small_machine("dense"):
            server = InProcess(checkpoint("dense"), device="planned", assistant_model=draft_checkpoint())
            assert server.ask() == InProcess(checkpoint("dense"), device="cpu").ask()
        assert server.draft.device == torch.device(0) and "draft" in paths_on(server.model)

    def test_one_that_is_loaded_later_leaves_the_model_its_room(self):
        length = LIMIT - NEW_TOKENS["max_new_tokens"]
        with small_machine("dense", 2 * SMALL_GPU["dense"]):
            model = load("dense")
            later = load("dense")
            assert not has_pinned_weights(model) and (has_pinned_weights(later) or later.device.type == "cpu")
            for each in (later, model):
                assert tokens_of(each, length) == expected("dense", length)
        assert replayed_steps(model)

    def test_it_reads_the_prompt_in_its_own_chunks(self):
        draft = load("dense", json_file({"device_map": {"": 1}, "prefill_chunk_size": 3}))
        lengths = passes_of(draft)
        model = load("dense", 0)
        with count_forwards(model) as passes:
            tokens = tokens_of(model, assistant_model=draft, num_assistant_tokens=5, assistant_confidence_threshold=0)
        assert tokens == expected("dense")
        assert lengths[:3] == [3, 3, 2] and len(passes) <= 6


class TestChecks:
    @pytest.mark.parametrize(
        ("fault", "name", "reason", "left"),
        [
            (faults.unlockable_ram, "pinning", "could not be locked", set()),
            (faults.wrong_pinned_reads, "pinning", "wrong values", set()),
            (faults.wrong_replays, "replay", "wrong result", {"pinning", "cache of experts"}),
            (faults.failing_captures, "replay", "could not be captured", {"pinning", "cache of experts"}),
            (faults.wrong_expert_kernel, "cache of experts", "wrong result", {"pinning", "replay"}),
        ],
    )
    @pytest.mark.parametrize("way", [by_name, by_plan])
    def test_a_path_that_fails_is_left_off_with_its_reason(self, way, fault, name, reason, left):
        with unchecked_machine(), fault(), small_machine("mixture"):
            with mock.patch.object(checked.logger, "warning_once") as warning:
                model = way("mixture")
            assert paths_on(model) == left
            assert model.generate(**prompt(), max_new_tokens=6).tolist() == [expected("mixture")[0][:14]]
        verdict = explain_placement(model).to_dict()["fast_paths"][name]
        assert reason in verdict["reason"] and verdict["cure"]
        assert reason in warning.call_args[0][0]

    def test_each_runs_once_and_draws_no_random_number(self):
        checkpoint("dense")
        with unchecked_machine(), mock.patch.object(checks, "CapturedStep", wraps=checks.CapturedStep) as capture:
            state = torch.get_rng_state()
            for _ in range(2):
                load("dense", max_memory=small_budget("dense"))
        assert capture.call_count == 1 and torch.equal(torch.get_rng_state(), state)

    def test_a_gpu_that_sees_locked_ram_at_another_address(self):
        with unchecked_machine(), simulated_gpus.separate_addresses():
            model = load("dense", max_memory=small_budget("dense"))
            assert tokens_of(model) == expected("dense") and "pinning" in paths_on(model)


class TestAuto:
    def hints_of(self, **options):
        with mock.patch.object(hints.logger, "warning") as warning:
            model = load("dense", "auto", **options)
        assert tokens_of(model) == expected("dense") and not replayed_steps(model)
        return [call[0][0] for call in warning.call_args_list]

    def test_one_line_gives_the_gain_where_it_offloads(self):
        (line,) = self.hints_of(max_memory={0: 9 * MIB, "cpu": "1GiB"})
        assert 'device_map="planned"' in line and "modelled" in line and "\n" not in line
        assert float(line.partition("decode ")[2].split()[0]) > 2

    def test_it_is_silent_where_it_does_not(self):
        assert self.hints_of() == []


class TestPipelineOptions:
    @pytest.mark.parametrize(
        ("options", "paths"),
        [({"offload_pinned": True}, {"pinning"}), ({"expert_cache": "8MiB"}, {"pinning", "cache of experts"})],
    )
    def test_they_reach_the_model(self, options, paths):
        device_map = {"": 0, "*.experts": "cpu"}
        pipe = pipeline("text-generation", checkpoint("mixture"), device_map=device_map, **options)
        plain = pipeline("text-generation", checkpoint("mixture"), device="cpu")
        settings = {"max_new_tokens": 4, "do_sample": False}
        assert pipe("a bad idea", **settings) == plain("a bad idea", **settings)
        assert paths_on(pipe) == paths

    def test_max_memory(self):
        pipe = pipeline("text-generation", checkpoint("dense"), device_map="planned", max_memory=small_budget("dense"))
        assert has_pinned_weights(pipe.model)

    def test_a_model_that_was_planned_onto_the_cpu_stays_there(self):
        model = load("dense", max_memory={"cpu": "1GiB"})
        assert pipeline("text-generation", model, tokenizer=checkpoint("dense")).model.device.type == "cpu"
        assert pipeline("text-generation", model, tokenizer=checkpoint("dense"), device=1).model.device.index == 1

    def test_planned_is_no_device(self):
        with pytest.raises(ValueError, match='Pass `device_map="planned"`'):
            pipeline("text-generation", checkpoint("dense"), device="planned")

    def test_a_loaded_model_takes_none(self):
        with pytest.raises(ValueError, match="set_device_map"):
            pipeline("text-generation", reference("dense"), tokenizer=checkpoint("dense"), offload_pinned=True)


class TestThePlansEnding:
    @pytest.fixture
    def plan(self):
        folder = Path(scratch_folder(), "it's a $model")
        reference("dense").save_pretrained(folder)
        return plan_placement(folder, draft_checkpoint(), small_budget("dense"), max_length=200, dtype=torch.float32)

    def test_its_python_runs(self, plan):
        names = {}
        lines = plan.to_dict()["python"]
        exec("\n".join(lines), names)
        assert names["plan"].to_dict() == plan.to_dict() and all(line in str(plan) for line in lines)
        assert tokens_of(names["model"], assistant_model=names["draft"], eos_token_id=None) == expected("dense")

    def test_that_of_a_training_plan_builds_what_was_planned(self):
        plan = plan_placement(checkpoint("dense"), max_length=16, training="lora", gradient_checkpointing=True)
        names = {}
        exec("\n".join(plan.to_dict()["python"]), names)
        trained = sum(weight.nbytes for weight in names["model"].parameters() if weight.requires_grad)
        assert trained == plan.to_dict()["adapter_bytes"] > 0 and names["model"].is_activation_checkpointing

    def test_its_command_writes_the_same_plan(self, plan):
        planning, serving = plan.to_dict()["commands"]
        _, *arguments, _, file = shlex.split(planning)
        assert json.loads(CliRunner().invoke(app, arguments).stdout) == json.loads(json.dumps(plan.to_dict()))
        assert str(plan).endswith(serving) and f"--device-map {file} --assistant-model" in serving


def test_the_planner_uses_the_measured_bus_of_this_machine_alone(tmp_path):
    with mock.patch.object(bus, "FILE", tmp_path / "bus.json"):
        bus.save_bus(0, bus.Bus(pinned=3e9, pageable=1e9))
        here = plan_placement(checkpoint("dense"), None, small_budget("dense"), max_length=LIMIT)
        elsewhere = plan_placement(checkpoint("dense"), None, {9: 9 * MIB, "cpu": "1GiB"}, max_length=LIMIT)
    speed = 3e9 / here.to_dict()["offloaded_bytes_per_token"]
    assert "3 GB/s (measured here)" in str(here) and f"{speed:,.1f} tokens/s with offload_pinned" in str(here)
    assert "25 GB/s (PCIe 4 x16)" in str(elsewhere)
