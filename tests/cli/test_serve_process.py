"""`transformers serve` as a process on the loopback address, with the `openai` client. A server has one long test."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import openai
import pytest
from huggingface_hub import snapshot_download

from transformers.testing_utils import slow

from .checkpoints import draft, json_file, target


pytestmark = pytest.mark.native

COMMAND = [sys.executable, "-m", "transformers.cli.transformers"]
OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
PROMPTS = ["Count to twenty.", "Name a fruit.", "Add 2 and 2.", "Greet me in French."]
# Leaves out SmolLM2's system prompt, which is most of the time of a short answer.
SYSTEM = {"role": "system", "content": "Help."}


@contextmanager
def serving(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*COMMAND, "serve", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=OFFLINE) as process:
        try:
            yield process, openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        finally:
            process.terminate()


def wait_until(condition, process):
    for _ in range(3000):
        assert process.poll() is None
        with suppress(openai.APIConnectionError):
            if condition():
                return
        time.sleep(0.1)
    raise TimeoutError


def counts(usage):
    details = usage.model_dump()["completion_tokens_details"]
    return details and (details["accepted_prediction_tokens"], details["rejected_prediction_tokens"])


def chat(client, model, prompt, stream=False, max_tokens=8, **options):
    """The text, why it ended, its length, and the draft's counts."""
    options |= {"model": model, "messages": [SYSTEM, {"role": "user", "content": prompt}], "max_tokens": max_tokens}
    if not stream:
        last = client.chat.completions.create(**options)
        text, reason = last.choices[0].message.content, last.choices[0].finish_reason
    else:
        *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        reason = chunks[-1].choices[0].finish_reason
    return text, reason, last.usage.completion_tokens, counts(last.usage)


@slow
@pytest.mark.long
def test_smollm2_with_its_draft():
    files = ["*.json", "model.safetensors", "merges.txt"]
    model, small = (
        snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=files) for size in ("360M", "135M")
    )
    common = [model, "--dtype", "float32"]
    with serving(*common) as (first, plain), serving(*common, "--assistant-model", small) as (second, drafted):
        wait_until(plain.models.list, first)
        expected = [chat(plain, model, prompt) for prompt in PROMPTS]
        assert [answer[3] for answer in expected] == [None] * 4
        wait_until(drafted.models.list, second)

        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda index: chat(drafted, model, PROMPTS[index], index % 2), range(4)))
        assert [answer[:3] for answer in answers] == [answer[:3] for answer in expected]
        assert all(sum(answer[3]) > 0 and answer[3][0] <= answer[2] for answer in answers)
        assert any(answer[3][0] for answer in answers)

        # Were these not cancelled, the next answer would wait for thousands of tokens.
        endless = {"model": model, "prompt": "1, 2,", "max_tokens": 8000}
        endless["extra_body"] = {"generation_config": '{"min_new_tokens": 8000}'}
        with drafted.completions.create(**endless, stream=True) as stream:
            next(stream)
        with pytest.raises(openai.APITimeoutError):
            drafted.completions.create(**endless, timeout=0.5)
        assert chat(drafted, model, PROMPTS[0], timeout=200)[:3] == expected[0][:3]


def test_every_route_of_a_model_that_is_loaded_on_demand():
    model = target()
    flags = ["--assistant-model", draft(noise=0), "--device-map", json_file({"": "cpu"}), "--model-timeout", "2"]
    with serving(*flags, "--offload-pinned", "--use-cuda-graph") as (process, client):
        wait_until(client.models.list, process)
        # The draft is the target's twin: it gives one token, and the target's pass adds the other.
        for stream in (False, True):
            assert chat(client, model, "a", stream, max_tokens=2)[1:] == ("length", 2, (1, 0))
        options = {"model": model, "prompt": "a", "max_tokens": 2}
        assert counts(client.completions.create(**options).usage) == (1, 0)
        *_, last = client.completions.create(**options, stream=True, stream_options={"include_usage": True})
        assert counts(last.usage) == (1, 0)
        options = {"model": model, "input": "a", "max_output_tokens": 2}
        assert counts(client.responses.create(**options).usage) == (1, 0)
        *_, last = client.responses.create(**options, stream=True)
        assert counts(last.response.usage) == (1, 0)

        wait_until(lambda: all(each.status["value"] == "unloaded" for each in client.models.list()), process)
        assert chat(client, model, "a", max_tokens=2)[3] == (1, 0)


def fail_to_start(*arguments):
    result = subprocess.run([*COMMAND, *arguments], env=OFFLINE, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and not result.stdout
    # Upstream imports torchao where it is installed, and that warns as it loads.
    return [line for line in result.stderr.splitlines() if "torchao" not in line and "register_constant" not in line]


@pytest.mark.parametrize("command,flag", [("serve", "--device-map"), ("placement", "--check")])
def test_a_bad_map_gets_one_line(command, flag):
    (line,) = fail_to_start(command, target(), flag, json_file({"model": "cpu"}))
    assert "no place to 'lm_head'" in line
