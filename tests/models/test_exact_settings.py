"""A cache, its kind, chunks, a draft and replay change no logit of a model. Each is held to a call without it."""

from unittest import mock

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model

from sweep.entries import entries
from sweep.inputs import TEXT_IDS, generation_inputs
from sweep.tiny_configs import tiny_model as tiny_model_of
from transformers import BitsAndBytesConfig, DynamicCache, GitForCausalLM, StaticCache
from transformers.generation import unsound_settings
from transformers.testing_utils import require_torch_gpu

from ..placement_utils import blurred, on, reloaded, tiny_inputs, tiny_model
from ..planning.test_chunks import passes_of
from ..planning.test_planned_architectures import KeepsTheLastToken


ENTRIES = {entry.name: entry for entry in entries()}
OPTIONS = {"max_new_tokens": 4, "do_sample": False, "num_beams": 1, "eos_token_id": None}
OPTIONS |= {"return_dict_in_generate": True, "output_logits": True}


@torch.no_grad()
def sharp_model(name):
    """With the usual small weights, a wrong position or mask hardly shows in the logits."""
    model = tiny_model_of(ENTRIES[name])
    for weight in model.parameters():
        if weight.ndim > 1 and weight.numel() > 1 and 0 < weight.std() < 0.05:
            weight.mul_(0.17 / weight.std())
    return model


def logits_of(model, inputs, **options):
    return model.generate(**inputs, **OPTIONS | options).logits


def assert_changes_nothing(model, inputs, **options):
    torch.testing.assert_close(logits_of(model, inputs, **options), logits_of(model, inputs), rtol=1e-3, atol=1e-3)


def padded_texts(pad=0):
    ids = torch.tensor([[pad, pad, *TEXT_IDS[2:]], TEXT_IDS])
    return {"input_ids": ids, "attention_mask": (ids != pad).long()}


@pytest.fixture
def warning():
    with mock.patch.object(unsound_settings.logger, "warning_once") as warning:
        yield warning


@pytest.mark.cpu_only
class TestCaches:
    def test_blt_generates_as_its_forward_reads(self, warning):
        model = sharp_model("causal/blt")
        output = model.generate(torch.tensor([TEXT_IDS]), **OPTIONS)
        whole = model(output.sequences[:, :-1], use_cache=False).logits[:, -1]
        torch.testing.assert_close(output.logits[-1], whole)
        assert "use_cache=False" in warning.call_args.args[0]
        assert model.generation_config.use_cache is not False

    def test_xlm_reads_the_tokens_that_it_has_generated(self):
        """It predicts at a mask token after the text, which a cache would keep in the next token's place."""
        model = sharp_model("causal/xlm")
        output = model.generate(torch.tensor([TEXT_IDS]), **OPTIONS)
        text = output.sequences.clone()
        text[:, -1] = model.config.mask_token_id
        whole = model(text, langs=torch.full_like(text, model.config.lang_id)).logits[:, -1]
        torch.testing.assert_close(output.logits[-1], whole)

    def test_git_continues_an_image_from_the_new_ids_alone(self):
        model = sharp_model("image-text/git")
        inputs = generation_inputs(model)
        first = model.generate(**inputs, **OPTIONS)
        new_ids = torch.cat([first.sequences[:, -1:], torch.tensor([TEXT_IDS * 4])], dim=1)
        ids = torch.cat([first.sequences[:, :-1], new_ids], dim=1)
        second = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

        with pytest.raises(ValueError, match="Pass only the new ids"):
            logits_of(model, second, cache=first.cache)
        continued = logits_of(model, second | {"input_ids": new_ids}, cache=first.cache)
        torch.testing.assert_close(continued, logits_of(model, inputs | second), rtol=1e-3, atol=1e-3)

    def test_git_refuses_the_whole_text_after_one_frame_of_several(self):
        config = sharp_model("image-text/git").config
        config.num_image_with_embedding = 3
        model = GitForCausalLM(config).eval()
        inputs = generation_inputs(model)
        frame = inputs["pixel_values"][:, None]
        cache = model(inputs["input_ids"], pixel_values=frame, use_cache=True).cache
        with pytest.raises(ValueError, match="Pass only the new ids"):
            model.generate(torch.tensor([TEXT_IDS * 5]), cache=cache, **OPTIONS)

    def test_git_continues_a_text_that_is_shorter_than_an_image(self):
        model = sharp_model("causal/git")
        inputs = {"input_ids": torch.tensor([TEXT_IDS])}
        cache = model(inputs["input_ids"][:, :3], use_cache=True).cache
        torch.testing.assert_close(logits_of(model, inputs, cache=cache), logits_of(model, inputs))

    def test_blt_refuses_a_callers_cache(self):
        with pytest.raises(ValueError, match="wrong logits with a cache"):
            logits_of(sharp_model("causal/blt"), padded_texts(), cache=DynamicCache())

    @pytest.mark.parametrize(
        "name", ["causal/git", "causal/inkling_text", "seq2seq/fsmt", "seq2seq/led", "image-text/pp_formulanet"]
    )
    def test_a_model_that_misreads_a_static_one(self, name, warning):
        model = sharp_model(name)
        assert_changes_nothing(model, generation_inputs(model), cache_implementation="static")
        assert "`cache_implementation` is ignored" in warning.call_args.args[0]

    def test_it_refuses_a_callers_static_one(self):
        model = sharp_model("causal/git")
        with pytest.raises(ValueError, match="wrong logits with a static cache"):
            logits_of(model, padded_texts(), cache=StaticCache(model.config, 16))

    def test_another_model_keeps_its_static_one(self):
        output = tiny_model("llama").generate(**padded_texts(), **OPTIONS, cache_implementation="static")
        assert isinstance(output.cache, StaticCache)


