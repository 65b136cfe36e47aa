"""What ranks of `torch.distributed` have to agree on, so that none waits for a collective that another skips."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from ...distributed.fsdp import is_fsdp_managed_module
from ...integrations.deepspeed import is_deepspeed_zero3_enabled


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel

# None stands for all ranks.
Groups = list["dist.ProcessGroup | None"]


def is_sharded(model: "PreTrainedModel") -> bool:
    """Whether each forward gathers weights from all ranks, although each rank has its own text."""
    has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return has_peers and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model))


def is_spread(model: "PreTrainedModel") -> bool:
    """Whether its forward has collectives of any kind."""
    return is_sharded(model) or getattr(model, "_device_mesh", None) is not None


def groups_of(model: "PreTrainedModel", synced_gpus: bool) -> Groups:
    """The process groups whose ranks run each pass of `model` together."""
    if synced_gpus:
        return [None]
    mesh = getattr(model, "_device_mesh", None)
    if mesh is None:
        return []
    return [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]


def smallest(values: list[int], groups: Groups, device: torch.device) -> list[int]:
    """For each of `values`, the least that any rank has."""
    for group in groups:
        tensor = torch.tensor(values, device=device)
        dist.all_reduce(tensor, op=dist.ReduceOp.MIN, group=group)
        values = tensor.tolist()
    return values
