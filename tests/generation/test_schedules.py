"""The rules of drafting, on recorded hits and misses and a modelled clock. No model runs."""

import random
from itertools import count

import pytest
import torch

from transformers.generation.decoding.rules import acceptance
from transformers.generation.decoding.rules.adaptive import AdaptiveSchedule
from transformers.generation.decoding.rules.costs import MeasuredCosts, ModelledCosts
from transformers.generation.decoding.rules.schedules import FixedSchedule, best_threshold
from transformers.generation.decoding.rules.text_index import MatchRecord, TextIndex
from transformers.generation.decoding.types import Choice, Proposal, Quota, RoundReport

from ..placement_utils import load_fixture


pytestmark = pytest.mark.cpu_only
PASS = 50
KINDS = ["auto", "measured"]
# By prompt: for each token of SmolLM2-1.7B's greedy answer, whether the 135M draft would have chosen it
RECORDED = load_fixture("draft_hits.json")


def adaptive(kind, step, per_token=0, overlaps=False):
    costs = MeasuredCosts() if kind == "measured" else ModelledCosts(lambda drafted: PASS + per_token * drafted, step)
    return AdaptiveSchedule(costs, range(1, 21), overlaps=overlaps)


def run(schedule, is_right, tokens, step, per_token=0, overlaps=False, slowness=lambda drafted: 1):
    """The length of each round, and the speed over that of plain decoding."""
    lengths, position, clock = [], 0, 0
    while position < tokens:
        quota = schedule.quota([])
        drafted = min(quota.model_tokens, tokens - position - 1)
        accepted = next(index for index in count() if index == drafted or not is_right(position + index))
        target = (PASS + per_token * drafted) * slowness(drafted)
        draft = drafted * step
        whole = max(target, draft) if overlaps else target + draft
        times = {"draft_steps": drafted, "draft_seconds": draft, "target_seconds": whole if overlaps else target}
        schedule.update(RoundReport(quota, [drafted], [accepted], was_drafted=drafted > 0, fed=drafted, **times))
        lengths.append(drafted)
        position += accepted + 1
        clock += whole
    return lengths, PASS * tokens / clock


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step,per_token", [(3, 0), (7, 6), (15, 0)], ids=["replayed", "CPU", "GPU"])
@pytest.mark.parametrize("name", RECORDED)
def test_recorded_texts_run_nearly_as_fast_as_at_the_best_fixed_length(name, step, per_token, kind):
    hits = [mark == "1" for mark in RECORDED[name]]
    setting = (hits.__getitem__, len(hits), step, per_token)
    best = max(run(FixedSchedule(length), *setting)[1] for length in range(21))
    _, speed = run(adaptive(kind, step, per_token), *setting)
    assert speed >= 0.97 and speed >= (0.9 if kind == "auto" else 0.75) * best


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("misses", [1, 2])
def test_early_misses_do_not_end_a_good_draft(misses, kind):
    generator = random.Random(misses)
    hits = [False] * misses + [generator.random() < 0.85 for _ in range(256)]
    setting = (hits.__getitem__, len(hits), 7, 6)
    lengths, speed = run(adaptive(kind, 7, 6), *setting)
    assert lengths.count(0) <= 3
    assert speed >= 0.85 * max(run(FixedSchedule(length), *setting)[1] for length in range(21))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [64, 1000])
def test_a_useless_draft_costs_little_and_is_tried_again(tokens, kind):
    lengths, speed = run(adaptive(kind, 15), lambda _: False, tokens, 15)
    assert speed >= 0.95
    assert "0" * 20 not in "".join(str(min(length, 1)) for length in lengths)


@pytest.mark.parametrize("kind", KINDS)
def test_it_comes_back_when_the_text_gets_easy(kind):
    lengths, _ = run(adaptive(kind, 10), lambda position: position > 200, 400, 10)
    assert len(lengths) < 250 and max(lengths) > 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_good_draft_gets_long(kind):
    assert max(run(adaptive(kind, 2), lambda _: True, 300, 2)[0]) == 20


