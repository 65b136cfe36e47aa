"""An offloaded model gives the result of one device, whatever is done to it."""

import copy
import gc
import os
import threading
from unittest import mock

import accelerate
import cloudpickle
import peft
import pytest
import torch

import transformers
from transformers import BitsAndBytesConfig
from transformers.placement.offload import pages

from ..generation.test_replay import counted, warnings_of_replay
from ..matrices import matrix
from ..placement_utils import (
    ALL_OUTPUTS,
    VISION,
    assert_same_output,
    blurred,
    build,
    generate,
    map_entries,
    on,
    reloaded,
    scratch_folder,
    tiny_inputs,
    tiny_model,
)


pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore"),
]
WAYS = ["cpu", "disk", "pinned"]
OPTIONS = {"max_new_tokens": 6, "eos_token_id": None, **ALL_OUTPUTS}


def offloading(model, way):
    """Arguments of `from_pretrained` that leave only the first block on the GPU."""
    entries = map_entries(model)
    first = next(name for name in entries if name.endswith(".0"))
    device_map = {name: 0 if name == first else way.replace("pinned", "cpu") for name in entries}
    return {"device_map": device_map, "offload_pinned": way == "pinned"}


def offloaded(model, way):
    return reloaded(model, **offloading(model, way))


def saved(model):
    model.save_pretrained(folder := scratch_folder())
    return folder


def assert_same_logits(model, reference):
    inputs = tiny_inputs(reference, 2)
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if reference.config.is_encoder_decoder else {}
    with torch.no_grad():
        actual, expected = model(**on("cuda:0", inputs)).logits, reference(**inputs).logits
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-3, atol=1e-3)


def warnings_of(module):
    return mock.patch.object(transformers.logging.get_logger(f"transformers.placement.offload.{module}"), "warning")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("architecture", ["llama", "mixtral", "gpt2", "t5", "hybrid"])
def test_generate_copy_cast_and_save(architecture, way):
    reference = tiny_model(architecture)
    model, inputs = offloaded(reference, way), tiny_inputs(reference, 2)
    assert_same_output(generate(model, inputs, **OPTIONS), generate(reference, inputs, **OPTIONS))
    assert_same_logits(type(model).from_pretrained(saved(model), device_map=0), reference)
    twin = copy.deepcopy(model).float() if architecture == "mixtral" else copy.deepcopy(model).double()
    assert_same_logits(twin, reference.to(twin.dtype))
    assert [*map(is_off_gpu, twin.parameters())] == [*map(is_off_gpu, model.parameters())]


def is_off_gpu(weight):
    return weight.is_cpu or pages.host_view(weight) is not None


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_experts(implementation, way):
    reference = tiny_model("mixtral", num_local_experts=8)
    assert_same_logits(
        reloaded(reference, experts_implementation=implementation, **offloading(reference, way)), reference
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5", "bart"])
def test_resize(architecture, way):
    reference = tiny_model(architecture)
    model = offloaded(reference, way)
    for each in (model, reference):
        each.resize_token_embeddings(70, mean_resizing=False)
        with torch.no_grad():
            each.get_input_embeddings().weight[64:] = each.get_output_embeddings().weight[64:] = 0.5
    assert is_off_gpu(model.get_input_embeddings().weight) and is_off_gpu(model.get_output_embeddings().weight)
    assert_same_logits(model, reference)
    assert_same_logits(type(model).from_pretrained(saved(model), device_map=0), reference)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("labels_saved", [None, 2])
def test_a_head_that_the_checkpoint_lacks_or_has_in_another_size(labels_saved, way):
    kind, source = transformers.LlamaForSequenceClassification, tiny_model("llama")
    folder = saved(source if labels_saved is None else kind(source.config))

    def load(**options):
        torch.manual_seed(0)
        return kind.from_pretrained(folder, num_labels=3, ignore_mismatched_sizes=True, **options)

    model = load(**offloading(reference := load(), way))
    assert is_off_gpu(model.score.weight)
    assert_same_logits(model, reference)
    options = offloading(reference, way)
    assert_same_logits(load(**options | {"device_map": options["device_map"] | {"score": 0}}), reference)


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], init_lora_weights=False),
    "dora": lambda: peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, use_dora=True),
    "own_head": lambda: peft.LoraConfig(
        target_modules=["v_proj"], init_lora_weights=False, modules_to_save=["lm_head"]
    ),
    "ia3": lambda: peft.IA3Config(init_ia3_weights=False),
}


