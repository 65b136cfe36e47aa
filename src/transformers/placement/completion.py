"""The steps by which `DeviceMap.parse` makes the entries that a user wrote into ones that the loader can follow."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .blocks import ancestry, entry_for
from .places import Place


def entry_to_add(model: nn.Module, weight: str, entries: Mapping[str, Place]) -> str:
    """The entry by which to place `weight`: its module where that has no children, since only a module can offload."""
    owner = weight.rpartition(".")[0]
    is_leaf = next(model.get_submodule(owner).children(), None) is None
    return owner if is_leaf and weight not in entries else weight


def gaps_in(model: nn.Module, entries: Mapping[str, Place]) -> list[str]:
    """The largest modules, or single parameters, that need a place and have none."""
    exempt = tuple(getattr(model, "_no_placement_params", None) or ())
    covered = {ancestor for entry in entries for ancestor in ancestry(entry)} | {""}
    gaps: dict[str, None] = {}
    for name, _ in model.named_parameters(remove_duplicate=False):
        if entry_for(name, entries) is None and not name.endswith(exempt):
            uncovered = [ancestor for ancestor in ancestry(name) if ancestor not in covered]
            gaps[uncovered[-1]] = None
    return list(gaps)


def with_parametrized_modules_whole(model: nn.Module, entries: Mapping[str, Place]) -> dict[str, Place]:
    """A parametrized weight, such as a normalized one, is computed from its parts while the model still loads."""
    parametrized = {name for name, module in model.named_modules() if name and is_parametrized(module)}
    outside: dict[str, Place] = {}
    whole: dict[str, Place] = {}
    for entry, place in entries.items():
        owners = [ancestor for ancestor in ancestry(entry) if ancestor != entry and ancestor in parametrized]
        if owners:
            whole.setdefault(owners[-1], place)
        else:
            outside[entry] = place
    return outside | whole


def with_saved_buffers_placed(model: nn.Module, entries: Mapping[str, Place]) -> dict[str, Place]:
    """Nobody thinks of buffers, not even "auto". A saved one goes with the weights nearest to it."""
    first_place_in: dict[str, Place] = {}
    for entry, place in entries.items():
        for ancestor in ancestry(entry):
            first_place_in.setdefault(ancestor, place)

    completed = dict(entries)
    saved = model.state_dict()
    for name, _ in model.named_buffers(remove_duplicate=False):
        if name in saved and entry_for(name, entries) is None:
            completed[name] = first_place_in[entry_for(name, first_place_in) or ""]
    return completed


def flattened(model: nn.Module, entries: Mapping[str, Place]) -> dict[str, Place]:
    """With no entry inside another: accelerate would first move all of the outer one to its device."""
    divided = {ancestor for entry in entries for ancestor in ancestry(entry) if ancestor != entry}
    flat: dict[str, Place] = {}
    for name, part in _undivided_parts("", model, divided):
        entry = entry_for(name, entries)
        if entry is None:
            continue
        flat[name] = entries[entry]
        if flat[name] == "disk" and isinstance(part, Tensor):
            flat[name] = "cpu"  # only a module's hook can fetch a weight from disk
    return flat


def _undivided_parts(
    name: str, part: nn.Module | Tensor, divided: set[str]
) -> Iterator[tuple[str, nn.Module | Tensor]]:
    """The largest modules and weights that are not among those `divided`."""
    if isinstance(part, Tensor) or name not in divided:
        yield name, part
        return
    prefix = f"{name}." if name else ""
    for children in (part._parameters, part._buffers, part._modules):
        for child_name, child in children.items():
            if child is not None:
                yield from _undivided_parts(prefix + child_name, child, divided)
