"""The `patches/` folder: its order, and what each patch must declare."""

import re
from collections import Counter
from dataclasses import dataclass
from email import message_from_string, policy
from pathlib import Path

from . import ROOT, PatchsetError


FOLDER = ROOT / "patches"


@dataclass(frozen=True)
class Patch:
    name: str
    text: str

    @property
    def path(self) -> Path:
        return FOLDER / self.name

    @property
    def subject(self) -> str:
        return str(message_from_string(self.text, policy=policy.default)["Subject"] or "")

    @property
    def body(self) -> str:
        return self.text.partition("\ndiff --git ")[0].partition("\n\n")[2].strip()

    @property
    def files(self) -> list[str]:
        return re.findall(r"^diff --git a/\S+ b/(\S+)$", self.text, re.MULTILINE)

    def trailers(self, key: str) -> list[str]:
        return re.findall(rf"^{key}: (.+)$", self.body, re.MULTILINE)


def read() -> list[Patch]:
    names = (FOLDER / "series").read_text(encoding="utf-8").split()
    present = {path.name for path in FOLDER.glob("*.patch")}
    problems = [f"{name} is in patches/series but not in patches/" for name in names if name not in present]
    problems += [f"{name} is in patches/ but not in patches/series" for name in sorted(present - set(names))]
    problems += [f"{name} is in patches/series {count} times" for name, count in Counter(names).items() if count > 1]
    if problems:
        raise PatchsetError("\n".join(problems))
    return [Patch(name, (FOLDER / name).read_bytes().decode()) for name in names]


def write(patches: list[Patch]) -> None:
    for path in FOLDER.glob("*.patch"):
        path.unlink()
    for patch in patches:
        patch.path.write_bytes(patch.text.encode())
    (FOLDER / "series").write_bytes("".join(f"{patch.name}\n" for patch in patches).encode())


def header_problems(patch: Patch) -> list[str]:
    problems = [f"has no `{key}:` line" for key in ("Test", "Forwarded") if not patch.trailers(key)]
    if re.match(r"\w+: |$", patch.body):
        problems.append("does not say why it exists")
    problems += [f"names a test that does not exist: {test}" for test in patch.trailers("Test") if not _exists(test)]
    return [f"{patch.name} {problem}" for problem in problems]


def _exists(test: str) -> bool:
    file, *names = test.split("::")
    path = ROOT / file
    return path.is_file() and all(re.search(rf"(def|class) {name}\b", path.read_text("utf-8")) for name in names)
