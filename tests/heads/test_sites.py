import numpy as np
import pytest
import tiny

import dispersive_heads as dh
from dispersive_heads import lens
from dispersive_heads.heads.ablate import selection
from dispersive_heads.heads.ablate.attribution import gate_gradients
from dispersive_heads.heads.ablate.trial import Trial
from dispersive_heads.task import Task

SAMPLES = dh.targets.gaussian((30, 70), 5).sample(5, prompts=2)
VALUES, LENGTHS = SAMPLES.samples.values, [2, 5]


@pytest.mark.parametrize("kind", tiny.CLASSES)
@pytest.mark.parametrize(("architecture", "method"), [("gemma2", "mean"), ("gpt_neox", "resample"), ("gpt2", "zero")])
def test_sweeps_over_mlps_and_layers_equal_plain_hooks(architecture, method, kind):
    model = tiny.pair(architecture, kind)[1]
    for over, layer, sites in [
        ("mlps", 0, dict(heads=[], mlps=[0])),
        ("mlps", 2, dict(heads=[], mlps=[2])),
        ("layers", 1, dict(heads=[(1, head) for head in range(tiny.HEADS)])),
    ]:
        swept = dh.sweep(model, SAMPLES, over=over, lengths=LENGTHS, method=method)
        assert swept.pdf.dims == ("layer", "prompt", "n", "bin")
        donors = None if method == "zero" else swept.donors.values
        expected = tiny.plain_ablation(model, VALUES, LENGTHS, method=method, donors=donors, **sites)
        assert abs(expected - swept.clean_pdf.values).max() > 1e-4
        np.testing.assert_allclose(swept.pdf.sel(layer=layer), expected, atol=1e-5)


@pytest.mark.parametrize("method", ["mean", "resample"])
@pytest.mark.filterwarnings("ignore::dispersive_heads.PlainPathNotice")
@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_sweep_under_a_background_equals_ablating_both(method, architecture):
    model = tiny.pair(architecture, "bridge")[1]

    def ablation(*more):
        return dh.Ablation([(0, 1), (2, 0), *more], method, mlps=[1])

    heads = [(0, 0), (1, 2), (2, 3)]
    swept = dh.sweep(model, SAMPLES, lengths=[2], method=method, heads=heads, ablate=ablation())
    np.testing.assert_allclose(swept.clean_pdf, dh.extract(model, SAMPLES, lengths=[2], ablate=ablation()).pdf)
    for layer, head in heads:
        both = dh.extract(model, SAMPLES, lengths=[2], ablate=ablation((layer, head)))
        np.testing.assert_allclose(swept.pdf.sel(layer=layer, head=head), both.pdf, atol=1e-6)


def test_attention_under_an_ablation_equals_the_cache():
    model, ablation, name = tiny.pair()[1], dh.Ablation(["0.1"], "resample", mlps=[0]), "blocks.2.attn.hook_pattern"
    cut, clean = (dh.attention(model, SAMPLES, ["2.3"], prompt=1, ablate=each).pattern[0] for each in (ablation, None))
    cached = dh.cache(model, SAMPLES, name, lengths=[5], ablate=ablation)[name]
    np.testing.assert_allclose(cut, cached[1, 3, : len(cut), : len(cut)], atol=1e-6)
    assert abs(cut - clean).max() > 1e-2


def test_attribution_and_the_search_run_over_any_list_of_sites():
    model = tiny.pair()[1]
    sites = np.array([lens.Site("mlp", 2), lens.Site("head", 0, 3), lens.Site("attention", 1)])
    with lens.open_probe(model, Task.given(SAMPLES, lengths=[5])) as probe:
        trial = Trial.begin(probe, sites=sites)
        gradients = gate_gradients(probe, trial.gate, trial.loss)
        more, less = (trial.cost(trial.pdfs(list(step * np.eye(3)))) for step in (0.02, -0.02))
        chosen = selection.select(trial)
        both = trial.pdfs([np.array([True, True, False])])[0]
    np.testing.assert_allclose(gradients, (more - less) / 0.04, atol=2e-4, rtol=0.02)
    assert chosen.attribution.sum() == pytest.approx(trial.gain.mean(), abs=0.03) and chosen.circuit.shape == (3,)
    expected = dh.extract(model, SAMPLES, lengths=[5], ablate=dh.Ablation([(0, 3)], mlps=[2]))
    np.testing.assert_allclose(both, expected.pdf, atol=1e-6)


def test_a_missing_replacement_is_an_error():
    with lens.open_probe(tiny.pair()[1], Task.given(SAMPLES, lengths=[2])) as probe:
        for_layer_one = lens.Gate.over(probe, np.array([lens.Site("mlp", 1)]), dh.Ablation()).replacement
        with pytest.raises(LookupError, match="blocks.0.hook_mlp_out"):
            lens.read_trajectory(probe, lens.Gate(np.array([lens.Site("mlp", 0)]), for_layer_one, tiny.HEADS))


def test_a_truth_that_changes_with_n_scores_each_length_by_its_own():
    model = tiny.pair()[1]
    samples = dh.targets.switch(dh.targets.gaussian(20, 3), dh.targets.gaussian(80, 3), 3).sample(6, prompts=8)
    swept = dh.sweep(model, samples, lengths=[5, 1], heads=["1.0"]).sel(layer=1, head=0)
    assert swept.truth.argmax("bin").values[0].tolist() == pytest.approx([80, 20], abs=1)
    expected = (samples.truth.sel(n=[5, 1]) * np.log(swept.clean_pdf / swept.pdf)).sum("bin")
    np.testing.assert_allclose(swept.change.sel(measure="cross_entropy"), expected, atol=1e-9)
    found = dh.find_heads(model, samples, prompts=4)
    later = Task.following(found, "a test", 3, seed=0)
    np.testing.assert_allclose(later.samples.truth, samples.truth[4:7])
    assert dh.head_activity(model, samples).truth.sizes["n"] == 1


def test_heads_cannot_be_chosen_in_a_sweep_over_mlps():
    with pytest.raises(dh.InputError, match="cannot go with over='mlps'"):
        dh.sweep(tiny.pair()[1], SAMPLES, over="mlps", heads=["0.0"])
