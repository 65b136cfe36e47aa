"""The ways that users install us. Dependencies come from the environment that runs the tests."""

import json
import sys

import pytest

from patchset import package, upstream
from transformers.testing_utils import slow


pytestmark = [pytest.mark.native, pytest.mark.long]

PROBE = """
import importlib.metadata, json, transformers
from transformers.generation import dola, utils
metadata = importlib.metadata.distribution("transformers")
print(json.dumps({
    "file": dola.__file__,
    "versions": [transformers.__version__, metadata.version],
    "first line": open(utils.__file__).readline(),
    "requires": metadata.requires,
    "commands": sorted(metadata.entry_points.names),
}))
"""


def normalized(requirements):
    return {requirement.replace(" ", "") for requirement in requirements}


@slow
@pytest.mark.parametrize("installer,source", [("pip", "git"), ("uv", "git"), ("pip", "sdist")])
def test_install(checkout, tmp_path, installer, source):
    requirement, environment = [f"git+{checkout.folder.as_uri()}"], {}
    if source == "sdist":  # and without build isolation, where stock has to be installed
        environment = {"PYTHONPATH": str(upstream.folder(upstream.fetched()).parent)}
        build = ["build", "--sdist", "--no-isolation", "--skip-dependency-check", "--outdir", tmp_path / "dist"]
        checkout.succeed(sys.executable, "-m", *build, **environment)
        requirement = ["--no-build-isolation", *(tmp_path / "dist").iterdir()]
    command = {"pip": ["pip", "install"], "uv": ["uv", "pip", "install", "--python", sys.executable]}[installer]
    target = tmp_path / "site"
    command += ["--no-deps", "--target", target, *requirement]
    checkout.succeed(sys.executable, "-m", *command, folder=tmp_path, **environment)

    output = checkout.succeed(sys.executable, "-c", PROBE, folder=tmp_path, PYTHONPATH=str(target))
    found = json.loads(output.splitlines()[-1])
    assert found["file"].startswith(str(target))
    assert found["versions"] == [upstream.VERSION, package.version()]
    assert found["first line"].encode() == package.CHANGE_NOTICE
    stock, ours = normalized(upstream.fetched().requires), normalized(found["requires"])
    assert {each for each in stock if not each.startswith(tuple(package.FLOORS))} <= ours and len(ours) == len(stock)
    assert {each.partition(";")[0] for each in ours - stock} <= {
        f"{name}>={at}" for name, at in package.FLOORS.items()
    }
    assert 'accelerate>=1.16.0;extra=="accelerate"' in ours
    assert found["commands"] == ["transformers"]
    assert "The Hugging Face team" in (target / "transformers" / "LICENSE").read_text()
