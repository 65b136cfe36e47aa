"""OpenAI's fields through its own client, in both modes, with and without a draft. The model gives the values."""

import copy
import functools
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jsonschema
import openai
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from transformers import PreTrainedTokenizerFast
from transformers.cli.serving.api import limits
from transformers.cli.serving.stops import StopFilter, before_stop

from ..placement_utils import blurred, tiny_model
from .checkpoints import saved
from .serving_utils import BATCHING, in_threads


pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

PROMPT = "a bad idea"
MESSAGES = [{"role": "user", "content": PROMPT}]
EOS = 0
SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}, "open": {"type": "boolean"}},
    "$defs": {"size": {"enum": ["small", "large"]}},
    "required": ["size", "open"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("order", "cancel")]


@functools.cache
def tokenizer():
    """A token for each printable character of ASCII, and some for two."""
    letters = [chr(code) for code in range(33, 127)] + ["Ġ"]
    merges = [(first, second) for first in "Ġaeiou" for second in "abcdeh"]
    vocab = {token: index for index, token in enumerate(["</s>", *letters, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocab, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@functools.cache
def model():
    return tiny_model("llama", vocab_size=len(tokenizer()), max_position_embeddings=200, pad_token_id=None)


@functools.cache
def folders():
    return saved(model(), tokenizer()), saved(blurred(model(), 0.01))


@pytest.fixture(scope="module", params=["plain", "drafted", "batched", "batched and drafted"])
def served(request):
    flags = (BATCHING if "batched" in request.param else {}) | {"device": "cpu"}
    with in_threads(
        folders()[0], assistant_model=folders()[1] if "drafted" in request.param else None, **flags
    ) as each:
        each.mode = request.param
        yield each


@pytest.fixture(scope="module")
def plain():
    with in_threads(folders()[0], device="cpu", max_queue=2) as each:
        yield each


streamed_and_not = pytest.mark.parametrize("stream", [False, True])


@torch.no_grad()
def logits_after(ids):
    return model()(torch.tensor([ids])).logits[0, -1]


def greedy(prompt=PROMPT, tokens=16, adjust=lambda logits, new: logits):
    new = []
    for _ in range(tokens):
        new.append(int(adjust(logits_after(tokenizer().encode(prompt) + new), new).argmax()))
    return new


def text_of(ids):
    return tokenizer().decode(ids, skip_special_tokens=True)


def chat(served, stream=False, **fields):
    """A dict for each choice, which is the same for a stream, and the usage."""
    fields = {"model": served.model_id, "messages": MESSAGES, "max_tokens": 16} | fields
    if stream:
        *chunks, last = served.client.chat.completions.create(
            **fields, stream=True, stream_options={"include_usage": True}
        )
        parts = [(choice, choice.delta) for chunk in chunks for choice in chunk.choices]
    else:
        last = served.client.chat.completions.create(**fields)
        parts = [(choice, choice.message) for choice in last.choices]
    choices = {}
    for choice, message in parts:
        own = choices.setdefault(choice.index, {"text": "", "calls": [], "logprobs": []})
        own["text"] += message.content or ""
        own["calls"] += [
            (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()
        ]
        own["logprobs"] += choice.logprobs.content if choice.logprobs else []
        own["reason"] = choice.finish_reason
    return [own for _, own in sorted(choices.items())], last.usage


def texts(served, stream=False, **fields):
    return [choice["text"] for choice in chat(served, stream, **fields)[0]]


@streamed_and_not
def test_a_plain_answer(served, stream):
    (choice,), usage = chat(served, stream)
    assert (choice["text"], choice["reason"], usage.completion_tokens) == (text_of(greedy()), "length", 16)
    details = usage.completion_tokens_details
    assert (
        details.accepted_prediction_tokens + details.rejected_prediction_tokens > 0
        if "drafted" in served.mode
        else not details
    )


@streamed_and_not
@pytest.mark.parametrize("start,end", [(0, 1), (5, 6), (7, 12)])
def test_stop(served, stream, start, end):
    whole = text_of(greedy())
    stop = whole[start:end]
    (choice,), usage = chat(served, stream, stop=["never written", stop], logprobs=start == 7)
    assert (choice["text"], choice["reason"]) == (whole[: whole.index(stop)], "stop")
    assert usage.completion_tokens == next(count for count in range(17) if stop in text_of(greedy()[:count]))
    if start == 7:
        shown = [each.token for each in choice["logprobs"]]
        assert len("".join(shown[:-1])) < len(choice["text"]) <= len("".join(shown))


def test_the_stop_filter_equals_a_cut_of_the_whole_text():
    rng = random.Random(0)
    for _ in range(500):
        *pieces, first, second = ("".join(rng.choices("ab", k=rng.randint(1, 4))) for _ in range(7))
        stops = StopFilter([first, second])
        assert "".join(map(stops.put, pieces)) + stops.flush() == before_stop("".join(pieces), [first, second])


@streamed_and_not
def test_n_and_seed(served, stream):
    choices, usage = chat(served, stream, n=3, seed=1, temperature=2)
    assert len({choice["text"] for choice in choices}) == 3
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(tokenizer().encode(PROMPT)), 48)
    assert texts(served, n=3, seed=1, temperature=2) == [choice["text"] for choice in choices]
    assert texts(served, stream, n=2, temperature=0) == [text_of(greedy())] * 2


def test_a_temperature_samples_although_the_models_config_is_greedy(served):
    chances = (logits_after(tokenizer().encode(PROMPT)) / 3).softmax(-1)
    likeliest = chances.topk(4).indices.tolist()
    seen = Counter(texts(served, n=128, max_tokens=1, temperature=3, seed=0))
    counts = [seen.pop(text_of([token]), 0) for token in likeliest]
    expected = [*chances[likeliest].tolist(), 1 - float(chances[likeliest].sum())]
    pairs = zip([*counts, seen.total()], expected)
    assert sum((count - 128 * chance) ** 2 / (128 * chance) for count, chance in pairs) < 18.5  # the 0.999 quantile
    assert texts(served, temperature=3, top_p=1e-4) == [text_of(greedy())]


def test_penalties_and_bias(served):
    banned = greedy()[0]

    def adjust(logits, new):
        for token, count in Counter(new).items():
            logits[token] -= -2 * count - 1.5
        logits[banned] -= 100
        return logits

    fields = {"frequency_penalty": -2, "presence_penalty": -1.5, "logit_bias": {str(banned): -100}}
    assert (
        texts(served, **fields) == [text_of(greedy(adjust=adjust))] != texts(served, logit_bias=fields["logit_bias"])
    )


@streamed_and_not
def test_logprobs_are_the_models_own(served, stream):
    own_settings = {"generation_config": '{"repetition_penalty": 1.3}'}
    (choice,), _ = chat(
        served, stream, logprobs=True, top_logprobs=3, temperature=0.7, seed=2, extra_body=own_settings
    )
    ids = tokenizer().encode(PROMPT)
    assert "".join(each.token for each in choice["logprobs"]).replace("</s>", "") == choice["text"]
    for each in choice["logprobs"]:
        expected = logits_after(ids).log_softmax(-1)
        ids += tokenizer().encode(each.token)
        assert (
            each.logprob == pytest.approx(float(expected[ids[-1]]), abs=1e-3)
            and bytes(each.bytes).decode() == each.token
        )
        assert [top.logprob for top in each.top_logprobs] == pytest.approx(expected.topk(3).values.tolist(), abs=1e-3)


@streamed_and_not
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_harness_scores_prompts_of_ids(served, stream, max_tokens):
    prompts = [tokenizer().encode(PROMPT), [5], list(range(20, 40))]
    fields = {"model": served.model_id, "prompt": prompts, "max_tokens": max_tokens, "echo": True, "logprobs": 1}
    with mock.patch("transformers.cli.serving.engine.sequential.SCORING_CHUNK", 8):
        answer = served.client.completions.create(**fields, temperature=0, stream=stream)
        parts = [choice for chunk in (answer if stream else [answer]) for choice in chunk.choices]
    for index, ids in enumerate(prompts):
        for _ in range(max_tokens):
            ids = [*ids, int(logits_after(ids).argmax())]
        own = [part for part in parts if part.index == index]
        lists = {
            name: [value for part in own if part.logprobs for value in getattr(part.logprobs, name)]
            for name in ("token_logprobs", "tokens", "text_offset")
        }
        expected = [float(logits_after(ids[:end]).log_softmax(-1)[ids[end]]) for end in range(1, len(ids))]
        assert lists["token_logprobs"][0] is None and lists["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
        assert "".join(part.text for part in own) == "".join(lists["tokens"]) == text_of(ids)
        assert lists["text_offset"] == [len(text_of(ids[:end])) for end in range(len(ids))]


@streamed_and_not
def test_a_schema_is_enforced(served, stream):
    response_format = {"type": "json_schema", "json_schema": {"name": "box", "strict": True, "schema": SCHEMA}}
    for choice in chat(served, stream, response_format=response_format, max_tokens=60, n=2)[0]:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)
        assert choice["reason"] == "stop"
    assert texts(served, stream, response_format={"type": "json_object"})[0].startswith("{")


@streamed_and_not
@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "cancel"}}])
def test_a_required_call(served, stream, tool_choice):
    (choice,), _ = chat(served, stream, tools=TOOLS, tool_choice=tool_choice, max_tokens=90)
    ((name, arguments),) = choice["calls"]
    jsonschema.validate(arguments, SCHEMA)
    assert name in (["order", "cancel"] if tool_choice == "required" else ["cancel"])
    assert (choice["text"], choice["reason"]) == ("", "tool_calls")
    (cut,), _ = chat(served, stream, tools=TOOLS, tool_choice=tool_choice, max_tokens=9)
    assert (cut["calls"], cut["reason"]) == ([], "length")


