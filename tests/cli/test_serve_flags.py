"""What the flags of `transformers serve` load, and where. The right tokens are those without the flags."""

import functools
import json
from unittest import mock

import pytest
from click.testing import CliRunner

from transformers import CLIPImageProcessorPil, LlamaConfig, LlavaProcessor
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.drafting import device_for_threads
from transformers.cli.serving.engine import report
from transformers.cli.transformers import app
from transformers.placement.expert_cache.attachment import caches_in
from transformers.placement.offload.pinned import is_pinned
from transformers.testing_utils import require_torch_multi_gpu

from ..generation.test_replay import counted, warnings_of_replay
from ..placement_utils import DECODER, build, scratch_folder, tiny_inputs, tiny_model, tiny_tokenizer
from .checkpoints import draft, json_file, saved, target
from .serving_utils import InProcess, stop


SPLIT = {"": 0, "model.layers.2": 1, "model.layers.3": "cuda:1"}
# Whatever the clock says, it drafts in each round.
STEADY = {"num_assistant_tokens_schedule": "constant", "num_assistant_tokens": 3, "assistant_confidence_threshold": 0}


@functools.cache
def plain(architecture="llama"):
    return InProcess(target(architecture), device="cpu")


@functools.cache
def drafted(architecture="llama"):
    return InProcess(target(architecture), device="cpu", assistant_model=draft(architecture))


@functools.cache
def with_another_tokenizer():
    return saved(tiny_model("gpt2", vocab_size=len(tiny_tokenizer(1))), tiny_tokenizer(1))


def places(model):
    return {str(weight.device) for weight in model.parameters()}


def assert_drafts(server, **settings):
    answer = server.answer(**STEADY, **settings)
    assert answer.ids == plain().ask(**settings)
    assert answer.draft.accepted > 0


class TestRequests:
    def test_without_the_flags_nothing_is_added(self):
        assert plain().loader.placement is None and plain().answer().draft is None

    def test_the_schedule_is_measured(self):
        with mock.patch.object(drafted().model, "generate", wraps=drafted().model.generate) as generate:
            assert drafted().ask() == plain().ask()
        assert generate.call_args.kwargs["num_assistant_tokens_schedule"] == "measured"

    @pytest.mark.parametrize("noise,accepted,rejected", [(0, 9, 0), (100, 0, 3 * 9 + 2 + 1)])
    def test_counts(self, noise, accepted, rejected):
        answer = InProcess(target(), device="cpu", assistant_model=draft(noise=noise)).answer(**STEADY)
        assert answer.draft == (accepted, rejected)

    def test_a_stream_gets_single_tokens_and_then_the_counts(self):
        *tokens, (_, _, [(_, answer)]) = drafted().messages("a bad idea", STEADY, stream=True)
        assert [each for _, each, _ in tokens] == [[token] for token in plain().answer().tokens]
        assert answer.draft == drafted().answer(**STEADY).draft

    def test_an_answer_ends_inside_a_block(self):
        server, tokens = InProcess(target(), device="cpu", assistant_model=target()), plain().ask()
        for end in ({"eos_token_id": tokens[5]}, {"stops": (plain().tokenizer.decode(tokens[4:6]),)}):
            assert len(server.ask(**STEADY, **end)) <= 6
            assert_drafts(server, **end)

    @pytest.mark.parametrize("settings", [{"repetition_penalty": 1.5}, {"cache_implementation": "static"}])
    def test_settings_that_keep_the_draft(self, settings):
        assert_drafts(drafted(), **settings)

    def test_a_sample_without_a_seed_is_drafted(self):
        assert sum(drafted().answer(do_sample=True).draft) > 0

    @pytest.mark.parametrize(
        "architecture,settings",
        [
            ("llama", {"num_beams": 2}),
            ("llama", {"use_cache": False}),
            ("llama", {"dola_layers": "low"}),
            ("llama", {"do_sample": True, "seed": 3}),
            ("llama", {"do_sample": True, "top_k": 1, "num_return_sequences": 2}),
            ("sliding", {"cache_implementation": "static"}),
        ],
    )
    def test_settings_that_go_without_it(self, architecture, settings):
        answer = drafted(architecture).answer(**settings)
        assert answer.ids == plain(architecture).ask(**settings) and answer.draft == (0, 0)

    def test_the_seed_of_the_server_holds_too(self):
        server = InProcess(target(), device="cpu", assistant_model=draft(), default_seed=0)
        assert server.answer(do_sample=True).draft == (0, 0)
        assert_drafts(server)

    @pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_k": 1}])
    def test_another_tokenizer(self, settings):
        server = InProcess(target(), device="cpu", assistant_model=with_another_tokenizer())
        assert server.model.served_draft.tokenizer is not None
        assert server.ask(**settings) == plain().ask()

    def test_an_image_with_a_draft_that_reads_text_in_another_tokenizer(self):
        folder, answers = saved(tiny_model("llava")), []
        LlavaProcessor(CLIPImageProcessorPil(), tiny_tokenizer(), patch_size=4).save_pretrained(folder)
        for name in (None, with_another_tokenizer()):
            server = InProcess(folder, device="cpu", assistant_model=name)
            answers.append(server.ask(tiny_inputs(server.model), max_new_tokens=8))
        assert answers[0] == answers[1] and server.draft is not None

    def test_lookup_with_no_model(self):
        server = InProcess(target(), device="cpu", prompt_lookup=True)
        answer = server.answer("a bad idea, a bad idea", max_new_tokens=60, **STEADY)
        assert answer.ids == plain().ask("a bad idea, a bad idea", max_new_tokens=60)
        assert answer.draft.accepted > 0 and server.draft is None

    def test_padded_embeddings_are_not_another_tokenizer(self):
        padded = saved(tiny_model("llama", vocab_size=72), tiny_tokenizer())
        assert InProcess(target(), device="cpu", assistant_model=padded).model.served_draft.tokenizer is None


