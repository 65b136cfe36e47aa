"""The kernels of quantized formats, which simulated GPUs replace by CPU code or by a torch twin."""

import pytest
import torch

import transformers

from ..quantization import formats


pytestmark = [pytest.mark.native, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")]


def with_the_fastest_kernel(checkpoint, config_class):
    def load(**placement):
        pytest.importorskip("gptqmodel")
        config = config_class(bits=4, backend="auto")
        return formats.load(checkpoint(), quantization_config=config, dtype=torch.float16, **placement)

    return load


def fp8(**placement):
    pytest.importorskip("kernels")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    return formats.while_loading(transformers.FineGrainedFP8Config)(dtype=torch.bfloat16, **placement)


LOADERS = formats.LOADERS | {
    "FP8": fp8,
    "GPTQ, fastest kernel": with_the_fastest_kernel(formats.gptq_checkpoint, transformers.GPTQConfig),
    "AWQ, fastest kernel": with_the_fastest_kernel(formats.awq_checkpoint, transformers.AwqConfig),
}


@pytest.mark.parametrize("place,is_pinned", [("cpu", False), ("cpu", True), ("disk", False)])
@pytest.mark.parametrize("name", LOADERS)
def test_offloaded_layers_give_the_logits_of_one_gpu(name, place, is_pinned):
    reference = LOADERS[name](device_map={"": 0})
    model = LOADERS[name](device_map={"": 0, "model.layers": place}, offload_pinned=is_pinned)
    for length in (1, 40):  # libraries have one kernel for a token, and another for a prompt
        ids = torch.arange(3, 3 + length, device=0)[None]
        with torch.no_grad():
            torch.testing.assert_close(model(ids).logits, reference(ids).logits, rtol=1e-2, atol=1e-2)
