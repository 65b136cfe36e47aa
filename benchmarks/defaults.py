"""Times a draft with no settings on the CPU, against fixed lengths, plain decoding and llama.cpp. They take turns."""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import llama_cpp
import torch
from prompts import PROMPTS

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer


CHECKPOINTS = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
# Takes the prompt's ids and the most new tokens, and returns those.
Variant = Callable[[list[int], int], list[int]]
Seconds = dict[str, float]


def fixed(length: int) -> dict[str, Any]:
    return {"num_assistant_tokens": length, "assistant_confidence_threshold": 0}


def our_variants(target: Any, draft: Any, lengths: list[int]) -> dict[str, Variant]:
    def answer(settings: dict[str, Any] | None, ids: list[int], tokens: int) -> list[int]:
        drafting = {} if settings is None else {"assistant_model": draft, **settings}
        prompt = torch.tensor([ids])
        options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": tokens, "do_sample": False}
        return target.generate(prompt, **options, **drafting)[0, len(ids) :].tolist()

    settings: dict[str, dict[str, Any] | None] = {
        "plain": None,
        "kernel": fixed(0),
        "default": {},
        "measured": {"num_assistant_tokens_schedule": "measured"},
        "model alone": {"prompt_lookup_num_tokens": 0},
    }
    settings |= {f"fixed {length}": fixed(length) for length in lengths}
    return {name: partial(answer, own) for name, own in settings.items()}


def llama_cpp_variants(program: str, models: list[Any], tokenizer: Any, stack: ExitStack) -> dict[str, Variant]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    paths = [folder / "target.gguf", folder / "draft.gguf"]
    for model, path in zip(models, paths):
        llama_cpp.write_gguf(model, tokenizer, path)
    settings = {"its defaults": [], "4 tokens": ["--spec-draft-n-max", "4", "--spec-draft-p-min", "0"]}
    variants: dict[str, Variant] = {}
    for name, options in settings.items():
        address = stack.enter_context(llama_cpp.server(program, paths[0], paths[1], options))
        variants[f"llama.cpp, {name}"] = partial(llama_cpp.complete, address)
    return variants


def needed(variants: dict[str, Variant], kind: str, index: int) -> dict[str, Variant]:
    """The kernel's gain does not depend on the text, and only edits are compared without lookup."""
    is_left_out = {"plain": index > 0, "model alone": kind != "edit"}
    return {name: variant for name, variant in variants.items() if not is_left_out.get(name)}


def timed(variants: dict[str, Variant], ids: list[int], tokens: int, is_reversed: bool, right: str) -> Seconds:
    """Per new token, with the prompt's pass. llama.cpp rounds otherwise, so its text may be of another length."""
    seconds = {}
    texts = {}
    for name in reversed(variants) if is_reversed else variants:
        start = time.perf_counter()
        texts[name] = variants[name](ids, tokens)
        seconds[name] = (time.perf_counter() - start) / len(texts[name])
    others = [name for name in variants if texts[name] != texts[right]]
    details = ", ".join(f"{name} {1000 * seconds[name]:.0f}" for name in variants)
    print(f"{len(texts[right])} tokens, ms for each: {details}. Another text: {others}", file=sys.stderr)
    return seconds


def cell(runs: list[Seconds], variant: str, prefix: str) -> str:
    """The speed of `variant` over the best of those whose names start with `prefix`."""
    speeds = []
    for seconds in runs:
        if others := [time for name, time in seconds.items() if name.startswith(prefix)]:
            speeds.append(min(others) / seconds[variant])
    return f"{median(speeds):.2f}, {min(speeds):.2f}" if speeds else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", nargs=2, metavar=("TARGET", "DRAFT"), default=CHECKPOINTS)
    parser.add_argument("--tokens", type=int, default=40, help="the most new tokens for each prompt")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2, 4, 8], help="the fixed lengths to compare with")
    parser.add_argument(
        "--llama-server", default=shutil.which("llama-server"), help="without it, that row is left out"
    )
    options = parser.parse_args()

    transformers.logging.disable_progress_bar()
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in options.checkpoints]
    tokenizer = AutoTokenizer.from_pretrained(options.checkpoints[0])
    results: dict[str, list[Seconds]] = {kind: [] for kind in PROMPTS}
    with ExitStack() as stack:
        variants = our_variants(models[0], models[1], options.lengths)
        if options.llama_server:
            variants |= llama_cpp_variants(options.llama_server, models, tokenizer, stack)
        for variant in variants.values():
            variant(tokenizer.encode("One, two, three,"), 6)
        for kind, texts in PROMPTS.items():
            for index, text in enumerate(texts):
                chat = [{"role": "user", "content": text}]
                ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
                seconds = timed(needed(variants, kind, index), ids, options.tokens, index % 2 == 1, right="kernel")
                results[kind].append(seconds)

    # By title: the variant, and the start of the names of those whose best it is compared with
    rows = {
        "The kernel alone, over stock's plain decoding": ("kernel", "plain"),
        "The default, over plain decoding with the same kernel": ("default", "kernel"),
        "The default, over the best fixed length": ("default", "fixed"),
        "The default, over itself without lookup": ("default", "model alone"),
        '`"measured"`, over plain decoding with the same kernel': ("measured", "kernel"),
        '`"measured"`, over the best fixed length': ("measured", "fixed"),
    }
    if options.llama_server:
        rows["The default, over llama.cpp's better setting"] = ("default", "llama.cpp")
    print(f"| Speed: the median, and the worst prompt | {' | '.join(PROMPTS)} |\n{'|---' * (len(PROMPTS) + 1)}|")
    for title, (variant_name, prefix) in rows.items():
        print(f"| {title} | {' | '.join(cell(runs, variant_name, prefix) for runs in results.values())} |")


if __name__ == "__main__":
    main()
