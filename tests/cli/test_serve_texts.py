"""Tokens that are parts of characters, and a model's own markup. The model is made to write a given answer."""

import string

import pydantic
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from transformers import PreTrainedTokenizerFast

from ..placement_utils import tiny_model
from .checkpoints import saved
from .serving_utils import in_threads
from .test_serve_api import PROMPT, TOOLS, chat, streamed_and_not


pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def sentencepiece_tokenizer():
    """As Llama 2's, it spells other characters than ASCII in bytes, and begins a text with `<s>` and a space."""
    in_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = ["<pad>", "<s>", "</s>", *in_bytes, "▁", *string.ascii_letters, *string.punctuation]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": PROMPT, "fields": fields}
    return tokenizer


@pytest.fixture(scope="module")
def served():
    """`served.script(prompt, answer)` sets the answer, and returns the number of its tokens."""
    tokenizer = sentencepiece_tokenizer()
    following = []

    def script(prompt, answer, has_bos=True):
        following[:] = tokenizer.encode(prompt + answer, add_special_tokens=has_bos)[1:]
        return len(tokenizer.encode(prompt + answer)) - len(tokenizer.encode(prompt))

    def follow_the_script(module, args, kwargs, output):
        if "position_ids" in kwargs:
            output.logits[0, -1, following[kwargs["position_ids"][0, -1] % len(following)]] = 100

    with in_threads(saved(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer), device="cpu") as each:
        each.runner.model.register_forward_hook(follow_the_script, with_kwargs=True)
        each.script = script
        yield each


def complete(served, stream, prompt, answer, **fields):
    """The text, the offset of each token, and the number of tokens that were generated."""
    fields = {"model": served.model_id, "prompt": prompt, "max_tokens": served.script(prompt, answer)} | fields
    if stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    response = served.client.completions.create(**fields, logprobs=0)
    chunks = list(response) if stream else [response]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    offsets = [offset for choice in choices if choice.logprobs for offset in choice.logprobs.text_offset]
    return "".join(choice.text for choice in choices), offsets, chunks[-1].usage.completion_tokens


@streamed_and_not
@pytest.mark.parametrize(
    "prompt,answer,fields,expected",
    [
        ("a日本語", "\n語 b", {}, ("\n語 b", 6, 6)),
        ("a", "日本語", {"max_tokens": 8}, ("日本", 8, 8)),
        ("a", "日本語😀日本語 b", {"stop": "😀"}, ("日本語", 9, 13)),
        ("a", "日本日本語日本", {"stop": "語"}, ("日本日本", 12, 15)),
    ],
)
def test_characters_of_several_tokens(served, stream, prompt, answer, fields, expected):
    text, offsets, generated = complete(served, stream, prompt, answer, **fields)
    assert (text, len(offsets), generated) == expected


@streamed_and_not
@pytest.mark.parametrize("echo", [False, True])
def test_offsets_count_the_characters_of_the_text(served, stream, echo):
    _, offsets, _ = complete(served, stream, "a語b", "c語d", echo=echo)
    assert (offsets[-5], offsets[-4], offsets[-1]) == (3, 4, 5)
    assert not echo or offsets[:4] == [0, 0, 0, 1]


def chat_with(served, stream, answer, **fields):
    max_tokens = served.script(PROMPT, answer, has_bos=False)
    (choice,), _ = chat(served, stream, tools=TOOLS, max_tokens=max_tokens, **fields)
    return choice["text"], choice["calls"]


@streamed_and_not
def test_no_call_is_returned_where_none_is_allowed(served, stream):
    answer = 'Yes.<call>{"name": "order", "arguments": {}}</call>'
    assert chat_with(served, stream, answer) == ("Yes.", [("order", {})])
    assert chat_with(served, stream, answer, tool_choice="none") == ("Yes.", [])


@streamed_and_not
@pytest.mark.parametrize("call", ['{"name": oops}', '{"name": "order"}', "[true]"])
def test_a_badly_written_call_is_text(served, stream, call):
    answer = f"Yes.<call>{call}</call> So."
    assert chat_with(served, stream, answer) == (answer, [])


@streamed_and_not
def test_an_enforced_call_comes_without_an_empty_message(served, stream):
    """The client would parse that by the answer's schema, and fail."""

    class Empty(pydantic.BaseModel):
        pass

    served.script(PROMPT, "")
    tools = [{"type": "function", "name": "order"}]
    fields = {"model": served.model_id, "input": PROMPT, "tools": tools, "tool_choice": "required"}
    if stream:
        with served.client.responses.stream(**fields, text_format=Empty) as events:
            response = events.get_final_response()
    else:
        response = served.client.responses.parse(**fields, text_format=Empty)
    assert [item.type for item in response.output] == ["function_call"]


@streamed_and_not
@pytest.mark.parametrize(
    "rest,text", [('{"name": "ord', "Yes."), ('{"name": "order"}', 'Yes.<call>{"name": "order"}')]
)
def test_an_unfinished_call_spoils_nothing_before_it(served, stream, rest, text):
    answer = 'Yes.<call>{"name": "order", "arguments": {}}</call><call>' + rest
    assert chat_with(served, stream, answer) == (text, [("order", {})])
