import by_hand
import numpy as np
import planted
import pytest
import tiny
import torch

import dispersive_heads as dh
from dispersive_heads.report import about_wiring

SAMPLES = dh.targets.gaussian((25, 75), (2, 8)).sample(16, prompts=12)
FEW = SAMPLES.isel(prompt=slice(2))


def ending_after(reference, layer):
    def forward(tokens):
        held, blocks = [], by_hand.blocks_of(reference)
        with (
            blocks[layer].register_forward_hook(lambda *seen: held.append(seen[-1])),
            blocks[-1].register_forward_hook(lambda *_: held[0]),
        ):
            return reference(tokens).logits

    return forward


@pytest.mark.parametrize("path", ["FastPath", "PlainPath"])
@pytest.mark.parametrize("kind", tiny.CLASSES)
def test_each_layer_is_the_model_cut_short(kind, path, monkeypatch):
    reference, model = tiny.pair("gemma2", kind)
    monkeypatch.setattr("dispersive_heads.lens.probe.choose_path", lambda *_: getattr(dh.lens.engine.paths, path))
    depth = dh.layer_lens(model, FEW, lengths=[3], ablate=dh.Ablation(["1.2"], "zero"))
    edited = tiny.hf_without_head(reference, 1, 2)
    for layer in range(tiny.LAYERS):
        pdf, mass = tiny.plain_density(ending_after(edited, layer), model.tokenizer, FEW.samples.values[1, :3])
        got = depth.sel(layer=layer, prompt=1, n=3)
        np.testing.assert_allclose(got.pdf, pdf, atol=1e-6)
        np.testing.assert_allclose(got.format_mass, mass, atol=1e-5)


def test_it_is_a_trajectory_that_ends_in_the_models_own(tmp_path):
    model, values = tiny.pair()[1], FEW.samples.values[:1, :4]
    with torch.inference_mode():
        dh.save(dh.layer_lens(model, values), tmp_path / "depth.nc")
    depth = dh.load(tmp_path / "depth.nc")
    np.testing.assert_allclose(depth.pdf.isel(layer=-1), dh.extract(model, values).pdf, atol=1e-7)
    assert dh.fit_kernel(depth).width.dims == ("layer", "prompt", "n")
    assert dh.score(depth.sel(layer=1)).log_likelihood.shape == (1, 5)
    assert set(dh.inpca({str(at): depth.sel(layer=at) for at in (0, 2)}).source.values) == {"0", "2"}


def test_the_density_forms_in_the_planted_layer_and_never_in_a_random_model():
    depth = dh.layer_lens(planted.build(), SAMPLES, lengths=[8, 16])
    assert depth.formed.values.tolist() == depth.width_settled.values.tolist() == [False, True]
    assert depth.informed.values.tolist() == [False, True]
    assert depth.mean_loss_high[1] < depth.mismatched_loss_low[1]
    random = dh.layer_lens(tiny.pair()[1], SAMPLES, lengths=[8, 16])
    assert not random.informed.any()
    assert not random.formed.any()
    assert not random.width_settled.any()
    assert "only after the last layer" in about_wiring.conclude_depth(depth)
    assert "no layer is shown" in about_wiring.about_depth(random)
    assert dh.plot.depth(depth, n=8).data[0].z.shape == (100, 2)
