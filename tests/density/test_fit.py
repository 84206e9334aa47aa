import numpy as np
import plain_kernel as plain
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import dispersive_heads as dh

SAMPLES = dh.targets.gaussian(50, 6).sample(60, prompts=2)
REFERENCE_RESIDUALS = {
    "gaussian-a": (0.0739, 0.0595, 0.0744),
    "gaussian-b": (0.1537, 0.0781, 0.0639),
    "gaussian-c": (0.1317, 0.0758, 0.0908),
    "uniform-a": (0.0895, 0.0730, 0.1384),
}


def fit_one(pdf, seen):
    return dh.fit_kernel(dh.trajectory(np.tile(pdf, (len(seen) + 1, 1)), seen).sel(n=len(seen))).squeeze()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(1.2, 40), st.floats(0.3, 6), st.lists(st.integers(0, 99), min_size=1, max_size=40))
def test_planted_parameters_are_recovered(bandwidth, shape, seen):
    fit = fit_one(plain.kde(seen, bandwidth, shape), seen)
    assert fit.residual < 1e-6
    assert (fit.bandwidth, fit.kernel_shape) == pytest.approx((bandwidth, shape), rel=1e-3)
    weights = plain.kernel(np.arange(-99, 100), bandwidth, shape)
    assert fit.width == pytest.approx(weights @ abs(np.arange(-99, 100)) / weights.sum(), rel=1e-3)
    assert not fit.on_bound


@pytest.mark.parametrize("digits", [1, 3])
def test_other_numbers_of_bins(digits):
    bins = 10**digits
    seen = [bins // 3, bins // 2, bins // 2 + 1]
    fit = fit_one(plain.kde(seen, bins / 8, 1.3, bins), seen)
    assert (fit.bandwidth, fit.kernel_shape) == pytest.approx((bins / 8, 1.3), rel=1e-4)


def test_no_point_of_a_dense_grid_beats_the_fit_on_awkward_densities():
    rng = np.random.default_rng(0)
    grid = [(h, s) for h in np.geomspace(0.1, 1000, 90) for s in np.geomspace(0.1, 10, 25)]
    for _ in range(12):
        seen = rng.integers(100, size=rng.integers(1, 6))
        narrow, wide = plain.kde(seen, rng.uniform(0.3, 3), 8), plain.kde(seen, rng.uniform(8, 40), 8)
        pdf = rng.dirichlet(np.ones(3)) @ [narrow, wide, rng.dirichlet(np.full(100, 0.3))]
        assert fit_one(pdf, seen).residual <= min(plain.distance(pdf, plain.kde(seen, *at)) for at in grid) + 1e-9


@pytest.mark.parametrize("name", plain.LLAMA_FILES)
def test_real_trajectories_fit_no_worse_than_the_reference(name):
    fit = dh.fit_kernel(plain.llama(name).sel(n=[10, 100, 200]))
    assert (fit.residual.values[0] <= np.array(REFERENCE_RESIDUALS[name]) + 5e-5).all()


@pytest.mark.real
@pytest.mark.parametrize("name", plain.LLAMA_FILES)
def test_real_trajectories_match_nelder_mead_at_short_and_long_lengths(name):
    run = plain.llama(name)
    fit = dh.fit_kernel(run).sel(prompt=0)
    samples, pdf, residual = run.samples.values[0], run.pdf.values[0], fit.residual.values
    # Nelder-Mead is slow, and the short lengths are the hard ones.
    for n in [*range(2, 32), *range(32, len(pdf), 16)]:
        bandwidth, shape = fit.bandwidth.values[n], fit.kernel_shape.values[n]
        assert residual[n] <= plain.nelder_mead(pdf[n], samples[:n]) + 1e-4, n
        assert residual[n] == pytest.approx(plain.distance(pdf[n], plain.kde(samples[:n], bandwidth, shape)), abs=1e-9)


def test_a_gaussian_kde_gives_back_its_shape_and_schedule():
    fit = dh.fit_kernel(dh.estimators.kde(SAMPLES))
    np.testing.assert_allclose(fit.kernel_shape[:, 1:], 2, rtol=1e-4)
    np.testing.assert_allclose(fit.bandwidth[0, 1:], 10 * np.arange(1, 61) ** -0.2, rtol=1e-4)
    assert fit.bandwidth.sel(n=0).isnull().all()
    assert dh.schedule(fit).bandwidth_exponent == pytest.approx(-0.2, abs=1e-4)
    assert dh.inpca({"fit": fit}, guides=False).sizes["point"] == 2 * 61


def test_the_histogram_cannot_be_imitated_and_the_fit_says_so():
    fit = dh.fit_kernel(dh.estimators.histogram(SAMPLES, lengths=[20, 60]))
    assert fit.on_bound.all()
    assert (fit.residual > 0.02).all()


def test_fisher_intervals_cover_as_stated():
    rng, seen, draws, trials = np.random.default_rng(0), SAMPLES.samples.values[0, :10], 20_000, 600
    histograms = rng.multinomial(draws, plain.kde(seen, 15, 0.9), size=(trials, 11)) / draws
    run = dh.trajectory(histograms, np.tile(seen, (trials, 1))).sel(n=[10])
    fit = dh.fisher_intervals(dh.fit_kernel(run), draws)
    for name, truth in (("bandwidth", 15), ("kernel_shape", 0.9)):
        assert ((fit[f"{name}_low"] < truth) & (truth < fit[f"{name}_high"])).mean() == pytest.approx(0.95, abs=0.03)
    assert fit.effective_samples == draws


def test_intervals_across_prompts_cover_as_stated():
    rng, fit = np.random.default_rng(0), dh.fit_kernel(dh.estimators.kde(np.ones((5, 32)), lengths=[4, 8, 16, 32]))
    fit = fit.drop_vars("observed_pdf")
    covered = []
    for _ in range(200):
        exponent, level = rng.normal([[-0.4], [2.0]], 0.2, (2, 5))[..., None]
        found = dh.schedule(fit.assign(bandwidth=fit.bandwidth.copy(data=np.exp(level) * fit.n.values**exponent)))
        at_eight = found.bandwidth_low.values[1] < np.exp(2) * 8**-0.4 < found.bandwidth_high.values[1]
        covered.append([bool(found.bandwidth_exponent_low < -0.4 < found.bandwidth_exponent_high), at_eight])
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.04)


