"""The cache of experts with Triton's real kernel and real streams, at sizes at which a race would show."""

import pytest
import torch

from transformers.placement.expert_cache.attachment import why_the_host_waits

from ..expert_cache.utils import OPTIONS, cached, logged_warnings, logits, mixture
from ..placement_utils import reloaded


pytestmark = [pytest.mark.native, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_prompts_and_replayed_steps_equal_one_gpu(dtype):
    pytest.importorskip("triton")
    plain = mixture(hidden_size=512, intermediate_size=2048, initializer_range=0.05).to(dtype)
    options = {"experts_implementation": "batched_mm"}
    reference, model = reloaded(plain, device_map=0, **options), cached(plain, 4, **options)
    assert why_the_host_waits(model) is None
    for rows in (1, 6):
        ids = torch.randint(3, 60, (rows, 24), device=0)
        torch.testing.assert_close(logits(model, ids), logits(reference, ids), rtol=1e-2, atol=1e-2)
        with logged_warnings() as warnings:
            actual = model.generate(ids, **OPTIONS, use_cuda_graph=True)
        assert not [text for text in warnings if "use_cuda_graph" in text]
        assert actual.tolist() == reference.generate(ids, **OPTIONS, use_cuda_graph=True).tolist()
