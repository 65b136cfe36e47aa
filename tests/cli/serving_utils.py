"""A server's model without its process, and a whole server in threads."""

import functools
import queue
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import openai
import uvicorn

from transformers.cli.serve import Serve
from transformers.cli.serving.engine import runners
from transformers.cli.serving.jobs import Job
from transformers.cli.serving.model_manager import EngineClient


class InProcess(Serve):
    """Does here what a model's process does, as simulated GPUs do not reach another process."""

    def run(self):
        if self.force_model is not None:
            self.load(self.force_model)

    def load(self, model_id):
        self.model, self.tokenizer = self.loader.load_model_and_processor(model_id)
        self.results = queue.Queue()
        state = self.generation_state
        self.runner = runners.make_runner(
            self.model, self.tokenizer, lambda *each: self.results.put(each), state, None
        )

    @property
    def draft(self):
        return self.model.served_draft.model

    def ask(self, prompt="a bad idea", **settings):
        return self.answer(prompt, **settings).ids

    def answer(self, prompt="a bad idea", **settings):
        return self.messages(prompt, settings, stream=False)[-1][2][0][1]

    def messages(self, prompt, settings, stream):
        """`prompt` may also be the model's inputs."""
        tensors = None if isinstance(self.runner, runners.BatchRunner) else "pt"
        inputs = dict(self.tokenizer(prompt, return_tensors=tensors)) if isinstance(prompt, str) else prompt
        settings = {"max_new_tokens": 12} | settings
        seed = settings.pop("seed", None)
        stops = settings.pop("stops", ())
        self.runner.answer(0, Job(inputs, settings, seed, stops), stream)
        messages = [self.results.get(timeout=120)]
        while not messages[-1][2]:
            messages.append(self.results.get(timeout=120))
        if isinstance(result := messages[-1][2][0][1], Exception):
            raise result
        return messages


BATCHING = {"continuous_batching": True, "cb_num_blocks": 128, "cb_block_size": 8, "cb_max_batch_tokens": 64}


@contextmanager
def in_threads(model_id, **flags):
    """The real server on the loopback address, with its model in a thread. Yields its `client` and its `runner`."""
    served = SimpleNamespace(model_id=model_id, server=None)
    make_runner = runners.make_runner

    def noting_runner(*arguments):
        served.runner = make_runner(*arguments)
        served.runner.log_stats = lambda: None  # its thread would write into the logs of later tests
        return served.runner

    def start_thread(name, loader, state, **_):
        requests, results, loaded = queue.Queue(), [queue.Queue()], queue.Queue()
        requests.cancel_join_thread = lambda: None
        load = functools.partial(loader.load_model_and_processor, name)
        pipe = mock.Mock(send=loaded.put)
        arguments = (load, state, requests, results, pipe, False, 20)
        threading.Thread(target=EngineClient.run_engine, args=arguments, daemon=True).start()
        assert loaded.get(timeout=120) is None
        return mock.Mock(), requests, results

    class Server(uvicorn.Server):
        def __init__(self, config):
            super().__init__(config)
            served.server = self

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    thread = threading.Thread(
        target=Serve, args=[model_id], kwargs={"host": "127.0.0.1", "port": port} | flags, daemon=True
    )
    with (
        mock.patch.object(runners, "make_runner", noting_runner),
        mock.patch.object(EngineClient, "start_process", staticmethod(start_thread)),
        mock.patch.object(uvicorn, "Server", Server),
        mock.patch("gc.collect"),
    ):
        thread.start()
        while served.server is None or not served.server.started:
            assert thread.is_alive()
            time.sleep(0.01)
    served.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)
    try:
        yield served
    finally:
        served.server.should_exit = True
        with mock.patch("gc.unfreeze"):
            thread.join(30)
        stop(served.runner)


def stop(runner):
    if isinstance(runner, runners.BatchRunner):
        runner.manager.stop(hard_stop=True)
        # With no manager, the thread that reads its results would spin.
        runner.manager.background_thread_status.fatal_error = RuntimeError("stopped")
