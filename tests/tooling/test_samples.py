"""Runs each sample of the README and the docs, with tiny models in the place of those that it names."""

import functools
import re
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

import simulated_gpus
from patchset import ROOT
from transformers.cli.serve import Serve
from transformers.cli.transformers import app
from transformers.doctor import processes

from ..cli.checkpoints import saved
from ..cli.serving_utils import InProcess
from ..faulty_machines import as_a_new_process
from ..placement_utils import scratch_folder, tiny_model, tiny_tokenizer


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL_NAMES = re.compile(r"(?:HuggingFaceTB|Qwen)/[\w.-]+|\b(?:MODEL|DRAFT|ADAPTER)\b")


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, language)], ids=lambda p: p.name)


@functools.cache
def stand_in(kind):
    if kind == "adapter":
        from peft import LoraConfig

        folder = scratch_folder()
        LoraConfig(target_modules=["q_proj"], base_model_name_or_path=stand_in("llama")).save_pretrained(folder)
        return folder
    return saved(tiny_model(kind, num_hidden_layers=2), tiny_tokenizer())


def with_tiny_models(text):
    def replacement(name):
        return stand_in("adapter" if name[0] == "ADAPTER" else "mixtral" if "A3B" in name[0] else "llama")

    return MODEL_NAMES.sub(replacement, text)


def run_python(page, blocks):
    names = {}
    for block in blocks:
        exec(compile(with_tiny_models(block), page.name, "exec"), names)


@pytest.mark.skipif(not simulated_gpus.is_installed(), reason="the samples name GPUs that a machine may lack")
@pages_with("python")
def test_the_python_runs(page):
    # A process can install the simulator only once.
    with mock.patch.object(simulated_gpus, "install"), as_a_new_process():
        run_python(page, blocks_of(page, "python"))


@pytest.mark.native
def test_the_readmes_first_sample_runs_with_no_simulator(capsys):
    first = blocks_of(PAGES[0], "python")[0]
    run_python(PAGES[0], [first])
    assert 'device_map="planned"' in first and "of 20 steps were replayed" in capsys.readouterr().out


def run_transformers(words):
    """The server answers once and ends. The doctor's checks run in this process."""
    output_file = None
    if ">" in words:
        *words, _, output_file = words
    answers = []

    def answer_once(server):
        InProcess.load(server, server.force_model)
        server.__class__ = InProcess
        answers.append(server.ask())

    with (
        mock.patch.object(Serve, "run", answer_once),
        mock.patch.object(processes, "run_in_a_process", lambda check, _: check.run()),
    ):
        result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert answers[0] if words[1] == "serve" else result.stdout
    if output_file:
        Path(output_file).write_text(result.stdout)


def check_other_command(words):
    """These install, or run the tests or an editor. What they name must exist."""
    if words[0] == "make":
        makefile = subprocess.run(["make", "help"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
        assert set(words[1:]) <= set(re.findall(r"^make (\S+)", makefile, re.MULTILINE))
    elif words[:2] == ["pip", "install"]:
        assert all(Requirement(word) for word in words[2:] if not word.startswith("git+"))
    else:
        assert Path(words[0]).name in ("python", "pytest", "git", "$EDITOR")
        assert all((ROOT / word).exists() for word in words if word.startswith(("tests/", "examples/")))


@pytest.mark.skipif(not simulated_gpus.is_installed(), reason="the samples name GPUs that a machine may lack")
@pages_with("bash")
def test_the_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("map.json").write_text('{"": 0, "lm_head": "cpu"}')
    for line in "".join(blocks_of(page, "bash")).splitlines():
        words = [
            word for word in shlex.split(with_tiny_models(line), comments=True) if not re.match(r"[A-Z_]+=", word)
        ]
        if words:
            (run_transformers if words[0] == "transformers" else check_other_command)(words)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)], file