@streamed_and_not
def test_the_responses_route(served, stream):
    def respond(**fields):
        answer = served.client.responses.create(model=served.model_id, input=PROMPT, stream=stream, **fields)
        return list(answer)[-1].response if stream else answer

    cut = respond(max_output_tokens=16)
    assert (cut.output_text, cut.status) == (text_of(greedy()), "incomplete")
    formed = respond(text={"format": {"type": "json_schema", "name": "box", "schema": SCHEMA}})
    jsonschema.validate(json.loads(formed.output_text), SCHEMA)
    called = respond(tools=[{"type": "function", "name": "order", "parameters": SCHEMA}], tool_choice="required")
    assert (called.output[-1].name, called.status) == ("order", "completed")


def test_cached_tokens(served):
    messages = [{"role": "user", "content": "0123456789" * 4}]
    first, second = (chat(served, messages=messages)[1].prompt_tokens_details.cached_tokens for _ in range(2))
    assert (first, second) == (0, 32 if "batched" in served.mode else 39)


def test_an_answer_ends_with_the_context(served):
    (choice,), usage = chat(served, messages=[{"role": "user", "content": "9" * 195}])
    assert (choice["reason"], usage.total_tokens) == ("length", 200)


def test_mixed_requests_with_disconnects(served):
    def ask(seed):
        rng = random.Random(seed)
        prompt = "a bad idea"[: rng.randint(1, 10)] * 3
        fields = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 8, "logprobs": seed % 5 == 0}
        if seed % 3:
            return prompt, texts(served, seed % 2, **fields)
        with served.client.chat.completions.create(
            model=served.model_id, **fields | {"max_tokens": 150}, stream=True
        ) as left:
            next(left)

    with ThreadPoolExecutor(6) as pool:
        answers = list(filter(None, pool.map(ask, range(18))))
    assert answers == [(prompt, [text_of(greedy(prompt, 8))]) for prompt, _ in answers]
    runner = served.runner
    for _ in range(600):
        if not (runner.unfinished_request_ids or getattr(runner, "_batched", None) or any(runner.state()[:2])):
            return
        time.sleep(0.05)
    pytest.fail("requests are left")


