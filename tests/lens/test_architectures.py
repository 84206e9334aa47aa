"""Families that the library has no code for, held to their unwrapped Hugging Face models."""

import copy
import json
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import unwrapped
from torch.overrides import TorchFunctionMode

import dispersive_heads as dh
from dispersive_heads.heads.describe import layers
from dispersive_heads.heads.describe.observe import observe
from dispersive_heads.lens import Tree, open_probe
from dispersive_heads.lens.engine.attention import Scoring, TreeAttention, ordinary_attention
from dispersive_heads.lens.engine.parity import PlainPathNotice
from dispersive_heads.lens.models.classes import adapt
from dispersive_heads.lens.probe import plant_tree
from dispersive_heads.lens.shares import Shares
from dispersive_heads.task import Task

pytestmark = pytest.mark.filterwarnings("ignore::dispersive_heads.lens.engine.parity.PlainPathNotice")
NUMBERS = [0, 7, 99, 50, 49, 12, 70]
ON_THE_PLAIN_PATH = {"bloom", "falcon/alibi", "lfm2"}
WITHOUT_DIRECT_PATHS = {"opt/350m"}


def bridged(architecture):
    return tiny.pair(architecture, "bridge")


def plain_pdf(reference, lengths, numbers=NUMBERS):
    return tiny.plain_trajectory(tiny.hf_forward(reference), tiny.tokenizer(), [numbers], lengths)[0]


@pytest.mark.parametrize("architecture", tiny.OTHERS)
def test_a_family_is_run_ablated_and_decomposed_as_its_own_model_is(architecture):
    reference, model = bridged(architecture)
    with warnings.catch_warnings(record=True, action="always") as caught:
        dh.extract(model, NUMBERS, lengths=[1])  # a verdict on a short prompt must not vouch for a long one
        run = dh.extract(model, NUMBERS, lengths=[7], ablate=dh.Ablation([(1, 2)], "zero"))
        with unwrapped.without_head(reference, 1, 2):
            np.testing.assert_allclose(run.pdf, plain_pdf(reference, [7]), rtol=2e-4)

        if architecture in WITHOUT_DIRECT_PATHS:
            with pytest.raises(dh.InputError, match="no shares of their own"):
                dh.direct_effects(model, NUMBERS)
        else:
            direct = dh.direct_effects(model, NUMBERS, lengths=[7]).direct.sel(prompt=0, n=7, prefix="4")
            expected = unwrapped.direct_effects(reference, tiny.encode(model.tokenizer, NUMBERS, tail="4"))
            np.testing.assert_allclose(direct.dropna("layer"), np.array([*expected.values()]), atol=2e-5)
    assert any(each.category is PlainPathNotice for each in caught) == (architecture in ON_THE_PLAIN_PATH)


@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss", "gpt_neo", "granite", "cohere", "olmo2", "bloom"])
def test_weight_kernels_have_the_models_own_scale(architecture):
    reference, model = tiny.pair(architecture, tiny.CLASSES[0] if architecture in tiny.ARCHITECTURES else "bridge")
    qk = dh.weight_kernels(model).qk.values[0]
    if architecture == "gpt_neo":
        reference = copy.deepcopy(reference)
        reference.transformer.wpe.weight.data.zero_()
    expected = unwrapped.first_layer_log_odds(reference)
    np.testing.assert_allclose(qk - np.diagonal(qk, axis1=1, axis2=2)[..., None], expected, atol=1e-4)


@torch.no_grad()
def test_what_weights_write_and_the_shares_of_the_stream_include_the_multipliers():
    reference, model = bridged("granite")
    body, block = reference.model, reference.model.layers[1]
    values = block.self_attn.v_proj(block.input_layernorm(3.0 * body.embed_tokens.weight[unwrapped.DIGITS]))[:, 8:]
    written = 0.5 * values @ block.self_attn.o_proj.weight[:, 16:24].T
    logits = (written * body.norm.weight) @ reference.lm_head.weight[unwrapped.DIGITS].T / 2.0
    np.testing.assert_allclose(dh.weight_kernels(model).ov[1, 2], logits - logits.mean(-1, keepdim=True), atol=1e-5)
    assert not dh.extract(model, NUMBERS, lengths=[1]).user_hooks  # the bridge's own hooks scale the outputs
    np.testing.assert_allclose(Shares(adapt(model)).of_head(1, 2, values, torch.ones(10, 4, 8)), written, atol=1e-6)


