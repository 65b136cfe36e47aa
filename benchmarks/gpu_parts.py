"""The parts of the benchmark on replay and offloading."""

import functools
import sys
from collections.abc import Iterator
from statistics import median

import torch
from harness import Harness, Row


class GpuParts(Harness):
    def operations(self) -> Iterator[Row]:
        stock, ours = (self.start(package, ["cuda:0"] * 2, "-m", "simulated_gpus", "1") for package in self.workers)
        for title, with_draft in (("plain", False), ("with a draft", True)):
            loops = [(stock, "eager"), (ours, "replayed"), (ours, "bare")]
            counts = [self.ask(worker, "replay_counts", settings=(loop, with_draft)) for worker, loop in loops]
            if any(each["tokens"] != counts[0]["tokens"] for each in counts):
                sys.exit(f"The loops gave different tokens, {title}.")
            for name, key in (("Operations outside graphs", "operations"), ("Waits", "waits")):
                first, second, third = (f"{each[key]:.2f}" for each in counts)
                yield f"{name} per token, replayed, {title}", first, second, third, "simulated"

    def replay(self) -> Iterator[Row]:
        yield from self._real_shapes(["stock eager", "ours eager", "ours replayed", "bare"])

    def compiled(self) -> Iterator[Row]:
        """Apart, because it takes minutes."""
        yield from self._real_shapes(["stock compiled", "ours replayed"])

    def _real_shapes(self, loops: list[str]) -> Iterator[Row]:
        if not (torch.cuda.is_available() or self.options.small):
            yield "Tokens a second at Llama-3.1-8B's shape", "", "", "", "needs a GPU"
            return
        variants = {
            loop + ", with a draft" * with_draft: (loop.split()[-1], with_draft)
            for with_draft in (False, True)
            for loop in loops
            if not (with_draft and "compiled" in loop)  # which stock cannot do
        }
        tokens, repeats = 2 * self.options.tokens, self.options.repeats
        measure = functools.partial(
            self.interleaved, "replay_time", variants, tokens=tokens, is_small=self.options.small
        )
        # Some attention kernels plan anew for each length.
        first, seen, new = measure(1, length=64), measure(repeats, length=64), measure(1, length=64 + tokens)
        for name in variants:
            speeds = [median(tokens / run["seconds"] for run in runs[name]) for runs in (seen, new)]
            cell = f"{speeds[0]:.0f} on seen lengths, {speeds[1]:.0f} on new ones"
            cell += f"; first call {first[name][0]['seconds'] - tokens / speeds[0]:+.1f} s"
            stock, ours, bare = (cell * name.startswith(owner) for owner in ("stock", "ours", "bare"))
            yield (
                f"Tokens a second, {name}",
                stock,
                ours,
                bare,
                "no speed: small shapes" if self.options.small else "measured",
            )

    def fetched(self) -> Iterator[Row]:
        stock, ours = (self.start(package, ["cuda:0"] * 2, "-m", "simulated_gpus", "1") for package in self.workers)
        for shape in ("experts", "dense"):
            ways = [(stock, "hooks"), (ours, "hooks"), (ours, "pinned")]
            runs = [self.ask(worker, "offload_bytes", shape=shape, way=way) for worker, way in ways]
            first, second, third = (f"{run['share']:.2f}" for run in runs)
            title = f"Bytes fetched per token over those needed, {shape} in RAM"
            yield title, first, f"{second} by hooks, {third} pinned", "", "simulated"
        for shape in ("4-bit experts", "4-bit dense"):
            runs = [self.ask(ours, "offload_bytes", shape=shape, way=way) for way in ("hooks", "pinned")]
            cell = "{:.2f} by hooks, {:.2f} pinned".format(*(run["share"] for run in runs))
            yield f"Bytes fetched per token over those needed, {shape} in RAM", "refused", cell, "", "simulated"
        shares = self.ask(ours, "expert_cache_bytes")
        cell = f"{shares['cache']:.2f} cached, {shares['layers']:.2f} by whole layers"
        yield "Share of a token's experts that is fetched, with 30% on the GPU", "", cell, "", "simulated"

    def cached(self) -> Iterator[Row]:
        title = "Speed with 30% of the experts cached, against whole layers"
        if not (torch.cuda.is_available() or self.options.small):
            yield title, "", "", "", "needs a GPU"
            return
        worker = self.start("ours", self.options.devices, *["-m", "simulated_gpus", "1"] * self.options.small)
        runs = self.ask(worker, "expert_cache_runs", is_small=self.options.small, repeats=self.options.repeats)
        ratios = [cache / layers for cache, layers in zip(runs["cache"], runs["layers"])]
        cell = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        cell += f", at {median(runs['cache']):.1f} tokens a second" + "; the texts differ" * (not runs["is_same_text"])
        yield title, "", cell, "", "no speed: small shapes" if self.options.small else "measured"

    def quantized(self) -> Iterator[Row]:
        for shape in ("4-bit experts", "4-bit dense"):
            yield from self._offloaded(shape, [[], ["hooks"], ["pinned", "pinned, replayed"]])

    def experts(self) -> Iterator[Row]:
        yield from self._offloaded("experts", [["hooks"], ["hooks"], ["pinned", "pinned, replayed"]])

    def dense(self) -> Iterator[Row]:
        yield from self._offloaded(
            "dense", [["hooks", "hooks, draft"], ["hooks"], ["pinned", "pinned, replayed, draft"]]
        )

    def _offloaded(self, shape: str, groups: list[list[str]]) -> Iterator[Row]:
        """The first group runs on stock. Each has a process of its own, so that its peak in RAM is its own."""
        if not (torch.cuda.is_available() or self.options.small):
            yield f"Offloading at real shapes, {shape}", "", "", "", "needs a GPU"
            return
        bus = self.ask(self.workers["ours"], "bus_speed")["speed"]
        for package, ways in zip(["stock", "ours", "ours"], groups):
            if not ways:
                continue
            worker = self.start(package, self.options.devices, *["-m", "simulated_gpus", "1"] * self.options.small)
            for way in ways:
                run = self.ask(worker, "offload_time", shape=shape, way=way, is_small=self.options.small)
                cell = (
                    f"{run['speed']:.2f} tokens a second, {run['speed'] * run['needed'] / bus:.0%} of the bus's limit"
                )
                cell += "; prompts of 512 and 4,096: {:.2f} s, {:.2f} s".format(*run["prompts"])
                cell += f"; peak GiB: {run['gpu'] / 2**30:.1f} on the GPU, {run['ram'] / 2**30:.1f} in RAM"
                kind = "no speed: small shapes" if self.options.small else "measured"
                yield (
                    f"{shape.capitalize()} in RAM, {way}",
                    cell * (package == "stock"),
                    cell * (package == "ours"),
                    "",
                    kind,
                )
            worker.communicate()
