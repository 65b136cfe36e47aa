"""A plan loads what "auto" loads, and its chunks change no result."""

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model

from sweep.compare_other import other_entries
from sweep.entries import entries
from sweep.inputs import generation_inputs
from sweep.tiny_configs import tiny_model as tiny_model_of
from transformers import AutoConfig, AutoModel, LlamaForCausalLM, explain_placement, plan_placement
from transformers.planning.chunking import may_chunk_unasked
from transformers.planning.footprint import Footprint

from ..cli.checkpoints import json_file
from ..placement_utils import reloaded, scratch_folder, tiny_inputs, tiny_model
from .test_chunks import passes_of


def swept(name):
    return tiny_model_of(next(entry for entry in entries() + other_entries() if entry.name == name))


def plan_chunks(model, chunk):
    model.set_device_map(json_file({"device_map": {"": "cpu"}, "prefill_chunk_size": chunk}))


def logits_of(model, inputs, **options):
    options |= {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**inputs, **options).logits


def assert_as_whole(model, inputs, **options):
    whole = logits_of(model, inputs, prefill_chunk_size=None, **options)
    torch.testing.assert_close(logits_of(model, inputs, **options), whole, rtol=1e-4, atol=1e-5)


class KeepsTheLastToken(LlamaForCausalLM):
    """As much remote code does."""

    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        if kwargs["cache"].get_seq_length():
            kwargs["next_sequence_length"] = 1
        return super().prepare_inputs_for_generation(input_ids, **kwargs)


class TestChunks:
    @pytest.mark.parametrize("kind", [PromptTuningConfig, PrefixTuningConfig])
    def test_a_learned_prompt(self, kind):
        model = tiny_model("llama")
        plan_chunks(model, 3)
        tuned = get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
        assert_as_whole(tuned, tiny_inputs(model))

    def test_a_lora_keeps_them(self):
        model = tiny_model("llama")
        plan_chunks(model, 3)
        passes = passes_of(model)
        logits_of(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")), tiny_inputs(model))
        assert passes == [3, 3, 2, 1]

    def test_a_call_that_attends_both_ways(self):
        model = tiny_model("llama")
        plan_chunks(model, 3)
        assert_as_whole(model, tiny_inputs(model), is_causal=False)

    @pytest.mark.parametrize("name", ["image-text/gemma3", "image-text/aya_vision", "causal/git", "causal/fuyu"])
    def test_an_image(self, name):
        model = swept(name)
        inputs = generation_inputs(model)
        plan_chunks(model, 4)
        assert_as_whole(model, inputs)

    def test_they_stay_if_they_cut_no_image(self):
        model = swept("image-text/gemma3")
        inputs = generation_inputs(model)
        chunk = inputs["input_ids"].shape[1] - 2
        plan_chunks(model, chunk)
        assert_as_whole(model, inputs)
        passes = passes_of(model)
        logits_of(model, inputs)
        assert passes == [chunk, 2, 1]

    @pytest.mark.parametrize("name", ["causal/recurrent_gemma", "image-text/paligemma"])
    def test_a_model_that_takes_none_is_planned_without(self, name):
        assert not may_chunk_unasked(Footprint(swept(name)))

    def test_code_that_prepares_its_own_inputs(self):
        assert not may_chunk_unasked(Footprint(KeepsTheLastToken(tiny_model("llama").config)))


class TestLoading:
    @pytest.mark.parametrize("name", ["other/speecht5", "other/parakeet_ctc"])
    def test_a_model_that_generates_in_its_own_way(self, name):
        assert explain_placement(reloaded(swept(name), device_map="planned")).to_dict()["planned"]

    @pytest.mark.parametrize("model_type", ["perceiver", "embedding_gemma2_text"])
    def test_an_encoder(self, model_type):
        with torch.device("meta"):
            model = AutoModel.from_config(AutoConfig.for_model(model_type))
        assert plan_placement(model, max_memory={0: "8GiB"}, max_length=8).device_map == {"": 0}

    def test_the_config_of_a_model_that_was_saved(self):
        model = tiny_model("llama")
        model.save_pretrained(folder := scratch_folder())
        assert type(model).from_pretrained(folder, config=model.config, device_map="planned").dtype is torch.float32
