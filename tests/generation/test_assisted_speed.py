"""What makes drafts fast, by counts. Times are the benchmark's business."""

import copy
import pickle
import unittest
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from parameterized import parameterized
from peft import LoraConfig, get_peft_model

from transformers import CompileConfig, DynamicCache
from transformers.generation.decoding.engines import generate as engine
from transformers.generation.decoding.proposers import adapter, draft
from transformers.testing_utils import require_torch

from ..placement_utils import assert_same_tokens, blurred, generate, tiny_inputs, tiny_model
from .test_assisted_exactness import FIXED, GENERATORS, ExactnessTestCase


@require_torch
@pytest.mark.cpu_only
class FiguresTest(unittest.TestCase):
    @parameterized.expand([("assistant_model", False), ("assistant_model", True), ("assistant_early_exit", False)])
    def test_figures_agree_with_the_forwards(self, kind, overlap):
        model = tiny_model("llama")
        options = {kind: blurred(model, 0.04) if kind == "assistant_model" else 3, "assistant_overlap": overlap}
        fed = []
        model.model.layers[-1].register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
        output = generate(
            model,
            tiny_inputs(model),
            max_new_tokens=24,
            eos_token_id=None,
            return_dict_in_generate=True,
            **options,
            **FIXED,
        )

        stats = pickle.loads(pickle.dumps(output)).draft_stats
        self.assertEqual(list(output), ["sequences", "cache"])
        self.assertEqual(stats.rounds, len(fed))
        self.assertTrue(0 < stats.accepted < stats.drafted and stats.draft_seconds > 0 and stats.target_seconds > 0)
        if not overlap:
            self.assertEqual(stats.drafted, sum(fed) - 7 - len(fed))
            self.assertEqual(stats.accepted + stats.rounds, 24)


@require_torch
@pytest.mark.cpu_only
class DraftCacheTest(unittest.TestCase):
    @parameterized.expand([("llama", False), ("llama", True), ("sliding", False)])
    def test_the_draft_reads_only_what_is_new(self, architecture, overlap):
        model = tiny_model(architecture)
        draft, fed = copy.deepcopy(model), []
        draft.model.embed_tokens.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
        plain = {"max_new_tokens": 10, "eos_token_id": None, "suppress_tokens": [0], "return_dict_in_generate": True}
        drafting = {"assistant_model": draft, "assistant_cache": DynamicCache(config=draft.config), **FIXED}

        def turn(ids):
            fed.clear()
            output = model.generate(ids, assistant_overlap=overlap, **plain, **drafting)
            assert_same_tokens(output.sequences, model.generate(ids, **plain).sequences)
            self.assertEqual(output.draft_stats.accepted, output.draft_stats.drafted)
            return output.sequences

        text = turn(tiny_inputs(model)["input_ids"])
        text = turn(torch.cat([text, torch.tensor([[7, 8, 9]])], dim=1))
        self.assertLessEqual(fed[0], 5)
        turn(torch.cat([text[:, :6], torch.tensor([[11, 12]])], dim=1))  # an edited conversation
        self.assertEqual(fed[0], 2 if architecture == "llama" else 8)

    def test_something_else_is_refused(self):
        model = tiny_model("llama")
        with self.assertRaisesRegex(ValueError, "must be a `DynamicCache`, but is a dict"):
            generate(model, tiny_inputs(model), assistant_model=model, assistant_cache={})


def assert_pauses(test, model, drafting):
    """On a clock that counts the tokens fed to any linear layer, so that a wrong token costs what a right one does."""
    fed, options = [0], {"max_new_tokens": 60, "eos_token_id": None, "return_dict_in_generate": True}
    inputs = tiny_inputs(model, length=30)

    def tick(module, args):
        fed[0] += args[0].shape[-2] if isinstance(module, torch.nn.Linear) else 0

    with ExitStack() as stack:
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(tick))
        for module in (engine, adapter, draft):
            stack.enter_context(mock.patch.object(module, "perf_counter", lambda: fed[0]))
        measured = generate(model, inputs, num_assistant_tokens_schedule="measured", **drafting, **options)
    constant = generate(model, inputs, **drafting, **options)
    assert_same_tokens(measured.sequences, generate(model, inputs, **options).sequences)
    test.assertLess(measured.draft_stats.drafted, constant.draft_stats.drafted / 3)


@require_torch
@pytest.mark.cpu_only
class MeasuredDraftsTest(unittest.TestCase):
    @parameterized.expand(["early_exit", "other_tokenizer", "prompt_lookup"])
    def test_a_useless_draft_is_paused(self, generator):
        model = tiny_model("llama")
        assert_pauses(self, model, GENERATORS[generator](model))


@pytest.mark.native
class CompiledDraftTest(ExactnessTestCase):
    @parameterized.expand([False, True])
    def test_one_graph_serves_all_rounds(self, overlap):
        model, graphs, runs = tiny_model("llama", num_hidden_layers=1), [], []
        draft = blurred(model, 0.04)

        def backend(graph, _):
            graphs.append(graph)
            return lambda *args: runs.append(None) or graph(*args)

        draft.generation_config.cache_implementation = "static"
        draft.generation_config.compile_config = CompileConfig(backend=backend, mode=None, fullgraph=True)
        draft.generation_config.compile_config._compile_all_devices = True
        torch.compiler.reset()
        drafting = {"assistant_model": draft, "assistant_overlap": overlap, **FIXED}
        for _ in range(2):
            self.assertLess(self.assert_exact(model, tiny_inputs(model), drafting, max_new_tokens=24), 20)
        self.assertEqual(len(graphs), 1)
        self.assertGreater(len(runs), 24)

    @parameterized.expand(["compiled", "lora"])
    def test_a_draft_in_a_wrapper(self, kind):
        model = tiny_model("gpt2")
        lora = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        draft = copy.deepcopy(model)
        draft = torch.compile(draft, backend="eager") if kind == "compiled" else get_peft_model(draft, lora).eval()
        inputs = {name: value[2:] for name, value in tiny_inputs(model, 3).items()}
        self.assertEqual(self.assert_exact(model, inputs, {"assistant_model": draft, **FIXED}), 4)
