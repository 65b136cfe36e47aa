"""The bus is measured, and a saved figure serves only the GPU that it is of."""

import itertools
import json
from unittest import mock

import pytest
import torch

from transformers.placement import bus
from transformers.placement.bus import Bus, measure_bus, save_bus, saved_bus


pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
FAST, SLOW = Bus(25e9, 6e9), Bus(3e9, 2e9)


def test_the_figures_are_bytes_over_the_shortest_time():
    seconds = [4, 1, 2, 2, 2, 9, 8, 4, 8, 8]
    clock = itertools.accumulate(step for each in seconds for step in (0, each))
    with mock.patch.object(bus, "time", mock.Mock(perf_counter=lambda: next(clock))):
        assert measure_bus(1) == Bus(pinned=bus.SIZE, pageable=bus.SIZE / 4)


def test_each_gpu_has_its_own_figures():
    assert saved_bus(0) is None
    assert save_bus(0, FAST)
    assert (saved_bus(0), saved_bus(1)) == (FAST, None)
    assert save_bus(1, SLOW)
    assert (saved_bus(0), saved_bus(1), saved_bus(99)) == (FAST, SLOW, None)


def test_another_card_at_the_same_index_has_none():
    save_bus(0, FAST)
    card = torch.cuda.get_device_properties(0)
    other = mock.Mock(uuid="another")
    other.name = card.name
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=other):
        assert saved_bus(0) is None


@pytest.mark.parametrize("content", [b"", b"\xff{", b"[1]"])
def test_a_damaged_file_is_ignored_and_replaced(content):
    save_bus(0, SLOW)
    bus.FILE.write_bytes(content)
    assert saved_bus(0) is None
    assert save_bus(0, FAST) and saved_bus(0) == FAST


@pytest.mark.parametrize("value", [None, "fast", 0, -1e9, True, float("nan"), float("inf")])
def test_a_figure_that_is_no_speed_is_ignored(value):
    save_bus(0, FAST)
    (identity,) = json.loads(bus.FILE.read_text())
    for entry in (value, {"pinned": value, "pageable": 6e9}):
        bus.FILE.write_text(json.dumps({identity: entry}))
        assert saved_bus(0) is None


def test_a_file_that_cannot_be_written_is_no_error():
    bus.FILE.mkdir(parents=True)
    assert not save_bus(0, FAST)
    assert saved_bus(0) is None and list(bus.FILE.parent.iterdir()) == [bus.FILE]
