"""Continuous batching gives the tokens of one device under any placement, with each layer's pages on its own GPU."""

import gc
import threading
import unittest
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import torch
from accelerate import cpu_offload, dispatch_model
from parameterized import parameterized
from peft import LoraConfig

import simulated_gpus
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import PagedAttentionCache
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.utils import logger
from transformers.testing_utils import require_torch_multi_gpu

from ..placement_utils import DECODER, build, count_forwards, placed, placement_map, reloaded, tiny_model


PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12, 13], [5, 6, 7, 8, 9, 10, 11, 12, 20, 21], [30, 31, 32]]
SMALL = {"page_size": 4, "max_batch_tokens": 16, "seed": 0}
SLIDING, FULL = "sliding_attention", "full_attention"
WINDOWS = DECODER | {"head_dim": 8, "use_sliding_window": True, "sliding_window": 6}
LATENTS = DECODER | {"kv_lora_rank": 8, "q_lora_rank": 8, "first_k_dense_replace": 4}
LATENTS |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
PAGE_BYTES = 2 * 16 * 4 * 4  # keys and values, of 4 tokens
MIB = 2**20
needs_simulator = unittest.skipUnless(simulated_gpus.is_installed(), "sets the free memory of simulated GPUs")


def setUpModule():
    gc.freeze()  # every manager ends with a collection, which would take most of the time


def tearDownModule():
    gc.unfreeze()


def model_of(kind):
    if kind == "mixed":  # the types' blocks differ in size, and each GPU has another part of each
        layer_types = [SLIDING, SLIDING, FULL, SLIDING, FULL]
        return build("Qwen3ForCausalLM", **WINDOWS | {"num_hidden_layers": 5, "layer_types": layer_types})
    return build("DeepseekV3ForCausalLM", **LATENTS) if kind == "latents" else tiny_model(kind)


def by_layers(model, layers, rest=0, **options):
    """A copy with each layer on its device in `layers`."""
    device_map = dict.fromkeys(placement_map(model, "split"), rest)
    device_map |= {f"model.layers.{index}": device for index, device in enumerate(layers)}
    return reloaded(model, device_map=device_map, **options)


def configs(generation=None, **batching):
    return {
        "generation_config": GenerationConfig(max_new_tokens=5, eos_token_id=-1, **generation or {}),
        "continuous_batching_config": ContinuousBatchingConfig(**SMALL | {"num_blocks": 24} | batching),
    }


def tokens_of(results):
    assert results and [result.error for result in results] == [None] * len(results)
    return {result.request_id: result.generated_tokens for result in results}


def batched(model, generation=None, **batching):
    return tokens_of(model.generate_batch(PROMPTS, **configs(generation, **batching)).values())


def generated(model):
    options = {"max_new_tokens": 5, "eos_token_id": None}
    rows = [model.generate(torch.tensor([ids], device=0), **options)[0, len(ids) :].tolist() for ids in PROMPTS]
    return {f"req_{index}": row for index, row in enumerate(rows)}


@cache
def plain_tokens(kind):
    return generated(placed(model_of(kind), 0))


def answer(manager, prompt):
    result = manager.get_result(manager.add_request(prompt), timeout=60)
    assert result.error is None
    return result.generated_tokens


@contextmanager
def paused_after_one_pass(manager, prompt):
    """The request for `prompt` is then in flight."""
    step, has_stepped = ContinuousBatchProcessor._generation_step, threading.Event()

    def step_and_wait(processor, model):
        step(processor, model)
        has_stepped.set()
        while not manager.background_thread_status.is_pause_requested():
            manager._wake_up_loop.wait(0.01)

    with ExitStack() as pause:
        with mock.patch.object(ContinuousBatchProcessor, "_generation_step", step_and_wait):
            manager.add_request(prompt)
            assert has_stepped.wait(60)
            pause.enter_context(manager.pause())
        yield


def warmed_up(model, **batching):
    manager = model.init_continuous_batching(**configs(**batching))
    manager.warmup()
    return manager


