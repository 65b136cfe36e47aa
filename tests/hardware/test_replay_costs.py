"""What simulated GPUs cannot show of replay: the rounding of real kernels, and where it pays."""

import time
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.generation.replay import session

from ..generation.test_replay import counted, warnings_of_replay


pytestmark = [pytest.mark.native, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")]
VOCABULARY = 4096


def llama(dtype, **sizes):
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=2**17, eos_token_id=None, **sizes)
    with torch.device("cuda:0"):
        return counted(AutoModelForCausalLM.from_config(config, dtype=dtype).eval())


def decode(model, rows=1, length=16, count=16, use_cuda_graph=True):
    ids = torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(0)).to("cuda:0")
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, use_cuda_graph=use_cuda_graph)


def seconds_per_token(model, **options):
    """Without the prompt, and after a warm-up."""
    seconds = []
    for count in (40, 8, 40):
        torch.cuda.synchronize()
        start = time.perf_counter()
        decode(model, count=count, **options)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return (seconds[2] - seconds[1]) / 32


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


@pytest.mark.parametrize("length", [512, 8192, 32768])
def test_replay_steps_aside_only_near_where_it_loses(length):
    """Eight layers of Llama-3.1-8B's shape, without cuDNN's attention, as on a consumer GPU."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = llama(torch.float16, num_hidden_layers=8, **sizes)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        with warnings_of_replay() as seen:
            decode(model, length=length, count=40)
        plain = seconds_per_token(model, length=length, use_cuda_graph=False)
        with mock.patch.object(session, "slowdown", return_value=None):
            replayed = seconds_per_token(model, length=length)
    chosen = plain if seen else replayed
    assert chosen < 1.5 * min(plain, replayed), (seen, plain, replayed)