class TestOnDemand:
    @pytest.mark.parametrize("architecture", ["whisper", "bart", "rwkv"])
    def test_a_model_that_cannot_take_the_draft_loads_without_it(self, architecture):
        server = InProcess(device="cpu", assistant_model=draft())
        with mock.patch.object(server.loader, "load_processor", return_value=tiny_tokenizer()):
            server.load(rwkv() if architecture == "rwkv" else target(architecture))
        assert server.draft is None
        server.load(target())
        assert_drafts(server)

    def test_a_map_for_another_model_is_refused_as_it_loads(self):
        server = InProcess(device_map=json_file({"model": "cpu", "lm_head": "cpu"}))
        with pytest.raises(ValueError, match="--device-map .* no place to 'transformer"):
            server.load(target("gpt2"))


@require_torch_multi_gpu
class TestPlacement:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_a_bare_map(self, encoding):
        server = InProcess(target(), device_map=json_file(SPLIT, encoding))
        assert places(server.model) == {"cuda:0", "cuda:1"} and server.ask() == plain().ask()

    @pytest.mark.parametrize(
        "flags,on",
        [
            ({"device": "cpu"}, "cpu"),
            ({"device": "1"}, "cuda:1"),
            ({}, "cuda:0"),
            ({"device": "cuda:0", "assistant_device": "CUDA:1"}, "cuda:1"),
            ({"device": "cuda:0", "assistant_device": "cpu"}, "cpu"),
            ({"device_map": {"model": "cpu", "lm_head": 1}}, "cuda:1"),
            ({"device_map": {"device_map": SPLIT, "assistant_device_map": {"": 1}}}, "cuda:1"),
            (
                {"device_map": {"device_map": SPLIT, "assistant_device_map": {"": 9}}, "assistant_device": "0"},
                "cuda:0",
            ),
            ({"max_memory": "0=1GB,1=1GB"}, "cuda:1"),
            ({"max_memory": "0=1GB,1=1GB", "assistant_device": "cpu"}, "cpu"),
            ({"max_memory": "1=1GB", "device": "sequential"}, "cuda:1"),
        ],
    )
    def test_where_the_draft_goes(self, flags, on):
        flags = {name: json_file(value) if name == "device_map" else value for name, value in flags.items()}
        server = InProcess(target(), assistant_model=draft(), **flags)
        assert places(server.draft) == {on}
        assert (device_for_threads(server.model).type == "cpu") == (on == "cpu")
        assert_drafts(server)

    def test_max_memory_gives_the_plan_of_the_placement_command(self):
        memory = "0=95kB,1=95kB,cpu=1GB"
        arguments = [target(), "--assistant", draft(), "--max-memory", memory, "--max-length", "24", "--json"]
        plan = CliRunner().invoke(app, ["placement", *arguments]).stdout
        assert set(json.loads(plan)["device_map"].values()) == {0, 1}
        for flags in ({"max_memory": memory, "max_model_len": 24}, {"device_map": json_file(plan)}):
            server = InProcess(target(), assistant_model=draft(), **flags)
            assert server.model.hf_device_map == json.loads(plan)["device_map"]
            assert places(server.draft) == {"cpu"}
            assert_drafts(server)

    @pytest.mark.parametrize("has_draft", [False, True])
    def test_pinned_and_replayed(self, has_draft):
        flags = {"assistant_model": draft(), "assistant_device": "1"} if has_draft else {}
        offloaded = json_file({"": 0, "model.layers.1": "cpu"})
        server = InProcess(target(), device_map=offloaded, offload_pinned=True, use_cuda_graph=True, **flags)
        assert is_pinned(server.model.model.layers[1].mlp.up_proj.weight)
        model, expected = counted(server.model), plain().ask(max_new_tokens=24)
        with warnings_of_replay() as seen:
            for _ in range(2):
                model.passes()
                assert server.ask(max_new_tokens=24, **STEADY) == expected
        assert not seen and model.passes() <= 4

    @pytest.mark.parametrize(
        "flags", [{}, {"continuous_batching": True, "cb_num_blocks": 16, "cb_max_batch_tokens": 64}]
    )
    def test_a_cache_of_experts(self, flags):
        offloaded = json_file({"": 0, "model.layers.*.mlp.experts": "cpu"})
        server = InProcess(target("mixtral"), device_map=offloaded, expert_cache="75kB", **flags)
        assert [cache.size for cache in caches_in(server.model).values()] == [3 * 6144] * 4
        assert server.ask(max_new_tokens=12) == plain("mixtral").ask(max_new_tokens=12)
        stop(server.runner)

    @pytest.mark.parametrize("flags", [{}, {"continuous_batching": True, "cb_num_blocks": 4}])
    def test_a_plans_chunk_is_applied_and_logged(self, flags):
        plan = json_file({"device_map": {"": 0, "model.layers.1": "cpu"}, "prefill_chunk_size": 4})
        with mock.patch.object(report.logger, "info") as info:
            server = InProcess(target(), device_map=plan, **flags)
        widths = []
        server.model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
        assert server.ask("a bad idea at noon") == plain().ask("a bad idea at noon") and max(widths) == 4
        stop(server.runner)
        log = "\n".join(call.args[0] for call in info.call_args_list)
        assert all(words in log for words in ("on cuda:0", "on cpu", "chunks of 4", "Replay: off", "prefixes: on")), (
            log
        )

    @pytest.mark.parametrize("flag", [None, "100kB"])
    def test_the_plan_counts_the_prefixes(self, flag):
        def room(**flags):
            server = InProcess(target(), max_model_len=24, prefix_cache=flag, **flags)
            return server.runner.answerer.prefixes.capacity

        if flag is None:
            assert 0 < room(max_memory="cpu=1MB") < 1_000_000 - 50_000
        else:
            assert room(max_memory="cpu=1MB") == 100_000
            with pytest.raises(ValueError, match="--max-memory"):
                room(max_memory="cpu=130kB")