def test_a_bridge_that_the_user_built_is_run_by_its_checkpoints_attention():
    """TransformerLens 3 rotates Cohere's queries wrongly."""
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

    reference, loaded = bridged("cohere")
    own = build_bridge_from_module(copy.deepcopy(reference), "CohereForCausalLM", hf_config=reference.config)
    own.tokenizer, tokens = loaded.tokenizer, torch.tensor([tiny.encode(loaded.tokenizer, NUMBERS)])
    with warnings.catch_warnings(action="error", category=PlainPathNotice):
        np.testing.assert_allclose(dh.extract(own, NUMBERS, lengths=[7]).pdf, plain_pdf(reference, [7]), rtol=2e-4)
    for model in (loaded, copy.deepcopy(loaded)):
        torch.testing.assert_close(model(tokens), reference(tokens).logits, atol=1e-5, rtol=0)


def test_a_logit_scale_that_is_edited_between_runs_is_read_again():
    reference = tiny.checkpoint("cohere")
    model = tiny.wrap(reference, "bridge")
    dh.extract(model, NUMBERS, lengths=[7])
    reference.logit_scale = model.original_model.logit_scale = 1.0
    np.testing.assert_allclose(dh.extract(model, NUMBERS, lengths=[7]).pdf, plain_pdf(reference, [7]), rtol=2e-4)


@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt_oss", "olmo2", "olmo3"])
def test_half_precision_takes_the_fast_path_and_has_direct_paths(architecture):
    """TransformerLens 3's own forward fails on OLMo in half precision."""
    reference = bridged(architecture)[0]
    with warnings.catch_warnings(action="ignore"):
        model = dh.load_model(reference, tokenizer=tiny.tokenizer(), dtype="bfloat16")
    with warnings.catch_warnings(action="error", category=PlainPathNotice):
        np.testing.assert_allclose(dh.extract(model, NUMBERS, lengths=[7]).pdf, plain_pdf(reference, [7]), atol=0.01)
    assert dh.direct_effects(model, NUMBERS, lengths=[7]).direct.notnull().all()


def test_heads_that_the_bridge_does_not_tell_apart_are_refused():
    model = tiny.wrap(tiny.checkpoint(), "bridge")
    model.blocks[1].attn.o.hook_in.hook_conversion = None  # as for DeepSeek's latent attention
    with pytest.raises(dh.InputError, match="does not split"):
        dh.extract(model, NUMBERS, ablate=dh.Ablation([(1, 0)], "zero"))


@pytest.mark.parametrize("architecture", ["gemma3_text", "olmo2", "qwen3", "gpt_oss", "phi3", "falcon/40b"])
def test_hooks_see_what_they_see_in_the_bridges_own_forward(architecture):
    _, model = bridged(architecture)
    # Four rows beside four heads, so that only the layout tells the two apart.
    _, expected = model.run_with_cache(torch.tensor([tiny.encode(model.tokenizer, [49])]))
    seen = {}
    names = [name for name in expected if name.startswith("blocks.1.attn.") and "scores" not in name]
    hooks = [(name, lambda value, hook, name=name: seen.update({name: value})) for name in names]
    with model.hooks(hooks), warnings.catch_warnings(action="error", category=PlainPathNotice):
        dh.attention(model, [49], [(1, 0)])
    assert len(names) > 12
    for name in names:
        torch.testing.assert_close(seen[name], expected[name], atol=1e-5, rtol=0, msg=name)


@pytest.mark.parametrize("architecture", ["gptj", "opt"])
@pytest.mark.parametrize("obstacle", [None, "a test"])
def test_scores_can_be_edited_where_the_bridge_hides_them(architecture, obstacle, monkeypatch):
    monkeypatch.setattr("dispersive_heads.lens.engine.parity._obstacle", lambda *_: obstacle)
    _, model = bridged(architecture)
    before, after = (
        dh.attention(model, NUMBERS, [(1, 0)], ablate=edit).pattern.values[0, -1]
        for edit in (None, dh.SinkEdit([(1, 0)], 2.0))
    )
    assert np.log(after[0] / after[1]) - np.log(before[0] / before[1]) == pytest.approx(2.0, abs=1e-4)