@streamed_and_not
@pytest.mark.parametrize("flags", [{}, BATCHING])
def test_a_models_own_markup_is_parsed_with_a_draft(flags, stream):
    """The model is made to write two calls, of which lookup drafts the second."""
    call = '<call>{"name": "order", "arguments": {"size": "small"}}</call>'
    own = PreTrainedTokenizerFast(tokenizer_object=tokenizer().backend_tokenizer, eos_token="</s>")
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    own.response_template = {"start_anchor": PROMPT, "fields": {"tool_calls": calls, "content": {"content": "text"}}}
    script = own.encode(PROMPT) + own.encode("Yes." + call * 2)
    fields = {"tools": TOOLS, "max_tokens": len(script) - len(own.encode(PROMPT))}

    def follow_the_script(module, args, kwargs, output):
        positions = kwargs["position_ids"][0]
        kept = kwargs["logits_to_keep"]
        positions = positions[-kept:] if isinstance(kept, int) else positions[kept]
        output.logits = 50.0 * torch.nn.functional.one_hot(torch.tensor(script * 2)[positions + 1], len(own))[None]

    with in_threads(saved(model(), own), device="cpu", prompt_lookup=True, **flags) as served:
        served.runner.model.register_forward_hook(follow_the_script, with_kwargs=True)
        (choice,), usage = chat(served, stream, **fields)
        (single,), _ = chat(served, stream, parallel_tool_calls=False, **fields)
    assert (choice["text"], choice["calls"]) == ("Yes.", [("order", {"size": "small"})] * 2)
    assert usage.completion_tokens_details.accepted_prediction_tokens > 20 and len(single["calls"]) == 1


