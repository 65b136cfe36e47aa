"""Benchmarks drafts: stock, ours and a bare loop, each in a process of its own, taking turns in one run."""

import argparse
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
from gpu_parts import GpuParts
from harness import Row


CHECKPOINTS = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
MEASURED = {"num_assistant_tokens_schedule": "measured"}


def fixed(count: int) -> dict[str, Any]:
    return {"num_assistant_tokens": count, "assistant_confidence_threshold": 0}


def ratio(above: list[dict], below: list[dict], key: str = "seconds") -> list[float]:
    """Between runs of the same repeat, so that a slow minute hits both."""
    return [a[key] / b[key] for a, b in zip(above, below)]


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def against_plain(runs: dict[str, list[dict]]) -> list[str]:
    return [spread(ratio(runs["plain"], runs[package])) for package in ("stock", "ours")]


class Benchmark(GpuParts):
    def overhead(self) -> Iterator[Row]:
        variants = {"stock": fixed(5), "ours": fixed(5), "bare": 5}
        self.interleaved("tiny", variants, 1, agreement=0.75, tokens=16)
        runs = self.interleaved("tiny", variants, 3 * self.options.repeats, agreement=0.75, tokens=128)
        milliseconds = f"1 ({1000 * median(run['outside'] for run in runs['stock']):.1f} ms)"
        for title, key, stock in [
            ("Less time per round outside the forwards", "outside", milliseconds),
            ("Speed end to end", "seconds", "1"),
        ]:
            ours, bare = (spread(ratio(runs["stock"], runs[variant], key)) for variant in ("ours", "bare"))
            yield f"{title}, 2-layer Llamas", stock, ours, bare, "measured"

    def traffic(self) -> Iterator[Row]:
        workers = [self.start(package, ["cuda:0", "cuda:1"], "-m", "simulated_gpus", "2") for package in self.workers]
        for mode in ("greedy", "sampling", "greedy with the default settings"):
            arguments = {"settings": {} if "default" in mode else fixed(5), "do_sample": mode == "sampling"}
            stock, ours = (self.ask(worker, "traffic", **arguments) for worker in workers)
            yield f"Host syncs per round, {mode}", f"{stock['syncs']:.1f}", f"{ours['syncs']:.1f}", "", "simulated"
            sizes = [f"{counts['bytes'] / 1000:.1f}" for counts in (stock, ours)]
            yield f"kB between devices per round, {mode}", sizes[0], sizes[1], "", "simulated"

    def overlap(self) -> Iterator[Row]:
        variants: dict[str, Any] = {f"stock {count}": fixed(count) for count in (2, 3)}
        variants |= {"ours": fixed(3) | {"assistant_overlap": True}}
        runs = self.interleaved(
            "tiny", variants, self.options.repeats, agreement=0.75, tokens=128, milliseconds=(60, 18)
        )
        runs["stock"] = min(
            (runs[name] for name in variants if "stock" in name), key=lambda r: median(ratio(r, runs["ours"]))
        )
        yield (
            "Speed with overlap, against stock's best length",
            "1",
            spread(ratio(runs["stock"], runs["ours"])),
            "",
            "modelled",
        )

    def useless(self) -> Iterator[Row]:
        variants = {"plain": None, "stock": {}, "ours": MEASURED}
        runs = self.interleaved("tiny", variants, self.options.repeats, agreement=0, tokens=64, milliseconds=(50, 15))
        stock, ours = against_plain(runs)
        yield "Speed with a useless draft, against plain", stock, ours, "", "modelled"

    def batch(self) -> Iterator[Row]:
        passes = self.ask(self.workers["ours"], "batch", settings=fixed(5))
        ours = f"{passes['together'] / passes['slowest']:.2f}"
        yield "Target passes for 8 rows, against the slowest alone", "refused", ours, "", "measured"

    def memory(self) -> Iterator[Row]:
        for title, key, tokens in [
            ("Peak MB", "peak", 48),
            *(("Peak MB less the cache", "without_cache", n) for n in (48, 480)),
        ]:
            peaks = (self.ask(worker, "memory", settings=fixed(5), tokens=tokens) for worker in self.workers.values())
            stock, ours = (f"{peak[key] / 1e6:.1f}" for peak in peaks)
            yield f"{title}, {tokens} tokens", stock, ours, "", "measured"

    def checkpoints(self) -> Iterator[Row]:
        weights = "random weights" if self.options.random_weights else "checkpoints"
        for text in ("code", "prose", "summary"):
            variants: dict[str, Any] = {"plain": None, "stock": {}, "ours": {}}
            runs = self.interleaved("large", variants, self.options.repeats, text=text, tokens=self.options.tokens)
            stock, ours = against_plain(runs)
            yield f"Speed on {weights} against plain, {text}", stock, ours, "", "measured"


PARTS = ["overhead", "traffic", "overlap", "useless", "batch", "memory", "checkpoints"]
PARTS += ["operations", "replay", "compiled", "fetched", "experts", "dense", "quantized", "cached"]


def main() -> None:
    default_devices = [["cpu", "cpu"], ["cuda:0", "cpu"], ["cuda:0", "cuda:1"]][min(torch.cuda.device_count(), 2)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--devices", nargs=2, metavar=("TARGET", "DRAFT"), default=default_devices)
    parser.add_argument("--checkpoints", nargs=2, metavar=("TARGET", "DRAFT"), default=CHECKPOINTS)
    parser.add_argument(
        "--random-weights", action="store_true", help="the default checkpoints' sizes, with no network"
    )
    parser.add_argument("--small", action="store_true", help="try the parts for a GPU out on tiny, simulated models")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens for the checkpoints")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if min(options.repeats, options.tokens) < 1:
        parser.error("--repeats and --tokens must be 1 or more")

    print(f"Target on {options.devices[0]}, draft on {options.devices[1]}. Medians, with the lowest and highest.\n")
    print("| Measure | Stock | Ours | Bare loop | Kind |\n|---|---|---|---|---|")
    with Benchmark(options) as benchmark:
        for part in options.parts:
            for row in getattr(benchmark, part)():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
