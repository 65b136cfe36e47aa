import json

import pytest
from click.testing import CliRunner

from transformers.cli.transformers import app

from .test_planner import GIB, LLAMA_1B, config_only


MAP = {"": 0, "model.layers.3.mlp": "cuda:1", "lm_head": 1}


@pytest.fixture(scope="module")
def folder():
    return config_only(LLAMA_1B)


def run(folder, *args, memory="0=1.5GiB,1=1.5GiB"):
    return CliRunner().invoke(
        app, ["placement", folder, "--max-memory", memory, "--max-length", "512", *map(str, args)]
    )


def test_text(folder):
    lines = run(folder).output.splitlines()
    assert lines[2].startswith("GPU 0  [####") and lines[2].endswith("of 1.5 GiB")
    assert all(word in lines[3] for word in ("weights", "cache", "working", "free"))
    assert "model.layers.0-" in lines[4]
    assert lines[lines.index("Activations cross:") + 2] == "  GPU 1 -> GPU 0 at lm_head"


@pytest.mark.parametrize(
    "memory", ["cuda:0=1.5 gib, CUDA:1 = 1536MiB,", f"0={3 * GIB // 2},1=1.5Gi", "1=1.5GiB,0=1.5GIB"]
)
def test_spellings(folder, memory):
    assert json.loads(run(folder, "--json", memory=memory).stdout) == json.loads(run(folder, "--json").stdout)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_check(folder, tmp_path, encoding):
    (tmp_path / "map.json").write_text(json.dumps(MAP, indent=1), encoding=encoding, newline="\r\n")
    result = run(folder, "--check", tmp_path / "map.json")
    assert result.exit_code == 0
    assert "GPU 0 -> GPU 1 at model.layers.3" in result.output
    assert "cuts through model.layers.3." in result.output
    assert "one device: model.embed_tokens.weight, lm_head.weight" in result.output
    assert "GPU 0 overflows by" in result.output


def test_sizes_as_people_type_them(folder):
    clean = run(folder, "--json", memory="0=24GB").stdout
    assert {run(folder, "--json", memory=typed).stdout for typed in ("0=24 GB", "cuda:0=24g,", "\ufeff0=24gb")} == {
        clean
    }


def test_quantization(folder):
    flags = ([], ["--quantization", "bnb-8bit"], ["--quantization", "bnb-4bit"])
    plain, eight, four = (json.loads(run(folder, "--json", *each, memory="0=9GB").stdout) for each in flags)
    assert plain["devices"][0]["weights"] > eight["devices"][0]["weights"] > four["devices"][0]["weights"]


def test_its_own_plan_checks_clean(folder, tmp_path):
    (tmp_path / "plan.json").write_text(run(folder, "--json").stdout)
    assert run(folder, "--check", tmp_path / "plan.json").output == run(folder).output.split("\nTo use")[0]


@pytest.mark.parametrize(
    "args,memory,content,message",
    [
        ([], "0=lots", None, "'lots' is not a size"),
        ([], "0=24", None, "Did you mean 24GiB?"),
        ([], "0=1,5GB", None, "has a comma"),
        ([], "24GB", None, "is not DEVICE=SIZE"),
        ([], "gpu0=24GB", None, "Did you mean 'cuda:0'?"),
        ([], "0=1GB,cuda:0=2GB", None, "names GPU 0 twice"),
        ([], "0=1GB", None, "more on GPU 0"),
        (["--dtype", "int3"], "0=9GB", None, "not a dtype"),
        (["--quantization", "awq"], "0=9GB", None, "'bnb-4bit' or 'bnb-8bit'"),
        (["--prefill-chunk-size", "0"], "0=9GB", None, "`prefill_chunk_size` must be"),
        (["--batch-size", "0"], "0=9GB", None, "`batch_size` must be"),
        (["--check", "missing.json"], "0=9GB", None, "missing.json"),
        ([], "0=9GB", '{"model": 0,', "not a device map in JSON"),
        ([], "0=9GB", "[0]", "must hold a JSON object"),
        ([], "0=9GB", '{"": 0, "": 1}', "2 times"),
        ([], "0=9GB", '{"": [0]}', "not a device"),
        ([], "0=9GB", '{"modle": 0, "lm_head": 0}', "did you mean 'model'"),
    ],
)
def test_bad_input_gets_one_line(folder, tmp_path, args, memory, content, message):
    if content is not None:
        (tmp_path / "map.json").write_text(content)
        args = ["--check", tmp_path / "map.json"]
    result = run(folder, *args, memory=memory)
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and message in line


def test_a_folder_without_a_config(tmp_path):
    result = run(str(tmp_path))
    assert result.exit_code == 1 and len(result.output.splitlines()) == 1
