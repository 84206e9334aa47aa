import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA

import dispersive_heads as dh
from dispersive_heads.density import guides

SAMPLES = dh.targets.gaussian(50, 4.29).sample(20)
RUNS = {"kde": dh.estimators.kde(SAMPLES), "histogram": dh.estimators.histogram(SAMPLES)}
SQUARED = {
    "hellinger": lambda p, q: 1 - np.sqrt(p * q).sum(),
    "bhattacharyya": lambda p, q: -np.log(np.sqrt(p * q).sum()),
    "symmetric_kl": lambda p, q: stats.entropy(p, q) + stats.entropy(q, p),
    "euclidean": "sqeuclidean",
}


def reconstructed(embedding):
    position = embedding.position.values
    return (position[:, None] - position) ** 2 @ np.where(embedding.imaginary, -1, 1)


def of_densities(pdf):
    return dh.trajectory(pdf, np.zeros(len(pdf)))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from([*SQUARED]), st.integers(2, 25), st.integers(0, 1000))
def test_the_embedding_reconstructs_every_distance_in_any_order(distance, count, seed):
    pdf = np.random.default_rng(seed).dirichlet(np.ones(10), count)
    embedding = dh.inpca(of_densities(pdf), distance=distance)
    np.testing.assert_allclose(reconstructed(embedding), cdist(pdf, pdf, SQUARED[distance]), atol=1e-8)
    assert embedding.explained.sum() == pytest.approx(1)
    assert (np.diff(embedding.explained) <= 0).all()
    if count > 2:
        backwards = dh.inpca(of_densities(pdf[::-1]), distance=distance)
        np.testing.assert_allclose(backwards.position[::-1, :2], embedding.position[:, :2], atol=1e-7)


def test_only_the_divergences_have_imaginary_axes_and_empty_bins_stay_finite():
    assert not dh.inpca(RUNS).imaginary.any()
    for distance in ("bhattacharyya", "symmetric_kl"):
        embedding = dh.inpca(RUNS | {"plain": dh.estimators.histogram(SAMPLES, 0)}, distance=distance)
        assert embedding.imaginary.any()
        assert np.isfinite(embedding.position).all()


def test_plain_pca_agrees_with_scikit_learn():
    ours, theirs = dh.inpca(RUNS["kde"], distance="euclidean", guides=False), PCA(3).fit(RUNS["kde"].pdf[0])
    np.testing.assert_allclose(abs(ours.position[:, :3]), abs(theirs.transform(RUNS["kde"].pdf[0])), atol=1e-9)
    np.testing.assert_allclose(ours.explained[:3], theirs.explained_variance_ratio_)


def test_inputs_come_first_in_order_and_then_the_four_guides():
    embedding = dh.inpca(RUNS)
    assert list(dict.fromkeys(embedding.source.values)) == [
        "kde",
        "histogram",
        "ignorance",
        "truth",
        "geodesic",
        "gaussians",
    ]
    assert list(embedding.n[:42]) == [*range(21)] * 2
    assert embedding.guide.values.tolist() == [False] * 42 + [True] * (embedding.sizes["point"] - 42)
    position = {name: group.position.values for name, group in embedding.groupby("source")}
    np.testing.assert_allclose(position["geodesic"][[0, -1]], [*position["ignorance"], *position["truth"]], atol=1e-6)
    steps = np.linalg.norm(np.diff(position["geodesic"], axis=0), axis=1)
    arc = np.arccos(np.sqrt(SAMPLES.truth.values / 100).sum())
    np.testing.assert_allclose(steps, arc / np.sqrt(2) / len(steps), rtol=1e-3)
    assert not dh.inpca(RUNS["kde"].drop_vars("truth")).guide.any()


def test_distances_to_the_guides_are_the_least_along_them():
    truth, pdf = SAMPLES.truth.values[0], np.concatenate([run.pdf.values[0, 1:] for run in RUNS.values()])
    pdf = np.vstack([pdf, dh.targets.gaussian(50, 1).pdf, dh.targets.uniform(0, 9).pdf])
    gaussians = np.array([np.diff(stats.norm.cdf(np.arange(101), 50, sd)) for sd in np.geomspace(0.1, 1e5, 3000)])
    curves = {guides.distance_to_geodesic: guides.geodesic(truth, 3000), guides.distance_to_gaussians: gaussians}
    for distance, curve in curves.items():
        nearest = cdist(np.sqrt(pdf), np.sqrt(curve / curve.sum(1, keepdims=True))).min(1) / np.sqrt(2)
        np.testing.assert_allclose(distance(pdf, truth), nearest, atol=1e-3)
        assert (distance(pdf, truth) <= nearest + 1e-6).all()
    kde, histogram = (dh.score(run).sel(n=20) for run in RUNS.values())
    assert kde.gaussian_distance < kde.geodesic_distance
    assert histogram.geodesic_distance < histogram.gaussian_distance + 0.02


def test_meta_inpca_reconstructs_the_summed_distances():
    runs = RUNS | {f"h = {h}": dh.estimators.kde(SAMPLES, h) for h in (1, 3, 9)}
    embedding = dh.meta_inpca(runs)
    summed = sum(np.sqrt(SQUARED["hellinger"](*(run.pdf.values[0, n] for run in RUNS.values()))) for n in range(1, 21))
    assert embedding.distance[0, 1] == pytest.approx(summed)
    np.testing.assert_allclose(reconstructed(embedding), embedding.distance**2, atol=1e-8)


def test_a_hundred_thousand_densities_need_no_pairwise_matrix():
    run = dh.estimators.histogram(dh.targets.gaussian().sample(999, prompts=100))
    assert dh.inpca(run, guides=False).sizes["point"] == 100_000
    with pytest.raises(dh.InputError, match="at most 12,000"):
        dh.inpca(run, distance="symmetric_kl")


def test_densities_on_different_bins_are_refused():
    with pytest.raises(dh.InputError, match="the bins differ: 100 for 'a', 10 for 'b'"):
        dh.inpca({"a": RUNS["kde"], "b": dh.estimators.kde([1], digits=1)})
