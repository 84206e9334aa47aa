import gc
import warnings

import numpy as np
import pytest
import tiny
import torch

import dispersive_heads as dh
from dispersive_heads.lens.engine.parity import PlainPathNotice

pytestmark = [
    pytest.mark.parametrize("kind", tiny.CLASSES),
    pytest.mark.filterwarnings("error::dispersive_heads.lens.engine.parity.PlainPathNotice"),
]
SAMPLES = [[0, 7, 99, 50], [88, 88, 3, 41]]
NAMES = [
    "hook_embed",
    *(f"blocks.1.attn.hook_{name}" for name in ("q", "k", "v", "z", "pattern")),
    *(f"blocks.1.hook_{name}" for name in ("resid_pre", "attn_out", "mlp_out", "resid_post")),
    "blocks.1.mlp.hook_post",
    "blocks.1.ln1.hook_scale",
    "ln_final.hook_normalized",
    "unembed.hook_out",
]


def fresh(kind, architecture="llama"):
    return tiny.wrap(tiny.checkpoint(architecture), kind)


@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "gpt2", "gpt_neox"])
def test_the_cached_trunk_equals_run_with_cache(architecture, kind):
    _, model = tiny.pair(architecture, kind)
    cached = dh.cache(model, SAMPLES, NAMES, lengths=[2, 4])
    trunk = cached.isel(token=cached.trunk.values, key=cached.trunk.values)
    _, expected = model.run_with_cache(torch.tensor(trunk.token_id.values.tolist()))
    for name in NAMES:
        np.testing.assert_allclose(trunk[name], expected[name].detach(), atol=5e-5, err_msg=name)
    assert cached["blocks.1.attn.hook_z"].dims == ("prompt", "token", "head", "d_head")
    assert cached["blocks.1.attn.hook_k"].dims[2] == ("kv_head" if architecture in ("mistral", "gemma2") else "head")


def test_the_token_table_describes_every_row(kind):
    table = dh.token_table(tiny.pair("llama", kind, "word_start")[1], [[49, 7]], lengths=[1, 2]).sel(prompt=0)
    assert "".join(table.text.values) == "<s>_49,07," + "0123456789" * 2
    assert list(table.position) == [*range(8), *[5] * 10, *[8] * 10]
    assert list(table["sample"]) == [-1, -1, 0, 0, 0, 1, 1, 1, *[1] * 10, *[2] * 10]
    assert list(table.role[:5]) == ["bos", "word_start", "first_digit", "last_digit", "comma"]
    assert set(table.role.values[8:]) == {"first_digit"}
    assert list(table.trunk) == [True] * 8 + [False] * 20


def test_a_query_head_reads_its_own_kv_head_and_ablation_shows_in_the_cache(kind):
    names = [f"blocks.1.attn.hook_{name}" for name in ("pattern", "v", "z")]
    cached = dh.cache(tiny.pair("llama", kind)[1], SAMPLES, names, ablate=dh.Ablation([(1, 0)], "zero"))
    pattern, v, z = (cached[name].values for name in names)
    assert not z[:, :, 0].any()
    for head, kv_head in [(1, 0), (2, 1), (3, 1)]:
        np.testing.assert_allclose(z[:, :, head], pattern[:, head] @ v[:, :, kv_head], atol=1e-5)


@pytest.mark.parametrize("name", [*NAMES, "blocks.1.attn.hook_attn_scores", "blocks.1.attn.hook_rot_k"])
def test_a_users_hook_changes_the_run_as_it_changes_a_plain_forward(name, kind):
    model = fresh(kind)
    clean = dh.extract(model, SAMPLES, lengths=[3])
    with model.hooks([(name, lambda value, hook: value * 0.5)]):
        run = dh.extract(model, SAMPLES, lengths=[3])
        expected, mass = tiny.plain_trajectory(model, model.tokenizer, SAMPLES, [3])
    assert abs(expected - clean.pdf.values).max() > 1e-4
    np.testing.assert_allclose(run.pdf, expected, atol=1e-5)
    np.testing.assert_allclose(run.format_mass, mass, atol=1e-5)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_every_hook_point_of_a_plain_forward_fires_on_the_tree(architecture, kind):
    model, fired = fresh(kind, architecture), set()
    for point in set(model.hook_dict.values()):
        point.add_hook(lambda value, hook: fired.add(id(hook)))
    model(torch.tensor([[0, 7, 8]]))
    plain = set(fired)
    fired.clear()
    dh.extract(model, SAMPLES)
    assert len(plain) > 40
    assert fired == plain


