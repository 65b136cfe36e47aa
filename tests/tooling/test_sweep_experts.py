"""The sweep's check of experts passes right models, and names the fault of wrong ones."""

import pytest
import torch

from sweep.entries import entries
from sweep.experts import check_experts, is_mixture, mixtures_in
from sweep.inputs import generation_inputs
from sweep.tiny_configs import tiny_model


pytestmark = pytest.mark.cpu_only


def built(name):
    return tiny_model(next(entry for entry in entries() if entry.name == name))


@pytest.mark.parametrize(
    "name", ["seq2seq/nllb-moe", "seq2seq/switch_transformers", "causal/mixtral", "causal/dbrx", "causal/jetmoe"]
)
def test_each_layout_of_experts(name):
    model = built(name)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    assert is_mixture(model)
    check_experts(model, generation_inputs(model))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_tokens_that_go_to_other_experts():
    model = built("causal/mixtral")
    experts = mixtures_in(model)[-1].holders[0]
    experts.register_forward_pre_hook(lambda _, args: (args[0], args[1] % 2, args[2]))
    with pytest.raises(AssertionError, match=r"expert 0 of model.layers.1.mlp was chosen by tokens"):
        check_experts(model, generation_inputs(model))


def test_a_tiny_model_that_has_lost_its_experts():
    model = built("causal/mixtral")
    for layer in model.model.layers:
        layer.mlp = torch.nn.Identity()
    assert is_mixture(model)
    with pytest.raises(AssertionError, match="no mixture of experts ran"):
        check_experts(model, generation_inputs(model))