def planted_rival(name, seen):
    x, counts = np.arange(100), np.bincount(seen, minlength=100)
    if name == "counts_and_gaussian":
        bump = np.exp(-0.5 * ((x - 47) / 9) ** 2)
        return 0.3 * counts / len(seen) + 0.7 * bump / bump.sum()
    if name == "digit_counts":
        first, last = counts.reshape(10, 10).sum(1) + 0.2, counts.reshape(10, 10) + 1.5
        return (first[:, None] * last / last.sum(1, keepdims=True)).ravel()
    if name == "kernel_with_recency":
        weights = 2.0 ** (-0.8 * np.floor(np.log2(np.arange(len(seen), 0, -1))))
        return plain.kernel(x[:, None] - seen, 2, 1) @ weights
    smooth = plain.kde(seen, 1.5, 2)
    return smooth**0.4 if name == "kernel_with_temperature" else smooth + 0.002


@pytest.mark.parametrize(
    "name", ["counts_and_gaussian", "digit_counts", *(f"kernel_with_{x}" for x in ("temperature", "floor", "recency"))]
)
def test_each_rival_alone_explains_its_own_densities(name):
    seen = SAMPLES.samples.values[0]
    pdf = np.array([planted_rival(name, seen[: max(n, 1)]) for n in range(61)])
    compared = dh.compare_accounts(dh.trajectory(pdf / pdf.sum(1, keepdims=True), seen).sel(n=[20, 40]))
    assert compared.residual.sel(account=name).max() < 1e-5
    assert compared.residual.drop_sel(account=name).min() > 1e-3
    assert compared.carried_advantage.idxmax() == name


