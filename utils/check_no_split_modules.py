"""Finds missing, stale and wrong-level entries in the `_no_split_modules` of every generating model."""

import argparse
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import transformers
from sweep.entries import entries
from sweep.tiny_configs import tiny_config


def repeated_parts(module: nn.Module) -> list[nn.Module]:
    """The items of a list of layers, if "auto" could cut them and a list could name them."""
    if not isinstance(module, (nn.ModuleList, nn.Sequential)):
        return []
    classes = [type(item) for item in module.children()]
    return [
        item
        for item in module.children()
        if (isinstance(module, nn.ModuleList) or classes.count(type(item)) > 1)
        and not type(item).__module__.startswith("torch.")
        and len(list(item.parameters())) > len(list(item.parameters(recurse=False)))
    ]


def cuttable_blocks(module: nn.Module, listed: set[str], owner: Any) -> Iterator[tuple[Any, nn.Module]]:
    """The outermost repeated blocks that are not listed, each with the innermost model that it is part of."""
    if type(module).__name__ in listed:
        return
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    blocks = repeated_parts(module)
    for child in module.children():
        # A stage, which holds a list of blocks of its own, may be cut between those.
        is_stage = any(type(part).__name__ in listed for inner in child.modules() for part in repeated_parts(inner))
        if child in blocks and type(child).__name__ not in listed and not is_stage:
            yield owner, child
        else:
            yield from cuttable_blocks(child, listed, owner)


def problems(model: Any) -> Iterator[str]:
    listed = set(model._no_split_modules)
    # "auto" splits the model itself, whatever the list says.
    for owner, block in cuttable_blocks(model, listed - {type(model).__name__}, model):
        inner = sorted(listed & {type(part).__name__ for part in block.modules()})
        kind = f"wrong level: lists {', '.join(inner)}, but not" if inner else "missing:"
        yield f"{type(owner).__name__}: {kind} {type(block).__name__}"

    present = {type(module).__name__ for module in model.modules()}
    for part in model.modules():
        for name in getattr(type(part), "_no_split_modules", None) or ():
            # A class of the same file may be in use under another config.
            if name not in present and not hasattr(sys.modules[type(part).__module__], name):
                yield f"{type(part).__name__}: stale: {name}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="model types (default: all)")
    chosen = parser.parse_args().models
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    found: set[str] = set()
    unbuilt = []
    for entry in entries():
        if not chosen or entry.model_type in chosen:
            try:
                with torch.device("meta"):
                    model = getattr(transformers, entry.class_name)(tiny_config(entry))
            except Exception:
                unbuilt.append(entry.name)
            else:
                found.update(problems(model))
    print(
        *sorted(found), f"{len(found)} problems. Not built, so not checked: {', '.join(unbuilt) or 'none'}", sep="\n"
    )
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
