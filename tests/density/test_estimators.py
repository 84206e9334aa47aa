import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KernelDensity

import dispersive_heads as dh

SAMPLES = dh.targets.gaussian(45, 7).sample(50, prompts=2)
SEEN, X = SAMPLES.samples.values[1], np.arange(100)
estimators = dh.estimators


def normalised(weights):
    return weights / weights.sum()


@pytest.mark.parametrize(
    ("kernel", "reach"), [("gaussian", 1), ("exponential", 0.5**0.5), ("epanechnikov", 5**0.5), ("tophat", 3**0.5)]
)
def test_kernels_agree_with_scikit_learn_and_share_one_meaning_of_bandwidth(kernel, reach):
    theirs = KernelDensity(kernel=kernel, bandwidth=4 * reach).fit(SEEN[:20, None]).score_samples(X[:, None])
    np.testing.assert_allclose(
        estimators.kde(SAMPLES, 4, kernel=kernel).pdf[1, 20], normalised(np.exp(theirs)), atol=1e-10
    )
    single = estimators.kde([500], 30, kernel=kernel, digits=3).pdf.values[0, 1]
    assert np.sqrt(single @ (np.arange(1000) - 500) ** 2) == pytest.approx(30, rel=0.01)


def test_the_bespoke_kernel_is_the_generalised_normal():
    shape = stats.gennorm(0.7, scale=5 / stats.gennorm(0.7).std())
    expected = normalised(shape.pdf(X[:, None] - SEEN).sum(1))
    np.testing.assert_allclose(estimators.kde(SAMPLES, 5, kernel=0.7).pdf[1, 50], expected, atol=1e-12)


@pytest.mark.parametrize("n", [2, 7, 50])
def test_bandwidth_rules(n):
    sd, rules = SEEN[:n].std(ddof=1), ("scott", "silverman")
    scott, silverman = (estimators.kde(SAMPLES, rule).sel(prompt=1, n=n) for rule in rules)
    assert silverman.bandwidth == pytest.approx(0.9 * min(sd, stats.iqr(SEEN[:n]) / 1.34) * n**-0.2)
    np.testing.assert_allclose(scott.pdf, normalised(stats.gaussian_kde(SEEN[:n], 1.06 * n**-0.2)(X)), atol=1e-12)


def test_the_amise_bandwidth_is_the_known_one_for_a_gaussian_and_follows_the_kernel():
    gaussian, other = (
        estimators.kde(SAMPLES, "amise", kernel=each).bandwidth[0, 50] for each in ("gaussian", "epanechnikov")
    )
    assert gaussian == pytest.approx(1.059 * 7 * 50**-0.2, rel=0.01)
    roughness = integrate.quad(lambda u: (0.75 / 5**0.5 * (1 - u * u / 5)) ** 2, -(5**0.5), 5**0.5)[0]
    assert other / gaussian == pytest.approx((roughness * 2 * np.pi**0.5) ** 0.2)


def test_histograms_agree_with_numpy():
    counts = np.bincount(SEEN[:30], minlength=100)
    np.testing.assert_allclose(estimators.histogram(SAMPLES, 0.7).pdf[1, 30], (counts + 0.7) / (30 + 70))
    heights, _ = np.histogram(SEEN[:30], [*range(0, 100, 7), 100], density=True)
    np.testing.assert_allclose(estimators.histogram(SAMPLES, 0, bin_width=7).pdf[1, 30], np.repeat(heights, 7)[:100])


def test_the_mixture_agrees_with_scikit_learn():
    target = dh.targets.mixture([dh.targets.gaussian(30, 4), dh.targets.gaussian(62, 7)], [1, 2])
    samples = target.sample(300)
    theirs = GaussianMixture(2, reg_covar=1 / 12, tol=1e-8, n_init=3, random_state=0).fit(
        samples.samples.values.T + 0.5
    )
    parts = stats.norm(theirs.means_, np.sqrt(theirs.covariances_[:, 0])).cdf(np.arange(101))
    ours = estimators.gaussian_mixture(samples).pdf[0, 300]
    np.testing.assert_allclose(ours, normalised(theirs.weights_ @ np.diff(parts)), atol=2e-5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([0, 1, 50, 50, 50, 73, 99]), min_size=1, max_size=9))
def test_every_estimator_is_normalised_starts_uniform_and_mirrors(samples):
    symmetric = [
        lambda values: estimators.kde(values, "silverman"),
        lambda values: estimators.kde(values, "scott", kernel="epanechnikov"),
        lambda values: estimators.kde(values, 0.1, kernel="tophat"),
        lambda values: estimators.histogram(values, 0, bin_width=5),
        lambda values: estimators.gaussian_mixture(values, 1),
    ]
    for estimator in [*symmetric, lambda values: estimators.gaussian_mixture(values, 3)]:
        pdf = estimator(samples).pdf.values[0]
        np.testing.assert_allclose(pdf.sum(1), 1)
        np.testing.assert_allclose(pdf[0], 0.01)
        assert (pdf >= 0).all()
        if estimator in symmetric:
            np.testing.assert_allclose(estimator(99 - np.array(samples)).pdf[0, :, ::-1], pdf, atol=1e-9)


def test_scores_agree_with_scipy():
    run = estimators.kde(SAMPLES, 5)
    scored, pdf, truth = dh.score(run).sel(prompt=1), run.pdf.values[1, 9], SAMPLES.truth.values[1]
    assert scored.kl[9] == pytest.approx(stats.entropy(truth, pdf))
    assert scored.hellinger[9] == pytest.approx(np.sqrt(1 - np.sqrt(truth * pdf).sum()))
    assert scored.squared_error[9] == pytest.approx(np.linalg.norm(truth - pdf) ** 2)
    assert scored.log_likelihood[9] == pytest.approx(np.log(pdf[SEEN[9]]))
    assert pdf[: SEEN[9]].sum() <= scored.pit[9] <= pdf[: SEEN[9] + 1].sum()
    assert scored.pit[50].isnull()
    assert "kl" not in dh.score(run.drop_vars("truth"))


def test_the_truth_is_calibrated_even_on_few_bins_and_a_wide_kde_is_not():
    samples = dh.targets.gaussian(50, 0.8).sample(2000)
    assert dh.score(dh.trajectory(np.tile(samples.truth, (2000, 1)), samples)).calibration_p > 0.01
    assert dh.score(estimators.kde(samples, 3)).calibration_p < 1e-10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimators.kde(SAMPLES, 0), "bandwidth must be a positive number, not 0"),
        (lambda: estimators.kde(SAMPLES, lambda n: 3 - n), r"bandwidth\(3\) must be"),
        (lambda: estimators.kde(SAMPLES, "best"), "not 'best'"),
        (lambda: estimators.kde(SAMPLES, kernel="box"), "not 'box'"),
        (lambda: estimators.kde([1, 2], "amise"), "needs the truth"),
        (lambda: estimators.histogram(SAMPLES, -1), "alpha"),
        (lambda: estimators.histogram(SAMPLES, bin_width=0), "bin_width"),
        (lambda: estimators.histogram(SAMPLES, digits=3), "the bins differ"),
        (lambda: estimators.histogram(np.zeros((300, 10_000)), digits=3), "22.4 GiB, over the limit of 16"),
    ],
)
def test_bad_parameters_are_named(call, message):
    with pytest.raises(dh.InputError, match=message):
        call()
