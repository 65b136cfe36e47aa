"""Runs the five cases that anydevice was started for, and compares each with the same model on one GPU."""

import sys
from pathlib import Path

import torch


SIMULATED_GPUS = 4


def provide_gpus() -> None:
    if torch.cuda.device_count() >= 2:
        print(f"Running on {torch.cuda.device_count()} real GPUs.")
        return
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "utils"))
    import simulated_gpus

    simulated_gpus.install(SIMULATED_GPUS)
    print(f"Running on {SIMULATED_GPUS} simulated GPUs: this machine has fewer than 2 real ones.")


def main() -> int:
    provide_gpus()
    # transformers looks for GPUs when it is imported.
    from founding_cases import CASES

    from transformers import logging

    logging.disable_progress_bar()
    outcomes = []
    for number, case in enumerate(CASES, start=1):
        print(f"\n{number}. {case.__doc__}")
        outcomes.append(case())
    print(f"\n{sum(outcomes)} of {len(CASES)} cases equal one GPU.")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
