import copy
from unittest import mock

import pytest
import torch

from transformers.placement import cpu_linear

from ..generation.test_assisted_exactness import FIXED
from ..placement_utils import ALL_OUTPUTS, assert_same_output, blurred, generate, tiny_inputs, tiny_model


@pytest.mark.native
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("dtype,is_used", [(torch.float32, True), (torch.float64, False)])
def test_a_block_goes_to_onednn_and_gives_plain_decodings_result(dtype, is_used):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 1, "initializer_range": 0.05}
    model = tiny_model("llama", mlp_bias=True, **sizes).to(dtype)
    model.model.layers[0].mlp.up_proj.bias.data.normal_()
    inputs, options = tiny_inputs(model, 2), {"max_new_tokens": 12, "eos_token_id": None, **ALL_OUTPUTS}
    spy = mock.Mock(side_effect=cpu_linear.onednn_linear)
    with (
        mock.patch.object(cpu_linear, "mkl_is_known_to_be_slow", lambda: True),
        mock.patch.object(cpu_linear, "onednn_linear", spy),
    ):
        expected = generate(model, inputs, **options)
        assert not spy.called
        assert_same_output(generate(model, inputs, assistant_model=blurred(model, 0.1), **FIXED, **options), expected)
    assert spy.called == is_used


@pytest.mark.native
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(512,), (1, 3, 512), (2, 8, 512)])
def test_few_tokens_and_many_give_torchs_product(shape):
    layer, states = torch.nn.Linear(512, 4096).requires_grad_(False), torch.randn(shape)
    torch.testing.assert_close(cpu_linear.with_fast_linear(layer)(states), layer(states), rtol=1e-4, atol=1e-4)


@pytest.mark.native
def test_a_draft_reads_half_weights_that_follow_an_edit():
    model = tiny_model("llama", hidden_size=512, num_hidden_layers=1, attention_bias=True, initializer_range=0.05)
    if reason := cpu_linear.obstacle_to_half_weights(model):
        pytest.skip(reason)
    draft, inputs = copy.deepcopy(model), tiny_inputs(model)
    options = {"max_new_tokens": 12, "eos_token_id": None, **ALL_OUTPUTS}
    for _ in range(2):
        with mock.patch.object(cpu_linear, "_half_linear", wraps=cpu_linear._half_linear) as kernel:
            output = generate(model, inputs, assistant_model=draft, **FIXED, **options)
        assert_same_output(output, generate(model, inputs, **options))
        assert kernel.called and output.draft_stats.accepted == output.draft_stats.drafted
        for each in (model, draft):
            each.lm_head.weight.data.neg_()
    assert not any("forward" in vars(module) for module in draft.modules())


@pytest.mark.native
def test_a_wide_draft_with_a_parametrized_weight():
    model = tiny_model("llama", hidden_size=512, num_hidden_layers=1, initializer_range=0.05)
    draft = copy.deepcopy(model)
    torch.nn.utils.parametrizations.weight_norm(draft.lm_head)
    inputs = tiny_inputs(model)
    options = {"max_new_tokens": 6, **ALL_OUTPUTS}
    assert_same_output(generate(model, inputs, assistant_model=draft, **options), generate(model, inputs, **options))