def test_a_fault_that_only_long_prompts_reach_is_found_before_kernels_are_measured(monkeypatch):
    reference = tiny.checkpoint("starcoder2")
    expected = dh.head_kernels(tiny.wrap(reference, "bridge"), prompts=8)
    sees = Tree.sees
    monkeypatch.setattr(Tree, "sees", lambda tree, queries, keys, window: sees(tree, queries, keys, None))
    with pytest.warns(PlainPathNotice, match="differ"):
        found = dh.head_kernels(tiny.wrap(reference, "bridge"), prompts=8)
    np.testing.assert_allclose(found.matrix, expected.matrix, atol=1e-5)


def with_a_gate_on_z():
    """As Qwen3-Next has, between the average of the values and the output projection."""
    reference = tiny.checkpoint("stablelm")
    model = tiny.wrap(reference, "bridge")
    for projection in (reference.model.layers[2].self_attn.o_proj, model.blocks[2].attn.o):
        vars(projection)["forward"] = lambda z, forward=projection.forward: forward(z * z.sigmoid())
    return reference, model


@pytest.mark.parametrize(
    ("build", "reason"), [(lambda: bridged("opt/350m"), "no shares"), (with_a_gate_on_z, "average of the values")]
)
def test_where_heads_look_is_given_when_what_they_write_is_undefined(build, reason):
    reference, model = build()
    kernels = dh.head_kernels(model, prompts=8)
    assert reason in kernels.writes_undefined
    assert kernels.profile.isnull().all(["layer", "head", "offset"]).equals(kernels.source == "writes")
    assert not kernels.settled.any()
    tokens = torch.tensor([tiny.encode(model.tokenizer, numbers) for numbers in kernels.samples.values])
    with torch.no_grad():
        on_sink = torch.stack(reference(tokens, output_attentions=True).attentions)[..., 18::3, 0].mean((1, 3))
    np.testing.assert_allclose(kernels.sink_mass.sel(query_role="comma"), on_sink, atol=1e-5)


def test_layers_without_attention_are_left_out_and_named(tmp_path):
    _, model = bridged("lfm2")
    kernels = dh.head_kernels(model, prompts=8)
    dh.save(kernels, tmp_path / "kernels.nc")
    assert dh.load(tmp_path / "kernels.nc").kind.values[:, 0].tolist() == ["none", "other", "none"]
    activity = dh.head_activity(model, NUMBERS)
    for result, name in ((kernels, "profile"), (activity, "activity"), (dh.weight_kernels(model), "qk")):
        assert json.loads(result.layers_without_attention) == [0, 2]
        assert result[name].dropna("layer", how="all").layer.values.tolist() == [1]
    with pytest.raises(dh.InputError, match=r"layer 0 has no softmax attention; those with heads are \[1\]"):
        dh.extract(model, NUMBERS, ablate=dh.SinkEdit([(0, 1)], 1.0))
    order = dh.trace_order(model, length=2, count=2, prompts=2)
    assert json.loads(order.layers_without_attention) == [0, 2]


class LowRankAdapted(torch.nn.Module):
    """As PEFT's layer does, it shows the base's weight and adds a term of its own."""

    def __init__(self, base):
        super().__init__()
        self.base_layer, self.weight, self.bias = base, base.weight, base.bias
        generator = torch.Generator().manual_seed(0)
        self.delta = torch.randn(len(base.weight), 1, generator=generator) * torch.ones_like(base.weight[:1]) / 8

    def forward(self, x):
        return self.base_layer(x) + x @ self.delta.T


def test_an_unmerged_adapter_is_counted_or_refused():
    adapted, merged = tiny.checkpoint(), tiny.checkpoint()
    for ours, theirs in zip(adapted.model.layers, merged.model.layers, strict=True):
        ours.self_attn.o_proj = LowRankAdapted(ours.self_attn.o_proj)
        theirs.self_attn.o_proj.weight.data += ours.self_attn.o_proj.delta
    models = [tiny.wrap(each, "bridge") for each in (adapted, merged)]
    np.testing.assert_allclose(*(dh.weight_kernels(model).ov for model in models), atol=1e-4)
    np.testing.assert_allclose(*(dh.attention(model, NUMBERS, [(1, 2)]).value_norm for model in models), rtol=1e-4)

    fused = tiny.wrap(tiny.checkpoint("phi3"), "bridge")
    projection = fused.blocks[0].attn.qkv
    projection.set_original_component(LowRankAdapted(projection.original_component))
    with pytest.raises(dh.InputError, match="unmerged adapter"):
        dh.extract(fused, NUMBERS)


