"""Seeded random sequences of uses. The same steps on one GPU give the right values."""

import copy
import random
from unittest import mock

import pytest
import torch

from transformers.placement import moves
from transformers.placement.expert_cache.attachment import caches_in

from ..placement_utils import blurred, reloaded, scratch_folder
from .utils import IDS, IN_RAM, LAYERS, OPTIONS, ROUTES, cached, expert_size, experts_in, logits, mixture, needs_gpus


pytestmark = needs_gpus
MAPS = [
    IN_RAM,
    IN_RAM | {"model.layers.1": 1},
    {"": 0, "model.layers.1": "cpu"},
    IN_RAM | {"model.layers.0.mlp.experts": "disk"},
    {"": 0, "model.layers.*.mlp.experts.down_proj": "cpu"},
]


def plain_mixture(seed=0):
    return mixture(seed, initializer_range=0.2)


class Pair:
    """A model with a cache and its twin on one GPU. Each public method is one use of both."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.model = cached(plain_mixture(), self.random.choice([2, 5, 16]), ROUTES[seed % len(ROUTES)])
        self.reference = reloaded(plain_mixture(), device_map=0)
        self.views = []

    @property
    def both(self):
        return self.model, self.reference

    def _ids(self, rows):
        offsets = torch.tensor(self.random.sample(range(60), rows))
        return (IDS[:, : self.random.choice([1, 3, 12])] + offsets[:, None]) % 60

    def _weights(self):
        layer, name = self.random.randrange(LAYERS), self.random.choice(["gate_up_proj", "down_proj"])
        return [getattr(experts_in(each)[layer], name) for each in self.both]

    def _move(self):
        size = self.random.choice([2, 5, 16]) * LAYERS * expert_size(self.model)
        self.model.set_device_map(self.random.choice(MAPS), offload_folder=scratch_folder(), expert_cache=size)

    def forward(self):
        ids = self._ids(self.random.choice([1, 2]))
        with torch.inference_mode(self.random.random() < 0.5):
            torch.testing.assert_close(logits(self.model, ids), logits(self.reference, ids), rtol=1e-3, atol=1e-3)

    def generate(self):
        rows, options = self.random.choice(
            [
                (1, {}),
                (3, {}),
                (1, {"num_beams": 2}),
                (2, {"do_sample": True}),
                (1, {"assistant_early_exit": 1}),
                (1, {"assistant_model": blurred(plain_mixture(), 0.01).to(1)}),
            ]
        )
        ids, answers = self._ids(rows).to(0), []
        options = OPTIONS | options | {"max_new_tokens": 8}
        for each, use_cuda_graph in zip(self.both, [self.random.random() < 0.6, False]):
            torch.manual_seed(0)
            answers.append(each.generate(ids, **options, use_cuda_graph=use_cuda_graph).tolist())
        assert answers[0] == answers[1]

    def edit(self):
        for weight in self._weights():
            weight.data.mul_(-1)

    def edit_through_kept_views(self):
        self.views = self.views or [weight.detach() for weight in self._weights()]
        self.forward()
        for view in self.views:
            view.neg_()

    def load(self):
        seed, assign = self.random.randrange(9), self.random.random() < 0.5
        self.views = []
        for each in self.both:
            each.load_state_dict(plain_mixture(seed).to(0).state_dict(), assign=assign)

    def train(self):
        ids = IDS.to(0)
        for each in self.both:
            each(ids, labels=ids).loss.backward()
            torch.optim.SGD(each.parameters(), lr=0.05).step()
            each.zero_grad()

    def cast(self):
        self.views = []
        for each in self.both:
            each.double().set_experts_implementation("batched_mm")
            logits(each, IDS[:, :1])
            each.float().set_experts_implementation("auto")

    def move(self):
        self.views = []
        if self.random.random() < 0.3:
            assert not caches_in(self.model.to("cpu"))
        self._move()

    def interrupted_move(self):
        self.views = []
        with mock.patch.object(moves, "record_map", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            self._move()

    def deepcopy(self):
        self.views = []
        self.model = copy.deepcopy(self.model)

    def save(self):
        self.views = []
        self.model = cached(self.model, 5)


USES = [name for name, value in vars(Pair).items() if callable(value) and not name.startswith("_")]


@pytest.mark.parametrize("seed", range(4))
def test_random_uses(seed):
    pair = Pair(seed)
    for use in pair.random.sample(USES, len(USES)):
        print(use)  # shown after a failure
        getattr(pair, use)()
        pair.forward()
