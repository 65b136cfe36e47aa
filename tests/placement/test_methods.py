"""Every public method of a placed model takes inputs from any device, and gives the result of one device."""

import asyncio
import copy
import dataclasses
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from accelerate import cpu_offload
from torch.overrides import _get_current_function_mode_stack

import transformers
from simulated_gpus import count_traffic, is_installed
from sweep.compare_other import compare_other, other_entries
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..placement_utils import on, placed, reloaded, scratch_folder, tiny_inputs, tiny_model


needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs three GPUs")
MAPS = {
    "one GPU": {"": 1},
    "split": {"encoder": 0, "decoder": 1},
    "offloaded": {"encoder": 0, "decoder": "cpu"},
    "disk": {"encoder": "disk", "decoder": 1},
}
FEATURES = torch.tensor([[1.0, -2.0], [0.5, 3.0]])


@dataclasses.dataclass(frozen=True)
class Codes:
    parts: list


class Scoring:
    def score(self, features, *, scale=1.0):
        return scale * (self.decoder(self.encoder(features)) + features)


class Autoencoder(Scoring, transformers.PreTrainedModel):
    """A user's class, whose methods mix its parts and read their weights."""

    config: transformers.PreTrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.encoder, self.decoder = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        self.post_init()

    def forward(self, features):
        return self.decoder(self.encoder(features))

    def project(self, batch):
        features = batch["features"].to(self.decoder.weight.device)
        return {"projected": features @ self.decoder.weight.detach().float() @ self.encoder.weight}

    def stream(self, features):
        for _ in range(2):
            features = features + self.decoder(self.encoder(features))
            yield features

    def stream_projections(self, features):
        yield features @ self.decoder.weight.float() @ self.encoder.weight.float()

    async def answer(self, features):
        await asyncio.sleep(0)
        return self.decoder(self.encoder(features)) + features

    async def answers(self, features):
        try:
            while True:
                await asyncio.sleep(0)
                features = yield self.decoder(self.encoder(features)) + features
        finally:
            self.is_closed = True

    def codes(self, features):
        return [Codes([self.decoder(self.encoder(features))])]

    def fetch(self, features):
        return features.to(self.device)

    def skeleton(self):
        return torch.empty(2, device=torch.device("meta"))

    def for_numpy(self, features):
        return self.score(features).cpu(), self.encoder.bias

    def describe(self, features):
        output = BaseModelOutputWithPooling(self.encoder(features), hidden_states=(self.decoder(features),))
        output.pooler_output = output.last_hidden_state.mean(0)
        return output

    def export(self, folder, device_map):
        self.save_pretrained(folder)
        self.double().float()
        self.set_device_map(device_map)


def autoencoder(device_map=None):
    torch.manual_seed(0)
    model = Autoencoder(transformers.PreTrainedConfig()).eval()
    for weight in model.parameters():
        weight.data.normal_()
    return model if device_map is None else model.set_device_map(device_map, offload_folder=scratch_folder())


async def two_answers(model, features):
    answers = model.answers(features)
    second = await answers.asend(await anext(answers))
    await answers.aclose()
    assert model.is_closed
    return second


USES = {
    "weights read in a generator": lambda model, features: next(model.stream_projections(features)),
    "a coroutine": lambda model, features: asyncio.run(model.answer(features)),
    "an asynchronous generator": lambda model, features: asyncio.run(two_answers(model, features)),
    "a dataclass": lambda model, features: model.codes(features)[0].parts[0],
    "a mixin's method": lambda model, features: model.score(features=features, scale=2.0),
    "weights read directly": lambda model, features: model.project({"features": features})["projected"],
    "a generator": lambda model, features: torch.stack(list(model.stream(features))),
}


@needs_gpus
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("placement", MAPS)
def test_a_users_methods(placement, use):
    expected = USES[use](autoencoder(), FEATURES)
    for device in ("cpu", "cuda:2"):
        actual = USES[use](autoencoder(MAPS[placement]), FEATURES.to(device))
        # On one GPU this method needs no help, and so its result stays where stock leaves it.
        fetches = (placement, use) == ("one GPU", "weights read directly")
        torch.testing.assert_close(actual, expected.to("cuda:1" if fetches else device))


