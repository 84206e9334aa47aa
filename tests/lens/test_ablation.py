import numpy as np
import pytest
import tiny
import xarray as xr

import dispersive_heads as dh

SAMPLES = [[0, 7, 99, 50, 49], [88, 88, 3, 41, 9]]
DONORS = np.random.default_rng(0).integers(100, size=(3, 6))
LENGTHS = [0, 2, 5]
HEADS = [(0, 3), (1, 0), (1, 2)]
every_class = pytest.mark.parametrize("kind", tiny.CLASSES)


def assert_close(run, expected, clean):
    assert abs(expected - clean.pdf.values).max() > 1e-3
    np.testing.assert_allclose(run.pdf, expected, atol=1e-5, rtol=0)


@every_class
@pytest.mark.parametrize("method", ["mean", "zero", "resample"])
@pytest.mark.parametrize(("architecture", "style"), [("gemma2", "digits"), ("gpt2", "whole"), ("llama", "word_start")])
def test_equals_a_plain_hook(architecture, style, method, kind):
    _, model = tiny.pair(architecture, kind, style)
    donors = None if method == "zero" else DONORS
    run = dh.extract(model, SAMPLES, lengths=LENGTHS, ablate=dh.Ablation(HEADS, method, donors=donors))
    expected = tiny.plain_ablation(model, SAMPLES, LENGTHS, HEADS, method, donors)
    assert_close(run, expected, dh.extract(model, SAMPLES, lengths=LENGTHS))


@every_class
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_zero_ablation_equals_hugging_face(architecture, kind):
    reference, model = tiny.pair(architecture, kind)
    run = dh.extract(model, SAMPLES, lengths=[5], ablate=dh.Ablation([(1, 2)], method="zero"))
    forward = tiny.hf_forward(tiny.hf_without_head(reference, 1, 2))
    expected, _ = tiny.plain_trajectory(forward, model.tokenizer, SAMPLES, [5])
    assert_close(run, expected, dh.extract(model, SAMPLES, lengths=[5]))


ALL_BUT = [(layer, head) for layer in range(3) for head in range(4) if (layer, head) not in HEADS]


@every_class
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (dict(heads=HEADS, keep_only=True), dict(heads=ALL_BUT)),
        (dict(heads=HEADS, dose=1.5), dict(heads=HEADS, dose=1.5)),
        (dict(heads=HEADS, roles="first_digit"), dict(heads=HEADS, at=lambda position: position % 3 == 1)),
        (dict(layers=[1]), dict(heads=[(1, head) for head in range(4)])),
        (dict(mlps=[0], roles=["comma"], dose=0.5), dict(heads=[], mlps=[0], dose=0.5, at=lambda p: p and p % 3 == 0)),
    ],
)
def test_finer_interventions_equal_plain_hooks(ours, plain, kind):
    _, model = tiny.pair("llama", kind)
    run = dh.extract(model, SAMPLES, lengths=LENGTHS, ablate=dh.Ablation(donors=DONORS, **ours))
    expected = tiny.plain_ablation(model, SAMPLES, LENGTHS, method="mean", donors=DONORS, **plain)
    assert_close(run, expected, dh.extract(model, SAMPLES, lengths=LENGTHS))


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_the_plain_path_ablates_too(method):
    model = tiny.wrap(tiny.checkpoint("bloom"), "bridge")
    with pytest.warns(UserWarning, match="does not cover"):
        run = dh.extract(model, SAMPLES, lengths=[2], ablate=dh.Ablation(HEADS, method, donors=DONORS))
        clean = dh.extract(model, SAMPLES, lengths=[2])
    assert_close(run, tiny.plain_ablation(model, SAMPLES, [2], HEADS, method, DONORS), clean)


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_default_donors_are_recorded_and_independent_of_the_request(method):
    _, model = tiny.pair()
    ablation = dh.Ablation(HEADS, method)
    whole = dh.extract(model, SAMPLES, ablate=ablation, memory_gb=1e-6)
    part = dh.extract(model, SAMPLES[0], lengths=[2], ablate=ablation)
    np.testing.assert_allclose(whole.pdf.sel(prompt=0, n=2), part.pdf[0, 0], atol=1e-6)
    expected = tiny.plain_ablation(model, SAMPLES, [5], HEADS, method, whole.donors.values)
    np.testing.assert_allclose(whole.pdf.sel(n=[5]), expected, atol=1e-5)


def test_patching_a_prompt_with_itself_changes_nothing():
    _, model = tiny.pair("gpt2", style="whole")
    patched = dh.extract(model, SAMPLES, ablate=dh.Ablation([], "resample", donors=SAMPLES, keep_only=True))
    np.testing.assert_allclose(patched.pdf, dh.extract(model, SAMPLES).pdf, atol=1e-6)


def test_a_boolean_map_names_heads_by_its_labels():
    chosen = xr.DataArray([[False, True], [True, False]], coords={"head": [0, 3], "layer": [1, 2]})
    assert set(dh.Ablation(chosen).heads) == {(2, 0), (1, 3)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(heads=[(3, 0)]), r"head \(3, 0\) does not exist: the model has layers 0..2 and heads 0..3"),
        (dict(heads=[(0, -1)]), "does not exist"),
        (dict(heads=(1, 2)), "pairs"),
        (dict(mlps=[7]), "layer 7 does not exist"),
        (dict(heads=HEADS, method="median"), "not 'median'"),
        (dict(heads=HEADS, roles=["number"]), "no token has the role 'number'"),
        (dict(heads=HEADS, donors=SAMPLES), "each donor needs 6 samples"),
        (dict(heads=HEADS, donors=[[200] * 6]), "in the donors, sample 0"),
        (dict(heads=HEADS, dose=float("nan")), "dose"),
    ],
)
def test_bad_ablations_are_named(options, message):
    with pytest.raises(dh.InputError, match=message):
        dh.extract(tiny.pair()[1], SAMPLES, ablate=dh.Ablation(**options))


@pytest.mark.filterwarnings("ignore::dispersive_heads.PlainPathNotice")
@pytest.mark.parametrize("method", ["mean", "resample"])
def test_donors_are_run_at_each_length_where_the_angles_depend_on_it(method):
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": 12}
    rope = {"rope_type": "longrope", "rope_theta": 1e4} | factors
    model = tiny.wrap(tiny.checkpoint("phi3", rope_parameters=rope, original_max_position_embeddings=12), "bridge")
    run = dh.extract(model, SAMPLES, lengths=[2, 5], ablate=dh.Ablation(HEADS, method, donors=DONORS))
    for n in (2, 5):
        expected = tiny.plain_ablation(model, SAMPLES, [n], HEADS, method, DONORS[:, : n + 1])
        assert_close(run.sel(n=[n]), expected, dh.extract(model, SAMPLES, lengths=[n]))
