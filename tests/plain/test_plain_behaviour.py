"""
What works on stock, and must go on working. `make prove` runs this with each pull request alone, since the fork's
later patches can hide what one breaks. So it uses nothing of ours, and takes a few seconds.
"""

import copy
import tempfile

import pytest
import torch
from tokenizers import Tokenizer, models

import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.testing_utils import require_torch_multi_gpu


SMALL = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.5, "eos_token_id": None}
ATTENTION = SMALL | {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
SETTINGS = {
    "LlamaForCausalLM": ATTENTION,
    "MistralForCausalLM": ATTENTION | {"sliding_window": 4},
    "MambaForCausalLM": SMALL | {"state_size": 4},
    "M2M100ForConditionalGeneration": {"vocab_size": 64, "d_model": 16, "init_std": 0.5}
    | dict.fromkeys(["encoder_layers", "decoder_layers"], 1)
    | dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2)
    | dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 16),
}
PROMPT = torch.tensor([[5, 6, 7, 5, 6]])
WITH_SCORES = {"max_new_tokens": 6, "output_scores": True, "return_dict_in_generate": True}


def build(class_name="LlamaForCausalLM", seed=0, **settings):
    model_class = getattr(transformers, class_name)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**SETTINGS[class_name] | settings)).eval()
    model.generation_config.assistant_confidence_threshold = 0
    return model


def assert_same(output, expected):
    torch.testing.assert_close(output.sequences, expected.sequences)
    torch.testing.assert_close(output.scores, expected.scores, rtol=1e-3, atol=1e-3)


@pytest.mark.cpu_only
class TestOnTheCpu:
    @pytest.mark.parametrize("class_name", SETTINGS)
    def test_beams_need_no_cache(self, class_name):
        model, options = build(class_name), WITH_SCORES | {"num_beams": 2}
        assert_same(model.generate(PROMPT, **options), model.generate(PROMPT, use_cache=False, **options))

    def test_padding_changes_nothing(self):
        model, mask = build(), torch.tensor([[0, 0, 1, 1, 1]])
        padded = model.generate(PROMPT, attention_mask=mask, max_new_tokens=6)
        torch.testing.assert_close(padded[:, 2:], model.generate(PROMPT[:, 2:], max_new_tokens=6))

    def test_a_second_turn_equals_one_text(self):
        model = build()
        first = model.generate(PROMPT, **WITH_SCORES)
        text = torch.cat([first.sequences, PROMPT], dim=1)
        assert_same(model.generate(text, cache=first.cache, **WITH_SCORES), model.generate(text, **WITH_SCORES))

    @pytest.mark.parametrize("class_name", ["LlamaForCausalLM", "MambaForCausalLM"])
    def test_backward_after_a_filled_cache(self, class_name):
        model = build(class_name).train()
        with torch.no_grad():
            cache = model(PROMPT, use_cache=True).cache
        model(PROMPT, cache=cache, use_cache=True, labels=PROMPT).loss.backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters())

    @pytest.mark.parametrize("draft_seed", [0, 1, None], ids=["accepted", "rejected", "prompt lookup"])
    def test_a_draft_changes_nothing(self, draft_seed):
        model, options = build(), WITH_SCORES | {"repetition_penalty": 1.2, "suppress_tokens": [9]}
        draft = {"prompt_lookup_num_tokens": 2} if draft_seed is None else {"assistant_model": build(seed=draft_seed)}
        assert_same(model.generate(PROMPT, **draft, **options), model.generate(PROMPT, **options))

    def test_a_stop_rule_gets_a_score_for_each_new_token(self):
        model, missing = build(), set()

        def rule(input_ids, scores, **kwargs):
            missing.add(input_ids.shape[1] - PROMPT.shape[1] - len(scores))
            return scores[-1].softmax(-1).amax(-1) > 1

        for draft in (None, model):
            model.generate(PROMPT, stopping_criteria=[rule], assistant_model=draft, **WITH_SCORES)
        assert missing == {0}

    def test_sampling_from_one_token_is_greedy(self):
        model, options = build(), {"max_new_tokens": 6}
        for draft in (None, copy.deepcopy(model)):
            sampled = model.generate(PROMPT, do_sample=True, top_k=1, assistant_model=draft, **options)
            torch.testing.assert_close(sampled, model.generate(PROMPT, **options))

    def test_guidance_takes_any_callable(self):
        def unconditional(input_ids, **kwargs):
            return CausalLMOutputWithPast(logits=torch.zeros(1, 1, 2))

        processor = transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor(2.0, unconditional)
        scores = processor(PROMPT, torch.tensor([[0.0, 1.0]]))
        torch.testing.assert_close(scores.diff(), torch.tensor([[2.0]]))

    def test_a_pipeline_gives_the_models_text(self):
        model, vocab = build(), {chr(59 + index): index for index in range(64)}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocab, [])))
        pipe = transformers.TextGenerationPipeline(model=model, tokenizer=tokenizer, device="cpu")
        (result,) = pipe("@AB@A", max_new_tokens=4, do_sample=False, return_tensors=True)
        assert result["generated_token_ids"] == model.generate(PROMPT, max_new_tokens=4)[0].tolist()


@require_torch_multi_gpu
@pytest.mark.parametrize("other", [1, "cpu"])
def test_an_automatic_map_changes_nothing(other):
    model = build(tie_word_embeddings=True, num_hidden_layers=4)
    size = model.get_memory_footprint()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = type(model).from_pretrained(folder, device_map="auto", max_memory={0: int(0.7 * size), other: size})

    assert set(loaded.hf_device_map.values()) == {0, other}
    torch.testing.assert_close(
        loaded.generate(PROMPT.to(0), max_new_tokens=3).cpu(), model.generate(PROMPT, max_new_tokens=3)
    )
