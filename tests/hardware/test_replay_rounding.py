"""What simulated GPUs cannot show of replay: the rounding of real kernels."""

import pytest
import torch

from transformers import AutoModelForCausalLM, LlamaConfig

from ..generation.test_replay import counted, warnings_of_replay


pytestmark = [pytest.mark.native, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")]
VOCABULARY = 4096


def llama(dtype, **sizes):
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=VOCABULARY, eos_token_id=None, **sizes)
    with torch.device("cuda:0"):
        return counted(AutoModelForCausalLM.from_config(config, dtype=dtype).eval())


def decode(model, rows):
    ids = torch.randint(VOCABULARY, (rows, 16), generator=torch.Generator().manual_seed(0)).to("cuda:0")
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, use_cuda_graph=True)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "tf32"), (torch.float16, "ieee")])
def test_a_deep_model_is_recorded_once(dtype, precision, rows):
    """The first call must allow for rounding. The second needs a graph to give the very numbers of a real step."""
    model = llama(dtype, hidden_size=1024, intermediate_size=2048, num_hidden_layers=30, num_attention_heads=8)
    matmul, passes = torch.backends.cuda.matmul, []
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        with warnings_of_replay() as seen:
            for _ in range(2):
                decode(model, rows)
                passes.append(model.passes())
    finally:
        matmul.fp32_precision = before
    assert (seen, passes) == ([], [6, 2])
