"""The Triton kernel, under its interpreter and its compiler. Neither needs a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


# It lies apart, since torch and the quantization libraries take other paths when they can import it.
TRITON = Path(__file__).parents[2] / "build" / "triton"
pytestmark = [
    pytest.mark.native,
    pytest.mark.long,
    pytest.mark.skipif(not TRITON.exists(), reason="needs Triton in build/, as `make test-all` puts it"),
]

INTERPRETED = """
import torch
from transformers.placement.expert_cache.row_copies import copy_rows_from_the_host
from transformers.placement.expert_cache.triton_kernel import launch

rows, places = torch.tensor([5, -1, 0, 5]), torch.tensor([1, 0, 3, 2])
for dtype in (torch.float32, torch.bfloat16, torch.uint8, torch.float8_e4m3fn):
    for shape in ((1,), (3, 7), (2, 4096), (1, 9001)):
        source = (100 * torch.rand(6, *shape)).to(dtype)
        actual, twins = (torch.ones(5, *shape).to(dtype) for _ in range(2))
        launch(source, rows, actual, places)
        copy_rows_from_the_host(source, rows, twins, places)
        expected = torch.ones(5, *shape)
        expected[[1, 3, 2]] = source.float()[[5, 0, 5]]
        assert actual.float().equal(expected) and twins.float().equal(expected), (dtype, shape)
        print("equal")
"""
COMPILED = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from transformers.placement.expert_cache.triton_kernel import WORDS_PER_PROGRAM, copy_rows_kernel

for capability in (75, 80, 86, 89, 90, 100, 120):
    for word in ("*i32", "*u8"):
        signature = dict(source=word, rows="*i64", destination=word, places="*i64", size="i32", BLOCK="constexpr")
        source = ASTSource(copy_rows_kernel, signature, {"BLOCK": WORDS_PER_PROGRAM})
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert f"sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
        print("built")
"""


def output_of(script, tmp_path, **variables):
    paths = os.pathsep.join(filter(None, [str(TRITON), os.environ.get("PYTHONPATH")]))
    variables |= {"PYTHONPATH": paths, "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.split()


def test_it_copies_as_its_twin_does(tmp_path):
    assert output_of(INTERPRETED, tmp_path, TRITON_INTERPRET="1").count("equal") == 16


def test_it_compiles_for_each_compute_capability(tmp_path):
    assert output_of(COMPILED, tmp_path).count("built") == 14
