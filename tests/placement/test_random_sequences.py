"""Random sequences of what users do to a placed model. The same steps on a plain model give the right values."""

import contextlib
import copy
import random

import accelerate
import peft
import pytest
import torch
from torch import nn

from transformers import set_seed

from ..interrupts import interrupt_at
from ..placement_utils import map_entries, on, scratch_folder, tiny_inputs, tiny_model


pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
    pytest.mark.filterwarnings("ignore"),
]
STEPS_PER_SEQUENCE = 12
# By architecture: its settings, and the layers that get an adapter.
MODELS = {
    "llama": ({"num_hidden_layers": 2}, ["q_proj", "down_proj"]),
    "mixtral": ({"num_hidden_layers": 2, "tie_word_embeddings": True}, ["v_proj"]),
    "gpt2": ({"n_layer": 2}, ["c_attn"]),
    "t5": ({}, ["v", "wo"]),
}
EDITS = [
    lambda weight: weight[1].zero_(),
    lambda weight: weight.data.mul_(0.9),
    lambda weight: weight.view(-1)[::3].neg_(),
    lambda weight: nn.init.constant_(weight[:1], 0.05),
    lambda weight: torch.add(weight, 0.01, out=weight.data),
]


class Sequence:
    """Each public method is one step, which it takes on the placed model and on the oracle."""

    def __init__(self, architecture, seed):
        settings, self._adapted_layers = MODELS[architecture]
        self._random = random.Random(seed)
        self._folder = scratch_folder()
        self._oracle = tiny_model(architecture, seed, **settings)
        self._inputs = tiny_inputs(self._oracle, 2)
        self._batch = self._inputs | {"labels": self._inputs["input_ids"]}
        self._model = self._oracle
        self.save_and_load()

    def move(self):
        self._model.set_device_map(**self._some_placement())

    def gather(self):
        self._random.choice([self._model.cpu, lambda: self._model.cuda(1)])()

    def offload_with_accelerate(self):
        model = self._model.cpu()
        self._random.choice(
            [
                lambda: accelerate.cpu_offload(model, 0),
                lambda: accelerate.disk_offload(model, scratch_folder(), 1),
                lambda: accelerate.dispatch_model(
                    model, self._some_placement()["device_map"], offload_dir=scratch_folder()
                ),
            ]
        )()

    def interrupt_a_move(self):
        placement = self._some_placement()
        with contextlib.suppress(KeyboardInterrupt), interrupt_at(self._random.randrange(1, 20_000)):
            self._model.set_device_map(**placement)

    def interrupt_a_call(self):
        def interrupt(*_):
            raise KeyboardInterrupt

        module = self._random.choice(list(self._model.modules()))
        with contextlib.suppress(KeyboardInterrupt), module.register_forward_pre_hook(interrupt):
            self._loss(self._model)

    def cast(self):
        dtype = self._random.choice([torch.bfloat16, torch.float16, torch.float64])
        for model in self._both():
            model.to(dtype).float()

    def edit(self):
        name = self._random.choice([name for name, _ in self._oracle.named_parameters()])
        edit = self._random.choice(EDITS)
        with torch.no_grad():
            for model in self._both():
                edit(model.get_parameter(name))

    def load_other_values(self):
        values = {name: tensor * 0.9 for name, tensor in self._oracle.state_dict().items()}
        for model in self._both():
            model.load_state_dict(values)

    def resize(self):
        size = self._oracle.config.vocab_size
        for model in self._both():
            model.resize_token_embeddings(size + 2, mean_resizing=False)
            with torch.no_grad():  # the new rows are random, and a GPU draws other numbers
                model.get_input_embeddings().weight[size:] = 0.1
                model.get_output_embeddings().weight[size:] = 0.1

    def copy(self):
        original, self._model = self._model, copy.deepcopy(self._model)
        for weight in original.parameters():
            weight.data.zero_()

    def save(self):
        """Into the folder that the weights on disk are read from."""
        self._model.save_pretrained(self._folder, max_shard_size=self._random.choice(["8KB", "1GB"]))
        assert_close(type(self._oracle).from_pretrained(self._folder).state_dict(), self._oracle.state_dict())

    def save_and_load(self):
        self.save()
        self._model = type(self._oracle).from_pretrained(self._folder, **self._some_placement())

    def train(self):
        for model in self._both():
            self._train(model.requires_grad_(True))

    def adapt(self):
        """Loads an adapter, trains it, and merges it."""
        set_seed(0)
        config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=self._adapted_layers, init_lora_weights=False)
        peft.get_peft_model(copy.deepcopy(self._oracle), config).save_pretrained(
            adapter := scratch_folder(), save_embedding_layers=False
        )
        for model in self._both():
            adapted = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()
            self._train(adapted)
            assert adapted.merge_and_unload() is model

    def generate(self):
        actual, expected = (
            model.generate(**on(model.device, self._inputs), max_new_tokens=3).tolist() for model in self._both()
        )
        assert actual == expected

    def _both(self):
        return self._model, self._oracle

    def _some_placement(self):
        entries = list(map_entries(self._oracle))
        device_map = {name: self._random.choice([0, 1, "cpu", "cpu", "disk", "disk"]) for name in entries}
        device_map[self._random.choice([name for name in entries if name.endswith(".0")])] = 0
        return {"device_map": device_map, "offload_pinned": self._random.random() < 0.3}

    def _loss(self, model):
        return model(**on(model.device, self._batch)).loss

    def _train(self, model):
        self._loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5).step()
        model.zero_grad()

    def _check(self):
        assert_close(self._model.state_dict(), self._oracle.state_dict())
        with torch.no_grad():
            assert_close(self._loss(self._model), self._loss(self._oracle))
        # So that a later cast does not round two nearly equal values apart.
        self._oracle.load_state_dict(self._model.state_dict())


STEPS = [name for name in vars(Sequence) if not name.startswith("_")]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 12))])
@pytest.mark.parametrize("architecture", MODELS)
def test_a_placed_model_stays_equal_to_a_plain_one(architecture, seed):
    sequence = Sequence(architecture, seed)
    for step in random.Random(f"{architecture} {seed}").choices(STEPS, k=STEPS_PER_SEQUENCE):
        print(step)  # pytest shows the steps that led to a failure
        getattr(sequence, step)()
        sequence._check()
