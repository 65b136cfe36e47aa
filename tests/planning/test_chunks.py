"""A prompt whose pass does not fit is read in chunks, and the plan carries that to the model."""

import json
import re

import pytest
import torch
from click.testing import CliRunner

import transformers
from transformers import AutoModelForCausalLM, plan_placement
from transformers.cli.transformers import app

from ..cli.checkpoints import json_file, target
from ..cli.serving_utils import InProcess
from ..placement_utils import tiny_model
from .test_inputs import GPT_OSS_20B, quantized_config
from .test_offloading import CARD, LLAMA_8B, needs_gpus
from .test_planner import GIB, LLAMA_1B, config_only, need, saved, total


LENGTH = 256


def budget_for_chunks_of(chunk, folder):
    return need(folder, max_length=LENGTH, prefill_chunk_size=chunk)


def passes_of(model):
    """Gets the number of tokens in each later pass."""
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    return lengths


@pytest.mark.parametrize("ram", [{}, {"cpu": "64GiB"}])
def test_the_longest_chunk_that_keeps_the_model_on_the_gpu(ram):
    folder = saved(quantized_config(GPT_OSS_20B, {"quant_method": "mxfp4"}))
    plan = plan_placement(folder, max_memory={0: "16GiB"} | ram)
    chunk = plan.prefill_chunk_size
    assert plan.device_map == {"": 0}
    assert need(folder, prefill_chunk_size=chunk) <= 16 * GIB < need(folder, prefill_chunk_size=2 * chunk)
    assert plan.to_dict()["prefill_chunk_size"] == plan.to_dict()["suggested_prefill_chunk_size"] == chunk
    assert str(plan).count(f"prefill_chunk_size={chunk}") == 1


def test_a_pass_that_fits_stays_whole_beside_offloaded_weights():
    plan = plan_placement(config_only(LLAMA_8B), max_memory=CARD | {0: "12GiB"})
    assert plan.prefill_chunk_size is None and "prefill_chunk_size" not in str(plan)


@pytest.mark.parametrize("length", [8192, 32768])
def test_a_long_prompt_does_not_push_attention_off_the_gpu(length):
    folder = saved(quantized_config(transformers.GptOssConfig(dtype="bfloat16"), {"quant_method": "mxfp4"}))
    plan = plan_placement(folder, max_memory=CARD, max_length=length)
    offloaded = {entry.rpartition(".")[2] for entry, device in plan.device_map.items() if device == "cpu"}
    assert offloaded == {"embed_tokens", "experts"} and plan.prefill_chunk_size >= 512


def test_the_users_chunk_is_kept_and_a_shorter_one_suggested():
    folder, options = config_only(LLAMA_8B), {"max_length": 131072, "prefill_chunk_size": 65536}
    with pytest.raises(ValueError, match="prefill_chunk_size") as caught:
        plan_placement(folder, max_memory={0: "40GiB"}, **options)
    chunk = int(re.search(r"prefill_chunk_size=(\d+)", str(caught.value))[1])
    plan = plan_placement(folder, max_memory=CARD | {0: "60GiB"}, **options)
    assert plan.prefill_chunk_size == 65536
    assert need(folder, max_length=131072, prefill_chunk_size=chunk) <= 40 * GIB


@pytest.mark.parametrize(
    "settings", [{"use_cache": False}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}]
)
def test_no_chunk_is_chosen_where_it_would_fail_or_change_the_result(settings):
    folder = saved(tiny_model("llama", max_position_embeddings=LENGTH, **settings))
    plan = plan_placement(folder, max_memory={0: budget_for_chunks_of(32, folder), "cpu": GIB}, max_length=LENGTH)
    assert plan.prefill_chunk_size is None and "With prefill_chunk_size=32, nothing is offloaded" in str(plan)


def test_a_draft_has_room_to_read_the_prompt_whole():
    folder = config_only(LLAMA_1B)
    whole, chunked = (plan_placement(folder, folder, {0: "9GiB", 1: "9GiB"}, prefill_chunk_size=n) for n in (None, 64))
    assert whole.assistant_device_map == chunked.assistant_device_map == {"": 1}
    assert whole.free()[1] == chunked.free()[1] and total(chunked, "working") < total(whole, "working")


@needs_gpus
@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("device_map", [None, {"": 0, "model.layers.1": 1}, {"": 0, "model.layers.1": "cpu"}])
def test_a_model_that_gets_the_plan_reads_in_its_chunks(device_map, moves):
    reference = tiny_model("llama", max_position_embeddings=LENGTH)
    folder, ids = saved(reference), torch.arange(80)[None] % 20 + 3
    if device_map is None:
        plan = plan_placement(folder, max_memory={0: budget_for_chunks_of(32, folder)}, max_length=LENGTH)
    else:
        plan = plan_placement(folder, max_memory=CARD, device_map=device_map, prefill_chunk_size=32)
    if moves:
        model = AutoModelForCausalLM.from_pretrained(folder).set_device_map(plan)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, device_map=plan)
    lengths = passes_of(model)

    output = model.generate(ids.to(0), max_new_tokens=2, eos_token_id=None)

    assert lengths == [32, 32, 16, 1]
    assert output.tolist() == reference.generate(ids, max_new_tokens=2, eos_token_id=None).tolist()


@needs_gpus
def test_the_server_and_the_check_follow_the_plans_chunk():
    memory = f"0={budget_for_chunks_of(16, target())}B"
    arguments = ["placement", target(), "--max-memory", memory, "--max-length", str(LENGTH), "--json"]
    plan = CliRunner().invoke(app, arguments).stdout
    checked = CliRunner().invoke(app, [*arguments, "--check", json_file(plan)]).stdout
    assert json.loads(checked)["devices"] == json.loads(plan)["devices"]

    for flags in ({"max_memory": memory, "max_model_len": LENGTH}, {"device_map": json_file(plan)}):
        server = InProcess(target(), **flags)
        lengths = passes_of(server.model)
        server.ask("a bad idea " * 10)
        assert max(lengths) == 16
