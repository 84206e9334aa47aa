import numpy as np
import pytest
from scipy import stats

import dispersive_heads as dh

targets = dh.targets
EDGES = np.arange(101)


@pytest.mark.parametrize(
    ("target", "cdf"),
    [
        (targets.gaussian(20, 15), stats.norm(20, 15).cdf),
        (targets.uniform(40.5, 60), stats.uniform(40.5, 19.5).cdf),
        (targets.student_t(2), stats.t(2, 50, 10).cdf),
        (targets.skewed(40, 12, -3), stats.skewnorm(-3, 40, 12).cdf),
        (targets.from_scipy(stats.gamma(9, scale=4)), stats.gamma(9, scale=4).cdf),
        (targets.from_scipy(stats.poisson(30)), lambda x: stats.poisson(30).cdf(x - 1)),
        (targets.from_weights(np.arange(100)), lambda x: x * (x - 1)),
        (
            targets.mixture([targets.uniform(0, 10), targets.uniform(0, 100)], [1, 3]),
            lambda x: x.clip(0, 10) / 10 + 0.03 * x,
        ),
    ],
)
def test_the_truth_is_the_floored_distribution_and_samples_follow_it(target, cdf):
    expected = np.diff(cdf(EDGES)) / (cdf(EDGES)[-1] - cdf(EDGES)[0])
    np.testing.assert_allclose(target.pdf, expected, atol=1e-9)
    drawn = target.sample(20_000).samples.values[0]
    assert abs(np.bincount(drawn, minlength=100).cumsum() / 20_000 - expected.cumsum()).max() < 0.015


def test_more_prompts_or_samples_keep_the_earlier_ones():
    family = targets.gaussian((25, 75), (2, 8))
    few, many = family.sample(5, prompts=2, seed=4), family.sample(9, prompts=3, seed=4)
    assert few.equals(many.isel(prompt=slice(2), sample=slice(5)))
    assert not np.allclose(many.truth[0], many.truth[1])
    assert not few.equals(family.sample(5, prompts=2, seed=5))


def test_a_random_density_vanishes_outside_the_window_and_roughens_as_its_length_shrinks():
    smooth, rough = (targets.gaussian_process(length, seed=1).pdf for length in (0.5, 0.02))
    assert np.flatnonzero(smooth)[[0, -1]].tolist() == [12, 87]
    assert targets.curvature(100 * rough) > 30 * targets.curvature(100 * smooth)


def test_numerical_curvature_matches_the_analytical():
    draws = np.array([targets.process_draw(0.1, seed=seed) for seed in range(600)])
    assert targets.curvature(draws).mean() == pytest.approx(targets.expected_curvature(0.1), rel=0.06)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: targets.gaussian(sd=0), "sd must be a positive number, not 0"),
        (lambda: targets.gaussian(mean=500), "no mass in 0..99"),
        (lambda: targets.gaussian(sd=(2, 8)).pdf, "differs from prompt to prompt"),
        (lambda: targets.gaussian(digits=4), "digits must be 1, 2 or 3"),
        (lambda: targets.gaussian().sample(0), "sample count"),
        (lambda: targets.uniform(60, 40), "low must be below high"),
        (lambda: targets.student_t(-1), "dof"),
        (lambda: targets.from_weights([-1] + [1] * 99), "non-negative, not -1"),
        (lambda: targets.from_weights(np.ones(50)), "not 50"),
        (lambda: targets.from_scipy(stats.norm(50, -1)), "invalid parameters"),
        (lambda: targets.from_scipy(stats.norm), "frozen"),
        (lambda: targets.mixture([targets.gaussian(), targets.gaussian(digits=3)]), "bins differ"),
    ],
)
def test_bad_parameters_are_named(call, message):
    with pytest.raises(dh.InputError, match=message):
        call()
