"""Under the safety net, a call writes to the tensors that it was given, and never to copies."""

import pytest
import torch
from torch.nn import functional

import transformers
from transformers.placement.operands import AlignOperands

from ..placement_utils import placed, tiny_model


pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

# Each gets two small tensors and two large ones. In each pair, the devices differ.
WRITES = {
    "foreach": lambda a, b, c, d: torch._foreach_mul_([a, b, c, d], 0.5),
    "foreach, crossed": lambda a, b, c, d: torch._foreach_lerp_([a, c], [b, d], [0.25, 0.5]),
    "foreach with one factor": lambda a, b, c, d: torch._foreach_mul_([a, b], c[0, 0]),
    "foreach with CPU factors": lambda a, b, c, d: torch._foreach_addcmul_([a, c], [b, d], [b, c], torch.ones(2)),
    "foreach copy": lambda a, b, c, d: torch._foreach_copy_([a, c], [b, d]),
    "foreach results": lambda a, b, c, d: c.copy_(torch._foreach_add([a, c], [b, d])[1]),
    "an overload": lambda a, b, c, d: torch.ops.aten.add_.Tensor(a, b),
    "a keyword": lambda a, b, c, d: torch.clamp_(max=b, input=a),
    "running statistics": lambda a, b, c, d: functional.batch_norm(c, a, a.clone(), training=True),
    "a renormalized table": lambda a, b, c, d: functional.embedding(a.long().repeat(9) * 0, c, max_norm=0.1),
}


def operands(devices):
    torch.manual_seed(0)
    return [torch.rand(shape).to(device) for shape, device in zip([2, 2, (3, 2), (3, 2)], devices)]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_its_destination(write):
    expected, actual = operands(["cpu"] * 4), operands([0, 1, 1, 0])
    WRITES[write](*expected)
    with AlignOperands():
        WRITES[write](*actual)
    torch.testing.assert_close(actual, expected, check_device=False)


def test_destinations_on_two_devices_are_refused_as_without_the_net():
    values, indices = torch.zeros(2, device=0), torch.zeros(2, dtype=torch.long, device=1)
    with AlignOperands(), pytest.raises(RuntimeError, match="device"):
        torch.sort(torch.ones(2, device=0), out=(values, indices))


@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_an_optimizer_needs_no_help(option):
    def stepped(devices):
        weights = [each.requires_grad_() for each in operands(devices)]
        for weight in weights:
            weight.grad = weight.detach().clone()
        with AlignOperands() as net:
            torch.nn.utils.clip_grad_norm_(weights, 0.1, foreach=True)
            torch.optim.AdamW(weights, lr=0.1, **{option: True}).step()
        assert not net.was_needed
        return weights, [weight.grad for weight in weights]

    torch.testing.assert_close(stepped([0, 1, 1, 0]), stepped(["cpu"] * 4), check_device=False)


class Averaged(transformers.LlamaForCausalLM):
    @torch.no_grad()
    def approach(self, other):
        torch._foreach_lerp_(list(self.parameters()), list(other.parameters()), 0.5)
        torch.mul(other.lm_head.weight, 2, out=self.lm_head.weight)


@pytest.mark.parametrize("placement", [{"": 0, "model.layers.1": 1}, "offloaded", "disk"])
def test_a_moving_average_of_a_placed_model(placement):
    other = tiny_model("llama", num_hidden_layers=2)
    expected, ids = Averaged(other.config).eval(), torch.tensor([[5, 9, 7]])
    actual = placed(expected, placement)
    actual.approach(placed(other, "cut"))
    expected.approach(other)
    torch.testing.assert_close(actual(ids).logits, expected(ids).logits)
