import unittest
from itertools import product

import torch
from parameterized import parameterized

from transformers.generation import logits_process as lp
from transformers.testing_utils import require_torch_multi_gpu


PROCESSORS = {
    "min_length": lambda device: lp.MinLengthLogitsProcessor(8, 2, device=device),
    "min_new_tokens": lambda device: lp.MinNewTokensLengthLogitsProcessor(2, 8, 2, device=device),
    "encoder_penalty": lambda device: lp.EncoderRepetitionPenaltyLogitsProcessor(
        2.0, torch.tensor([[3, 4]], device=device)
    ),
    "eta": lambda device: lp.EtaLogitsWarper(0.02, device=device),
    "sequence_bias": lambda device: lp.SequenceBiasLogitsProcessor([[[3], 2.0], [[7, 4], -2.0]]),
    "bad_words": lambda device: lp.NoBadWordsLogitsProcessor([[3], [7, 4]]),
    "forced_eos": lambda device: lp.ForcedEOSTokenLogitsProcessor(4, 2, device=device),
    "bark_eos": lambda device: lp.BarkEosPrioritizerLogitsProcessor(2, 1e-4, device=device),
    "lefthash": lambda device: lp.WatermarkLogitsProcessor(64, device),
    "selfhash": lambda device: lp.WatermarkLogitsProcessor(64, device, seeding_scheme="selfhash"),
    "synthid": lambda device: lp.SynthIDTextWatermarkLogitsProcessor(3, [1, 2], 64, 0, 8, device),
}


@require_torch_multi_gpu
class ProcessorDeviceTest(unittest.TestCase):
    @parameterized.expand(product(PROCESSORS, ["cpu", "cuda:1"]))
    def test_processor_follows_the_scores(self, name, home):
        input_ids = torch.tensor([[5, 6, 7]])
        scores = torch.randn(1, 64, generator=torch.Generator().manual_seed(0))
        processor, reference = PROCESSORS[name](home), PROCESSORS[name](home)
        for device in ("cuda:0", "cpu", "cuda:1"):
            expected = reference(input_ids.to(home), scores.to(home)).to(device)
            torch.testing.assert_close(processor(input_ids.to(device), scores.to(device)), expected)