@needs_gpus
def test_the_first_call_after_accelerates_cpu_offload():
    model = cpu_offload(autoencoder(), execution_device=0)
    use = USES["weights read directly"]
    torch.testing.assert_close(use(model, FEATURES), use(autoencoder(), FEATURES))


@needs_gpus
def test_a_weight_and_a_result_on_the_cpu_stay():
    model = autoencoder(MAPS["split"])
    scores, bias = model.for_numpy(FEATURES.to(2))
    assert scores.is_cpu and bias is model.encoder.bias


@needs_gpus
def test_an_output_keeps_the_order_of_its_fields():
    output = autoencoder(MAPS["split"]).describe(FEATURES.to(2))
    assert list(output) == ["last_hidden_state", "hidden_states", "pooler_output"]
    torch.testing.assert_close(output[:], autoencoder().to(2).describe(FEATURES.to(2))[:])


@needs_gpus
def test_the_caller_of_a_generator_is_not_under_the_net():
    modes = _get_current_function_mode_stack()
    steps = [_get_current_function_mode_stack() for _ in autoencoder(MAPS["split"]).stream(FEATURES)]
    assert steps == [modes, modes]


@needs_gpus
def test_another_task_is_not_under_the_net_of_a_coroutine():
    async def modes():
        return _get_current_function_mode_stack()

    async def both():
        return await asyncio.gather(autoencoder(MAPS["split"]).answer(FEATURES), modes())

    assert asyncio.run(both())[1] == _get_current_function_mode_stack()


def test_a_method_keeps_its_kind():
    model = autoencoder("cpu")
    assert inspect.isgeneratorfunction(model.stream)
    assert inspect.iscoroutinefunction(model.answer)
    assert inspect.isasyncgenfunction(model.answers)


@needs_gpus
@pytest.mark.parametrize("placement", ["one GPU", "split", "offloaded"])
def test_a_helper_that_needs_no_help_chooses_its_device(placement):
    model = autoencoder(MAPS[placement])
    assert model.fetch(FEATURES).device == model.encoder.weight.device
    assert model.skeleton().is_meta


@needs_gpus
@pytest.mark.parametrize("placement", ["offloaded", "disk"])
def test_a_method_may_save_cast_and_move_its_model(placement):
    model, folder = autoencoder(MAPS[placement]), scratch_folder()
    model.export(folder, {"encoder": 2, "decoder": "disk"})
    for each in (model, Autoencoder.from_pretrained(folder)):
        torch.testing.assert_close(each.score(FEATURES), autoencoder().score(FEATURES))


@needs_gpus
def test_a_model_without_a_map_keeps_torchs_rule():
    for model in (autoencoder().to(1), autoencoder(MAPS["split"]).to(2)):
        with pytest.raises(RuntimeError, match="same device"):
            model.score(FEATURES)


def test_a_class_is_untouched_until_it_is_placed_and_then_keeps_its_parameters():
    def forward(self, features, /, scale=1.0, *more, shift=0.0, **options):
        return features * scale + shift, more, options

    model_class = type("Scaled", (Autoencoder,), {"forward": forward})
    model = model_class(transformers.PreTrainedConfig())
    assert model.forward.__func__ is forward

    mapped = copy.deepcopy(model).set_device_map("cpu")
    for each in (model, mapped):
        assert inspect.getfullargspec(each.forward) == inspect.getfullargspec(forward)
        assert each.forward.__code__.co_varnames[:3] == ("self", "features", "scale")
        assert each(3) == (3, (), {}) and each(3, 2, "a", shift=1, model="b") == (7, ("a",), {"model": "b"})


@pytest.mark.native
def test_a_model_that_is_unpickled_in_another_process_keeps_the_rule(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(reloaded(tiny_model("llama"), device_map="cpu")))
    script = (
        "import pickle, torch, simulated_gpus; simulated_gpus.install(1);"
        f"model = pickle.load(open({str(tmp_path / 'model')!r}, 'rb'));"
        "assert model(torch.tensor([[5]], device='cuda:0')).logits.is_cuda"
    )
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {script}"], check=True)


