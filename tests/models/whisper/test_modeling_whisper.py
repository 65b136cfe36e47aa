import unittest
import wave
from itertools import product
from pathlib import Path

import numpy
import pytest
import torch
from parameterized import parameterized

from transformers import GenerationConfig, WhisperForCausalLM, WhisperForConditionalGeneration, WhisperProcessor
from transformers.testing_utils import require_torch, require_torch_multi_gpu, slow

from ...placement_utils import blurred, count_forwards, generate, placed, scratch_folder, tiny_model


FIXED = {"num_assistant_tokens": 3, "assistant_confidence_threshold": 0}
CALLS = {
    "short": (20, {}),
    "timestamps": (20, {"return_timestamps": True, "language": "en"}),
    "prompt": (20, {"prompt_ids": torch.tensor([45, 9, 10])}),
    "token_timestamps": (20, {"return_token_timestamps": True}),
    "beams": (20, {"return_token_timestamps": True, "num_beams": 2}),
    "long": (
        50,
        {"return_timestamps": True, "condition_on_prev_tokens": True}
        | {"no_speech_threshold": 0.9, "logprob_threshold": -9.0, "temperature": (0.0,)},
    ),
}


def tiny_whisper():
    model = tiny_model("whisper", decoder_start_token_id=40, median_filter_width=3)
    model.generation_config = GenerationConfig(
        decoder_start_token_id=40,
        eos_token_id=2,
        pad_token_id=2,
        is_multilingual=True,
        lang_to_id={"<|en|>": 41, "<|fr|>": 42},
        task_to_id={"transcribe": 43, "translate": 44},
        prev_sot_token_id=45,
        no_timestamps_token_id=52,
        alignment_heads=[[0, 0], [1, 1]],
        suppress_tokens=[3, 40, 41, 42],
        begin_suppress_tokens=list(range(2, 30)),
    )
    return model


def transcribe(model, call, device, **extra):
    frames, options = CALLS[call]
    features = torch.randn(1, 8, frames, generator=torch.Generator().manual_seed(0))
    inputs = {"input_features": features.to(device), "attention_mask": torch.ones(1, frames, dtype=torch.long)}
    return generate(model, inputs, max_new_tokens=8, **options, **extra)


@require_torch_multi_gpu
class WhisperPlacementTest(unittest.TestCase):
    @parameterized.expand(CALLS)
    def test_any_placement_and_draft(self, call):
        model = tiny_whisper()
        draft = blurred(model, 0.05)
        before = draft.generation_config.to_dict()
        for target, draft_device, device in [
            ("cuda:0", None, "cpu"),
            ("cuda:0", "cpu", "cuda:1"),
            ("split", "cuda:1", "cpu"),
            ("cut", None, "cuda:0"),
            ("offloaded", "cpu", "cuda:0"),
        ]:
            with self.subTest(target=target, draft=draft_device, inputs=device):
                drafting = {"assistant_model": draft.to(draft_device), **FIXED} if draft_device else {}
                output = transcribe(placed(model, target), call, device, **drafting)
                torch.testing.assert_close(output, transcribe(placed(model, device), call, device))
        self.assertEqual(draft.generation_config.to_dict(), before)

    @parameterized.expand(product(["cuda:1", "cpu"], ["short", "timestamps"]))
    def test_decoder_only_draft(self, draft_device, call):
        model, folder = tiny_whisper(), scratch_folder()
        model.save_pretrained(folder)
        draft = WhisperForCausalLM.from_pretrained(folder, dtype=torch.float64).to(draft_device)
        target = placed(model, "cuda:0")
        with count_forwards(target) as plain_passes:
            expected = transcribe(target, call, "cuda:0")
        with count_forwards(target) as passes:
            torch.testing.assert_close(transcribe(target, call, "cuda:0", assistant_model=draft, **FIXED), expected)
        self.assertLess(len(passes), len(plain_passes) / 2)


@require_torch
@pytest.mark.cpu_only
class WhisperDraftIntegrationTest(unittest.TestCase):
    @slow
    @pytest.mark.long
    def test_base_with_tiny_drafting_and_timestamps(self):
        # Spoken by eSpeak NG.
        with wave.open(str(Path(__file__).parents[2] / "fixtures" / "synthetic_speech.wav")) as file:
            rate, samples = file.getframerate(), numpy.frombuffer(file.readframes(file.getnframes()), "<i2")
        processor = WhisperProcessor.from_pretrained("openai/whisper-base")
        inputs = processor(samples / 2**15, sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
        model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-base")
        draft = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        options = {"return_timestamps": True, "return_token_timestamps": True, "language": "en"}

        output, expected = (
            model.generate(**inputs, **options, assistant_model=draft),
            model.generate(**inputs, **options),
        )

        self.assertIn("lazy dog", processor.decode(output["sequences"][0]))
        for name in ("sequences", "token_timestamps"):
            torch.testing.assert_close(output[name], expected[name])
