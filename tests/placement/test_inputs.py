"""A model that a device map puts on one device takes its inputs from any, as a split one does."""

import copy
import inspect
import pickle
import weakref

import peft
import pytest
import torch

import transformers
from simulated_gpus import count_traffic, is_installed

from ..placement_utils import build, on, placed, reloaded, tiny_inputs, tiny_model


needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
ENCODER = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Custom(transformers.PreTrainedModel):
    config: transformers.PreTrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.linear = torch.nn.Linear(2, 2)
        self.post_init()

    def forward(self, features, fetches=False):
        return self.linear(torch.tensor(features.numpy(), device=self.device) if fetches else features)


class Checkpointed(Custom):
    supports_gradient_checkpointing, gradient_checkpointing = True, False

    def forward(self, features):
        return self._gradient_checkpointing_func(self.linear, features)


@needs_gpus
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5", "llava"])
@pytest.mark.parametrize(("device_map", "source"), [(1, "cpu"), ({"": "cuda:1"}, "cuda:0"), ("cpu", "cuda:1")])
def test_results_return_to_the_inputs(architecture, device_map, source):
    reference = tiny_model(architecture)
    inputs = tiny_inputs(reference, 2)
    inputs["labels"] = inputs["input_ids"]
    actual, expected = reloaded(reference, device_map=device_map)(**on(source, inputs)), reference(**inputs)
    assert type(actual) is type(expected) and actual.loss.requires_grad
    torch.testing.assert_close(
        [actual.loss, actual.logits], [expected.loss.to(source), expected.logits.to(source)], rtol=1e-3, atol=1e-3
    )


@needs_gpus
def test_every_way_to_call_it():
    reference = build("BertModel", **ENCODER)
    model = reloaded(reference, device_map="auto", max_memory={0: 10**9})
    ids = tiny_inputs(reference)["input_ids"]
    config = peft.LoraConfig(target_modules=["query"], task_type="FEATURE_EXTRACTION")
    twins = [copy.deepcopy(model).to(1), pickle.loads(pickle.dumps(model)), copy.deepcopy(reference).set_device_map(1)]
    for call in [model, model.forward, *twins, peft.get_peft_model(copy.deepcopy(model), config)]:
        torch.testing.assert_close(call(ids)[0], reference(ids)[0], rtol=1e-3, atol=1e-4)


@needs_gpus
def test_calls_that_work_on_stock_keep_their_results_on_the_gpu():
    reference = tiny_model("llama")
    ids = tiny_inputs(reference)["input_ids"]
    assert reloaded(reference, device_map=0)(labels=ids, input_ids=ids.to(0)).loss.device == torch.device(0)
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "num_mel_bins": 4,
        "max_source_positions": 4,
    }
    encoder = build("Qwen2AudioEncoder", **sizes).set_device_map(0)
    assert encoder(torch.ones(1, 4, 8)).last_hidden_state.device == torch.device(0)


@needs_gpus
def test_a_class_of_the_users_gets_its_inputs_as_they_are():
    model, features = Custom(transformers.PreTrainedConfig()), torch.ones(1, 2)
    expected = model(features)
    model.set_device_map(1)
    torch.testing.assert_close(model(features), expected)
    torch.testing.assert_close(model(features, fetches=True), expected.to(1))


@needs_gpus
def test_a_checkpointed_part_gets_them_again_in_the_backward_pass():
    reference, features = Checkpointed(transformers.PreTrainedConfig()).train(), torch.ones(1, 2)
    model = copy.deepcopy(reference).set_device_map(1)
    for each in (reference, model):
        each.activation_checkpointing_enable()
        each(features).square().sum().backward()
    torch.testing.assert_close(model.linear.weight.grad.cpu(), reference.linear.weight.grad)


@needs_gpus
def test_a_model_without_a_map_keeps_torchs_rule():
    model = placed(tiny_model("llama"), "cuda:0")
    with pytest.raises(RuntimeError, match="same device"):
        model(**tiny_inputs(model))


@needs_gpus
def test_inputs_in_place_are_not_copied():
    model = reloaded(tiny_model("llama"), device_map=0)
    inputs = on("cuda:0", tiny_inputs(model))
    with count_traffic() as traffic:
        assert model(**inputs).logits.is_cuda
    assert traffic.bytes == 0 or not is_installed()


def test_it_is_pickled_and_freed_as_on_stock():
    model = reloaded(tiny_model("llama"), device_map="cpu")
    assert b"transformers.placement" not in pickle.dumps(model)
    assert next(iter(inspect.signature(model.forward).parameters)) == "input_ids"
    alive = weakref.ref(model := copy.deepcopy(model))
    del model
    assert alive() is None


@pytest.mark.native
def test_compiled_code_that_reads_the_map_wraps_peft_no_further():
    model = reloaded(tiny_model("llama"), device_map={"": "cpu", "lm_head": "disk"})
    get_prompt = peft.PeftModel.get_prompt
    torch.compiler.reset()
    add_entries = torch.compile(lambda value: value + len(model.hf_device_map), backend="eager", fullgraph=True)
    assert add_entries(torch.zeros(1)).item() == 2
    assert peft.PeftModel.get_prompt is get_prompt


@pytest.mark.native
def test_it_compiles_to_the_same_graph():
    reference, graphs = tiny_model("llama", num_hidden_layers=1), []
    inputs = tiny_inputs(reference) | {"use_cache": False}
    for model in (reference, mapped := reloaded(reference, device_map="cpu")):
        torch.compiler.reset()
        torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(**inputs)
    assert [node.op for node in graphs[0].graph.nodes] == [node.op for node in graphs[1].graph.nodes]
    exported = torch.export.export(mapped, (), inputs).module()
    torch.testing.assert_close(exported(**inputs).logits, reference(**inputs).logits)
