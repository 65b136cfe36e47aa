"""A draft with no settings: the plan of a call, lookup before the model, and costs by size and placement."""

import copy
from unittest import mock

import pytest
import torch

from transformers import DynamicCache, GenerationConfig, LlamaConfig, LlamaForCausalLM
from transformers.generation.decoding import entry
from transformers.generation.decoding.capabilities.speed import speed_of
from transformers.generation.decoding.engines import generate as engine
from transformers.generation.decoding.plan import Feature
from transformers.generation.decoding.proposers import draft as draft_module
from transformers.generation.decoding.proposers.draft_runners import empty_cache
from transformers.generation.decoding.runners.runner import Runner
from transformers.generation.decoding.types import DraftKind
from transformers.testing_utils import require_torch_gpu

from ..matrices import matrix
from ..placement_utils import blurred, count_forwards, generate, placed, tiny_inputs, tiny_model
from .test_assisted_exactness import FIXED, other_tokenizer_draft
from .test_assisted_properties import DistributionTestCase


OPTIONS = {"max_new_tokens": 40, "eos_token_id": None, "return_dict_in_generate": True}


def repeating_model(architecture="llama"):
    """With small weights, a text soon runs in a circle."""
    scale = {"bart": {"init_std": 0.05}, "t5": {"initializer_factor": 1.0}}
    return tiny_model(architecture, **scale.get(architecture, {"initializer_range": 0.05}))


def plan_of(model, inputs, **options):
    with mock.patch.object(entry, "GenerateEngine", wraps=entry.GenerateEngine) as spy:
        generate(model, inputs, max_new_tokens=3, **options)
    return spy.call_args.args[1]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "architecture,rows,drafting",
    matrix(["llama", "sliding", "hybrid", "bart", "t5"], [1, 3], ["default", "explicit", "alone"]),
)
def test_lookup_keeps_the_text_and_saves_passes(architecture, rows, drafting):
    model = repeating_model(architecture)
    useless = tiny_model(architecture, seed=1)
    options = {
        "default": {"assistant_model": useless},
        "explicit": {"assistant_model": useless, "prompt_lookup_num_tokens": 5, **FIXED},
        "alone": {"prompt_lookup_num_tokens": 5},
    }[drafting]
    inputs = tiny_inputs(model, rows)
    output = generate(model, inputs, **OPTIONS, **options)
    assert output.sequences.tolist() == generate(model, inputs, **OPTIONS).sequences.tolist()
    if rows == 1 or architecture not in ("sliding", "hybrid"):  # there, all rows must be right at once
        assert output.draft_stats.accepted > 0 and output.draft_stats.rounds < 40


@pytest.mark.cpu_only
@pytest.mark.parametrize("rows", [1, 4])
def test_the_draft_model_catches_up_after_lookup(rows):
    """A copy of the target is always right, unless its cache has missed something."""
    model = tiny_model("llama", initializer_range=0.15)
    inputs = tiny_inputs(model, rows)
    inputs = {name: torch.cat([value, value[:, -4:]], dim=1) for name, value in inputs.items()}
    reports = []
    update = engine.FixedSchedule.update

    def noting(schedule, report):
        reports.append(report)
        update(schedule, report)

    drafting = {"assistant_model": copy.deepcopy(model), "prompt_lookup_num_tokens": 6, **FIXED}
    with mock.patch.object(engine.FixedSchedule, "update", noting):
        output = generate(model, inputs, **OPTIONS, **drafting)
    assert output.sequences.tolist() == generate(model, inputs, **OPTIONS).sequences.tolist()
    assert reports[0].quota.lookup_tokens
    by_model = [report for report in reports[:-2] if report.was_drafted]
    assert by_model and all(max(report.accepted) == 4 for report in by_model)


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["model", "other tokenizer"])
def test_lookup_spares_the_draft_its_steps(kind):
    model = tiny_model("llama", initializer_range=0.01)
    drafting = {
        "model": {"assistant_model": blurred(model, 0.5)},
        "other tokenizer": other_tokenizer_draft(),
    }[kind]
    steps = []
    for lookup in ({}, {"prompt_lookup_num_tokens": 0}):
        with mock.patch.object(
            draft_module.Draft, "_choose", autospec=True, side_effect=draft_module.Draft._choose
        ) as spy:
            output = generate(model, tiny_inputs(model), **OPTIONS, **drafting, **lookup)
        assert output.sequences.tolist() == generate(model, tiny_inputs(model), **OPTIONS).sequences.tolist()
        steps.append(spy.call_count)
    assert steps[0] < 0.7 * steps[1]


