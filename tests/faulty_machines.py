"""For tests that give the simulated GPUs a fault, which a process would remember for good."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import simulated_gpus
import transformers
from transformers.placement import direct_copies, host_route
from transformers.placement.expert_cache.row_copies import kernel_obstacle
from transformers.placement.torch_calls import MOVES, WRITES


needs_faults = pytest.mark.skipif(not simulated_gpus.is_installed(), reason="needs simulated GPUs")


@contextmanager
def as_a_new_process():
    """In here no pair of GPUs and no kernel has been tried. What the trials then find is forgotten at the end."""
    _forget_trials()
    with (
        mock.patch.object(direct_copies, "_sound", set()),
        mock.patch.object(host_route, "pairs", set()),
        mock.patch.object(torch, "as_tensor", torch.as_tensor),
    ):
        try:
            yield
        finally:
            for name in vars(torch.Tensor).keys() & {*MOVES, *WRITES}:
                delattr(torch.Tensor, name)
            _forget_trials()


def _forget_trials():
    kernel_obstacle.cache_clear()
    transformers.logging.get_logger().warning_once.cache_clear()
