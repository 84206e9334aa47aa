import numpy as np
import planted
import pytest
import tiny
import xarray as xr

import dispersive_heads as dh
from dispersive_heads.report import about_wiring
from dispersive_heads.task import Task, default_target

LENGTHS = [8]


def search_with(heads, shape, kinds=None, lengths=LENGTHS):
    """What `trace_circuit` reads of a search, for a circuit of our choosing."""
    circuit, kind = np.zeros(shape, dtype=bool), np.full(shape, "other", dtype=object)
    circuit[tuple(np.transpose(heads))] = True
    for head, name in (kinds or {}).items():
        kind[head] = name
    task, dims = Task.drawn(default_target(), "search", 8, lengths=lengths), ("layer", "head")
    coords = {"layer": np.arange(shape[0]), "head": np.arange(shape[1]), "place": [0, 1]}
    variables = {"circuit": (dims, circuit), "kind": (dims, kind.astype(str)), "does_task": True}
    return xr.Dataset(variables, coords, task.samples.attrs | {"task": task.record})


@pytest.fixture(scope="module")
def model():
    return planted.build()


@pytest.fixture(scope="module")
def found():
    kinds = {planted.DISPERSIVE: "dispersive", planted.INDUCTION: "induction"}
    return search_with([(0, 0), (0, 1), planted.NOISE, *kinds], (2, planted.HEADS), kinds)


@pytest.fixture(scope="module")
def wiring(model, found):
    return dh.trace_circuit(model, found, prompts=12, leaders=8, steps=2, progress=False)


def test_the_previous_token_head_comes_first_in_the_induction_heads_keys(model):
    samples = default_target().sample(8, prompts=8)
    paths = dh.patch_paths(model, samples, receiver=planted.INDUCTION, inputs="k", lengths=LENGTHS, progress=False)
    assert dh.table(paths, measure="hellinger").index[0] == dh.table(paths).index[0] == "0.0"
    assert paths.sender[paths.clear.sel(measure="hellinger", input="k")].values.tolist() == ["0.0"]
    assert len(dh.plot.paths(paths, "hellinger", count=4).layout.yaxis.ticktext) == 4


def test_the_planted_edges_are_found_and_no_others(wiring):
    between_heads = wiring.score.sel(edge=wiring.sender.isin(["0.0", "0.1"]) & (wiring.input != "in"))
    assert between_heads.idxmax() == "0.0 > 1.1 k"
    confirmed = set(wiring.edge.values[wiring.confirmed])
    assert {"embed > 1.0 v", "1.0 > logits"} <= confirmed
    assert not [edge for edge in confirmed if "mlp" in edge or "0.1" in edge or "1.5" in edge]
    assert wiring.chosen.sum() < wiring.sizes["edge"] / 3
    assert wiring.kept > 0.85
    assert wiring.beats_random
    assert wiring.node_kind.sel(node="1.1") == "induction"


def test_a_leaders_effect_is_its_path_patch_on_the_judging_prompts(model, found, wiring):
    judging = wiring[["samples", "truth"]].isel(prompt=~wiring.selected.values)
    alone = dh.Ablation(found.circuit, keep_only=True)
    paths = dh.patch_paths(model, judging, receiver="logits", senders="1.0", lengths=LENGTHS, ablate=alone)
    ours, theirs = wiring.effect.sel(edge="1.0 > logits"), paths.effect.squeeze()
    np.testing.assert_allclose(ours[:2], theirs[:2], atol=1e-5)


def test_it_is_saved_drawn_and_stated(wiring, tmp_path):
    dh.save(wiring, tmp_path / "wiring.nc")
    loaded = dh.load(tmp_path / "wiring.nc")
    xr.testing.assert_equal(loaded, wiring)
    assert "weights_checksum" in loaded.attrs
    assert sum(trace.mode == "lines" for trace in dh.plot.wiring(loaded).data) == 8
    assert "from the embedding to the values of head 1.0" in about_wiring.conclude_wiring(loaded)
    assert "On 12 new prompts" in about_wiring.about_wiring(loaded)
    assert len(about_wiring.edge_table(loaded)) == 8


@pytest.mark.parametrize("kind", tiny.CLASSES)
def test_the_scores_add_up_to_what_cutting_every_edge_costs(kind):
    """With every edge cut, the logits read the donors' mean of every sender."""
    model, shape = tiny.pair("llama", kind, "whole")[1], (tiny.LAYERS, tiny.HEADS)
    found = search_with([(0, 1), (1, 0), (1, 3), (2, 2)], shape, lengths=[4])
    scored = dh.trace_circuit(model, found, prompts=4, steps=16, scores_only=True, progress=False)
    samples, alone = scored[["samples", "truth"]].isel(prompt=[0, 1]), dh.Ablation(found.circuit, keep_only=True)
    everything = {"all": scored.node.values[:-1]}
    cut = dh.patch_paths(model, samples, receiver="logits", senders=everything, lengths=[4], ablate=alone)
    change = cut.change.sel(measure="cross_entropy").mean()
    assert abs(scored.score.sum() - change) < 0.02 * abs(change)


def test_a_random_model_has_no_edges(tmp_path):
    model = tiny.pair()[1]
    invented = search_with([(0, 1), (2, 2)], (tiny.LAYERS, tiny.HEADS))
    for found in (dh.find_heads(model, prompts=4, lengths=[4], progress=False), invented):
        dh.save(dh.trace_circuit(model, found, prompts=4, progress=False), tmp_path / "wiring.nc")
        wiring = dh.load(tmp_path / "wiring.nc")
        assert wiring.sizes["edge"] == 0
        assert "no edges" in about_wiring.about_wiring(wiring)
        assert about_wiring.edge_table(wiring).empty


def test_a_search_on_another_model_is_refused(found):
    with pytest.raises(dh.InputError, match="from a model of shape"):
        dh.trace_circuit(tiny.pair()[1], found)