def test_continuous_batching_takes_use_cuda_graph_as_its_own():
    assert InProcess(continuous_batching=True, use_cuda_graph=True).generation_state.cb_config.use_cuda_graph


def test_a_fault_that_only_loading_shows_crosses_without_a_traceback():
    LlamaConfig(**DECODER).save_pretrained(without_weights := scratch_folder())
    server, pipe = InProcess(assistant_model=without_weights), mock.Mock()
    load = functools.partial(server.loader.load_model_and_processor, target())
    with mock.patch.object(model_manager.logger, "exception") as traceback:
        model_manager.EngineClient.run_engine(load, server.generation_state, None, [], pipe, False, server.log_level)
    (error,) = pipe.send.call_args.args
    assert isinstance(error, ValueError) and f"--assistant-model {without_weights}" in str(error)
    traceback.assert_not_called()


@functools.cache
def rwkv():
    return saved(build("RwkvForCausalLM", vocab_size=64, hidden_size=16, num_hidden_layers=2), tiny_tokenizer())


FOLDERS = {
    "TARGET": target,
    "DRAFT": draft,
    "WHISPER": lambda: target("whisper"),
    "RWKV": rwkv,
    "ENCODER": lambda: saved(build("BertModel", **DECODER)),
    "EMPTY": scratch_folder,
}


