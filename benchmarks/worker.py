"""Takes one measurement per line of JSON on stdin, with whichever `transformers` it was started with."""

import copy
import functools
import json
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from bare_loop import bare_generate
from expert_cache_jobs import expert_cache_bytes, expert_cache_runs
from models import large_pair, stretch, tiny_pair
from offload_jobs import bus_speed, offload_bytes, offload_time
from replay_jobs import replay_counts, replay_time
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import transformers


SETUP = json.loads(sys.argv[1])
DEVICES = SETUP["devices"]


def run(target: Any, draft: Any, ids: torch.Tensor, tokens: int, settings: Any, **options: Any) -> Any:
    """`settings` are the draft's, or None for plain decoding, or a number for the bare loop."""
    if isinstance(settings, int):
        return bare_generate(target, draft, ids, tokens, settings)
    if settings is not None:
        # Stock reads them from the draft's config only.
        draft.generation_config = transformers.GenerationConfig(**settings)
        options["assistant_model"] = draft
    return target.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, eos_token_id=None, **options
    )


def timed(target: Any, draft: Any, *args: Any, waits: bool = False) -> dict[str, Any]:
    """On a GPU, "outside" is true only with `waits`, and "seconds" only without."""
    forwards = {"seconds": 0.0, "rounds": 0}
    gpus = {device for device in DEVICES if waits and device.startswith("cuda")}

    def clock(sign: int, *_: Any) -> None:
        for gpu in gpus:  # a forward returns before its GPU has finished
            torch.cuda.synchronize(gpu)
        forwards["seconds"] += sign * time.perf_counter()

    with ExitStack() as hooks:
        for model in (target, draft):
            hooks.enter_context(model.register_forward_pre_hook(functools.partial(clock, -1)))
            hooks.enter_context(model.register_forward_hook(functools.partial(clock, 1)))
        hooks.enter_context(target.register_forward_hook(lambda *_: forwards.update(rounds=forwards["rounds"] + 1)))
        start = time.perf_counter()
        tokens = run(target, draft, *args).tolist()
        seconds = time.perf_counter() - start
    outside = (seconds - forwards["seconds"]) / forwards["rounds"]
    return {"seconds": seconds, "outside": outside, "rounds": forwards["rounds"], "tokens": tokens}


def prompt(rows: int = 1) -> torch.Tensor:
    return torch.randint(3, 1024, (rows, 16), generator=torch.Generator().manual_seed(0)).to(DEVICES[0])


def tiny(agreement: float, tokens: int, settings: Any, milliseconds: tuple[int, ...] = ()) -> dict[str, Any]:
    pair = tiny_pair(agreement, DEVICES)
    for model, duration in zip(pair, milliseconds):
        stretch(model, duration / 1000)
    result = timed(*pair, prompt(), tokens, settings)
    if not milliseconds and any(device.startswith("cuda") for device in DEVICES):
        result["outside"] = timed(*pair, prompt(), tokens, settings, waits=True)["outside"]
    return result


@functools.cache
def loaded() -> tuple[Any, Any, dict[str, torch.Tensor]]:
    target, draft, prompts = large_pair(SETUP["checkpoints"], DEVICES, SETUP["dtype"])
    run(target, draft, prompts["code"], 3, {})
    return target, draft, prompts


def large(text: str, tokens: int, settings: Any) -> dict[str, Any]:
    target, draft, prompts = loaded()
    return timed(target, draft, prompts[text], tokens, settings)


def batch(settings: Any) -> dict[str, Any]:
    target = tiny_pair(1, DEVICES)[0]
    draft = copy.deepcopy(target).to(DEVICES[1])
    for weight in draft.parameters():
        weight.data *= 1 + 0.03 * torch.randn_like(weight)
    rows = prompt(8)
    passes = [timed(target, draft, ids, 64, settings)["rounds"] for ids in [rows, *rows.split(1)]]
    return {"together": passes[0], "slowest": max(passes[1:])}


def traffic(settings: Any, do_sample: bool) -> dict[str, Any]:
    """Per round, less what a call costs once. Only on simulated GPUs."""
    from simulated_gpus import count_traffic

    target, draft = tiny_pair(0.75, DEVICES, vocab_size=49_152)
    ids, totals = prompt(), []
    rounds: list[None] = []
    target.register_forward_hook(lambda *_: rounds.append(None))
    for tokens in (8, 96):
        rounds.clear()
        with count_traffic() as counted:
            run(target, draft, ids, tokens, settings, do_sample=do_sample)
        totals.append(torch.tensor([counted.syncs, counted.bytes, len(rounds)], dtype=torch.float64))
    syncs, size, count = (totals[1] - totals[0]).tolist()
    return {"syncs": syncs / count, "bytes": size / count}


class PeakBytes(TorchDispatchMode):
    """The most bytes that tensors made inside the block hold at one time, on all devices."""

    now = peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if not func.is_view and not hasattr(storage, "is_counted"):
                storage.is_counted = True
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def memory(settings: Any, tokens: int) -> dict[str, Any]:
    target, draft = tiny_pair(0.75, DEVICES, vocab_size=49_152)
    ids = prompt()
    with PeakBytes() as counter:
        run(target, draft, ids, tokens, settings)
    cache_per_token = 2 * 2 * target.config.num_hidden_layers * target.config.hidden_size * 4
    return {"peak": counter.peak, "without_cache": counter.peak - cache_per_token * (ids.shape[1] + tokens)}


MEASUREMENTS: dict[str, Callable[..., Any]] = {
    job.__name__: job
    for job in (
        tiny,
        large,
        batch,
        traffic,
        memory,
        replay_time,
        replay_counts,
        offload_time,
        offload_bytes,
        bus_speed,
        expert_cache_runs,
        expert_cache_bytes,
    )
}

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(MEASUREMENTS[name](**arguments)), flush=True)
