"""Each statistic that describes a head, on a head that is built to have it and on one that is not."""

import numpy as np
import planted
import pytest
import tiny
import torch

import dispersive_heads as dh
from dispersive_heads import lens
from dispersive_heads.heads.describe import layers, repeats
from dispersive_heads.task import Task

STEADY, NARROWING, WIDENING, NO_PEAK, SIDE_BLUR, BORDERLINE, INDUCTION, GROWING = ((1, head) for head in range(8))


@pytest.fixture(scope="module")
def model():
    planter = planted.Planter()
    planter.plant_previous_token_head()
    planter.plant(STEADY, planter.first_digits, writes=3 * planter.bump(1.2))
    planter.plant_changing_kernel(NARROWING, 1.6, 0.8)
    planter.plant_changing_kernel(WIDENING, 0.8, 1.6)
    planter.plant(NO_PEAK, [("token", "token", 6.0 * (abs(planter.offset) == 1)), planted.on_place(0)])
    planter.plant(SIDE_BLUR, [("token", "token", 9 * planter.eye), planted.on_place(0)], writes=0.25 * planter.bump(1))
    planter.plant(
        BORDERLINE, [("token", "token", 3 * planter.eye + 0.87 * (abs(planter.offset) == 1)), planted.on_place(0)]
    )
    planter.plant(INDUCTION, [("token", "previous", 20 * planter.eye)])
    against_the_sink = [*planter.first_digits, ("one", "bos", torch.tensor([[22.0]]))]
    planter.plant(GROWING, against_the_sink, writes=3 * planter.bump(1.2))
    return planter.wrapped()


@pytest.fixture(scope="module")
def kernels(model):
    return dh.head_kernels(model, prompts=32)


def of(result, head):
    return result.sel(layer=head[0], head=head[1])


def test_a_kernel_that_narrows_is_told_from_one_that_does_not(kernels):
    trends = [
        (bool(of(kernels, head).narrows), bool(of(kernels, head).widens)) for head in (STEADY, NARROWING, WIDENING)
    ]
    assert trends == [(False, False), (True, False), (False, True)]
    peak = of(kernels, STEADY).profile_by_n.sel(channel="writes at comma, place 0", offset=0)
    np.testing.assert_allclose(peak, 3, rtol=0.01)
    assert not of(kernels, STEADY).grows and of(kernels, GROWING).grows


def test_a_head_with_no_peak_or_with_a_blur_in_a_side_channel_is_not_dispersive(kernels):
    assert of(kernels, NO_PEAK).neighbours.max() > 0.2 and of(kernels, NO_PEAK).kind == "other"
    blurred = of(kernels, SIDE_BLUR)
    assert blurred.dispersive.any() and blurred.kind == "induction" and blurred.evidence.item().startswith("looks")


def test_the_graded_score_is_the_neighbours_share_of_the_peak(kernels):
    steady = of(kernels, STEADY)
    assert steady.dispersion == pytest.approx(np.exp(-0.5 / 1.2**2), abs=0.01) and steady.settled
    assert of(kernels, SIDE_BLUR).dispersion_high < 0.02
    borderline = of(kernels, BORDERLINE)
    assert borderline.dispersion == pytest.approx(0.1, abs=0.02) and not borderline.settled


def test_the_induction_score_finds_an_induction_head_and_no_other(model):
    with lens.open_probe(model, Task.given([0])) as probe:
        score = repeats.classical_scores(probe).induction_score
    # Ten of the thirteen ordinary tokens have a slot in the planted model.
    assert np.argwhere(score.values > 0.2).tolist() == [list(INDUCTION)]
    assert of(score, INDUCTION) == pytest.approx(10 / 13, abs=0.03)


@pytest.mark.parametrize(("matching", "boosted"), [(None, []), (0.01, [0]), (1.5, [0, 1, 2])], ids=str)
def test_the_jitter_boost_tells_smoothing_from_exact_and_fuzzy_matching(matching, boosted):
    planter = planted.Planter("whole")
    planter.plant_previous_token_head()
    two_back = 30 * torch.eye(planted.POSITIONS).roll(-2, 1)
    planter.plant((0, 1), [("position", "position", two_back)], writes=planter.eye, into="previous")
    match = [] if matching is None else [("previous", "previous", 12 * planter.bump(matching))]
    planter.plant((1, 0), [*match, *planter.first_digits], writes=6 * planter.eye)
    with lens.open_probe(planter.wrapped(), Task.given([0])) as probe:
        found = repeats.jittered_repeat(probe, 12)
    assert found.jitter.values[found.jitter_boost_low > 0.1].tolist() == boosted
    assert abs(found.jitter_boost.sel(jitter=8)) < 0.05


@pytest.mark.parametrize("style", ["digits", "whole"])
def test_the_attention_after_a_near_repeat_is_that_of_an_ordinary_prompt(style):
    _, model = tiny.pair(style=style)
    with lens.open_probe(model, Task.given([0])) as probe:
        found = repeats.jittered_repeat(probe, 2)
    values, followers = repeats._jittered_prompts(100, 2 * len(repeats.JITTERS), seed=0)
    tokens = torch.tensor([tiny.encode(model.tokenizer, numbers) for numbers in values])
    pattern = model.run_with_cache(tokens)[1]["blocks.1.attn.hook_pattern"].detach()
    on_numbers = pattern[:, :, -1, 1:].unflatten(-1, (values.shape[1], -1)).sum(-1).numpy()
    cued, control = (on_numbers[np.arange(len(values)), :, each] for each in followers)
    expected = (cued - control).reshape(2, len(repeats.JITTERS), -1).mean(0)
    np.testing.assert_allclose(found.jitter_attention.sel(layer=1).T, expected, atol=1e-5)


def test_a_batch_that_runs_out_of_memory_is_counted_once(monkeypatch):
    model = tiny.pair()[1]
    expected, of_values, failures = dh.head_kernels(model, prompts=8), lens.DirectPaths.of_values, []

    def limited(self, layer, values):
        if layer == 1 and len(values) > 2:
            failures.append(len(values))
            raise torch.OutOfMemoryError
        return of_values(self, layer, values)

    monkeypatch.setattr(layers.DirectPaths, "of_values", limited)
    np.testing.assert_allclose(dh.head_kernels(model, prompts=8).matrix, expected.matrix, atol=1e-5)
    assert failures
