"""Upstream's own tests of offloading. They expect `meta` weights, and hold in all else."""

import contextlib
import importlib
import sys
import types
import unittest
from unittest import mock

import pytest
import torch

import sdists
import transformers

from ..placement_utils import on, tiny_inputs, tiny_model


pytestmark = [pytest.mark.downstream, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
EXPECT_META = ["test_cpu_offload", "test_disk_offload_safetensors", "test_disk_offload_bin"]
# The source distribution lacks these, and the three tests use neither.
MISSING_MIXINS = {"exporters.test_export": "ExportTesterMixin", "generation.test_utils": "GenerationTesterMixin"}


@pytest.fixture(scope="module")
def common_tests():
    package = sys.modules["upstream_tests"] = types.ModuleType("upstream_tests")
    package.__path__ = [str(sdists.unpacked("transformers", transformers.__version__) / "tests")]
    for module, name in MISSING_MIXINS.items():
        sys.modules[f"upstream_tests.{module}"] = types.SimpleNamespace(**{name: type(name, (), {})})
    with mock.patch.object(pytest.mark, "_config", None):  # upstream's marks are not registered here
        return importlib.import_module("upstream_tests.test_modeling_common").ModelTesterMixin


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "gpt2", "t5", "bart", "mamba"])
@pytest.mark.parametrize("name", EXPECT_META)
def test_it_differs_only_by_expecting_meta(common_tests, name, architecture):
    model = tiny_model(architecture)
    inputs = on(0, tiny_inputs(model))
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]

    class Case(common_tests, unittest.TestCase):
        all_model_classes = (type(model),)
        model_tester = types.SimpleNamespace(prepare_config_and_inputs_for_common=lambda: (model.config, inputs))

    case = Case(name)
    case.assertRaises = lambda _: contextlib.nullcontext()  # without an `offload_folder`, we take a temporary one
    with pytest.raises(AssertionError, match=r"device\(type='cpu'\) != device\(type='meta'\)"):
        getattr(case, name)()

    def assert_equal_with_cpu_for_meta(actual, expected):
        assert actual == (torch.device("cpu") if expected == torch.device("meta") else expected)

    with mock.patch.object(case, "assertEqual", assert_equal_with_cpu_for_meta):
        getattr(case, name)()
