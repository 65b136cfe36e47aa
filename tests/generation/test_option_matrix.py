"""Every option, under every placement of the target, the draft and the inputs."""

import functools
import inspect
import unittest
from itertools import product
from unittest import mock

from parameterized import parameterized

import transformers
from transformers import GenerationConfig, LogitsProcessor, StoppingCriteria
from transformers.testing_utils import require_torch, require_torch_multi_gpu

from ..matrices import matrix
from ..placement_utils import (
    ALL_OUTPUTS,
    assert_same_output,
    blurred,
    generate,
    on,
    placed,
    tiny_inputs,
    tiny_model,
)
from .options import ALONE, DRAFT_SETTINGS, GREEDY, SAMPLING, UNDRAFTED, observed_calls


OPTIONS = GREEDY | SAMPLING | UNDRAFTED | ALONE
TARGETS = ["cuda:0", "split", "offloaded"]
DRAFTS = [None, "cuda:0", "cuda:1", "cpu"]
INPUTS = ["cuda:0", "cpu"]
CASES = matrix([name for name in OPTIONS if name not in ALONE], TARGETS, DRAFTS, INPUTS)
CASES += matrix(ALONE, TARGETS, [None], INPUTS)

EXCUSED = {
    "runs code from the Hub": "penalty_alpha diversity_penalty num_beam_groups constraints force_words_ids",
    "refused by upstream": "low_memory",
    "not an option of a call": "transformers_version is_assistant ConfidenceCriteria",
    "another engine; see test_continuous_batching.py": "continuous_batching_config",
    "needs a quantization backend, and is refused with a draft": "cache_config",
    "simulated GPUs cannot compile": "compile_config",
    "changes the tokens on purpose; see SettingsTest": "assistant_ensemble_weight",
    "needs another model; see ArchitectureMatrixTest": "decoder_start_token_id",
    "needs another draft; see test_candidate_generator.py": "use_mtp speculation_type",
    "needs another draft; see OtherTokenizerTest": "assistant_lookbehind target_lookbehind",
    "see test_assisted_overlap.py, which runs every option": "assistant_overlap",
    "see test_replay.py, which runs the options": "use_cuda_graph",
    "Whisper's own; see its tests": "WhisperTimeStampLogitsProcessor",
    "built only by an audio model's own loop": (
        "AlternatingCodebooksLogitsProcessor ClassifierFreeGuidanceLogitsProcessor"
    ),
}


@functools.cache
def model(architecture, placement, is_draft=False):
    depth = {"llama": {"num_hidden_layers": 2}}.get(architecture, {})
    base = tiny_model(architecture, attn_implementation="eager", **depth)
    result = placed(blurred(base, 0.05) if is_draft else base, placement)
    result.set_attn_implementation("eager")
    return result


def run(target, inputs, device, make_options, **extra):
    options = {"max_new_tokens": 6} | ALL_OUTPUTS | make_options() | extra
    return generate(target, on(device, inputs), **options), observed_calls(options)


class MatrixTestCase(unittest.TestCase):
    def check(self, architecture, inputs, make_options, placements, draft_draws=False):
        references = {}
        for target, draft, device in placements:
            with self.subTest(target=target, draft=draft, inputs=device):
                drafting = {"assistant_model": model(architecture, draft, True), **DRAFT_SETTINGS} if draft else {}
                # A draft changes which sample a seed gives. That it keeps the distribution has a test of its own.
                key = (device, draft if draft_draws else None)
                if key not in references:
                    extra = drafting if draft_draws else {}
                    if make_options is OPTIONS["offloaded_cache"]:  # which needs a model on a GPU
                        extra = {"cache_implementation": None}
                    references[key] = run(model(architecture, device), inputs, device, make_options, **extra)
                output, calls = run(model(architecture, target), inputs, device, make_options, **drafting)
                assert_same_output(output, references[key][0])
                self.assertEqual(calls, references[key][1])


@require_torch_multi_gpu
class OptionMatrixTest(MatrixTestCase):
    @parameterized.expand(OPTIONS)
    def test_option(self, name):
        placements = [case[1:] for case in CASES if case[0] == name]
        inputs = tiny_inputs(model("llama", "cpu"))
        self.check("llama", inputs, OPTIONS[name], placements, draft_draws=name in SAMPLING)


@require_torch_multi_gpu
class ArchitectureMatrixTest(MatrixTestCase):
    PLACEMENTS = [
        ("cuda:0", None, "cpu"),
        ("cuda:0", "split", "cpu"),
        ("split", "cpu", "cuda:1"),
        ("cut", "offloaded", "cuda:0"),
        ("offloaded", "cuda:1", "cpu"),
    ]

    @parameterized.expand(
        matrix(["gpt2", "sliding", "t5", "bart", "llava"], ["output_flags", "beams", "bad_words"], PLACEMENTS)
    )
    def test_architecture(self, architecture, name, placement):
        self.check(architecture, tiny_inputs(model(architecture, "cpu")), OPTIONS[name], [placement])

    @parameterized.expand(["gpt2", "t5"])
    def test_static_cache(self, architecture):
        self.check(architecture, tiny_inputs(model(architecture, "cpu")), OPTIONS["static_cache"], self.PLACEMENTS)

    def test_recurrent_layers(self):
        placements = [placement for placement in self.PLACEMENTS if "offloaded" not in placement]
        self.check("hybrid", tiny_inputs(model("hybrid", "cpu")), OPTIONS["plain"], placements)

    @parameterized.expand(["llama", "t5"])
    def test_inputs_embeds(self, architecture):
        reference = model(architecture, "cpu")
        inputs = {"inputs_embeds": reference.get_input_embeddings()(tiny_inputs(reference)["input_ids"]).detach()}
        self.check(architecture, inputs, OPTIONS["output_flags"], self.PLACEMENTS)

    def test_no_prompt(self):
        self.check("llama", {}, OPTIONS["forced_tokens"], product(TARGETS, DRAFTS, ["cuda:0"]))


@require_torch
class CoverageTest(unittest.TestCase):
    """Fails when upstream gains an option, a processor or a stop rule that nobody has looked at."""

    def test_everything_is_covered_or_excused(self):
        exported = (
            getattr(transformers.generation, name) for name in dir(transformers.generation) if name[0].isupper()
        )
        bases = (LogitsProcessor, StoppingCriteria)
        known = {
            cls.__name__ for cls in exported if inspect.isclass(cls) and issubclass(cls, bases) and cls not in bases
        }
        known |= {name for name in vars(GenerationConfig()) if not name.startswith("_")}

        covered = {"max_new_tokens", *DRAFT_SETTINGS}
        target = model("llama", "cpu")

        def note(_, input_ids, logits_processor, stopping_criteria, **kwargs):
            covered.update(type(item).__name__ for item in [*logits_processor, *stopping_criteria])

        for make_options in OPTIONS.values():
            covered.update(make_options())
            with (
                mock.patch.object(type(target), "_sample", note),
                mock.patch.object(target, "heal_tokens", lambda i, _: i),
            ):
                target.generate(**tiny_inputs(target), **{"max_new_tokens": 1} | make_options())

        self.assertEqual(known - covered, set(" ".join(EXCUSED.values()).split()))