@pytest.mark.parametrize(
    "route,fields,named",
    [
        ("chat", {"reasoning_effort": "high"}, "reasoning_effort"),
        ("chat", {"functions": [{"name": "order"}]}, "functions"),
        ("chat", {"modalities": ["audio"]}, "modalities"),
        ("chat", {"top_k": 3}, "top_k"),
        ("chat", {"top_logprobs": 3}, "top_logprobs"),
        ("chat", {"temperature": "hot"}, "temperature"),
        ("chat", {"top_p": 2}, "top_p"),
        ("chat", {"max_tokens": 0}, "max_tokens"),
        ("chat", {"n": 129}, "`n`"),
        ("chat", {"stop": [3]}, "stop"),
        ("chat", {"logit_bias": {"9999": 1}}, "logit_bias"),
        ("chat", {"tool_choice": "required"}, "tool_choice"),
        ("chat", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "pay"}}}, "pay"),
        ("chat", {"tools": [{"type": "web_search"}]}, "tools"),
        ("chat", {"response_format": {"type": "yaml"}}, "response_format"),
        (
            "chat",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}},
            "response_format",
        ),
        (
            "chat",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "a" * 10**5}}}},
            "100000",
        ),
        ("chat", {"messages": [{"content": "a"}]}, "messages"),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}]}, "image_url"),
        ("chat", {"messages": [{"role": "user", "content": "9" * 200}]}, "200 tokens"),
        ("chat", {"messages": [{"role": "user", "content": "9" * 10**5}]}, "characters"),
        ("chat", {"generation_config": "[]"}, "generation_config"),
        ("chat", {"generation_config": '{"num_beams": 2}', "logprobs": True, "stream": True}, "num_beams"),
        ("chat", {"generation_config": '{"eos_token_id": "a"}'}, "eos_token_id"),
        ("chat", {"generation_config": '{"seed": "a"}'}, "seed"),
        ("chat", {"generation_config": '{"max_new_tokens": "a", "temperature": "1"}'}, "max_new_tokens"),
        ("chat", {"generation_config": '{"prefill_chunk_size": 0}'}, "prefill_chunk_size"),
        ("chat", {"generation_config": '{"cache_implementation": "paged"}'}, "cache_implementation"),
        ("completions", {"suffix": "b"}, "suffix"),
        ("completions", {"best_of": 3}, "best_of"),
        ("completions", {"prompt": [9999]}, "prompt"),
        ("completions", {"prompt": ""}, "empty"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"reasoning": {"effort": "low"}}, "reasoning.effort"),
        ("responses", {"truncation": "auto"}, "truncation"),
    ],
)
def test_a_400_names_the_field(plain, route, fields, named):
    path, base = {
        "chat": ("/chat/completions", {"messages": MESSAGES}),
        "completions": ("/completions", {"prompt": PROMPT}),
        "responses": ("/responses", {"input": PROMPT}),
    }[route]
    with pytest.raises(openai.BadRequestError, match=named):
        plain.client.post(path, body=base | fields, cast_to=object)