def test_an_extended_kernel_never_fits_worse_than_the_kernel():
    residual = dh.compare_accounts(plain.llama("uniform-a").sel(n=[2, 3, 5, 10, 30, 100, 300])).residual
    extended = residual.sel(account=residual.account.str.startswith("kernel_with"))
    assert (extended <= residual.sel(account="kernel") + 1e-4).all()


def test_results_that_no_longer_match_their_samples_are_refused():
    run = dh.estimators.kde(SAMPLES)
    cases = {
        "averaged over prompts": run.mean("prompt"),
        "bins are cut": run.isel(bin=slice(10, 20)),
        "samples are cut": run.isel(sample=slice(1, None)).sel(n=[3]),
        "expected a trajectory": SAMPLES,
        "must sum to 1": run.assign(pdf=run.pdf * 10),
    }
    for message, result in cases.items():
        with pytest.raises(dh.InputError, match=message):
            dh.fit_kernel(result)
    with pytest.raises(dh.InputError, match="need 60 or 61 rows of pdf, not 59"):
        dh.trajectory(run.pdf.values[:, :59], SAMPLES)


def test_rows_at_chosen_lengths_make_a_trajectory():
    run = dh.estimators.kde(SAMPLES, lengths=[32, 4, 8, 16])
    np.testing.assert_allclose(
        dh.trajectory(run.pdf.values, SAMPLES, lengths=[32, 4, 8, 16]).pdf.sel(n=4), run.pdf[:, 1]
    )
    with pytest.raises(dh.InputError, match="4 rows for 3 different lengths"):
        dh.trajectory(run.pdf.values, SAMPLES, lengths=[4, 4, 8, 16])


def test_what_is_identified_stays_put_under_rounding():
    rng, lengths = np.random.default_rng(0), [1, 2, 4, 8]
    samples = rng.integers(100, size=(150, 8))
    logits = rng.normal(size=(150, 4, 100)) * rng.uniform(0, 2, (150, 1, 1))
    logits[::2] += np.log(dh.estimators.histogram(samples, 0.02, lengths=lengths).pdf.values[::2])
    first, second = (
        dh.fit_kernel(dh.trajectory(special.softmax(logits + noise, -1), samples, lengths=lengths))
        for noise in (0, rng.normal(0, 1e-6, logits.shape))
    )
    for name, flag in (("bandwidth", "bandwidth_identified"), ("kernel_shape", "shape_identified")):
        moved = abs(np.log(first[name] / second[name]))
        assert moved.where(first[flag]).max() < 1e-4
        assert first[flag].any() and not (first[flag] & first.on_bound).any()


def test_a_planted_kernel_is_identified_and_a_spike_or_a_flat_density_is_not():
    flags = ["bandwidth_identified", "shape_identified"]
    planted = dh.fit_kernel(dh.estimators.kde(SAMPLES, 4, kernel=1.0, lengths=[0, 1, 30]))[flags].to_dataarray()
    assert planted.sel(n=[1, 30]).all() and not planted.sel(n=0).any()
    for alpha in (0, 1e9):
        assert not dh.fit_kernel(dh.estimators.histogram(SAMPLES, alpha, lengths=[5, 30]))[flags].to_dataarray().any()


def test_rivals_return_their_parameters_by_name():
    run = dh.estimators.kde(SAMPLES, 2, kernel=1.0, lengths=[20])
    fitted = dh.compare_accounts(run.assign(pdf=0.7 * run.pdf + 0.003)).fitted.sel(prompt=0, n=20)
    floor = fitted.sel(account="kernel_with_floor").to_series().dropna().to_dict()
    assert floor == pytest.approx({"bandwidth": 2, "kernel_shape": 1, "uniform_share": 0.3}, rel=1e-3)
