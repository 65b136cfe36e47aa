"""Calls that take tensors from several devices, as PyTorch's own Python code makes them."""

import pytest
import torch
from torch.nn.functional import multi_head_attention_forward


pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")


def stepped(devices, **options):
    weights = [torch.full([2], 1.0 + index, device=device, requires_grad=True) for index, device in enumerate(devices)]
    optimizer = torch.optim.AdamW(weights, lr=0.1, **options)
    for _ in range(2):
        for weight in weights:
            weight.grad = weight.detach().square()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    return weights, optimizer


@pytest.mark.parametrize("kernel", ["fused", "foreach"])
def test_an_optimizer_launches_a_kernel_for_each_gpu(kernel):
    actual, _ = stepped(["cuda:0", "cuda:1", "cuda:0"], **{kernel: True})
    torch.testing.assert_close(actual, stepped(["cpu"] * 3)[0], check_device=False)


@pytest.mark.parametrize("kernel", ["fused", "foreach"])
def test_an_optimizers_state_must_be_with_its_weight(kernel):
    weights, optimizer = stepped(["cuda:0", "cuda:1"], **{kernel: True})
    state = optimizer.state[weights[1]]
    state["exp_avg"] = state["exp_avg"].to("cuda:0")
    with pytest.raises(RuntimeError, match="same device"):
        optimizer.step()


def test_attention_with_separate_projections_ignores_the_packed_weight():
    states, weight = torch.ones(1, 1, 2, device="cuda:0"), torch.eye(2, device="cuda:0")

    def attend(packed, **separate):
        unused = (None, None, None, False, 0.0)
        return multi_head_attention_forward(states, states, states, 2, 1, packed, *unused, weight, None, **separate)[0]

    separate = {"use_separate_proj_weight": True, "q_proj_weight": weight, "k_proj_weight": weight}
    torch.testing.assert_close(attend(torch.empty(0), **separate, v_proj_weight=weight), states)
    with pytest.raises(RuntimeError, match="same device"):
        attend(torch.empty(0), **separate, v_proj_weight=weight.cpu())
    with pytest.raises(RuntimeError, match="same device"):
        attend(torch.ones(6, 2))