@pytest.mark.parametrize("route,kind,way", matrix(["load_adapter", "PeftModel", "from_pretrained"], ADAPTERS, WAYS))
def test_load_an_adapter(route, kind, way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # PEFT writes its copy of a checkpoint on disk under the working folder
    base = tiny_model("llama")
    reference = peft.get_peft_model(type(base).from_pretrained(saved(base)), ADAPTERS[kind]())
    for weight in reference.parameters():
        weight.data += 0.1 * weight.requires_grad
    folder = saved(reference)

    def load(**place):
        torch.manual_seed(0)
        if route == "from_pretrained":
            return type(base).from_pretrained(folder, **place)
        if route == "PeftModel":
            return peft.PeftModel.from_pretrained(reloaded(base, **place), folder, offload_folder=scratch_folder())
        (model := reloaded(base, **place)).load_adapter(folder)
        return model

    model, reference = load(**offloading(base, way)), load()
    assert_same_logits(model, reference)
    if route == "PeftModel":
        assert_same_logits(model.merge_and_unload(), reference)


@pytest.mark.parametrize("route,kind,way", matrix(["add_adapter", "get_peft_model"], ADAPTERS, WAYS))
def test_train_and_merge_an_adapter(route, kind, way):
    def trained(model):
        torch.manual_seed(0)
        model = (
            model.add_adapter(ADAPTERS[kind]()) or model
            if route == "add_adapter"
            else peft.get_peft_model(model, ADAPTERS[kind]())
        )
        ids = torch.tensor([[5, 6, 7, 8]], device=model.device)
        model(input_ids=ids, labels=ids).loss.backward()
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        torch.optim.AdamW(trainable, lr=0.01, fused=True).step()
        return model

    model, reference = trained(copy.deepcopy(offloaded(tiny_model("llama"), way))), trained(tiny_model("llama"))
    assert_same_logits(model, reference)
    if route == "get_peft_model":
        assert_same_logits(merged := model.merge_and_unload(), reference)
        assert is_off_gpu(merged.model.layers[1].self_attn.v_proj.weight)
        assert_same_logits(type(merged).from_pretrained(saved(merged), device_map=0), reference)


@pytest.mark.parametrize("way", WAYS)
def test_a_second_thread_runs_while_the_first_is_inside_a_layer(way):
    reference = tiny_model("mixtral", num_local_experts=8)
    model, others = offloaded(reference, way), []
    activation = model.model.layers[1].mlp.experts.act_fn

    def run_another(*_):
        if not others:
            others.append(threading.Thread(target=lambda: others.append(model(torch.tensor([[9]], device=0)).logits)))
            others[0].start()
            others[0].join()

    with activation.register_forward_pre_hook(run_another):
        assert_same_logits(model, reference)
    torch.testing.assert_close(others[1].cpu(), reference(torch.tensor([[9]])).logits, rtol=1e-3, atol=1e-3)
    assert is_off_gpu(model.model.layers[1].mlp.experts.down_proj)


@pytest.mark.parametrize("offload", [accelerate.cpu_offload, accelerate.disk_offload])
def test_a_direct_read_after_accelerates_own_offload(offload):
    reference, pixels = build("SiglipVisionModel", image_size=8, patch_size=4, **VISION), torch.rand(1, 3, 8, 8)
    folder = {"offload_dir": scratch_folder()} if offload is accelerate.disk_offload else {}
    model = offload(copy.deepcopy(reference), execution_device=torch.device(0), **folder)
    torch.testing.assert_close(
        model(pixels.to(0)).pooler_output.cpu(), reference(pixels).pooler_output, rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("way", WAYS)
def test_new_values_are_kept(way):
    model, reference = offloaded(tiny_model("llama"), way), tiny_model("llama", seed=1)
    model.load_state_dict(reference.state_dict())
    assert_same_logits(model, reference)
    assert is_off_gpu(model.lm_head.weight)


def test_pickling():
    reference = tiny_model("llama")
    device_map = dict.fromkeys(map_entries(reference), "disk") | {
        "model.norm": "cpu"
    }  # a simulated GPU does not pickle
    model, ids = reloaded(reference, device_map=device_map), torch.tensor([[5, 6]])
    torch.testing.assert_close(cloudpickle.loads(cloudpickle.dumps(model))(ids).logits, reference(ids).logits)


def test_an_adapter_after_accelerates_own_offload():
    reference = tiny_model("llama")
    model = accelerate.cpu_offload(copy.deepcopy(reference), torch.device(0))
    for each in (model, reference):
        torch.manual_seed(0)
        each.add_adapter(ADAPTERS["lora"]())
    assert_same_logits(model, reference)


def test_a_read_that_no_source_shows():
    class Indirect(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, states):
            weight = getattr(self.up_proj, "weigh" + "t")
            return super().forward(states) + states.to(weight.device) @ weight.T @ weight[:, : states.shape[-1]]

    reference = tiny_model("llama")
    model = offloaded(reference, "cpu")
    for each in (model, reference):
        each.model.layers[1].mlp.__class__ = Indirect
    mlp = model.model.layers[1].mlp
    mlp._old_forward = Indirect.forward.__get__(mlp)
    assert_same_logits(model, reference)


def test_a_weight_without_values_is_named():
    model = offloaded(tiny_model("llama"), "cpu")
    model.model.layers[1].mlp.up_proj = torch.nn.Linear(16, 32, bias=False, device="meta")
    with pytest.raises(ValueError, match="model.layers.1.mlp.up_proj.weight"):
        model.set_device_map(0)


def test_a_new_part_beside_an_offloaded_one():
    reference = tiny_model("llama")
    model = offloaded(reference, "cpu")
    for each in (model, reference):
        mlp = each.model.layers[1].mlp
        torch.manual_seed(0)
        mlp.up_proj = torch.nn.Linear(16, 32, device=mlp.up_proj.weight.device)
    assert_same_logits(model, reference)


def test_models_share_a_folder_and_take_their_files_with_them():
    references, folder = [tiny_model("mixtral", seed) for seed in (0, 1)], scratch_folder()
    models = [
        type(each).from_pretrained(saved(each), offload_folder=folder, **offloading(each, "disk"))
        for each in references
    ]
    assert len(os.listdir(folder)) == 2
    list(map(assert_same_logits, models, references))
    del models
    gc.collect()
    assert os.listdir(folder) == []


def test_a_temporary_folder_is_named_and_a_full_disk_too():
    reference = tiny_model("mixtral")
    folder, options = saved(reference), offloading(reference, "disk")
    with warnings_of("folders") as warning:
        assert_same_logits(type(reference).from_pretrained(folder, **options), reference)
    assert warning.call_count == 1 and "offload-" in warning.call_args[0][0]
    with mock.patch(
        "transformers.integrations.accelerate.save_file", side_effect=OSError(28, "No space left on device")
    ):
        with pytest.raises(OSError, match="No space left.*offload_folder"):
            type(reference).from_pretrained(folder, **options)


def test_pinned_weights_are_replayed_with_a_draft():
    reference = tiny_model("llama")
    model, inputs, options = (
        counted(offloaded(reference, "pinned")),
        tiny_inputs(reference),
        OPTIONS | {"max_new_tokens": 60},
    )
    with warnings_of_replay() as seen:
        drafting = {"assistant_model": blurred(reference, 0.01).to(0), "num_assistant_tokens": 3}
        output = generate(model, inputs, use_cuda_graph=True, **drafting, **options)
    assert_same_output(output, generate(reference, inputs, **options))
    assert seen == [] and model.passes() < 10


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_pinned_weights_beside_two_gpus_and_the_disk():
    reference = tiny_model("mixtral")
    device_map = {"": 0, "model.layers.0.mlp.experts": "cpu", "model.layers.1": 1, "model.layers.1.mlp.experts": "cpu"}
    assert_same_logits(
        reloaded(reference, device_map=device_map | {"model.layers.3": "disk"}, offload_pinned=True), reference
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_pinned_weights_stay_quantized(bits):
    pytest.importorskip("bitsandbytes")
    base = tiny_model("llama", hidden_size=64, intermediate_size=64)
    options = {"quantization_config": BitsAndBytesConfig(**{f"load_in_{bits}bit": True})}
    whole, model = (reloaded(base, **options, **place) for place in ({"device_map": 0}, offloading(base, "pinned")))
    weight, inputs = model.model.layers[1].mlp.up_proj.weight, on("cuda:0", tiny_inputs(base))
    assert_same_output(generate(model, inputs, **OPTIONS), generate(whole, inputs, **OPTIONS))
    assert weight.element_size() == 1 and is_off_gpu(weight)


def test_pinning_falls_back_to_hooks():
    reference, runtime = tiny_model("llama"), torch.cuda.cudart()
    refuses = mock.Mock(wraps=runtime)
    refuses.cudaHostRegister.side_effect = lambda *args: (
        runtime.cudaHostRegister(*args) if refuses.cudaHostRegister.call_count < 4 else 2
    )
    with warnings_of("pinned") as warning, mock.patch("torch.cuda.cudart", lambda: refuses):
        model = offloaded(reference, "pinned")
        reloaded(reference, device_map="cpu", offload_pinned=True)
    assert [("locked" in call[0][0], "no CUDA GPU" in call[0][0]) for call in warning.call_args_list] == [
        (1, 0),
        (0, 1),
    ]
    assert model.lm_head.weight.is_cpu and refuses.cudaHostUnregister.call_count >= 3
    assert_same_logits(model, reference)