@pytest.mark.cpu_only
def test_a_seed_repeats_whatever_the_clock_says():
    model = tiny_model("llama", initializer_range=0.2)
    options = OPTIONS | {"assistant_model": blurred(model, 0.1), "do_sample": True, "top_k": 3}
    first = generate(model, tiny_inputs(model), **options)
    ticks = iter(torch.rand(10_000).cumsum(0).tolist())
    with (
        mock.patch.object(engine, "perf_counter", ticks.__next__),
        mock.patch.object(draft_module, "perf_counter", ticks.__next__),
    ):
        second = generate(model, tiny_inputs(model), **options)
    assert first.draft_stats.accepted > 5
    assert first.sequences.tolist() == second.sequences.tolist()


@pytest.mark.cpu_only
class LookupDistributionTest(DistributionTestCase):
    def test_lookup_before_the_model_keeps_the_distribution(self):
        likeliest = max(self.probabilities().items(), key=lambda pair: pair[1])[0]
        self.PROMPT = [*self.PROMPT, *likeliest, *self.PROMPT]
        drafting = {"assistant_model": self.draft, "prompt_lookup_num_tokens": 1, "num_return_sequences": 100}
        self.assertGreater(self.p_value(**drafting), 0.01)


@pytest.mark.cpu_only
def test_a_kept_draft_cache_after_lookup():
    model = repeating_model()
    drafting = {"assistant_model": blurred(model, 0.1), "assistant_cache": DynamicCache(config=model.config)}
    ids = tiny_inputs(model)["input_ids"]
    for _ in range(2):
        expected = model.generate(ids, **OPTIONS).sequences
        assert model.generate(ids, **OPTIONS, **drafting).sequences.tolist() == expected.tolist()
        ids = torch.cat([expected, torch.tensor([[7, 8, 9]])], dim=1)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "options,schedule,threshold,looks_up",
    [
        ({}, "auto", 0, True),
        ({"num_assistant_tokens": 5}, "constant", 0.4, False),
        ({"assistant_confidence_threshold": 0.2}, "constant", 0.2, False),
        ({"num_assistant_tokens_schedule": "constant"}, "constant", 0.4, False),
        ({"num_assistant_tokens_schedule": " Auto", "num_assistant_tokens": 5}, "auto", 0, True),
        ({"num_assistant_tokens_schedule": "measured"}, "measured", 0, True),
        ({"num_assistant_tokens": 5, "prompt_lookup_num_tokens": 4}, "constant", 0.4, True),
        ({"prompt_lookup_num_tokens": 0}, "auto", 0, False),
        ({"assistant_overlap": True}, "auto", 0, False),
        ({"assistant_ensemble_weight": 0.5}, "constant", 0.4, False),
    ],
)
def test_which_settings_a_call_gets(options, schedule, threshold, looks_up):
    model = tiny_model("llama")
    plan = plan_of(model, tiny_inputs(model), assistant_model=tiny_model("llama"), **options)
    assert plan.kind is DraftKind.MODEL
    assert (plan.settings.schedule, plan.settings.min_confidence) == (schedule, threshold)
    assert plan.uses(Feature.LOOKUP) == looks_up


@pytest.mark.cpu_only
def test_each_no_has_a_reason_and_a_cure():
    model = tiny_model("llama")
    options = {"assistant_model": tiny_model("sliding"), "use_cuda_graph": True}
    refusals = {
        feature: no for feature, no in plan_of(model, tiny_inputs(model, 2), **options).decisions.items() if no
    }
    assert refusals[Feature.RAGGED_ROWS].reason.startswith("the draft has a sliding")
    assert refusals[Feature.TARGET_REPLAY].reason == "it is on no CUDA GPU"
    assert all(no.cure for no in refusals.values())