@pytest.mark.parametrize("kind", KINDS)
def test_it_counts_what_a_longer_pass_costs(kind):
    assert run(adaptive(kind, 2, 50), lambda position: position % 2, 300, 2, 50)[1] > 0.93


def test_a_draft_that_can_never_pay_is_tried_once():
    lengths, _ = run(adaptive("auto", PASS), lambda _: True, 200, PASS)
    assert lengths[0] == 1 and not any(lengths[1:])


@pytest.mark.parametrize("kind", KINDS)
def test_with_overlap_the_draft_fills_the_pass(kind):
    lengths, _ = run(adaptive(kind, 12, overlaps=True), lambda position: position % 7, 200, 12, overlaps=True)
    assert lengths[-3] == 4


def test_slow_first_passes_do_not_switch_a_good_draft_off():
    seen = set()

    def slowness(drafted):  # each new shape loads its kernels
        is_new = drafted not in seen
        seen.add(drafted)
        return 30 if is_new else 1

    assert len(run(adaptive("measured", 5), lambda _: True, 160, 5, slowness=slowness)[0]) < 35


def test_lookup_goes_first_where_it_promises_more():
    schedule = adaptive("auto", step=7, per_token=6)
    assert schedule.quota(MatchRecord().chances(40, 15)).lookup_tokens > 8
    assert schedule.quota([0.1, 0.01]) == schedule.quota([]) == Quota(model_tokens=3)


def test_the_heuristic_schedule():
    lengths, _ = run(FixedSchedule(2, is_heuristic=True), lambda position: position < 8, 16, 1)
    assert lengths[:5] == [2, 4, 6, 5, 4]


def test_the_fitted_threshold_has_the_least_cost():
    generator = random.Random(0)
    outcomes = [(confidence := round(generator.random(), 2), generator.random() < confidence) for _ in range(50)]

    def cost(threshold):
        rejected = [confidence >= threshold for confidence, is_accepted in outcomes if not is_accepted]
        accepted = [confidence < threshold for confidence, is_accepted in outcomes if is_accepted]
        return sum(rejected) / len(rejected) + 3 * sum(accepted) / len(accepted)

    assert cost(best_threshold(outcomes)) == pytest.approx(min(cost(each) for each, _ in outcomes))
    assert best_threshold(outcomes[:5]) is None


def test_greedy_acceptance_ends_with_the_targets_own_token():
    scores = torch.nn.functional.one_hot(torch.tensor([[1, 2, 3], [1, 0, 3]]), 4).float()
    choices = acceptance.compare(scores, Proposal(torch.tensor([[1, 2], [1, 2]])), False, None, None)
    assert choices == [Choice([1, 2], [1, 2, 3]), Choice([1, 2], [1, 0])]


@pytest.mark.parametrize("seed", range(5))
def test_the_index_finds_the_longest_earlier_match(seed):
    generator = random.Random(seed)
    index, text = TextIndex(), ""
    for _ in range(200):
        text += generator.choice("012")
        index.append(int(text[-1]))
        length = max(size for size in range(len(text)) if text[len(text) - size :] in text[:-1])
        assert index.match_length == length
        if length:
            follows = text[text.index(text[-length:]) + length :]
            assert index.continuation(5) == [int(letter) for letter in (follows * 5)[:5]]


def test_a_new_token_takes_no_more_steps_in_a_long_text():
    class Counting(list):
        reads = 0

        def __getitem__(self, position):
            Counting.reads += 1
            return super().__getitem__(position)

    def reads_for_new_tokens(length):
        generator = random.Random(0)
        index = TextIndex(generator.randrange(50) for _ in range(length))
        index._next, index._suffix, index.tokens = map(Counting, (index._next, index._suffix, index.tokens))
        Counting.reads = 0
        for _ in range(500):
            index.append(generator.randrange(50))
            index.continuation(10)
        return Counting.reads

    assert reads_for_new_tokens(100_000) < 1.3 * reads_for_new_tokens(1000)