def allocated():
    return torch.tensor([torch.cuda.memory_allocated(gpu) for gpu in (0, 1)])


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@require_torch_multi_gpu
class PlacementTest(unittest.TestCase):
    @parameterized.expand(
        [("llama", placement) for placement in ("split", "cut", "offloaded")]
        + [("mixed", "cut"), ("sliding", "split"), ("latents", "split"), ("mixtral", "split"), ("mixtral", "disk")]
    )
    def test_tokens(self, kind, placement):
        self.assertEqual(batched(placed(model_of(kind), placement)), plain_tokens(kind))

    @parameterized.expand(
        [
            ("backwards", [1, 1, 0, 0, 0], 1, {}),
            ("no_layer_with_the_inputs", [1] * 5, 0, {}),
            ("a_type_per_gpu", [0, 0, 1, 0, 1], 0, {"attn_implementation": "eager"}),
            ("offloaded", [0, "cpu", 1, "disk", 1], 0, {}),
            ("pinned", [0, "cpu", 1, 1, "cpu"], 0, {"offload_pinned": True}),
        ]
    )
    def test_maps(self, _, layers, rest, options):
        self.assertEqual(batched(by_layers(model_of("mixed"), layers, rest, **options)), plain_tokens("mixed"))

    def test_a_map_that_parts_keys_from_values(self):
        model = model_of("llama")
        leaves = [name for name, module in model.named_modules() if not list(module.children())]
        dispatch_model(model, {name: int(name.endswith("k_proj")) for name in leaves})
        self.assertEqual(batched(model), plain_tokens("llama"))

    def test_a_model_inside_a_dispatched_wrapper(self):
        model = model_of("llama")
        dispatch_model(
            torch.nn.Sequential(model), {f"0.{name}": gpu for name, gpu in placement_map(model, "split").items()}
        )
        self.assertEqual(batched(model), plain_tokens("llama"))

    @parameterized.expand([("split", "cannot span cuda:0 and cuda:1"), ("offloaded", "offloaded weights")])
    def test_graphs_step_aside(self, placement, reason):
        model = placed(model_of("llama"), placement)
        with self.assertLogs(logger, "WARNING") as logs:
            self.assertEqual(batched(model, use_cuda_graph=True, use_async_batching=True), plain_tokens("llama"))
        self.assertIn(reason, logs.output[0])
        with self.assertLogs(logger, "WARNING"):
            model.init_continuous_batching(**configs(q_padding_interval_size=8))
        with self.assertNoLogs(logger, "WARNING"):
            model.init_continuous_batching(**configs())


@require_torch_multi_gpu
class FeatureTest(unittest.TestCase):
    @parameterized.expand(["llama", "mixed"])
    def test_samples_of_forked_requests(self, kind):
        model, options = model_of(kind), {"do_sample": True, "temperature": 2.0, "num_return_sequences": 2}
        self.assertEqual(batched(placed(model, "split"), options), batched(placed(model, 0), options))

    def test_processors_per_request_and_a_shared_prefix(self):
        def run(model):
            settings = configs({"do_sample": True, "top_k": 5, "temperature": 2.0}, per_request_processors=True)
            results, lengths = [], []
            with model.continuous_batching_context_manager(**settings) as manager:
                model.model.norm.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
                for ids, top_k in zip(PROMPTS[:2], (1, 20)):
                    manager.add_request(ids, top_k=top_k)
                    results.append(manager.get_result(timeout=60))
            self.assertEqual(lengths[::5], [9, 2])
            return tokens_of(results)

        model = model_of("llama")
        self.assertEqual(run(placed(model, "split")), run(placed(model, 0)))

    @parameterized.expand([("llama", 7), ("mixed", 4)])
    def test_blocks_wait_in_ram(self, kind, num_blocks):
        from transformers.generation.continuous_batching.split_cache import SplitPagedCache

        model = placed(model_of(kind), "split")
        options = {"num_blocks": num_blocks, "cpu_offload_space": 1e-3, "safety_margin": 0.0}
        with spy(SplitPagedCache, "load_blocks") as load:
            self.assertEqual(batched(model, allow_block_sharing=False, **options), plain_tokens(kind))
        load.assert_called()

    def test_a_pause_releases_the_pages_on_every_gpu(self):
        model = by_layers(model_of("llama"), [0, 1, 1, 1])
        with model.continuous_batching_context_manager(**configs()) as manager:
            with paused_after_one_pass(manager, PROMPTS[0]):
                gc.collect()
                before = allocated()
                with manager.pause(release_memory=True) as released:
                    self.assertEqual((before - allocated()).tolist(), [26 * PAGE_BYTES, 3 * 26 * PAGE_BYTES])
            self.assertEqual(released, 4 * 26 * PAGE_BYTES)
            result = manager.get_result(timeout=60)  # it goes on from the restored pages
        self.assertEqual(tokens_of([result]), {"req_0": plain_tokens("llama")["req_0"]})

    def test_a_block_table_leads_to_the_layers_pages(self):
        """Flash attention, which reads the cache through the table, may not be installed."""
        paged = warmed_up(by_layers(model_of("llama"), [0, 1, 1, 1])).batch_processor.cache
        group = paged.cache_allocators[FULL]
        group.block_table["request"] = [7, 3]
        table = torch.full((1, 1, 3), -1, dtype=torch.int32)
        paged.fill_block_table("request", 0, 8, table.numpy()[:, 0])
        rows = torch.tensor(group.get_write_indices("request", 0, 8), device=0)
        lengths = {"cu_seq_lens_k": {FULL: rows}, "max_length_k": {FULL: 8}}
        states = [torch.randn(2, 1, 2, 8, 8, device=gpu) for gpu in (0, 1, 1, 1)]
        for layer, pair in enumerate(states):
            paged.update(*pair, layer, lengths | {"write_index": [rows], "read_index": [rows[:0]]})
        for layer, pair in enumerate(states):
            paged.update(*pair, layer, kwargs := lengths | {"block_table": table.to(0)})
            *pages, padding = kwargs["block_table"][0].tolist()
            found = torch.stack([kwargs[name][pages].flatten(0, 1) for name in ("k_cache", "v_cache")])
            torch.testing.assert_close(found, pair[:, 0].transpose(1, 2))
            self.assertEqual((padding, kwargs["block_table"].dtype), (-1, torch.int32))


