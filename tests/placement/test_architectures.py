"""A sample of the sweep, with a model for each kind of fault. `make sweep` runs all."""

import pytest
import torch

from sweep.checks import CHECKS
from sweep.compare import compare
from sweep.entries import entries
from sweep.placements import GPUS, PLACEMENTS

from ..matrices import IS_PAIRWISE


SAMPLE = {
    "embeddings added across GPUs": ["seq2seq/marian", "causal/gpt_neo", "speech/whisper", "image-text/idefics3"],
    "projectors and side tensors": ["image-text/gemma3", "image-text/qwen3_vl"],
    "offloaded weights read directly": ["causal/jetmoe", "causal/dbrx", "image-text/llama4"],
    "labels left on another GPU": ["seq2seq/encoder-decoder"],
    "a parametrized weight": ["speech/speecht5"],
    "buffers left out, and a tied bias": ["causal/electra", "causal/bert"],
    "a generate of the model's own": ["image-text/blip", "image-text/florence2"],
    "tensors that no hook moves": ["causal/prophetnet", "image-text/molmo3"],
    "an activation shared by the process": ["causal/xlm"],
    "recurrent states": ["causal/falcon_h1", "causal/jamba"],
    "an image in the text's cache": ["image-text/mllama", "image-text/git"],
    "positions that are taken and dropped": ["image-text/ovis2_5"],
}
WITHOUT_DRAFT = {"image-text/blip", "image-text/molmo3", "causal/prophetnet", "causal/xlm"}

WITHOUT_REPLAY = {"causal/gpt_neo", "causal/jetmoe", "causal/dbrx", "causal/prophetnet", "causal/xlm"}
WITHOUT_REPLAY |= {"image-text/molmo3", "image-text/mllama", "image-text/git", "seq2seq/encoder-decoder"}
NAMES = [name for names in SAMPLE.values() for name in names]
FIRSTS = [names[0] for names in SAMPLE.values()]


def left_out_in_pairs(name):
    """A model generates under every placement, and has every check under the allowed cuts. The rest take turns."""
    cells = [(placement, check) for placement in PLACEMENTS for check in CHECKS]
    others = [(placement, check) for placement, check in cells if placement != "cuts" and check != "generate"]
    return set(others) - set(others[FIRSTS.index(name) :: len(FIRSTS)])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in FIRSTS else pytest.mark.long) for name in NAMES]
)
def test_sample(name):
    if torch.cuda.device_count() < GPUS:
        pytest.skip(f"needs {GPUS} GPUs")
    (entry,) = (entry for entry in entries() if entry.name == name)

    result = compare(
        entry, list(PLACEMENTS), list(CHECKS), left_out_in_pairs(name) if IS_PAIRWISE and name in FIRSTS else ()
    )

    assert result.unbuilt is None
    assert result.expert_fault is None
    assert (result.unreplayed["cuts"] is not None) == (name in WITHOUT_REPLAY)
    assert "loss" not in result.unsupported
    assert ("draft" in result.unsupported) == (name in WITHOUT_DRAFT)
    assert {(place, fault) for place, faults in result.faults.items() for fault in faults.values() if fault} == set()
