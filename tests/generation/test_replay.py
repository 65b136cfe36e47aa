"""`use_cuda_graph=True` changes speed and nothing else. The right value is that of the same call without it."""

import copy
import dataclasses
import functools
import gc
import threading
import types
import unittest
import weakref
from contextlib import ExitStack, contextmanager
from itertools import product
from unittest import mock

import numpy as np
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from parameterized import parameterized
from peft import LoraConfig, get_peft_model

import simulated_gpus
from transformers import DynamicCache, GenerationConfig, StaticCache, logging, pipeline
from transformers.generation.decoding.graphs import capacity, failure, key_views, obstacles, slowdowns
from transformers.generation.decoding.graphs.capture import CapturedStep
from transformers.generation.decoding.graphs.graph_cache import graph_cache_of
from transformers.testing_utils import require_torch_gpu, require_torch_multi_gpu
from transformers.utils.import_utils import is_cuda_stream_capturing

from ..matrices import costly_matrix, matrix
from ..placement_utils import (
    ALL_OUTPUTS,
    DECODER,
    assert_same_output,
    assert_same_tokens,
    blurred,
    build,
    cache_contents,
    generate,
    on,
    placed,
    reloaded,
    scratch_folder,
    shallow_model,
    tiny_inputs,
    tiny_model,
    tiny_tokenizer,
)
from .options import GREEDY, SAMPLING, Interrupter, observed_calls
from .test_assisted_exactness import other_tokenizer_draft
from .test_cache_continuation import next_turn


OPTIONS = {"max_new_tokens": 16, "eos_token_id": None, "return_dict_in_generate": True}
SPARSE_ENCODER = {"encoder_sparse_step": 2}


def counted(model):
    """Gives `model.passes()`, the number that ran Python since it was last called. A hook would rule replay out."""
    forward = model.forward
    count = 0

    @functools.wraps(forward)
    def counting_forward(*args, **kwargs):
        nonlocal count
        count += 1
        return forward(*args, **kwargs)

    def passes():
        nonlocal count
        since_last_call = count
        count = 0
        return since_last_call

    model.forward = counting_forward
    model.passes = passes
    return model


def on_gpu(architecture, placement="cuda:0", **overrides):
    make = shallow_model if placement == "cuda:0" else tiny_model
    return counted(placed(make(architecture, **overrides), placement))


@contextmanager
def warnings_of_replay():
    logging.get_logger().warning_once.cache_clear()
    seen = []
    with mock.patch.object(obstacles.logger, "warning", seen.append):
        yield seen


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated(0)


@dataclasses.dataclass
class Settings:
    strength: object = 1.0
    steps: int = 0


class Scale(ModelHook):
    strength = 1.0

    def post_forward(self, module, output):
        return output * self.strength


def steer(module, function):
    """Passes the output of `module` through `function`, whose closure no fingerprint can look into."""
    forward = module.forward
    module.forward = lambda *args, **kwargs: function(forward(*args, **kwargs))


def unseen_scale(states, settings):
    """Like a compiled extension, whose arguments no torch function mode sees."""
    if simulated_gpus.is_installed():  # its own mode has to see the kernel, which takes the lowest place
        with ExitStack() as stack:
            while torch._C._len_torch_function_stack() > 1:
                stack.enter_context(torch.overrides._pop_mode_temporarily())
            return states * settings.strength
    with torch._C.DisableTorchFunction():
        return states * settings.strength


class ReplayTestCase(unittest.TestCase):
    def assert_exact(self, model, inputs=None, drafting=(), make_options=dict, reason=None, **options):
        """Returns the target's passes in Python. With `reason`, one warning must name it, and otherwise none come."""
        if inputs is None:
            inputs = on("cuda:0", tiny_inputs(model))
        plain = OPTIONS | options | make_options()
        replayed = OPTIONS | options | make_options()
        expected = generate(model, inputs, **plain)
        model.passes()
        with warnings_of_replay() as seen:
            output = generate(model, inputs, use_cuda_graph=True, **replayed, **dict(drafting))
        if reason is None:
            self.assertEqual(seen, [])
        else:
            self.assertEqual(len(seen), 1, seen)
            self.assertRegex(seen[0], reason)
        assert_same_output(output, expected)
        self.assertEqual(observed_calls(replayed), observed_calls(plain))
        return model.passes()