def test_a_hook_fires_once_with_all_prompts_and_survives(kind):
    model, shapes = fresh(kind), []
    model.add_hook("blocks.0.attn.hook_z", lambda z, hook: shapes.append(tuple(z.shape)))
    before = tiny.snapshot(model)
    dh.extract(model, SAMPLES, lengths=[4], memory_gb=1e-6)
    assert shapes == [(2, 13 + 10, 4, 8)]
    assert tiny.snapshot(model) == before


def test_an_in_place_hook_on_table_rows_acts_once_on_every_sweep_cell(kind):
    model, donors = fresh(kind), [[5, 60, 33, 91, 2], [71, 18, 44, 9, 80], [1, 2, 3, 4, 5]]
    commas = torch.tensor((dh.token_table(model, SAMPLES, lengths=[2, 4]).role == "comma").values)

    def on_tree(stream, hook):
        stream[:, commas] *= 0.5

    def on_plain_prompts(stream, hook):
        stream[:, 3::3] *= 0.5

    with model.hooks([("blocks.1.hook_resid_pre", on_tree)]):
        effects = dh.sweep(model, SAMPLES, lengths=[2, 4], donors=donors)
    model.add_hook("blocks.1.hook_resid_pre", on_plain_prompts, is_permanent=True)
    for layer, head in [(0, 1), (1, 0), (1, 3), (2, 2)]:
        expected = tiny.plain_ablation(model, SAMPLES, [2, 4], [(layer, head)], "mean", donors)
        np.testing.assert_allclose(effects.pdf.sel(layer=layer, head=head), expected, atol=1e-5)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("after", [0, 3, 7])
def test_the_model_is_as_it_was_after_an_error(error, after, kind):
    model, calls = fresh(kind).train(), iter(range(after))

    def fail(value, hook):
        if next(calls, None) is None:
            raise error

    model.add_hook("blocks.2.hook_mlp_out", fail)
    before = tiny.snapshot(model)
    with pytest.raises(error):
        dh.sweep(model, SAMPLES, lengths=[2], screen=12)
    assert tiny.snapshot(model) == before


def test_activations_that_are_never_produced_are_errors(kind):
    model = fresh(kind)
    with pytest.raises(dh.InputError, match="never produces 'blocks.0.attn.hook_result'"):
        dh.cache(model, SAMPLES, "blocks.0.attn.hook_result")
    with pytest.raises(dh.InputError, match="no hook point 'blocks.9.hook_resid_pre'"):
        dh.cache(model, SAMPLES, "blocks.9.hook_resid_pre")


@pytest.mark.parametrize(
    ("flag", "name"),
    [("use_attn_result", "blocks.1.attn.hook_result"), ("use_split_qkv_input", "blocks.1.hook_v_input")],
)
def test_per_head_results_and_split_inputs_are_honoured(flag, name, kind):
    model = fresh(kind)
    clean = dh.extract(model, SAMPLES, lengths=[3])
    getattr(model, f"set_{flag}")(True)
    second_head_off = (name, lambda value, hook: value * (torch.arange(value.shape[2]) != 1)[:, None])
    with model.hooks([second_head_off]), warnings.catch_warnings(action="ignore", category=PlainPathNotice):
        run = dh.extract(model, SAMPLES, lengths=[3])
        expected, _ = tiny.plain_trajectory(model, model.tokenizer, SAMPLES, [3])
    assert abs(expected - clean.pdf.values).max() > 1e-3
    np.testing.assert_allclose(run.pdf, expected, atol=1e-5)


def test_a_hook_that_the_tree_would_skip_sends_the_run_down_the_plain_path(kind):
    model = fresh(kind)
    whole = model if kind == "hooked" else model.original_model.model
    calls = []
    whole.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(PlainPathNotice, match="skip the hook"):
        dh.extract(model, SAMPLES, lengths=[1])
    assert len(calls) == 10


def test_the_cache_is_the_same_on_the_plain_path(kind, monkeypatch):
    model, names = fresh(kind), ["blocks.1.attn.hook_pattern", "blocks.1.attn.hook_z"]
    fast = dh.cache(model, SAMPLES, names, lengths=[1, 3])
    monkeypatch.setattr("dispersive_heads.lens.engine.parity._obstacle", lambda *_: "a test")
    with pytest.warns(PlainPathNotice):
        plain = dh.cache(model, SAMPLES, names, lengths=[1, 3])
    for name in names:
        np.testing.assert_allclose(plain[name], fast[name], atol=1e-5)


def test_repeated_sweeps_and_attributions_leave_nothing_behind(kind):
    model = fresh(kind)

    def tensors_alive():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    dh.sweep(model, SAMPLES[0], lengths=[1], screen=1)
    before = tensors_alive(), tiny.snapshot(model)
    for _ in range(8):
        dh.sweep(model, SAMPLES[0], lengths=[1], screen=1)
    assert (tensors_alive(), tiny.snapshot(model)) == before