def with_adapters(placement=0):
    model = model_of("llama")
    for name in ("other", "active"):
        model.add_adapter(LoraConfig(r=4, lora_alpha=32, target_modules=["v_proj"], init_lora_weights=False), name)
    return model.eval().to(placement)


def values(model):
    return model.model.layers[0].self_attn.v_proj


def fused_step(model):
    """Unlike other steps, it leaves the weight's version as it was."""
    weight = values(model).weight
    weight.grad = weight.detach().clone()
    torch.optim.AdamW([weight], lr=1.0, fused=True).step()


@require_torch_multi_gpu
class ChangedModelTest(unittest.TestCase):
    """The right tokens are those of `generate()` with the model as it then is."""

    CHANGES = {
        "edited_through_data": lambda model: values(model).weight.data.neg_(),
        "new_weight": lambda model: setattr(values(model).weight, "data", -values(model).weight.data),
        "other_adapter": lambda model: model.set_adapter("other"),
        "disabled_adapter": lambda model: model.disable_adapters(),
        "rescaled_adapter": lambda model: values(model).scale_layer(-3),
    }
    GRAPHS = {"use_cuda_graph": (False, True)}

    def kept(self, model, **batching):
        results = model.generate_batch(PROMPTS, **configs(**batching), persistent_manager=True, warmup=False)
        return list(tokens_of(results.values()).values())

    @parameterized.expand(CHANGES)
    def test_between_sessions(self, name):
        model = with_adapters()
        before = self.kept(model, **self.GRAPHS)
        self.CHANGES[name](model)
        expected = list(generated(model).values())
        self.assertNotEqual(expected, before)
        self.assertEqual(self.kept(model), expected)

    def test_graphs_outlast_an_edit_in_place(self):
        model = with_adapters()
        self.kept(model, **self.GRAPHS)
        with spy(torch.cuda.CUDAGraph, "capture_begin") as capture, spy(torch.cuda.CUDAGraph, "replay") as replay:
            self.CHANGES["edited_through_data"](model)
            self.kept(model)
        capture.assert_not_called()
        replay.assert_called()

    def test_moves_and_a_cast(self):
        model = placed(model_of("llama"), 0)
        self.kept(model, **self.GRAPHS)
        for place in ("split", 1, "offloaded"):
            model.set_device_map(placement_map(model, place) if isinstance(place, str) else place)
            self.assertEqual(self.kept(model), list(plain_tokens("llama").values()))
        model.to(0).double()
        self.assertEqual(self.kept(model), list(generated(model).values()))

    def test_after_training(self):
        model = placed(tiny_model("gpt2", resid_pdrop=0.5), 0)
        expected = self.kept(model)
        self.assertEqual(self.kept(model.train()), expected)

    @parameterized.expand(["edited_through_data", "other_adapter"])
    def test_in_a_pause_with_a_request_in_flight(self, name):
        model, prompt = with_adapters(), PROMPTS[0][:7]
        with model.continuous_batching_context_manager(**configs(**self.GRAPHS), warmup=False) as manager:
            answer(manager, PROMPTS[2])  # which captures a graph
            with paused_after_one_pass(manager, prompt):
                self.CHANGES[name](model)
            longer = prompt + manager.get_result(timeout=60).generated_tokens
            tokens = answer(manager, longer)
        expected = model.generate(torch.tensor([longer], device=0), max_new_tokens=5, eos_token_id=None)
        self.assertEqual(tokens, expected[0, -5:].tolist())

    IDLE_CHANGES = {
        "other_adapter": CHANGES["other_adapter"],
        "edited_through_data": CHANGES["edited_through_data"],
        "fused_optimizer": fused_step,
        "hook": lambda model: values(model).register_forward_hook(lambda _, __, output: -output),
    }

    @parameterized.expand(IDLE_CHANGES)
    def test_while_idle(self, name):
        model = with_adapters()
        with model.continuous_batching_context_manager(**configs(**self.GRAPHS), warmup=False) as manager:
            before = answer(manager, PROMPTS[0])
            self.IDLE_CHANGES[name](model)
            tokens = answer(manager, PROMPTS[0])
        self.assertNotEqual(tokens, before)
        self.assertEqual(tokens, generated(model)["req_0"])