@require_torch_gpu
class PlainTest(ReplayTestCase):
    ARCHITECTURES = [
        "llama",
        "sliding",
        "mixtral",
        "hybrid",
        "mamba",
        "gpt2",
        "t5",
        "bart",
        "nllb_moe",
        "whisper",
        "llava",
    ]

    @parameterized.expand(costly_matrix(ARCHITECTURES, [3, 1]))
    def test_architecture(self, architecture, rows):
        overrides = SPARSE_ENCODER if architecture == "nllb_moe" else {}
        model = on_gpu(architecture, **overrides)
        inputs = on("cuda:0", tiny_inputs(model, rows))
        self.assertEqual(self.assert_exact(model, inputs, **ALL_OUTPUTS), 6)
        self.assertEqual(self.assert_exact(model, on("cuda:0", tiny_inputs(model, rows, length=11)), **ALL_OUTPUTS), 2)

    @parameterized.expand(sorted((GREEDY | SAMPLING).keys() - {"offloaded_cache", "output_flags", "guidance"}))
    def test_option(self, name):
        model = on_gpu("llama")
        rows = 1 if name == "token_healing" else 2
        self.assert_exact(model, tiny_inputs(model, rows), make_options=(GREEDY | SAMPLING)[name])

    def test_hidden_states_and_a_later_call(self):
        model = on_gpu("llama")
        options = OPTIONS | ALL_OUTPUTS | {"output_hidden_states": True}
        inputs = on("cuda:0", tiny_inputs(model))
        first = generate(model, inputs, use_cuda_graph=True, **options)
        generate(model, on("cuda:0", tiny_inputs(model, length=9)), use_cuda_graph=True, **options)
        assert_same_output(first, generate(model, inputs, **options))

    @parameterized.expand(product(["llama", "sliding", "hybrid"], [DynamicCache, StaticCache]))
    def test_a_passed_cache_goes_on_after_an_interrupt(self, architecture, kind):
        model = on_gpu(architecture)
        results = []
        for flag in (False, True):
            size = {"max_cache_len": 64} if kind is StaticCache else {}
            cache = kind(config=model.config, **size)
            streamer = Interrupter(9)
            options = OPTIONS | {"cache": cache, "use_cuda_graph": flag, "disable_compile": True}
            with self.assertRaises(KeyboardInterrupt):
                generate(model, tiny_inputs(model), streamer=streamer, **options)
            prompt = streamer.seen[0][0]
            new_tokens = [column[0] for column in streamer.seen[1:-1]]
            ids = torch.tensor([prompt + new_tokens])
            output = generate(model, next_turn(tiny_inputs(model), ids), **options)
            results.append([output.sequences, cache_contents(cache)])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)

    def test_the_cache_grows_with_the_text(self):
        model = on_gpu("sliding", num_hidden_layers=1)
        with mock.patch.multiple(capacity, HORIZON=8, SLACK=4):
            self.assertLess(self.assert_exact(model, max_new_tokens=70), 30)

    def test_inference_mode_and_then_none(self):
        model = on_gpu("llama")
        with torch.inference_mode():
            self.assertEqual(self.assert_exact(model), 6)
        self.assertEqual(self.assert_exact(model), 2)

    def test_through_a_saved_config_and_a_pipeline(self):
        model = on_gpu("llama")
        folder = scratch_folder()
        write = functools.partial(pipeline, "text-generation", model=model, tokenizer=tiny_tokenizer(), device=0)
        options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False}
        expected = write()("a be", **options)
        GenerationConfig(use_cuda_graph=True).save_pretrained(folder)
        model.generation_config = GenerationConfig.from_pretrained(folder)
        model.passes()
        self.assertEqual(write()("a be", **options), expected)
        self.assertEqual(model.passes(), 6)


