"""Models how fast a plan decodes, from the fields of its `to_dict()`."""

from typing import Any

from ..generation.decoding.capabilities.speed import CPU, GPU, REPLAYED_GPU
from ..placement.blocks import OFFLOADED


# In bytes a second, of an NVMe drive
DISK = 3e9


def fetching_seconds(plan: dict[str, Any], is_pinned: bool) -> float:
    """For the offloaded weights that one token reads."""
    from_disk = plan["disk_bytes_per_token"]
    from_ram = plan["offloaded_bytes_per_token"] - from_disk
    if not computes_on_gpu(plan):
        return from_disk / DISK
    bus = plan["bus"]
    return from_ram / bus["pinned" if is_pinned else "pageable"] + from_disk / min(DISK, bus["pageable"])


def modelled_speed(plan: dict[str, Any], layers: int) -> float:
    """In tokens a second, with the time for each layer's Python or graph, and for reading the other weights."""
    if computes_on_gpu(plan):
        hardware = REPLAYED_GPU if plan["use_cuda_graph"] else GPU
        rows = [row for row in plan["devices"] if row["device"] not in OFFLOADED]
    else:
        hardware = CPU
        rows = [row for row in plan["devices"] if row["device"] == "cpu"]
    resident_bytes = sum(row["weights"] for row in rows)
    computing = layers * hardware.seconds_per_layer + resident_bytes / hardware.bytes_per_second
    return 1 / (computing + fetching_seconds(plan, plan["offload_pinned"]))


def computes_on_gpu(plan: dict[str, Any]) -> bool:
    return any(isinstance(place, int) for place in plan["device_map"].values())
