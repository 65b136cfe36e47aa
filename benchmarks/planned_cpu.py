"""Times `device_map="planned"` on the CPU against llama.cpp, plain and with a draft. They take turns."""

import argparse
import shutil
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import torch
from defaults import CHECKPOINTS, Seconds, Variant, cell, timed
from prompts import PROMPTS

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer


FOUR_TOKENS = ["--spec-draft-n-max", "4", "--spec-draft-p-min", "0"]
# By title: our variant, and the start of the names of those whose best it is compared with
ROWS = {
    "Planned, over llama.cpp": ("planned", "llama.cpp plain"),
    "Planned with the draft, over llama.cpp's better setting with it": ("drafted", "llama.cpp drafted"),
}


def answer(model: Any, draft: Any, ids: list[int], tokens: int) -> list[int]:
    prompt = torch.tensor([ids])
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": tokens, "do_sample": False}
    return model.generate(prompt, assistant_model=draft, **options)[0, len(ids) :].tolist()


def llama_cpp_variants(program: str, checkpoints: list[str], tokenizer: Any, stack: ExitStack) -> dict[str, Variant]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    target, draft = folder / "target.gguf", folder / "draft.gguf"
    for name, path in zip(checkpoints, (target, draft)):
        llama_cpp.write_gguf(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer, path)
    servers = {
        "llama.cpp plain": llama_cpp.server(program, target, None, []),
        "llama.cpp drafted": llama_cpp.server(program, target, draft, []),
        "llama.cpp drafted, 4 tokens": llama_cpp.server(program, target, draft, FOUR_TOKENS),
    }
    return {name: partial(llama_cpp.complete, stack.enter_context(server)) for name, server in servers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", nargs=2, metavar=("TARGET", "DRAFT"), default=CHECKPOINTS)
    parser.add_argument("--tokens", type=int, default=40, help="the most new tokens for each prompt")
    parser.add_argument("--prompts", type=int, default=3, help="how many of each kind")
    parser.add_argument("--llama-server", default=shutil.which("llama-server"))
    options = parser.parse_args()
    if options.llama_server is None:
        parser.error("llama.cpp's `llama-server` is not on the PATH. Name it with --llama-server.")

    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(options.checkpoints[0])
    results: dict[str, list[Seconds]] = {kind: [] for kind in PROMPTS}
    with ExitStack() as stack:
        variants = llama_cpp_variants(options.llama_server, options.checkpoints, tokenizer, stack)
        load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32, device_map="planned")
        model, draft = (load(name, max_memory={"cpu": "1TiB"}) for name in options.checkpoints)
        print(transformers.explain_placement(model), file=sys.stderr)
        variants |= {"planned": partial(answer, model, None), "drafted": partial(answer, model, draft)}
        for variant in variants.values():
            variant(tokenizer.encode("One, two, three,"), 6)
        for kind, texts in PROMPTS.items():
            for index, text in enumerate(texts[: options.prompts]):
                chat = [{"role": "user", "content": text}]
                ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
                results[kind].append(timed(variants, ids, options.tokens, index % 2 == 1, right="planned"))

    print(f"| Speed: the median, and the worst prompt | {' | '.join(PROMPTS)} |\n{'|---' * (len(PROMPTS) + 1)}|")
    for title, (name, prefix) in ROWS.items():
        print(f"| {title} | {' | '.join(cell(runs, name, prefix) for runs in results.values())} |")


if __name__ == "__main__":
    main()