@needs_gpus
def test_transition_scores():
    model = tiny_model("llama")
    options = {"max_new_tokens": 3, "num_beams": 2, "return_dict_in_generate": True, "output_scores": True}
    output = model.generate(**tiny_inputs(model), **options)
    expected = model.compute_transition_scores(output.sequences, output.scores, output.beam_indices)
    scores = tuple(step.to(1) for step in output.scores)
    actual = placed(model, "split").compute_transition_scores(output.sequences.to(2), scores, output.beam_indices)
    torch.testing.assert_close(actual, expected.to(2))


class Prompted(transformers.LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
        ids = inputs.pop("input_ids")
        return inputs | {"inputs_embeds": self.model.embed_tokens(ids) * (ids > 9)[..., None] + self.lm_head.weight[0]}


class Scorer(transformers.LlamaForCausalLM):
    def rescore(self, ids, scores):
        return self.lm_head(self.model(ids).last_hidden_state)[:, -1] - scores


@needs_gpus
@pytest.mark.parametrize("is_the_processor", [False, True])
def test_a_method_that_a_logits_processor_calls(is_the_processor):
    model = tiny_model("llama")
    scorer, devices = Scorer(model.config).eval(), set()

    def note(_, scores):
        devices.add(scores.device.type)
        return scores

    def tokens(scorer):
        processor = scorer.rescore if is_the_processor else lambda ids, scores: scores + scorer.rescore(ids, scores)
        return model.generate(**tiny_inputs(model), max_new_tokens=3, logits_processor=[processor, note]).tolist()

    assert tokens(placed(scorer, "split")) == tokens(scorer)
    assert devices == {"cpu"}


@needs_gpus
def test_a_custom_step_of_the_loop():
    model = Prompted(tiny_model("llama").config).eval()
    inputs = tiny_inputs(model) | {"max_new_tokens": 4}
    assert placed(model, "split").generate(**inputs).tolist() == model.generate(**inputs).tolist()


@needs_gpus
@pytest.mark.parametrize("device_map", [{"": 0}, {"": 0, "lm_head": 1}])
def test_the_ordinary_loop_is_not_under_the_net(device_map):
    model, seen = reloaded(tiny_model("llama"), device_map=device_map), []

    def note(_, scores):
        seen.append(_get_current_function_mode_stack())
        return scores

    model.generate(**tiny_inputs(model), max_new_tokens=1, logits_processor=[note])
    assert seen == [_get_current_function_mode_stack()]


@needs_gpus
def test_the_layers_of_a_model_on_one_gpu_are_not_under_the_net_of_its_own_generate():
    model, seen = reloaded(tiny_model("whisper"), device_map=0), []
    model.proj_out.register_forward_hook(lambda *_: seen.append(_get_current_function_mode_stack()))
    assert model.generate(**tiny_inputs(model), max_new_tokens=1).is_cpu
    assert seen == [_get_current_function_mode_stack()]


@needs_gpus
@pytest.mark.skipif(not is_installed(), reason="only simulated GPUs count copies")
def test_the_loop_gains_no_copy(monkeypatch):
    model = placed(tiny_model("llava"), "split")
    inputs = on("cuda:2", tiny_inputs(model))

    def traffic():
        with count_traffic() as counted:
            model.generate(**inputs, max_new_tokens=2)
        return counted.bytes

    with_the_rule = traffic()
    for owner in (type(model), type(model.model)):
        monkeypatch.setattr(owner, "get_image_features", owner.get_image_features.__wrapped__)
    assert with_the_rule == traffic()


@needs_gpus
@pytest.mark.parametrize(
    ("name", "placement"),
    [
        ("bark", "auto"),
        ("bark", "all-offloaded"),
        ("bark", "cpu-inputs"),
        ("encodec", "blocks"),
        ("speecht5", "cuts"),
        ("clip", "cpu-inputs"),
        ("esm", "cpu-inputs"),
        ("informer", "offload"),
        ("wavlm", "blocks"),
    ],
)
def test_sample_of_the_sweep(name, placement):
    if torch.cuda.device_count() < 4:
        pytest.skip("needs four GPUs")
    (entry,) = (entry for entry in other_entries() if entry.model_type == name)
    result = compare_other(entry, [placement])
    assert (result.unbuilt, result.faults) == (None, {placement: {"methods": None}})
