"""`make prove`, `make pr` and `make rebase`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from patchset import (
    PACKAGE,
    PatchsetError,
    imports,
    package,
    pull_request,
    series,
    subset,
    upstream,
    upstream_tests,
)
from transformers.placement.device_maps import ACCELERATE


pytestmark = [pytest.mark.native, pytest.mark.long]

PATCH = "reorder-each-linear-attention-state-on-its-own-device"
CHANGED_LINE = "self.conv_states[i].index_select(0, beam_idx.to(self.device))"


def test_no_fix_for_upstream_undoes_an_earlier_one(tmp_path):
    package.assemble(upstream.fetched(), tmp_path / "whole")
    patches = series.read()
    files = sorted({file for patch in patches for file in patch.files})

    subset.write(files, patches, tmp_path / "all")  # raises if one does
    subset.write(files, [], tmp_path / "none")

    for file in files:
        stock = upstream.folder(upstream.fetched()) / Path(file).relative_to(PACKAGE)
        assert (tmp_path / "none" / file).read_bytes() == stock.read_bytes()
        # The build adds a first line.
        assert (tmp_path / "all" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes().partition(b"\n")[2]


def replacing(name, forwarded, old, new):
    diff = f"diff --git a/{PACKAGE}/a.py b/{PACKAGE}/a.py\n--- a/{PACKAGE}/a.py\n+++ b/{PACKAGE}/a.py\n"
    return series.Patch(name, f"Subject: {name}\n\nForwarded: {forwarded}\n\n{diff}@@ -1 +1 @@\n-{old}\n+{new}\n")


def test_only_a_patch_of_the_fork_may_change_the_line_of_another(tmp_path, monkeypatch):
    (tmp_path / "a.py").write_text("stock\n")
    fix, own = replacing("fix", "no", "stock", "fixed"), replacing("own", "not-needed", "fixed", "ours")
    monkeypatch.setattr(upstream, "folder", lambda version: tmp_path)

    monkeypatch.setattr(series, "read", lambda: [fix, own])
    for patches, text in [([fix], "fixed\n"), ([fix, own], "ours\n")]:
        subset.write(fix.files, patches, tmp_path / "out")
        assert (tmp_path / "out" / PACKAGE / "a.py").read_text() == text

    monkeypatch.setattr(series, "read", lambda: [fix, replacing("later", "no", "fixed", "again")])
    with pytest.raises(PatchsetError, match="later undoes a line of fix"):
        subset.write(fix.files, [fix], tmp_path / "out")


def test_a_removed_line_does_not_count_against_the_cap():
    assert replacing("fix", "no", "stock", "fixed").added_lines == 1
    assert replacing("fix", "no", "stock", "fixed").removed_lines == 1


def test_no_patch_uses_an_import_that_it_does_not_bring(tmp_path):
    for patch in series.read():
        subset.write(patch.files, [*series.dependencies(patch), patch], tmp_path / patch.name)
    command = ["ruff", "check", "--isolated", "--select=F821", "--output-format=concise"]
    result = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_patch_for_upstream_is_held_to_the_limits(monkeypatch):
    patches = series.read()
    assert pull_request.problems(patches) == []
    (fork,) = (patch for patch in patches if patch.name.startswith("replay-decoding"))
    posing = series.Patch(fork.name, fork.text.replace("Forwarded: not-needed", "Forwarded: no"))
    problems = "\n".join(pull_request.problems([posing]))
    for part in ("not a class under", "commits as a pull", "lines as a pull", "needs our module", "should be 20"):
        assert part in problems
    monkeypatch.setattr(upstream_tests, "FOLDER", Path("tests"))
    with_helpers = series.Patch("a", "Subject: a\n\nTest: tests/placement/test_trainer.py::OwnLossTest")
    assert any("..placement_utils" in problem for problem in upstream_tests.problems(with_helpers))


def test_the_build_declares_the_floors_that_are_tested():
    requirements = package.requirements(upstream.fetched())["install_requires"]
    assert {each.partition(";")[0] for each in requirements if each.startswith("accelerate")} == {ACCELERATE}


def test_prove_names_a_needless_patch_and_one_that_breaks_plain_behaviour(checkout):
    patch = checkout.folder / "patches" / f"{PATCH}.patch"
    (test,) = series.find(PATCH).trailers("Test")
    passes_on_stock = "tests/generation/test_devices.py::ModelDeviceTest::test_a_model_without_weights_is_on_meta"
    patch.write_text(patch.read_text().replace(test, passes_on_stock))
    # This one is made to ask the stop rules with old scores, which the test that it keeps does not see.
    careless = checkout.folder / "patches" / "stop-inside-a-block-of-accepted-tokens.patch"
    text = careless.read_text().replace("scores_so_far).all()", "scores).all()")
    careless.write_text(text.replace("CriteriaTest", "CriteriaTest::test_stop_inside_an_accepted_block"))

    result = checkout.patchset("prove", PATCH, careless.name, "let-logits-processors-follow-the-scores-device")

    assert f"{careless.name} breaks plain behaviour" in result.stdout
    assert result.returncode != 0
    assert f"{PATCH}.patch is needless" in result.stdout and "scores-device.patch is needed" in result.stdout


@pytest.mark.parametrize("present", [None, "import os\n\n\nclass Theirs:\n    pass\n"])
def test_a_mailbox_applies_to_a_pristine_tree_and_its_tests_pass(checkout, tmp_path, present):
    name = "keep-stop-strings-from-the-assistant"
    assert checkout.patchset("pr", name).returncode == 0
    patch, pristine = series.find(name), tmp_path / "upstream"
    files = [file for each in (patch, *series.dependencies(patch)) for file in each.files]
    subset.write(files, [], pristine)
    theirs = pristine / "tests" / "generation" / "test_utils.py"
    if present:
        theirs.parent.mkdir(parents=True)
        theirs.write_text(present)
    for command in (["init"], ["add", "--all"], ["commit", "-m", "upstream"]):
        checkout.git("-C", pristine, *command)

    checkout.git("-C", pristine, "am", "-3", checkout.folder / "build" / "pr" / f"{name}.mbox")

    assert theirs.read_text().startswith(present or "") and "class AssistedStopStringsTest" in theirs.read_text()
    assert set(pristine.rglob("*.py")) == {theirs, *(pristine / file for file in files)}
    if not present:
        return
    stock = upstream.folder(upstream.fetched())
    description = (checkout.folder / "build" / "pr" / f"{name}.md").read_text()
    script = description.partition("\n\n```python\n")[2].partition("```")[0]
    failed = subprocess.run([sys.executable, "-c", script], cwd=stock.parent, capture_output=True, text=True)
    assert "could not locate a tokenizer" in failed.stderr
    shutil.copytree(
        stock,
        pristine / PACKAGE,
        dirs_exist_ok=True,
        copy_function=lambda old, new: Path(new).exists() or shutil.copy2(old, new),
    )
    output = checkout.succeed(sys.executable, "-m", "pytest", theirs, folder=pristine, PYTHONPATH="src")
    assert "3 passed" in output
    assert "Reported in https://github.com/huggingface/transformers/issues/48039" in description


def test_a_patch_of_the_fork_is_no_pull_request():
    with pytest.raises(PatchsetError, match="the fork's own"):
        pull_request.write("run-dola-from-the-package")


def test_rebase_stops_at_a_conflict_and_aborts_or_goes_on(checkout):
    release = checkout.folder / "build" / "stock-99.0"
    shutil.copytree(upstream.folder(upstream.fetched()).parent, release, ignore=shutil.ignore_patterns("__pycache__"))
    file = release / "transformers" / "cache_utils.py"
    file.write_text(file.read_text().replace(CHANGED_LINE, "self.conv_states[i][beam_idx]"))
    project = checkout.folder / "pyproject.toml"
    before = checkout.patches(), project.read_text()

    stopped = checkout.patchset("rebase", "99.0")
    assert stopped.returncode != 0 and "cache_utils.py" in stopped.stdout and "make rebase-continue" in stopped.stdout
    assert checkout.patchset("rebase-continue").returncode != 0
    assert checkout.patchset("rebase-abort").returncode == 0
    assert (checkout.patches(), project.read_text()) == before
    assert checkout.patchset("check").returncode == 0

    checkout.patchset("rebase", "99.0")
    checkout.git("-C", "tree", "reset", "--hard")
    assert checkout.patchset("rebase-continue").returncode == 0
    assert before[0].keys() - checkout.patches().keys() == {f"{PATCH}.patch"}
    assert "transformers===99.0" in project.read_text()
    script = (
        "import pathlib, patchset.package as p, patchset.upstream as u; p.assemble(u.fetched(), pathlib.Path('out'))"
    )
    checkout.succeed(sys.executable, "-c", script, PYTHONPATH="utils")


def test_a_patch_gets_the_modules_that_a_package_imports():
    needed = imports.needed_by([(Path("src/transformers/a.py"), "from .placement.formats.base import Format")])
    assert Path("src/transformers/placement/formats/gptq.py") in needed
