"""Compares tiny models of all generating architectures, under each placement on simulated GPUs, with one device."""

import argparse
import difflib
import gc
import importlib
import logging
import os
import sys
import warnings

import torch

import simulated_gpus

from .placements import GPUS, PLACEMENTS


def main() -> int:
    simulated_gpus.install(GPUS)
    import transformers

    from .checks import CHECKS
    from .compare import Result, compare
    from .compare_other import KIND, compare_other, other_entries
    from .entries import Entry, entries
    from .isolation import forked
    from .report import fault_count, report

    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("models", nargs="*", help="model types such as llama, or entries such as seq2seq/bart")
    parser.add_argument("--placements", nargs="+", choices=PLACEMENTS, default=list(PLACEMENTS))
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()

    candidates = entries() + (other_entries() if "methods" in options.checks else [])
    names = {name for entry in candidates for name in (entry.name, entry.model_type)}
    for name in set(options.models) - names:
        parser.error(f"there is no model {name!r}. Did you mean {difflib.get_close_matches(name, names, 1, 0)[0]!r}?")
    chosen = [e for e in candidates if not options.models or {e.name, e.model_type} & set(options.models)]

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    # What all models import is loaded once, before the forks, and kept from the collector so that they share it.
    importlib.import_module("transformers.models.llama.modeling_llama")
    gc.freeze()

    results: list[Result] = []

    def job(entry: Entry) -> Result:
        if entry.kind == KIND:
            return compare_other(entry, options.placements)
        return compare(entry, options.placements, options.checks)

    for entry, result, death in forked(job, chosen, max(options.workers, 1)):
        everywhere: dict = {placement: dict.fromkeys(options.checks, death) for placement in options.placements}
        results.append(result or Result(entry.name, faults=everywhere))
        status = "not built" if results[-1].unbuilt else f"{fault_count(results[-1])} faults"
        print(f"[{len(results)}/{len(chosen)}] {entry.name}: {status}", file=sys.stderr)
    print(report(results, options.placements, options.checks))
    return int(any(fault_count(result) or (options.models and result.unbuilt) for result in results))


if __name__ == "__main__":
    sys.exit(main())