@require_torch_multi_gpu
class MemoryTest(unittest.TestCase):
    def sized(self, model, free):
        """The manager, and the part of its free memory that each GPU then has in use."""
        gc.collect()
        before = allocated()
        with simulated_gpus.free_memory({gpu: size * MIB for gpu, size in enumerate(free)}):
            manager = warmed_up(model, num_blocks=None, page_size=256)
        return manager, (allocated() - before) / (torch.tensor(free) * MIB)

    def test_a_gpu_holds_the_pages_of_its_layers_alone(self):
        model = by_layers(model_of("llama"), [0, 0, 0, 1])
        gc.collect()
        before = allocated()
        manager = warmed_up(model, num_blocks=254)
        sizes = [len(share.cache_tensor) for share in manager.batch_processor.cache.shares]
        self.assertEqual(sizes, [3 * 256 * PAGE_BYTES, 256 * PAGE_BYTES])
        if simulated_gpus.is_installed():  # a real GPU also gets a workspace
            self.assertEqual((allocated() - before)[1], sizes[1])

    @parameterized.expand([([0, 0, 1, 1], (20, 200), 0), ([0, 0, 1, 1], (200, 20), 1), ([0, 1, 1, 1], (30, 40), 1)])
    @needs_simulator
    def test_the_gpu_with_the_least_room_for_its_share_sets_the_size(self, layers, free, tightest):
        _, used = self.sized(by_layers(model_of("llama"), layers), free)
        self.assertEqual(used.argmax(), tightest)
        self.assertTrue(0.4 < used[tightest] <= 0.9, used)

    @needs_simulator
    def test_room_is_left_for_a_step_that_reads_the_whole_cache(self):
        model = by_layers(model_of("llama"), [0, 0, 0, 1], attn_implementation="eager")
        with simulated_gpus.free_memory({0: 200 * MIB, 1: 16 * MIB}):
            processor = warmed_up(model, num_blocks=None, page_size=256).batch_processor
            length = processor.cache.max_single_request_tokens
            processor.model_runner._measure_peak_memory(model, 1, 16, length - 16)

    @needs_simulator
    def test_a_gpu_without_pages_sets_no_limit_and_no_pass_is_repeated(self):
        model = model_of("llama")
        models = [placed(model, 0), reloaded(model, device_map={"model": 0, "lm_head": 1})]
        with ExitStack() as stack:
            calls = [stack.enter_context(count_forwards(each)) for each in models]
            whole, split = (self.sized(each, (30, 1))[0].continuous_batching_config.num_sectors for each in models)
        self.assertAlmostEqual(split, whole, delta=1)
        self.assertEqual(len(calls[1]), len(calls[0]))

    @needs_simulator
    def test_a_full_gpu_is_named(self):
        model = by_layers(model_of("llama"), [0, 0, 1, 1])
        with simulated_gpus.free_memory({1: 20 * MIB}), self.assertRaisesRegex(MemoryError, "On cuda:1"):
            warmed_up(model, num_blocks=None, page_size=256, max_memory_percent=0.005)


@require_torch_multi_gpu
class OneDeviceTest(unittest.TestCase):
    @needs_simulator
    def test_the_cache_is_sized_by_the_models_gpu(self):
        with simulated_gpus.free_memory({0: 200 * MIB, 1: 20 * MIB}):
            tokens = batched(placed(model_of("llama"), 1), num_blocks=None, page_size=256)
        self.assertEqual(tokens, plain_tokens("llama"))

    def test_a_draft_that_it_does_not_take_gets_a_warning(self):
        model = placed(model_of("llama"), 0)
        with self.assertLogs(logger, "WARNING") as logs:
            results = model.generate_batch(PROMPTS, **configs({"assistant_early_exit": 2}), assistant_model=model)
        self.assertEqual(len(logs.output), 1)
        self.assertIn("`assistant_early_exit` is ignored", logs.output[0])
        self.assertEqual(tokens_of(results.values()), plain_tokens("llama"))

    def test_it_keeps_upstreams_cache(self):
        for model in (placed(model_of("llama"), 1), cpu_offload(model_of("llama"), torch.device("cuda", 1))):
            self.assertIs(type(warmed_up(model).batch_processor.cache), PagedAttentionCache)

    def test_pinned_weights_keep_their_graphs(self):
        model = by_layers(model_of("llama"), [0, "cpu", "cpu", 0], offload_pinned=True)
        with spy(torch.cuda.CUDAGraph, "replay") as replay:
            self.assertEqual(batched(model, use_cuda_graph=(False, True)), plain_tokens("llama"))
        replay.assert_called()
