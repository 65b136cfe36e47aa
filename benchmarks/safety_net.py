"""What the safety net costs per token, at SmolLM2-135M's sizes split between blocks, against stock's forward."""

import logging
import os
import time
from statistics import median, quantiles
from typing import Any
from unittest import mock

import torch
from models import DRAFT_SIZES, random_llama

from transformers import DynamicCache
from transformers.placement import safety_net


STEPS = 200


def split_model() -> Any:
    from accelerate import dispatch_model

    # Without two GPUs, two names for the CPU get the same hooks, and `_mixes_devices` gets the same net.
    first, second = (0, 1) if torch.cuda.device_count() > 1 else ("cpu", torch.device("cpu"))
    model = random_llama(49_152, tie_word_embeddings=False, **DRAFT_SIZES)
    model.model._mixes_devices = True
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "lm_head"], first) | {"model.norm": second}
    device_map |= {f"model.layers.{layer}": first if layer < 15 else second for layer in range(30)}
    logging.getLogger("accelerate").setLevel(logging.ERROR)  # it takes the CPU's entries for offloaded ones
    return dispatch_model(model, device_map, main_device=first)


@torch.no_grad()
def main() -> None:
    # One model for both sides: two copies of it can differ by more than the net costs.
    model = split_model()
    ratios = []
    for step in range(STEPS):
        seconds = {}
        for has_net in (step % 2 == 0, step % 2 == 1):
            with mock.patch.dict(os.environ, {safety_net.OFF_SWITCH: str(int(has_net))}):
                safety_net.install(model)
            start = time.perf_counter()
            model(torch.tensor([[step]]), cache=DynamicCache()).logits.sum().item()
            seconds[has_net] = time.perf_counter() - start
        ratios.append(seconds[True] / seconds[False] - 1)
    low, _, high = quantiles(ratios)
    print(f"The net adds {median(ratios):.1%} per token (quartiles {low:.1%} and {high:.1%}, {STEPS} pairs).")


if __name__ == "__main__":
    main()
