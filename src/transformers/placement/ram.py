"""How much more RAM this process can take. Linux grants more than that, and kills the process that then uses it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torch import Tensor


PROCESS = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")
# By a cgroup's controller, which version 2 leaves unnamed: the files of its limit and its use, and the prefix in its
# statistics.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# The rest is left for Python and the driver.
USABLE_SHARE = 0.9


def available_ram() -> int:
    """The bytes that the machine has available, or that a container's or a job's limit leaves if those are fewer."""
    import psutil  # a dependency of accelerate

    return min([psutil.virtual_memory().available, *_rooms_in_cgroups()])


def usable_ram() -> int:
    return int(USABLE_SHARE * available_ram())


def bytes_in_files(tensors: list[Tensor]) -> int:
    """Of CPU tensors, the bytes that lie in mapped files, as a checkpoint's do. To free those makes no room."""
    files = []
    for line in _lines(PROCESS / "maps"):
        addresses, _, _, _, inode, *_ = line.split()
        if inode != "0":
            start, end = addresses.split("-")
            files.append(range(int(start, 16), int(end, 16)))
    addresses_and_sizes = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
    return sum(size for address, size in addresses_and_sizes if any(address in file for file in files))


def _rooms_in_cgroups() -> Iterator[int]:
    """The limit of each group above the process's own holds too."""
    for line in _lines(PROCESS / "cgroup"):
        _, controller, path = line.split(":", 2)
        if controller in CGROUP_FILES:
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # a container hides the group, or its limit is "max"
                    yield _room_in(CGROUPS / controller / folder, *CGROUP_FILES[controller])


def _room_in(folder: Path, limit_file: str, use_file: str, prefix: str) -> int:
    limit = int((folder / limit_file).read_text())
    use = int((folder / use_file).read_text())
    statistics = dict(line.split() for line in _lines(folder / "memory.stat"))
    # The kernel drops cached files before it kills.
    cached = sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return max(limit - use + cached, 0)


def _lines(file: Path) -> list[str]:
    """There are none on a system other than Linux."""
    try:
        return file.read_text(errors="replace").splitlines()
    except OSError:
        return []
