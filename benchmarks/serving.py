"""`transformers serve` with a draft against stock's, on the CPU, as the `openai` client sees them. They take turns."""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import openai
import psutil
from prompts import NOTICE, PROMPTS

from patchset import upstream


PARTS = ["clients", "chat", "traffic"]
BATCHING = ["--continuous-batching", "--cb-block-size", "32", "--cb-num-blocks", "96", "--cb-max-batch-tokens", "512"]
Messages = list[dict[str, str]]


class Reply(NamedTuple):
    text: str
    usage: Any
    seconds_to_first_token: float


@dataclass
class Server:
    client: openai.OpenAI
    model: str
    process: psutil.Process

    def stream(self, messages: Any, tokens: int, **fields: Any) -> Any:
        fields |= {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
        return self.client.chat.completions.create(model=self.model, messages=messages, max_tokens=tokens, **fields)

    def ask(self, messages: Messages, tokens: int, **fields: Any) -> Reply:
        start = time.perf_counter()
        text = ""
        waited = 0.0
        for chunk in self.stream(messages, tokens, **fields):
            if chunk.choices and chunk.choices[0].delta.content:
                text += chunk.choices[0].delta.content
                waited = waited or time.perf_counter() - start
        return Reply(text, chunk.usage, waited)

    def megabytes(self) -> float:
        return sum(each.memory_info().rss for each in [self.process, *self.process.children(recursive=True)]) / 1e6


@contextmanager
def serving(options: argparse.Namespace, flags: list[str], is_stock: bool = False) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", options.model, *flags]
    command += ["--dtype", options.dtype, "--device", "cpu", "--host", host, "--port", str(port)]
    if not is_stock:
        command += ["--assistant-model", options.assistant_model]
    environment = os.environ | ({"PYTHONPATH": str(upstream.folder(upstream.fetched()).parent)} if is_stock else {})
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not _listens(host, port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.2)
            client = openai.OpenAI(base_url=f"http://{host}:{port}/v1", api_key="none", max_retries=0)
            server = Server(client, options.model, psutil.Process(process.pid))
            server.ask([{"role": "system", "content": "Help."}, *said("Hello.")], 4)
            yield server
        finally:
            process.terminate()


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def said(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def speed(server: Server, prompts: list[str], tokens: int) -> tuple[float, list[str]]:
    """Tokens a second with a client for each prompt, and the texts."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: server.ask(said(prompt), tokens), prompts))
    seconds = time.perf_counter() - start
    return sum(reply.usage.completion_tokens for reply in replies) / seconds, [reply.text for reply in replies]


def compare(ours: Server, stock: Server, title: str, groups: list[list[str]], tokens: int) -> None:
    """The prompts of a group are sent at once."""
    ratios = []
    same = 0
    for index, group in enumerate(groups):
        if index % 2:
            own, theirs = speed(ours, group, tokens), speed(stock, group, tokens)
        else:
            theirs, own = speed(stock, group, tokens), speed(ours, group, tokens)
        ratios.append(f"{own[0] / theirs[0]:.2f}")
        same += sum(one == other for one, other in zip(own[1], theirs[1]))
    print(f"{title}: {', '.join(ratios)} times stock's; {same} of {sum(map(len, groups))} texts the same", flush=True)


def clients(options: argparse.Namespace) -> None:
    """Ours batches continuously. Each of stock's modes gets prompts that neither side has seen."""
    code_and_edits = [prompt for pair in zip(PROMPTS["code"], PROMPTS["edit"]) for prompt in pair]
    with serving(options, BATCHING) as ours:
        for mode, flags in (("with continuous batching", BATCHING), ("by default", [])):
            prompts = [f"({len(flags)}) {prompt}" for prompt in code_and_edits]
            with serving(options, flags, is_stock=True) as stock:
                compare(ours, stock, f"One client, stock {mode}", [[each] for each in prompts[:4]], options.tokens)
                compare(ours, stock, f"Four clients, stock {mode}", [prompts[4:8]], options.tokens)
                if flags:  # without it, sixteen clients are served as one is
                    prose = [f"{index}. {each}" for index, each in enumerate(islice(cycle(PROMPTS["prose"]), 16))]
                    compare(ours, stock, f"Sixteen clients, stock {mode}", [prose], options.tokens)


def chat(options: argparse.Namespace) -> None:
    """Both in the default mode. Stock keeps nothing there, and so gets only the last turn."""
    with serving(options, []) as ours, serving(options, [], is_stock=True) as stock:
        messages: Messages = []
        before = 0
        for turn in range(4):
            messages += said("\n".join(f"Notice {turn}.{index}: {NOTICE}" for index in range(7)) + "\nSum these up.")
            reply = ours.ask(messages, 8)
            messages.append({"role": "assistant", "content": reply.text})
            before = reply.usage.total_tokens
        messages += said("Where can students work in March?")
        own = ours.ask(messages, 8)
        theirs = stock.ask(messages, 8)
    length = own.usage.prompt_tokens
    print(
        f"The fifth turn, of {length} tokens with {length - before} new: "
        f"{length - own.usage.prompt_tokens_details.cached_tokens} fed, and the first token "
        f"{theirs.seconds_to_first_token / own.seconds_to_first_token:.1f} times sooner; "
        f"{'the same' if own.text == theirs.text else 'another'} text",
        flush=True,
    )


def traffic(options: argparse.Namespace) -> None:
    """The draft's checkpoint is the target too, to save time. A fifth of the clients leave early."""
    options = argparse.Namespace(**vars(options) | {"model": options.assistant_model})
    prompts = [[{"role": "system", "content": "Help."}, *said(each)] for each in PROMPTS["code"] + PROMPTS["prose"]]
    with serving(options, [], is_stock=True) as stock:
        expected = [stock.ask(messages, 4).text for messages in prompts]

    def is_right(server: Server, seed: int) -> bool:
        rng = random.Random(seed)
        index = rng.randrange(len(prompts))
        if rng.random() < 0.2:
            with server.stream(prompts[index], 500) as stream:
                next(stream)
            return True
        stop = expected[index][-3:] if rng.random() < 0.3 else "never written"
        reply = server.ask(prompts[index], 4, stop=stop, logprobs=rng.random() < 0.05)
        return reply.text == expected[index].split(stop)[0]

    with serving(options, BATCHING) as ours, ThreadPoolExecutor(16) as pool:
        right = 0
        megabytes = []
        for start in range(0, 500, 100):
            right += sum(pool.map(lambda seed: is_right(ours, seed), range(start, start + 100)))
            megabytes.append(f"{ours.megabytes():.0f}")
    print(f"Mixed requests: {right} of 500 right; MB after each hundred: {', '.join(megabytes)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--assistant-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    for part in (clients, chat, traffic):
        if part.__name__ in options.parts:
            part(options)


if __name__ == "__main__":
    main()