def test_fields_that_change_nothing_are_taken(plain):
    fields = {"user": "a", "store": False, "modalities": ["text"], "reasoning_effort": None, "stop": "", "n": 1}
    assert texts(plain, **fields, tools=TOOLS, tool_choice="none") == [text_of(greedy())]


def test_a_body_past_the_limit(plain):
    with mock.patch.object(limits, "MAX_BODY_BYTES", 1000), pytest.raises(openai.APIStatusError) as error:
        chat(plain, user="a" * 1000)
    assert error.value.status_code == 413


def test_a_full_queue_refuses_at_once_and_the_others_finish(plain):
    may_go_on = threading.Event()
    hook = plain.runner.model.register_forward_pre_hook(lambda *_: may_go_on.wait(60) and None)
    with ThreadPoolExecutor(2) as pool:
        held = [pool.submit(texts, plain) for _ in range(2)]
        while len(plain.runner.unfinished_request_ids) < 2:
            assert not any(each.done() for each in held)
            time.sleep(0.01)
        with pytest.raises(openai.RateLimitError, match="--max-queue"):
            chat(plain)
        may_go_on.set()
        assert [each.result() for each in held] == [[text_of(greedy())]] * 2
    hook.remove()


def test_numbers_in_quotes_in_a_generation_config(plain):
    settings = {"max_new_tokens": "4", "temperature": "0", "eos_token_id": []}
    answer = texts(plain, max_tokens=None, extra_body={"generation_config": json.dumps(settings)})
    assert answer == [text_of(greedy(tokens=4))]


def test_a_prompt_with_half_of_a_surrogate_pair(plain):
    body = json.dumps({"prompt": "a\ud83d"}).encode()
    with pytest.raises(openai.BadRequestError, match="surrogate"):
        plain.client.post("/completions", content=body, cast_to=object)


@pytest.mark.parametrize("temperature", [0, 1])
def test_settings_that_rule_out_all_that_a_schema_allows(plain, temperature):
    formed = {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}
    settings = {"generation_config": json.dumps({"min_new_tokens": 8})}
    with pytest.raises(openai.BadRequestError, match="generation_config"):
        chat(plain, response_format=formed, temperature=temperature, extra_body=settings)


def test_a_penalty_that_is_asked_for_applies_although_the_batch_drops_the_models():
    penalised = copy.deepcopy(model())
    penalised.generation_config.repetition_penalty = 2.0
    with in_threads(saved(penalised, tokenizer()), device="cpu", **BATCHING) as served:
        answer = texts(served, extra_body={"generation_config": '{"repetition_penalty": 2.0}'})
    prompt = torch.tensor([tokenizer().encode(PROMPT)])
    expected = text_of(penalised.generate(prompt, max_new_tokens=16)[0, prompt.shape[1] :])
    assert answer == [expected] != [text_of(greedy())]
