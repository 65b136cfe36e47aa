"""`make quality` checks every model. These check the checker, and the kinds of fault that it found."""

import pytest
from check_no_split_modules import problems

from sweep.entries import entries
from sweep.tiny_configs import tiny_model as sweep_model

from ..placement_utils import tiny_model


@pytest.mark.parametrize("name", ["seq2seq/pegasus", "causal/biogpt", "image-text/idefics3", "speech/speech_to_text"])
def test_auto_cannot_cut_a_block(name):
    (entry,) = (entry for entry in entries() if entry.name == name)
    assert list(problems(sweep_model(entry))) == []


@pytest.mark.parametrize(
    "listed,expected",
    [
        ([], "LlamaModel: missing: LlamaDecoderLayer"),
        (["LlamaAttention"], "LlamaModel: wrong level: lists LlamaAttention, but not LlamaDecoderLayer"),
        (["LlamaDecoderLayer", "DecoderLayer"], "LlamaModel: stale: DecoderLayer"),
    ],
)
def test_the_checker_finds(listed, expected, monkeypatch):
    monkeypatch.setattr("transformers.LlamaPreTrainedModel._no_split_modules", listed)
    assert expected in problems(tiny_model("llama"))