@pytest.mark.cpu_only
class TestChunksThatWereAskedFor:
    @pytest.mark.parametrize(
        ("name", "reason"),
        [
            ("image-text/paligemma", "attend to later ones"),
            ("image-text/gemma3", "attend to each other"),
            ("image-text/molmo2", "attend to each other"),
            ("causal/fuyu", "cannot be cut"),
            ("causal/recurrent_gemma", "several tokens"),
            ("speech/voxtral_realtime", "cannot be cut"),
        ],
    )
    def test_a_model_reads_the_prompt_whole(self, name, reason, warning):
        model = sharp_model(name)
        assert_changes_nothing(model, generation_inputs(model), prefill_chunk_size=3)
        assert reason in warning.call_args.args[0]

    def test_an_encoder_keeps_its_mask(self):
        assert_changes_nothing(sharp_model("seq2seq/t5"), padded_texts(), prefill_chunk_size=3)

    def test_a_learned_prompt(self):
        config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        assert_changes_nothing(
            get_peft_model(tiny_model("llama"), config).eval(), padded_texts(), prefill_chunk_size=3
        )

    def test_a_call_that_attends_both_ways(self):
        assert_changes_nothing(tiny_model("llama"), padded_texts() | {"is_causal": False}, prefill_chunk_size=3)

    def test_code_that_keeps_the_last_token(self):
        model = KeepsTheLastToken(tiny_model("llama").config).eval()
        assert_changes_nothing(model, padded_texts(), prefill_chunk_size=3)

    @pytest.mark.parametrize(("length", "expected_passes"), [(6, [3, 3]), (12, [12])])
    def test_rope_that_rescales(self, length, expected_passes):
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        model = tiny_model("llama", max_position_embeddings=8, rope_parameters=rope)
        passes = passes_of(model)
        model.generate(tiny_inputs(model, length=length)["input_ids"], max_new_tokens=1, prefill_chunk_size=3)
        assert passes == expected_passes

    def test_they_stay_for_a_continued_cache_below_that_length(self):
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        model = tiny_model("llama", max_position_embeddings=16, rope_parameters=rope)
        inputs = tiny_inputs(model, length=12)
        cache = model(inputs["input_ids"][:, :6]).cache
        passes = passes_of(model)
        model.generate(**inputs, cache=cache, max_new_tokens=1, prefill_chunk_size=3)
        assert passes == [3, 3]

    def test_they_stay_beside_the_frame_rate_of_a_video(self):
        model = sharp_model("image-text/qwen2_5_vl")
        passes = passes_of(model)
        inputs = padded_texts() | {"second_per_grid_ts": torch.ones(1)}
        logits_of(model, inputs, prefill_chunk_size=4, max_new_tokens=1)
        assert passes == [4, 2]

    def test_they_stay_where_only_the_rounding_differs(self, warning):
        config = BitsAndBytesConfig(load_in_8bit=True)
        model = reloaded(tiny_model("llama"), quantization_config=config, device_map="cpu")
        passes = passes_of(model)
        logits_of(model, padded_texts(), prefill_chunk_size=4, max_new_tokens=1)
        assert passes == [4, 2]
        warning.assert_not_called()


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["seq2seq/fsmt", "image-text/kosmos-2.5", "causal/git", "causal/roberta"])
@pytest.mark.parametrize("pad", [0, 1])  # their own is 1, but for GIT
def test_a_draft(name, pad):
    model = sharp_model(name)
    assert_changes_nothing(model, padded_texts(pad), assistant_model=blurred(model, 0.01), num_assistant_tokens=3)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["seq2seq/fsmt", "image-text/kosmos-2.5", "causal/git", "causal/roberta"])
def test_rows_that_accept_different_lengths(name):
    model = sharp_model(name)
    ids = torch.randint(20, 60, (3, 7), generator=torch.Generator().manual_seed(2))
    options = {"input_ids": ids, "max_new_tokens": 12, "num_beams": 1}
    options |= {"suppress_tokens": [0, 1, 2], "forced_eos_token_id": None}
    options |= {"repetition_penalty": 3.0}  # or a tiny model repeats one token, which any draft guesses
    draft = {
        "num_assistant_tokens": 3,
        "num_assistant_tokens_schedule": "constant",
        "assistant_confidence_threshold": 0,
    }

    drafted = model.generate(**options, **draft, assistant_model=blurred(model, 0.05), return_dict_in_generate=True)
    assert drafted.sequences.tolist() == model.generate(**options).tolist()
    assert 0 < drafted.draft_stats.accepted < drafted.draft_stats.drafted


@pytest.mark.cpu_only
def test_lookup_proposes_no_placeholder_of_an_image():
    model = sharp_model("causal/phi4_multimodal")
    inputs = generation_inputs(model)
    first_id = inputs["input_ids"][0, 0].item()  # the image follows it
    options = OPTIONS | {"sequence_bias": [[[first_id], 100.0]]}
    output = model.generate(**inputs, **options, prompt_lookup_num_tokens=3)
    torch.testing.assert_close(output.logits, model.generate(**inputs, **options).logits, rtol=1e-3, atol=1e-3)
    assert output.draft_stats.drafted


@require_torch_gpu
@pytest.mark.parametrize("name", ["causal/musicgen", "speech/dia"])
def test_replay_with_codebooks(name):
    model = sharp_model(name)
    inputs = on(0, generation_inputs(model))
    assert_changes_nothing(model.to(0), inputs, use_cuda_graph=True)
