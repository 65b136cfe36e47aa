import os
import subprocess
import sys

import pytest

from patchset import ROOT

from ..placement_utils import tiny_model


@pytest.mark.native
def test_tensor_parallel_and_sharded_targets(tmp_path):
    tiny_model("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    result = subprocess.run(
        [
            *launch,
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            "-m",
            "tests.distributed.ranks_script",
            tmp_path,
        ],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("agrees") == 2
