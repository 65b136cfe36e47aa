"""What a model's process loads, by the flags that the server's process has read."""

import pickle
from unittest import mock

import torch

from transformers.cli.serve import Serve
from transformers.testing_utils import require_torch_multi_gpu

from .checkpoints import draft, json_file, target


@require_torch_multi_gpu
def test_the_flags_reach_another_process():
    with mock.patch.object(Serve, "run"):
        server = Serve(assistant_model=draft(), device_map=json_file({"": 0, "model.layers.2": 1}), dtype="float64")
    model, _ = pickle.loads(pickle.dumps(server.loader)).load_model_and_processor(target())
    assert {str(weight.device) for weight in model.parameters()} == {"cuda:0", "cuda:1"}
    assert model.served_draft.model.dtype == torch.float64
