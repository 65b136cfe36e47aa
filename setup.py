"""Builds a drop-in `transformers`: pinned upstream, our modules and our patches."""

import shutil
import sys
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


sys.path.insert(0, str(Path(__file__).resolve().parent / "utils"))

from patchset import package, tree, upstream  # noqa: E402


stock = upstream.installed()
editable = "editable_wheel" in sys.argv


class BuildPatchedPackage(build_py):
    def run(self) -> None:
        if editable:
            tree.ensure(stock)
            return
        destination = Path(self.build_lib, "transformers")
        shutil.rmtree(destination, ignore_errors=True)
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(package.assemble(stock, Path(folder)), destination)


setup(
    name="transformers",
    version=package.version(),
    description="Hugging Face Transformers with the anydevice patches: any model, any placement, any draft",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="Apache-2.0",
    license_files=["LICENSE", "NOTICE"],
    packages=["transformers"],
    package_dir={"": "tree/src" if editable else "src"},
    cmdclass={"build_py": BuildPatchedPackage},
    options={"egg_info": {"egg_base": "."}},
    **package.requirements(stock),
)