@pytest.mark.parametrize(
    "arguments,content,words",
    [
        ("--prefix-cache 8", None, ["--prefix-cache", "Did you mean 8GiB?"]),
        ("TARGET --max-memory cpu=1GB --prefix-cache 2GB", None, ["--prefix-cache", "--max-memory"]),
        ("--assistant-device cpu", None, ["--assistant-device needs --assistant-model"]),
        ("--assistant-model DRAFT --assistant-device cuda:99", None, ["--assistant-device", "cuda:99"]),
        ("--assistant-model DRAFT --assistant-device gpu1", None, ["--assistant-device", "Did you mean 'cuda:1'"]),
        ("--assistant-model DRAFT --assistant-device disk", None, ["--assistant-device", "disk"]),
        ("--assistant-model DRAFT --assistant-device meta", None, ["--assistant-device", "meta"]),
        ("--assistant-model DRAFT --device 99", None, ["--device", "99"]),
        ("--assistant-model /no/such/draft", None, ["--assistant-model /no/such/draft"]),
        ("--assistant-model EMPTY", None, ["--assistant-model"]),
        ("--assistant-model ENCODER", None, ["--assistant-model", "BertModel"]),
        ("--assistant-model WHISPER", None, ["--assistant-model", "whisper"]),
        ("WHISPER --assistant-model DRAFT", None, ["--assistant-model", "whisper"]),
        ("RWKV --assistant-model DRAFT", None, ["--assistant-model", "RwkvForCausalLM"]),
        ("--max-memory cpu=24", None, ["--max-memory", "Did you mean 24GiB?"]),
        ("--max-memory 99=24GiB", None, ["--max-memory", "99"]),
        ("--max-memory cpu=1GB --device cpu", None, ["--max-memory", "--device cpu"]),
        ("TARGET --max-memory cpu=200kB", None, ["--max-memory", "would fit with --max-model-len"]),
        ("TARGET --max-memory cpu=1kB --assistant-model DRAFT --assistant-device cpu", None, ["--assistant-device"]),
        ("--device-map missing.json", None, ["--device-map", "missing.json"]),
        ("--expert-cache 8", None, ["--expert-cache", "Did you mean 8GiB?"]),
        ("--device-map auto", None, ["Did you mean --device auto?"]),
        ("--offload-pinned --device balance", None, ["--device", "Did you mean 'balanced'?"]),
        ("--offload-pinned --device banana", None, ["--device", "Write a GPU's index"]),
        ("--device cpu", {"": "cpu"}, ["--device-map", "--device:"]),
        ("--max-memory cpu=1GB", {"": "cpu"}, ["--device-map", "--max-memory"]),
        ("", '{"model": 0,', ["--device-map", "map.json", "not a device map in JSON"]),
        ("", {}, ["--device-map", "map.json"]),
        ("", {"": None}, ["--device-map", "not a device"]),
        ("", {"": "cpu", "lm_head": 99}, ["--device-map", "'lm_head'", "99"]),
        ("TARGET", {"model": "cpu"}, ["--device-map", "no place to 'lm_head'"]),
        ("TARGET", {"modle": "cpu", "lm_head": "cpu"}, ["--device-map", "did you mean 'model'"]),
        (
            "--assistant-model DRAFT",
            {"device_map": {"": "cpu"}, "assistant_device_map": {"model": "cpu"}},
            ["--device-map", "for the draft", "'lm_head'"],
        ),
        ("--dtype int3000", None, ["dtype", "int3000"]),
        ("--chat-template-kwargs []", None, ["--chat-template-kwargs"]),
    ],
)
def test_bad_input_ends_the_start_with_one_line(arguments, content, words):
    arguments = [FOLDERS[each]() if each in FOLDERS else each for each in arguments.split()]
    if content is not None:
        arguments += ["--device-map", json_file(content)]
    with mock.patch.object(Serve, "run"):
        result = CliRunner().invoke(app, ["serve", *arguments])
    (line,) = result.output.splitlines()
    assert type(result.exception) is SystemExit and result.exit_code == 1
    assert all(word in line for word in words), line
