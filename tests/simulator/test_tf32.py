"""The rule of TF32, which also holds on a real GPU from Ampere on."""

import pytest
import torch


pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("product", [torch.matmul, torch.mm, torch.nn.functional.linear])
@pytest.mark.parametrize(
    ("precision", "device", "is_rounded"),
    [("tf32", "cuda:0", True), ("ieee", "cuda:0", False), ("tf32", "cpu", False)],
)
def test_factors_keep_ten_bits(product, precision, device, is_rounded):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs tensor cores with TF32")
    matmul, value = torch.backends.cuda.matmul, 1 + 2**-10 + 2**-13
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        result = product(torch.full((128, 128), value, device=device), torch.eye(128, device=device))
    finally:
        matmul.fp32_precision = before
    assert result[0, 0].item() == (1 + 2**-10 if is_rounded else value)
