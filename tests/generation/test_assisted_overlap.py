import copy
import threading
import time
from itertools import product
from unittest import mock

import pytest
import torch
from parameterized import parameterized

from transformers import logging
from transformers.testing_utils import require_torch, require_torch_multi_gpu

from ..matrices import matrix
from ..placement_utils import assert_same_tokens, blurred, generate, on, placed, shallow_model, tiny_inputs, tiny_model
from .options import GREEDY
from .test_assisted_exactness import FIXED, ExactnessTestCase


OVERLAP = FIXED | {"assistant_overlap": True}


class OverlapTestCase(ExactnessTestCase):
    def setUp(self):
        self.model = tiny_model("llama")
        self.draft, self.inputs = blurred(self.model, 0.04), tiny_inputs(self.model)

    def generate(self, **options):
        options = {"assistant_model": self.draft, "max_new_tokens": 20, "eos_token_id": None} | OVERLAP | options
        return generate(self.model, self.inputs, **options)


@require_torch
@pytest.mark.cpu_only
class OverlapTest(OverlapTestCase):
    @parameterized.expand(sorted(GREEDY.keys() - {"offloaded_cache"}))
    def test_option(self, name):
        self.assert_exact(self.model, self.inputs, {"assistant_model": self.draft, **OVERLAP}, GREEDY[name])

    @parameterized.expand(product(["sliding", "hybrid", "t5", "llava"], [1, 3]))
    def test_architecture(self, architecture, rows):
        model = shallow_model(architecture)
        drafting = {"assistant_model": blurred(model, 0.04), **OVERLAP}
        self.assert_exact(model, tiny_inputs(model, rows), drafting, eos_token_id=[2, 7], output_hidden_states=True)

    @parameterized.expand(["llama", "sliding", "hybrid"])
    def test_the_drafts_cache_survives_rejections(self, architecture):
        """The draft is a copy that errs at set lengths only. With a damaged cache it would err at others too."""
        model = shallow_model(architecture)
        draft = copy.deepcopy(model)

        def err(_, args, kwargs, output):
            if int(kwargs["position_ids"][0, -1]) in (12, 13, 21):
                output.logits.neg_()

        draft.register_forward_hook(err, with_kwargs=True)
        options = {"max_new_tokens": 30, "eos_token_id": None, "return_dict_in_generate": True}
        stats = generate(model, tiny_inputs(model), assistant_model=draft, **options, **OVERLAP).draft_stats
        self.assertEqual(stats.accepted, 30 - 3 - 1)

    def test_both_models_run_at_once(self):
        """Each model's first forward waits for the other's."""
        barrier = threading.Barrier(2, timeout=60)
        for model in (self.model, self.draft):
            met = []
            model.register_forward_pre_hook(lambda *_, met=met: None if met else met.append(barrier.wait()))
        assert_same_tokens(self.generate(), self.generate(assistant_overlap=False))

    def test_a_seed_fixes_the_sample_whichever_side_is_slow(self):
        samples = []
        for slow in (self.model, self.draft):
            with slow.register_forward_pre_hook(lambda *_: time.sleep(0.03)):
                samples.append(self.generate(do_sample=True))
        assert_same_tokens(*samples)
        self.assertFalse(self.generate(do_sample=True, seed=1).equal(samples[0]))

    @parameterized.expand(matrix(["model", "draft"], [ValueError, KeyboardInterrupt], [0, 3]))
    def test_an_error_on_either_side_ends_both(self, side, error, calls_before):
        threads = set(threading.enumerate())
        getattr(self, side).register_forward_pre_hook(mock.Mock(side_effect=[None] * calls_before + [error] * 99))
        self.assertRaises(error, self.generate)
        self.assertEqual(set(threading.enumerate()), threads)

    def test_the_draft_runs_in_the_callers_modes(self):
        seen = set()

        def note(*_):
            seen.add((torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")))

        self.draft.register_forward_pre_hook(note)
        self.generate(max_new_tokens=3)
        with torch.inference_mode(), torch.autocast("cpu"):
            self.generate(max_new_tokens=3)
        self.assertEqual(seen, {(False, False, False), (False, True, True)})

    def test_finished_rows_do_not_count(self):
        inputs, options = tiny_inputs(self.model, 2), {"max_new_tokens": 30, "return_dict_in_generate": True, **FIXED}
        first, second = generate(self.model, inputs, eos_token_id=None, **options).sequences[:, 8:].tolist()
        eos = next(token for token in first if token not in second)
        drafting = {"assistant_model": copy.deepcopy(self.model), "assistant_overlap": True}
        stats = generate(self.model, inputs, eos_token_id=eos, **drafting, **options).draft_stats
        self.assertLess(first.index(eos), 10)
        self.assertLessEqual(stats.accepted, 30 + first.index(eos) + 5)
        self.assertLessEqual(stats.drafted, 30 + first.index(eos) + 5)

    def test_a_draft_that_cannot_overlap_says_so_once(self):
        for drafting in ({"assistant_model": self.model}, {"assistant_model": None, "assistant_early_exit": 2}):
            logging.get_logger().warning_once.cache_clear()
            with self.assertLogs("transformers", "WARNING") as logs:
                assert_same_tokens(self.generate(**drafting), self.generate(**drafting))
            self.assertEqual(["takes turns" in line for line in logs.output], [True])


@require_torch_multi_gpu
class OverlapPlacementTest(OverlapTestCase):
    def test_the_draft_takes_the_callers_stream_on_the_gpu_of_the_ids(self):
        model, stream, seen = placed(self.model, "cuda:1"), torch.cuda.Stream(1), set()
        self.draft.register_forward_pre_hook(lambda *_: seen.add(torch.cuda.current_stream(1)))
        with torch.cuda.stream(stream):
            inputs = on("cuda:1", tiny_inputs(model))
            generate(model, inputs, assistant_model=self.draft, assistant_overlap=True, max_new_tokens=4)
        self.assertEqual(seen, {stream})

    @parameterized.expand([("cuda:0", "cuda:1", "cpu"), ("split", "cpu", "cuda:1"), ("offloaded", "cut", "cuda:0")])
    def test_any_placement(self, target, draft, device):
        drafting = {"assistant_model": placed(self.draft, draft), **OVERLAP}
        for options in ({}, {"do_sample": True, "top_k": 1}):
            self.assert_exact(placed(self.model, target), on(device, self.inputs), drafting, **options)