def long_rope():
    factors = dict(short_factor=[1.0] * 4, long_factor=[8.0] * 4, original_max_position_embeddings=16)
    rope = dict(rope_type="longrope", rope_theta=100.0, **factors)
    reference = tiny.checkpoint("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    return reference, tiny.wrap(reference, "bridge")


def test_rotary_angles_that_change_with_the_length_take_the_plain_path_only_past_the_change():
    reference, model = long_rope()
    with warnings.catch_warnings(action="error", category=PlainPathNotice):
        np.testing.assert_allclose(
            dh.extract(model, NUMBERS, lengths=[2, 4]).pdf, plain_pdf(reference, [2, 4]), rtol=2e-4
        )
    with pytest.warns(PlainPathNotice, match="rotary"):
        run = dh.extract(model, NUMBERS, lengths=[2, 7])
    np.testing.assert_allclose(run.pdf, plain_pdf(reference, [2, 7]), rtol=2e-4)


def test_programs_are_shown_beside_their_heads():
    model = tiny.pair()[1]
    programs = dh.fit_programs(model, ["1.0"], dh.targets.gaussian().sample(10, prompts=10, seed=1))
    level = programs.assign({name: 0 * programs[name] for name in programs if name.startswith("looks_")})
    shown = dh.attention(model, NUMBERS, ["2.1", "1.0"], ablate=level).program_pattern.values
    visible = np.tri(len(shown[0]))
    np.testing.assert_allclose(shown[1], visible / visible.sum(1, keepdims=True), atol=1e-6)
    assert np.isnan(shown[0]).all()


def test_kernels_are_the_same_in_one_pass_and_in_two(monkeypatch):
    model = tiny.pair("gemma2")[1]
    expected = dh.head_kernels(model, prompts=8)
    monkeypatch.setattr(layers, "MOST_BYTES_HELD", 0)
    np.testing.assert_allclose(dh.head_kernels(model, prompts=8).matrix, expected.matrix, atol=1e-6)


class Crossings(TorchFunctionMode):
    """Counts the calls that on an accelerator would copy to or from the host, or wait for it."""

    NAMES = ("tensor", "as_tensor", "cpu", "numpy", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__")

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        indices = args[1] if function.__name__ in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        by_host = any(
            isinstance(each, np.ndarray | list) or getattr(each, "dtype", 0) == torch.bool for each in indices
        )
        self.counts[function.__name__] += by_host or function.__name__ in self.NAMES
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", tiny.CLASSES)
def test_nothing_crosses_to_the_host_layer_by_layer(kind):
    def crossings_of_one_more_batch(depth):
        model = tiny.wrap(tiny.checkpoint(num_hidden_layers=depth), kind)
        counts = []
        for prompts in (1, 1, 2):
            task = Task.given([NUMBERS * 2] * prompts, lengths=[1])
            with open_probe(model, task, memory_gb=1e-9) as opened, Crossings() as seen:
                probe = opened.on(opened.values, [])
                observe(probe, np.array([8]), layers.checked_paths(probe), lambda _: None)
                dh.head_activity(model, probe.values, memory_gb=1e-9)
            counts.append(seen.counts)
        return counts[2] - counts[1]

    assert crossings_of_one_more_batch(1) == crossings_of_one_more_batch(3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_of_masked_half_precision_attention_are_finite_on_a_gpu(dtype):
    """cuDNN's kernel has given NaN at lengths of 64 modulo 128."""
    tree = plant_tree(adapt(tiny.pair()[1]), Task.given([[49] * 21], lengths=[1]))
    tree = replace(tree, samples=21, lengths=np.array([], dtype=int))
    assert tree.size == 64
    q, k, v = (torch.randn(2, 64, 4, 64, device="cuda", dtype=dtype, requires_grad=True) for _ in range(3))
    scoring = Scoring(0.125, torch.nn.Identity(), torch.nn.Identity())
    z = TreeAttention(tree)(q, k, v, scoring)
    assert "cudnn" not in str(graph_of(z)).lower()
    ours, exact = (torch.autograd.grad(each.sum(), (q, k, v)) for each in (z, ordinary_attention(q, k, v, scoring)))
    torch.testing.assert_close(ours, exact, atol=0.1, rtol=0.1)


def graph_of(tensor):
    names, nodes = [], [tensor.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None:
            names.append(node.name())
            nodes += [each for each, _ in node.next_functions]
    return names
