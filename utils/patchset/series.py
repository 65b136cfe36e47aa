"""The `patches/` folder: its order, and what each patch must declare."""

import difflib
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

    @property
    def reason(self) -> str:
        return re.split(r"^(?:Report|Test|Depends|Forwarded): ", self.body, flags=re.MULTILINE)[0].strip()

    @property
    def is_fork_only(self) -> bool:
        return any(status.startswith("not-needed") for status in self.trailers("Forwarded"))

    @property
    def added_lines(self) -> int:
        diff = self.text.partition("\ndiff --git ")[2]
        return len(re.findall(r"^\+(?!\+\+ )", diff, re.MULTILINE))

    @property
    def removed_lines(self) -> int:
        diff = self.text.partition("\ndiff --git ")[2]
        return len(re.findall(r"^-(?!-- )", diff, re.MULTILINE))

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


def find(name: str) -> Patch:
    """By its name, with or without its folder and suffix."""
    patches = {patch.path.stem: patch for patch in read()}
    stem = Path(name.strip()).name.removesuffix(".patch")
    if stem not in patches:
        raise PatchsetError(
            f"There is no patch {name!r}. Did you mean {difflib.get_close_matches(stem, patches, 1, 0)[0]}?"
        )
    return patches[stem]


def dependencies(patch: Patch) -> list[Patch]:
    """Those that its `Depends:` lines name, and theirs, in order."""
    needed = set(patch.trailers("Depends"))
    found: list[Patch] = []
    for earlier in reversed(read()):
        if earlier.name in needed:
            needed.update(earlier.trailers("Depends"))
            found.insert(0, earlier)
    return found


def write(patches: list[Patch]) -> None:
    for path in FOLDER.glob("*.patch"):
        path.unlink()
    for patch in patches:
        patch.path.write_bytes(patch.text.encode())
    (FOLDER / "series").write_bytes("".join(f"{patch.name}\n" for patch in patches).encode())


def header_problems(patch: Patch) -> list[str]:
    problems = [f"has no `{key}:` line" for key in ("Test", "Forwarded") if not patch.trailers(key)]
    if not patch.reason:
        problems.append("does not say why it exists")
    problems += [
        f"names a test that does not exist: {test}"
        for test in patch.trailers("Test")
        if not _exists(test.partition("[")[0])
    ]
    return [f"{patch.name} {problem}" for problem in problems]


def order_problems(patches: list[Patch]) -> list[str]:
    problems = []
    for index, patch in enumerate(patches):
        missing = set(patch.trailers("Depends")) - {earlier.name for earlier in patches[:index]}
        problems += [f"{patch.name} depends on {name}, which does not come before it" for name in sorted(missing)]
        if index and patches[index - 1].is_fork_only and not patch.is_fork_only:
            problems.append(f"{patch.name} is a fix for upstream, and must come before the patches of this fork")
    return problems


def _exists(test: str) -> bool:
    file, *names = test.split("::")
    path = ROOT / file
    return path.is_file() and all(re.search(rf"(def|class) {name}\b", path.read_text("utf-8")) for name in names)
