"""With torch's functions wrapped, all that does not copy between a failed pair works as before."""

import copy
import pickle

import pytest
import torch

from transformers.placement import host_route

from ..faulty_machines import as_a_new_process
from ..placement_utils import generate, placed, tiny_inputs, tiny_model


pytestmark = pytest.mark.native


def compiled_logits(model, inputs):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=True)(**inputs).logits


def test_a_model_generates_compiles_and_pickles():
    model = tiny_model("llama", num_hidden_layers=1)
    inputs = tiny_inputs(model)
    tokens = generate(model, inputs, max_new_tokens=3)
    # The compiler lists torch's functions at its first use, and later tests need it to know the originals.
    logits = compiled_logits(model, inputs)
    with as_a_new_process():
        host_route.add((0, 1))
        for twin in (placed(model, {"": "cpu", "lm_head": "disk"}), pickle.loads(pickle.dumps(copy.deepcopy(model)))):
            assert generate(twin, inputs, max_new_tokens=3).tolist() == tokens.tolist()
        torch.testing.assert_close(compiled_logits(model, inputs), logits)
