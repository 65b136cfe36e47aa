"""llama.cpp's server with the same two Llama checkpoints in float32, as a yardstick."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import Request, urlopen

import gguf
import torch


START_SECONDS = 120


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it pairs neighbours for RoPE, and not halves
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(str(names.get_name(name, try_suffixes=[".weight"])), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def server(program: str, target: Path, draft: Path | None, options: list[str]) -> Iterator[str]:
    """Yields its address on this machine."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [program, "--model", str(target), *options]
    if draft is not None:
        command += ["--model-draft", str(draft), "--spec-type", "draft-simple"]
    command += [
        "--port",
        str(port),
        "--threads",
        str(torch.get_num_threads()),
        "--ctx-size",
        "1024",
        "--parallel",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            address = f"http://127.0.0.1:{port}"
            _wait_for(address, process)
            yield address
        finally:
            process.terminate()


def complete(address: str, ids: list[int], tokens: int) -> list[int]:
    body = {"prompt": ids, "n_predict": tokens, "temperature": 0, "cache_prompt": False, "return_tokens": True}
    with urlopen(Request(f"{address}/completion", json.dumps(body).encode())) as response:
        return json.load(response)["tokens"]


def _wait_for(address: str, process: subprocess.Popen) -> None:
    for _ in range(START_SECONDS):
        if process.poll() is not None:
            break
        try:
            urlopen(f"{address}/health").close()
            return
        except URLError:
            time.sleep(1)
    raise RuntimeError(f"llama.cpp's server did not start: {process.args!r}")
