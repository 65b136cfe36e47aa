import sys

import pytest

from patchset import series, upstream


pytestmark = [pytest.mark.native, pytest.mark.long]


def build_error(checkout):
    stock = str(upstream.folder(upstream.fetched()).parent)
    result = checkout.run(sys.executable, "setup.py", "build_py", PYTHONPATH=stock)
    assert result.returncode != 0
    assert "Traceback" not in result.stdout
    return result.stdout


def test_a_patch_that_does_not_apply_stops_the_build(checkout):
    patches = (checkout.folder / "patches" / each.name for each in series.read())
    patch = next(each for each in patches if "\n-    " in each.read_text())
    patch.write_text(patch.read_text().replace("\n-    ", "\n-    # not upstream's line", 1))
    assert f"patches/{patch.name} does not apply" in build_error(checkout)


def test_another_upstream_stops_the_build(checkout):
    project = checkout.folder / "pyproject.toml"
    project.write_text(project.read_text().replace(upstream.SHA256, "0" * 64))
    assert f"is not the pinned upstream, transformers {upstream.VERSION}" in build_error(checkout)


def test_check_names_missing_unlisted_and_doubled_patches(checkout):
    first, second, third = (patch.name for patch in series.read()[:3])
    listing = checkout.folder / "patches" / "series"
    listing.write_text(listing.read_text().replace(first, third))
    (checkout.folder / "patches" / second).unlink()
    assert set(checkout.patchset("check").stdout.splitlines()) == {
        f"{first} is in patches/ but not in patches/series",
        f"{second} is in patches/series but not in patches/",
        f"{third} is in patches/series 2 times",
    }


def test_check_wants_a_reason_tests_and_a_status():
    patch = series.Patch("x.patch", "Subject: X\n\nTest: tests/tooling/test_patchset.py::test_missing\n")
    assert series.header_problems(patch) == [
        "x.patch has no `Forwarded:` line",
        "x.patch does not say why it exists",
        "x.patch names a test that does not exist: tests/tooling/test_patchset.py::test_missing",
    ]


def test_tree_round_trip_keeps_patches_and_work(checkout):
    before = checkout.patches()
    assert checkout.patchset("tree").returncode == 0
    assert checkout.patchset("export").returncode == 0
    assert checkout.patches() == before

    with (checkout.folder / "tree/src/transformers/trainer.py").open("a") as file:
        file.write("# new work\n")
    assert "uncommitted" in checkout.patchset("check").stdout
    checkout.git("-C", "tree", "commit", "--all", "--message", "Add new work")
    assert "differ in add-new-work.patch" in checkout.patchset("check").stdout
    assert "has work that is not in patches/" in checkout.patchset("tree").stdout

    assert checkout.patchset("export").returncode == 0
    assert b"+# new work" in checkout.patches()["add-new-work.patch"]
