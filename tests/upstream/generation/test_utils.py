import copy
import tempfile
import unittest

import torch
from tokenizers import Tokenizer, decoders, models

from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    WhisperConfig,
    WhisperForCausalLM,
    WhisperForConditionalGeneration,
    set_seed,
)
from transformers.generation import GenerationMixin
from transformers.testing_utils import require_accelerate, require_torch, require_torch_multi_gpu


@require_torch_multi_gpu
class AssistantOnAnotherGpuTest(unittest.TestCase):
    def test_inputs_on_the_assistants_gpu(self):
        set_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        ).to("cuda:0")
        assistant = copy.deepcopy(model).to("cuda:1")
        input_ids = torch.tensor([[5, 6, 7]], device="cuda:1")

        expected = model.generate(input_ids, max_new_tokens=8)
        torch.testing.assert_close(model.generate(input_ids, max_new_tokens=8, assistant_model=assistant), expected)


@require_torch_multi_gpu
class AssistantThatSharesTheEncoderTest(unittest.TestCase):
    def test_assistant_on_another_gpu(self):
        set_seed(0)
        sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 8, "max_source_positions": 4}
        config = WhisperConfig(**sizes)
        model = WhisperForConditionalGeneration(config).to("cuda:0").eval()
        assistant = WhisperForCausalLM(copy.deepcopy(config)).to("cuda:1").eval()
        features = torch.randn(1, 8, 8, device="cuda:0")

        expected = GenerationMixin.generate(model, features, max_new_tokens=4)
        output = GenerationMixin.generate(model, features, max_new_tokens=4, assistant_model=assistant)
        torch.testing.assert_close(output, expected)


@require_torch
class AssistedStoppingCriteriaTest(unittest.TestCase):
    def test_stop_inside_an_accepted_block(self):
        set_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        )
        model.generation_config.assistant_confidence_threshold = 0
        input_ids = torch.tensor([[5, 6, 7]])

        def stop(input_ids, scores, **kwargs):
            return torch.tensor([input_ids.shape[1] == 6])

        output = model.generate(input_ids, max_new_tokens=12, stopping_criteria=[stop], assistant_model=model)
        torch.testing.assert_close(output, model.generate(input_ids, max_new_tokens=12, stopping_criteria=[stop]))

    def test_criterion_gets_one_score_per_new_token(self):
        set_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        )
        model.generation_config.assistant_confidence_threshold = 0
        options = {"max_new_tokens": 8, "output_scores": True, "return_dict_in_generate": True}
        calls = []

        def record(input_ids, scores, **kwargs):
            calls[-1].append((input_ids, scores))
            return torch.tensor([False])

        for assistant in (None, model):
            calls.append([])
            model.generate(torch.tensor([[5, 6, 7]]), stopping_criteria=[record], assistant_model=assistant, **options)
        torch.testing.assert_close(calls[1], calls[0])


@require_torch
class AssistedStopStringsTest(unittest.TestCase):
    def test_stop_strings(self):
        set_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        )
        backend = Tokenizer(models.BPE({chr(59 + index): index for index in range(64)}, []))
        backend.decoder = decoders.Fuse()
        tokenizer, input_ids = PreTrainedTokenizerFast(tokenizer_object=backend), torch.tensor([[5, 6, 7]])
        stop = tokenizer.decode(model.generate(input_ids, max_new_tokens=3)[0, -2:])

        options = {"max_new_tokens": 12, "stop_strings": stop, "tokenizer": tokenizer}
        expected = model.generate(input_ids, **options)
        torch.testing.assert_close(model.generate(input_ids, assistant_model=model, **options), expected)


@require_torch
class AssistedReusedCacheTest(unittest.TestCase):
    def test_second_turn(self):
        set_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64,
                hidden_size=16,
                intermediate_size=32,
                num_hidden_layers=2,
                num_attention_heads=2,
                initializer_range=0.5,
            )
        )
        first = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, return_dict_in_generate=True)
        input_ids = torch.cat([first.sequences, torch.tensor([[8, 9]])], dim=-1)

        output = model.generate(input_ids, max_new_tokens=8, cache=first.cache, assistant_model=copy.deepcopy(model))
        torch.testing.assert_close(output, model.generate(input_ids, max_new_tokens=8))


@require_torch
class AssistedRescaledRopeTest(unittest.TestCase):
    def test_block_that_crosses_the_trained_length(self):
        dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        longrope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        for rope, length in [(dynamic, 8), ({**dynamic, **longrope, "original_max_position_embeddings": 8}, 32)]:
            set_seed(0)
            config = LlamaConfig(
                vocab_size=64,
                hidden_size=16,
                intermediate_size=32,
                num_hidden_layers=2,
                num_attention_heads=2,
                initializer_range=0.5,
                max_position_embeddings=length,
                rope_parameters=rope,
            )
            model, input_ids = LlamaForCausalLM(config), torch.tensor([[5, 6, 7]])
            assistant = copy.deepcopy(model)
            assistant.generation_config.assistant_confidence_threshold = 0

            output = copy.deepcopy(model).generate(input_ids, max_new_tokens=20, assistant_model=assistant)
            torch.testing.assert_close(output, model.generate(input_ids, max_new_tokens=20))


@require_torch
class NewTokenTypesTest(unittest.TestCase):
    def test_several_new_tokens_get_the_last_type(self):
        model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2))
        model_kwargs = {"token_type_ids": torch.tensor([[0, 1, 2]])}

        model_kwargs = model._update_model_kwargs_for_generation({}, model_kwargs, num_new_tokens=2)
        torch.testing.assert_close(model_kwargs["token_type_ids"], torch.tensor([[0, 1, 2, 2, 2]]))


@require_accelerate
@require_torch_multi_gpu
class UnusedAssistantTest(unittest.TestCase):
    def test_beam_search_leaves_the_assistant_where_it_is(self):
        assistant = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        )
        device_map = {"model": 0, "lm_head": 1}
        with tempfile.TemporaryDirectory() as folder:
            assistant.save_pretrained(folder)
            model = LlamaForCausalLM.from_pretrained(folder, device_map=device_map)

        model.generate(
            torch.tensor([[5, 6, 7]], device="cuda:0"), max_new_tokens=2, num_beams=2, assistant_model=assistant
        )
        self.assertEqual(assistant.device, torch.device("cpu"))