@pytest.mark.true_costs
@pytest.mark.cpu_only
def test_a_draft_as_large_as_the_target_is_left_alone():
    model = tiny_model("llama")
    draft = copy.deepcopy(model)
    with count_forwards(draft) as steps:
        generate(model, tiny_inputs(model), **OPTIONS, assistant_model=draft)
    assert len(steps) == 1


@pytest.mark.cpu_only
def test_modelled_speeds_follow_sizes_and_replay():
    def on_meta(width, layers):
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
        with torch.device("meta"):
            return LlamaForCausalLM(LlamaConfig(**sizes)).bfloat16()

    target, draft = on_meta(4096, 32), on_meta(1024, 16)
    # Without replay a GPU waits for Python, and a step costs by its layers.
    assert speed_of(draft).seconds(1) / speed_of(target).seconds(1) == pytest.approx(0.5)
    assert speed_of(draft, is_replayed=True).seconds(1) / speed_of(target, is_replayed=True).seconds(1) < 0.1
    assert speed_of(target, layers=8).seconds(1) == pytest.approx(speed_of(target).seconds(1) / 4)


@require_torch_gpu
def test_modelled_speeds_follow_the_placement():
    """A block reads offloaded dense weights once, and more of the offloaded experts."""
    dense = tiny_model("llama", intermediate_size=2**16)
    experts = tiny_model("mixtral", intermediate_size=2**14, num_local_experts=16)
    on_gpu = speed_of(placed(dense, "cuda:0"))
    dense, experts = (speed_of(placed(model, {"": 0, "model.layers": "cpu"})) for model in (dense, experts))
    assert dense.seconds(1) > 5 * on_gpu.seconds(1)
    assert dense.seconds(5) / dense.seconds(1) < 1.05 and experts.seconds(5) / experts.seconds(1) > 3


@pytest.mark.cpu_only
@pytest.mark.parametrize("architecture", ["sliding", "hybrid"])
def test_a_batch_starts_with_lookup_beside_a_draft_that_forgets(architecture):
    model = tiny_model("llama")
    inputs = {"input_ids": torch.tensor([[5, 6] * 5, [7, 8] * 5])}
    drafting = {"assistant_model": tiny_model(architecture), "prompt_lookup_num_tokens": 4, **FIXED}
    output = generate(model, inputs, **OPTIONS, **drafting)
    assert output.sequences.tolist() == generate(model, inputs, **OPTIONS).sequences.tolist()


@pytest.mark.cpu_only
def test_a_draft_that_counts_columns_catches_up_on_rows_that_have_spread():
    """While lookup serves, one row falls behind by more tokens than the draft has read."""
    model = tiny_model("bart").double()
    inputs = tiny_inputs(model, 2)
    ids = torch.arange(3, 23).view(2, 10)
    kwargs = {"encoder_outputs": model.get_encoder()(**inputs), "attention_mask": inputs["attention_mask"]}
    runner = Runner(model, ids[:, :1], kwargs | {"cache": empty_cache(model, True)}, GenerationConfig())
    runner.step(1)
    runner.append(ids[:, 1:])
    runner.keep([10, 3], [12, 15])
    logits = model(**kwargs, decoder_input_ids=ids).logits
    torch.testing.assert_close(runner.step(1).logits[:, -1], logits[[0, 1], [9, 2]])


@require_torch_gpu
def test_a_seed_repeats_after_a_sliding_draft_was_recorded():
    model = placed(tiny_model("sliding").double(), "cuda:0")
    inputs = {name: value.to("cuda:0") for name, value in tiny_inputs(model, 2).items()}
    options = {"max_new_tokens": 12, "do_sample": True, "temperature": 2.0, "use_cuda_graph": True}
    options |= {"assistant_model": blurred(model, 0.3), **FIXED}
    assert generate(model, inputs, **options).tolist() == generate(model, inputs, **options).tolist()
