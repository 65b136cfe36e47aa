"""Where a block of several tokens would not see what single steps see."""

import copy
from itertools import product

import pytest
import torch
from parameterized import parameterized

from transformers.testing_utils import require_torch

from ..placement_utils import blurred, tiny_inputs, tiny_model
from .test_assisted_exactness import FIXED, GENERATORS, ExactnessTestCase


RESCALING = ["dynamic_rope", "longrope", "phi3"]


@require_torch
@pytest.mark.cpu_only
class RopeTest(ExactnessTestCase):
    @parameterized.expand(product(RESCALING, GENERATORS))
    def test_across_a_rescale(self, architecture, generator):
        model = tiny_model(architecture)
        drafting = GENERATORS[generator](tiny_model("llama"))  # whose positions do not end there
        self.assert_exact(model, tiny_inputs(model), drafting)

    @parameterized.expand(RESCALING)
    def test_rows_reach_a_rescale_together(self, architecture):
        model = tiny_model(architecture)
        drafting = {"assistant_model": blurred(model, 0.05), **FIXED}
        self.assert_exact(model, tiny_inputs(model, 4, length=6), drafting, output_scores=False, output_logits=False)

    def test_drafting_goes_on_after_the_switch_of_longrope(self):
        model = tiny_model("longrope")
        drafting = {"assistant_model": copy.deepcopy(model), **FIXED}
        self.assertLess(self.assert_exact(model, tiny_inputs(model, length=14), drafting), 6)


@require_torch
@pytest.mark.cpu_only
class PaddingTest(ExactnessTestCase):
    def test_eager_states_at_pads(self):
        model = tiny_model("llama", attn_implementation="eager")
        drafting = GENERATORS["model"](model)
        self.assert_exact(model, tiny_inputs(model, 3), drafting, output_hidden_states=True, output_attentions=True)

    @parameterized.expand(product([False, True], ["llama", "t5"]))
    def test_a_smaller_draft_is_never_fed_an_id_that_it_lacks(self, do_sample, architecture):
        model, draft = tiny_model(architecture, vocab_size=72), tiny_model(architecture)
        inputs = {"input_ids": torch.tensor([[70, 5, 71]])}
        options = {"do_sample": do_sample, "top_k": 1, "suppress_tokens": list(range(64))}
        self.assert_exact(model, inputs, {"assistant_model": draft, **FIXED}, **options)


@require_torch
@pytest.mark.cpu_only
class LastPositionTest(ExactnessTestCase):
    def test_a_batch_uses_the_last_position(self):
        """Its last token is never fed, unless a row has got there before the others."""
        model = tiny_model("gpt2", n_positions=24)
        drafting = {"assistant_model": blurred(model, 0.06), **FIXED}
        options = {"max_new_tokens": 17, "eos_token_id": None, "output_scores": False, "output_logits": False}
        self.assert_exact(model, tiny_inputs(model, 4), drafting, **options)