@require_torch_multi_gpu
class PlacementTest(ReplayTestCase):
    @parameterized.expand(costly_matrix(["llama", "hybrid", "bart"], ["split", "cut", "cuda:1"]))
    def test_plain(self, architecture, placement):
        model = on_gpu(architecture, placement)
        self.assertEqual(self.assert_exact(model, tiny_inputs(model, 2), **ALL_OUTPUTS), 6)

    @parameterized.expand(
        [
            ("split", "cuda:1", None),
            ("cuda:1", "split", None),
            ("cuda:0", "cpu", "no CUDA GPU"),
            ("offloaded", "cuda:1", "offloaded"),
        ]
    )
    def test_each_model_is_replayed_where_it_can_be(self, target, draft, reason):
        model = on_gpu("llama", target, num_hidden_layers=4)
        assistant = counted(placed(blurred(tiny_model("llama"), 0.1), draft))
        for _ in range(2):
            assistant.passes()
            passes = self.assert_exact(model, None, {"assistant_model": assistant}, reason=reason, max_new_tokens=40)
        is_target_replayed = passes < 6
        is_draft_replayed = assistant.passes() < 6
        self.assertEqual(is_target_replayed, target != "offloaded")
        self.assertEqual(is_draft_replayed, draft != "cpu")


@require_torch_gpu
class DraftTest(ReplayTestCase):
    @parameterized.expand(matrix(["llama", "sliding", "gpt2", "t5", "bart", "whisper"], [1, 3], [False, True]))
    def test_a_second_call_runs_little_python(self, architecture, rows, overlap):
        model = on_gpu(architecture)
        draft = counted(blurred(shallow_model(architecture), 0.04).to("cuda:0"))
        drafting = {"assistant_model": draft, "assistant_overlap": overlap, "num_assistant_tokens": 3}
        for length in (8, 11):
            draft.passes()
            inputs = on("cuda:0", tiny_inputs(model, rows, length))
            passes = self.assert_exact(model, inputs, drafting, max_new_tokens=40)
        self.assertLessEqual(passes + draft.passes(), 10)

    @parameterized.expand([("llama", 1), ("llama", 3), ("gpt2", 3), ("t5", 3)])
    def test_the_default_schedule_keeps_to_a_few_graphs(self, architecture, rows):
        model = on_gpu(architecture)
        drafting = {"assistant_model": blurred(shallow_model(architecture), 0.04).to("cuda:0")}
        for length in (8, 11):
            inputs = on("cuda:0", tiny_inputs(model, rows, length))
            passes = self.assert_exact(model, inputs, drafting, max_new_tokens=40)
        self.assertLessEqual(passes, 12)

    @parameterized.expand(
        [
            (lambda: {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1},),
            (lambda: {"assistant_early_exit": 1},),
            (lambda: other_tokenizer_draft("cuda:0"),),
            (lambda: {"assistant_model": on_gpu("llama", seed=1), "num_assistant_tokens_schedule": "measured"},),
            (lambda: {"assistant_model": on_gpu("sliding"), "assistant_cache": DynamicCache()},),
        ]
    )
    def test_kind_of_draft(self, make_drafting):
        self.assert_exact(on_gpu("llama"), None, make_drafting(), max_new_tokens=30, **ALL_OUTPUTS)

    @parameterized.expand([({"num_assistant_tokens_schedule": "constant"}, 3), ({"num_assistant_tokens": 5}, 5)])
    def test_the_length_suits_replay_unless_it_is_given(self, settings, length):
        model = on_gpu("llama")
        options = OPTIONS | {"assistant_model": on_gpu("llama"), "max_new_tokens": 24, "use_cuda_graph": True}
        stats = generate(model, tiny_inputs(model), **options, **settings).draft_stats
        self.assertEqual(stats.rounds, 24 // (length + 1))
        self.assertEqual(stats.drafted, stats.rounds * length)

    def test_a_recurrent_target_steps_aside(self):
        self.assert_exact(on_gpu("hybrid"), None, {"assistant_model": on_gpu("llama")}, reason="recurrent layers")


@require_torch_gpu
class ChangedModelTest(ReplayTestCase):
    CHANGES = {
        "cast": lambda model: model.double(),
        "new_weight": lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data),
        "weight_in_place": lambda model: model.lm_head.weight.data.neg_(),
        "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.01),
        "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
        "patched": lambda model: setattr(model.model.norm, "forward", lambda states: -states),
        "shared_module": lambda model: setattr(model.model.layers[1], "mlp", model.model.layers[0].mlp),
        "numpy_scalar": lambda model: setattr(model.model.layers[0].self_attn, "scaling", np.float32(3)),
    }

    def assert_follows(self, model, change, passes=6, **options):
        """The call after `change` has other logits than the one before, and those of plain decoding."""
        inputs = on("cuda:0", tiny_inputs(model))
        options = OPTIONS | {"output_logits": True} | options
        before = generate(model, inputs, use_cuda_graph=True, **options)
        change()
        model.passes()
        with warnings_of_replay() as seen:
            after = generate(model, inputs, use_cuda_graph=True, **options)
        self.assertEqual(seen, [])
        self.assertEqual(model.passes(), passes)
        self.assertFalse(torch.equal(after.logits[-1].double(), before.logits[-1].double()))
        assert_same_output(after, generate(model, inputs, **options))

    @parameterized.expand(CHANGES)
    def test_a_change_is_followed(self, name):
        model = on_gpu("llama")
        # A graph reads an edited weight as it is, and one whose weights have moved gets no trial.
        passes = {"weight_in_place": 2, "shared_module": 5, "new_weight": 5}.get(name, 6)
        self.assert_follows(model, lambda: self.CHANGES[name](model), passes)

    def test_a_move_and_back(self):
        model = on_gpu("llama")
        self.assert_exact(model)
        self.assertEqual(self.assert_exact(model.cpu().to("cuda:0"), **ALL_OUTPUTS), 5)

    def test_a_field_of_a_hook(self):
        model = on_gpu("llama")
        hook = Scale()
        add_hook_to_module(model.model.layers[0].mlp, hook)
        self.assert_follows(model, lambda: setattr(hook, "strength", 3.0))

    def test_a_bound_method(self):
        model = on_gpu("llama")
        mlp = model.model.layers[0].mlp
        del mlp.act_fn
        mlp.act_fn = types.MethodType(lambda _, states: states.relu(), mlp)
        self.assert_follows(model, lambda: setattr(mlp, "act_fn", types.MethodType(lambda _, x: x.tanh(), mlp)))

    def test_a_change_that_shows_only_at_later_positions(self):
        model = on_gpu("llama")
        settings = Settings(strength=100)
        rotary = model.model.rotary_emb.forward
        model.model.rotary_emb.forward = lambda x, position_ids: rotary(x, position_ids.clamp(max=settings.strength))
        self.assert_follows(model, lambda: setattr(settings, "strength", 15))

    def test_a_small_change_in_a_kernel_that_no_trace_shows(self):
        model = on_gpu("llama")
        settings = Settings()
        steer(model.model.norm, lambda states: unseen_scale(states, settings))
        self.assert_follows(model, lambda: setattr(settings, "strength", 1 + 1e-6))

    def test_a_change_that_shows_only_in_the_cache(self):
        """The state that a step leaves has no part in its own logits."""
        model = on_gpu("mamba")
        settings = Settings()

        def fade(outputs):
            state = outputs.cache.layers[0].recurrent_states[0]
            state.copy_(unseen_scale(state, settings))
            return outputs

        steer(model.backbone, fade)
        self.assert_follows(model, lambda: setattr(settings, "strength", -1.0))

    def test_no_graph_is_played_over_a_tensor_that_has_gone(self):
        model = on_gpu("llama")
        settings = Settings(torch.ones((), device=0))
        steer(model.model.norm, lambda states: states * settings.strength)
        self.assert_exact(model)
        (old,) = graph_cache_of(model, "target").recordings.values()
        settings.strength = settings.strength.clone()
        with spy(CapturedStep, "play") as play:
            self.assertEqual(self.assert_exact(model), 6)
        self.assertNotIn(old._captured, [call.args[0] for call in play.call_args_list])

    @parameterized.expand(["target", "draft"])
    def test_with_a_draft(self, changed):
        models = {"target": on_gpu("llama"), "draft": on_gpu("llama")}
        settings = Settings()
        steer(models[changed].model.norm, lambda states: states * settings.strength)
        inputs = on("cuda:0", tiny_inputs(models["target"]))
        options = OPTIONS | {"assistant_model": models["draft"], "max_new_tokens": 21}
        options |= {"num_assistant_tokens": 3, "assistant_confidence_threshold": 0}
        generate(models["target"], inputs, use_cuda_graph=True, **options)
        settings.strength = -1.0
        output = generate(models["target"], inputs, use_cuda_graph=True, **options)
        expected = generate(models["target"], inputs, use_cuda_graph=False, **options)
        assert_same_tokens(output.sequences, expected.sequences)
        self.assertEqual(output.draft_stats.accepted, expected.draft_stats.accepted)

    def test_state_that_begins_between_calls(self):
        model = on_gpu("llama")
        settings = model.model.norm.settings = Settings(strength=0)

        def count(states):
            settings.steps = 0 if states.shape[1] > 1 else settings.steps + settings.strength
            return states.roll(settings.steps // 9, -1)

        steer(model.model.norm, count)
        self.assertEqual(self.assert_exact(model), 6)
        settings.strength = 1
        self.assert_exact(model, reason="state in Python, in `model.norm.settings`")

    def test_after_gradient_checkpointing(self):
        model = get_peft_model(on_gpu("llama"), LoraConfig(target_modules=["q_proj"]))
        model.activation_checkpointing_enable()
        model.enable_input_require_grads()
        model = model.merge_and_unload().eval()
        model.activation_checkpointing_disable()
        self.assertEqual(self.assert_exact(model), 6)

    def test_adapters(self):
        config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        model = get_peft_model(on_gpu("llama"), config)
        model.add_adapter("other", config)
        model.eval()
        self.assertEqual([self.assert_exact(model) for _ in range(2)], [6, 2])
        with model.disable_adapter():
            self.assertEqual(self.assert_exact(model, **ALL_OUTPUTS), 6)
        model.set_adapter("other")
        self.assertEqual(self.assert_exact(model, **ALL_OUTPUTS), 6)

    def test_memory_is_bounded_and_freed_with_the_model(self):
        # cuBLAS keeps some memory after its first use.
        generate(on_gpu("llama"), {"input_ids": torch.tensor([[5]])}, use_cuda_graph=True, **OPTIONS)
        start = allocated()
        model = tiny_model("llama", num_hidden_layers=1).to("cuda:0")
        held = []
        for length in [200, 5, 330, 40, 90, 330]:
            generate(model, tiny_inputs(model, length=length), use_cuda_graph=True, **OPTIONS | {"max_new_tokens": 6})
            held.append(allocated())
        self.assertEqual(max(held), held[2])
        copy.deepcopy(model)
        reference = weakref.ref(model)
        del model
        self.assertEqual(allocated(), start)
        self.assertIsNone(reference())


@require_torch_gpu
class CostTest(ReplayTestCase):
    def test_the_cache_is_held_once(self):
        """It outweighs all else here."""
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        model = on_gpu("llama", num_hidden_layers=8, max_position_embeddings=2048, **heads)
        inputs = {"input_ids": torch.full((1, 1100), 5, device=0), "prefill_chunk_size": 220}
        size = 8 * 2 * model.config.hidden_size * 1100 * 4
        start = allocated()
        peaks = []
        for flag in (False, True, True):
            torch.cuda.reset_peak_memory_stats(0)
            model.generate(**inputs, max_new_tokens=4, eos_token_id=None, use_cuda_graph=flag)
            peaks.append(torch.cuda.max_memory_allocated(0) - start)
        if simulated_gpus.is_installed():  # a real graph also has a workspace of cuBLAS's
            self.assertLess(max(peaks) - peaks[0], size / 2)

    def test_without_room_for_a_copy_the_caller_gets_the_static_cache(self):
        model = on_gpu("llama")
        inputs = on("cuda:0", tiny_inputs(model))
        with mock.patch.object(key_views, "unshare", side_effect=torch.OutOfMemoryError):
            output = generate(model, inputs, use_cuda_graph=True, **OPTIONS)
        self.assertEqual(self.assert_exact(model, on("cuda:0", tiny_inputs(model, length=11))), 6)
        torch.testing.assert_close(
            cache_contents(output.cache), cache_contents(generate(model, inputs, **OPTIONS).cache)
        )

    def test_a_long_text_steps_aside(self):
        """On a GPU so slow that reading a few hundred keys takes as long as a layer's Python."""
        model = on_gpu("llama", max_position_embeddings=2048, num_attention_heads=4, num_key_value_heads=2)
        self.assert_exact(model, on("cuda:0", tiny_inputs(model, length=600)), max_new_tokens=4)
        with mock.patch.object(slowdowns, "_bandwidth", return_value=2e8):
            self.assertEqual(self.assert_exact(model), 6)  # with a shorter cache than the one that it kept
            self.assert_exact(model, on("cuda:0", tiny_inputs(model, length=600)), reason="so long", max_new_tokens=4)

    @parameterized.expand([(1, None), (4, "pinned expert for each token")])
    def test_pinned_experts_are_fetched_no_more_often(self, rows, reason):
        device_map = {"": 0, "model.layers.*.mlp.experts": "cpu"}
        model = counted(reloaded(shallow_model("mixtral"), device_map=device_map, offload_pinned=True))
        passes = self.assert_exact(model, on("cuda:0", tiny_inputs(model, rows)), reason=reason, max_new_tokens=8)
        self.assertEqual(passes, 8 if reason else 6)

    @parameterized.expand([("tf32", None), ("ieee", "other results than with its own")])
    def test_the_rounding_of_tf32_is_allowed_for(self, precision, reason):
        """A tiny model rounds alike on both caches, so it gets twice the error of a trained one."""
        model = on_gpu("llama")
        steer(model.lm_head, lambda logits: logits * (1.003 if is_cuda_stream_capturing() else 1))
        matmul = torch.backends.cuda.matmul
        self.addCleanup(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = precision
        self.assertEqual(self.assert_exact(model, reason=reason) == 6, reason is None)

    def test_a_failed_capture_is_seldom_tried_again(self):
        model = on_gpu("llama")
        tries = []
        failing = mock.patch.object(CapturedStep, "_capture", side_effect=RuntimeError("spoilt"))
        with failing as capture, mock.patch.object(failure, "CALLS_BETWEEN_TRIES", 2):
            for _ in range(4):
                self.assert_exact(model, reason="failed with RuntimeError: spoilt", max_new_tokens=4)
                tries.append(capture.call_count)
        self.assertEqual(tries, [1, 1, 1, 2])

    @unittest.skipUnless(simulated_gpus.is_installed(), "sets the free memory of simulated GPUs")
    def test_a_capture_that_lacked_memory_waits_for_more(self):
        model = on_gpu("llama")
        with simulated_gpus.free_memory({0: 2**24}):
            with mock.patch.object(CapturedStep, "_capture", side_effect=torch.OutOfMemoryError):
                self.assert_exact(model, reason="OutOfMemoryError")
            self.assertEqual(self.assert_exact(model, reason="OutOfMemoryError"), 16)
        self.assertEqual(self.assert_exact(model), 6)


@require_torch_gpu
class RefusalTest(ReplayTestCase):
    @parameterized.expand(
        [
            ("llama", "cpu", {}, "no CUDA GPU"),
            ("llama", "cuda:0", {"num_beams": 2}, "beams"),
            ("llama", "cuda:0", {"dola_layers": "low"}, "dola"),
            ("llama", "cuda:0", {"cache_implementation": "offloaded"}, "no static cache"),
            ("llama", "cuda:0", {"output_attentions": True}, "output_attentions"),
            ("dynamic_rope", "cuda:0", {}, "rescales"),
            ("longrope", "cuda:0", {}, "rescales"),
        ]
    )
    def test_known_before_a_step(self, architecture, placement, options, reason):
        model = on_gpu(architecture, placement)
        self.assertEqual(self.assert_exact(model, tiny_inputs(model), reason=reason, **options), 16)

    def test_a_bad_value(self):
        with self.assertRaisesRegex(ValueError, "use_cuda_graph"):
            generate(tiny_model("llama"), {"input_ids": torch.tensor([[5]])}, use_cuda_graph="false")

    def test_forward_hooks(self):
        model = on_gpu("llama")
        self.assert_exact(model)
        model.model.norm.register_forward_hook(lambda _, __, states: -states)
        self.assert_exact(model, reason="forward hooks of `model.norm`")

    def test_a_host_read_is_named_by_file_and_line(self):
        model = on_gpu("llama")
        model.model.norm.forward = lambda states: states / states.abs().max().item()
        line = model.model.norm.forward.__code__.co_firstlineno
        self.assert_exact(model, reason=f"host read.*test_replay.py:{line}")

    def test_state_on_a_module(self):
        model = on_gpu("llama")

        def forward(states):
            model.model.norm.steps = 0 if states.shape[1] > 1 else model.model.norm.steps + 1
            return states.roll(model.model.norm.steps // 9, -1)

        model.model.norm.forward = forward
        self.assert_exact(model, reason="state in Python, in `model.norm.steps`")

    def test_hidden_state_fails_the_second_replay(self):
        model = on_gpu("llama")
        steps = []
        model.model.norm.forward = lambda states: states.roll(len(steps), -1)

        def count_step(ids, scores):
            steps.append(None)
            return scores

        def make_options():
            steps.clear()
            return {"logits_processor": [count_step]}

        self.assert_exact(model, make_options=make_options, reason="a replay gave other results")

    def test_a_failed_capture_leaves_all_usable(self):
        model = on_gpu("llama")
        model.model.norm.forward = lambda x: x * (x.sum().item() if torch.cuda.is_current_stream_capturing() else 1)
        self.assert_exact(model, reason="failed with", do_sample=True, make_options=lambda: {"cache": DynamicCache()})
        del model.model.norm.forward
        self.assertEqual(self.assert_exact(model), 6)

    def test_past_the_last_position(self):
        self.assert_exact(on_gpu("llama", max_position_embeddings=18), reason="18 positions")

    def test_past_the_window_in_which_doge_keeps_all_keys(self):
        model = counted(build("DogeForCausalLM", keep_window_size=14, **DECODER).to("cuda:0"))
        self.assert_exact(model, reason="14 positions", **ALL_OUTPUTS)

    def test_a_second_thread_does_without(self):
        model = on_gpu("llama")
        results = []
        call = functools.partial(model.generate, **tiny_inputs(model), **OPTIONS)

        def meanwhile(ids, scores):
            if ids.shape[1] == 15:
                thread = threading.Thread(target=lambda: results.append(call(use_cuda_graph=True)))
                thread.start()
                thread.join()
            return scores

        with warnings_of_replay() as seen:
            results.append(call(use_cuda_graph=True, logits_processor=[meanwhile]))
        self.assertRegex("".join(seen), "in use by another thread")
        assert_same_tokens([each.sequences for each in results], [call().sequences] * 2)
