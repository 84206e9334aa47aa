import by_hand
import numpy as np
import pytest
import tiny
import torch
import transformers

import dispersive_heads as dh
from dispersive_heads.heads.ablate import parts
from dispersive_heads.heads.ablate.cells import run_cells
from dispersive_heads.lens import Edge, EdgeGate, Graph, open_probe
from dispersive_heads.task import Task

SAMPLES = dh.targets.gaussian((25, 75), (2, 8)).sample(6, prompts=2)
DONORS = np.random.default_rng(0).integers(100, size=(2, 7))
LENGTHS = [2, 5]


def patch(model, receiver, senders=None, samples=SAMPLES, **options):
    options = {"lengths": LENGTHS, "method": "zero", "progress": False} | options
    return dh.patch_paths(model, samples, receiver=receiver, senders=senders, **options)


def expected(reference, words, senders, receiver, name="in", prompt=1, n=5, **options):
    forward = by_hand.patched_forward(reference, senders, receiver, name, **options)
    return tiny.plain_density(forward, words, SAMPLES.samples.values[prompt, :n])[0]


def assert_as_by_hand(reference, model, paths, edges, **options):
    for sender, name in edges:
        got = paths.pdf.sel(sender=sender, input=name, prompt=1, n=5).values
        want = expected(reference, model.tokenizer, [sender], paths.receiver, name, **options)
        assert abs(got - want).max() < 1e-5
        assert abs(got - paths.clean_pdf.sel(prompt=1, n=5)).max() > 2e-5, "the patch does nothing, so tests nothing"


def assert_all_kinds_of_edge(reference, model):
    into_head = patch(model, "1.2", ["0.1", "mlp0", "embed"])
    assert_as_by_hand(reference, model, into_head, [("0.1", "k"), ("mlp0", "q"), ("embed", "v")])
    assert_as_by_hand(reference, model, patch(model, "mlp1", ["0.3"]), [("0.3", "in")])
    assert_as_by_hand(reference, model, patch(model, "logits", ["2.0", "mlp1"]), [("2.0", "in"), ("mlp1", "in")])


@pytest.mark.parametrize("kind", tiny.CLASSES)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_equals_the_same_edit_by_hand(architecture, kind):
    assert_all_kinds_of_edge(*tiny.pair(architecture, kind, "whole"))


@pytest.mark.filterwarnings("ignore::dispersive_heads.PlainPathNotice")
def test_with_a_norm_across_heads_and_none_before_the_mlp():
    assert_all_kinds_of_edge(*tiny.pair("olmo2", "bridge", "whole"))


@pytest.mark.parametrize("kind", tiny.CLASSES)
def test_on_the_plain_path(kind, monkeypatch):
    reference, model = tiny.pair("llama", kind, "whole")
    monkeypatch.setattr("dispersive_heads.lens.probe.choose_path", lambda *_: dh.lens.engine.paths.PlainPath)
    assert_all_kinds_of_edge(reference, model)


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_donors_and_roles_on_the_token_tree(method):
    reference, model = tiny.pair("llama")
    paths = patch(model, "2.3", ["1.0", "embed"], method=method, donors=DONORS, roles=["first_digit"])
    used = DONORS if method == "mean" else DONORS[1:]
    donors = torch.tensor([tiny.encode(model.tokenizer, donor) for donor in used])
    edges = [("1.0", "v"), ("embed", "k")]
    assert_as_by_hand(reference, model, paths, edges, donors=donors, at=lambda position: position % 3 == 1)


@pytest.mark.real
def test_gpt2_equals_the_same_edit_by_hand():
    model = dh.load_model("openai-community/gpt2")
    # GPT-2's logits are near -100, so in float32 the reference itself is off by up to 2e-5.
    reference = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval().double()
    paths = patch(model, "10.2", ["4.10", "mlp0"])
    assert_as_by_hand(reference, model, paths, [("4.10", "k"), ("mlp0", "q"), ("mlp0", "v")])


def test_a_group_is_patched_as_one():
    reference, model = tiny.pair("gemma2", tiny.CLASSES[0], "whole")
    members = ["0.0", "1.1", "1.2", "mlp0"]
    paths = patch(model, (2, 1), {"some": members}, inputs="v")
    want = expected(reference, model.tokenizer, members, "2.1", "v")
    assert abs(paths.pdf.sel(sender="some", input="v", prompt=1, n=5) - want).max() < 1e-5


@pytest.mark.parametrize("architecture", ["qwen3", "gptj", "opt", "falcon"])
def test_all_of_a_heads_paths_together_are_its_ablation(architecture):
    """Into every later input at once, by the gate itself: q, k and v of one head then each read their own stream."""
    model, ablation = tiny.pair(architecture, "bridge", "whole")[1], dh.Ablation(["0.1"], donors=DONORS)
    want = dh.extract(model, SAMPLES, lengths=LENGTHS, ablate=ablation).pdf.values
    with open_probe(model, Task.given(SAMPLES, lengths=LENGTHS)) as probe:
        graph = Graph(probe.adapter)
        sender = graph.node("0.1")
        later = [node for node in graph.nodes if graph.feeds(sender, node)]
        edges = np.array([Edge((sender,), (node,), name) for node in later for name in graph.inputs(node)])
        got, _ = run_cells(probe, EdgeGate.along(probe, graph, edges, ablation), np.ones((1, 1, len(edges))), want)
    assert abs(got[0] - want).max() < 1e-5


def test_by_default_the_senders_are_all_that_the_receiver_reads():
    first_heads = [f"0.{head}" for head in range(tiny.HEADS)]
    sequential, parallel = (tiny.pair(name, tiny.CLASSES[0], "whole")[1] for name in ("llama", "gpt_neox"))
    paths = patch(sequential, "1.0")
    assert paths.pdf.dims == ("sender", "input", "prompt", "n", "bin")
    assert paths.sender.values.tolist() == ["embed", *first_heads, "mlp0"]
    assert paths.input.values.tolist() == ["q", "k", "v"]
    assert patch(sequential, "mlp0").sender.values.tolist() == ["embed", *first_heads]
    assert patch(parallel, "mlp0").sender.values.tolist() == ["embed"]


@pytest.mark.parametrize("kind", tiny.CLASSES)
def test_a_users_hook_and_a_standing_ablation_act_once(kind):
    reference, model = tiny.pair("llama", kind, "whole")
    edited, before = tiny.hf_without_head(reference, 1, 3), tiny.snapshot(model)
    by_hand.blocks_of(edited)[1].register_forward_pre_hook(lambda _, args: (args[0] + 0.3, *args[1:]))
    with model.hooks([("blocks.1.hook_resid_pre", lambda stream, hook: stream.add_(0.3))]):
        paths = patch(model, "1.2", ["0.1"], ablate=dh.Ablation(["1.3"], "zero"))
    assert_as_by_hand(edited, model, paths, [("0.1", "q"), ("0.1", "v")])
    assert tiny.snapshot(model) == before


def test_resumes_from_its_parts_and_is_saved_whole(tmp_path, monkeypatch):
    model = tiny.pair("llama", tiny.CLASSES[0], "whole")[1]
    monkeypatch.setattr(parts, "CELLS_PER_PART", 8)
    whole = patch(model, "1.0", folder=tmp_path / "job")
    first, *others = sorted((tmp_path / "job" / "parts").glob("*.nc"))
    stamps = [each.stat().st_mtime_ns for each in others]
    first.unlink()
    resumed = patch(model, "1.0", folder=tmp_path / "job")
    assert len(others) == 2
    assert [each.stat().st_mtime_ns for each in others] == stamps
    np.testing.assert_allclose(resumed.pdf, whole.pdf, atol=1e-7)
    with pytest.raises(dh.InputError, match="receiver"):
        patch(model, "1.1", folder=tmp_path / "job")
    dh.save(whole, tmp_path / "paths.nc")
    assert dh.load(tmp_path / "paths.nc").identical(whole)


def test_the_callers_torch_state_changes_nothing():
    model = tiny.pair("llama", tiny.CLASSES[0], "whole")[1]
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        inside = patch(model, "1.0", screen=2)
    np.testing.assert_allclose(inside.estimate, patch(model, "1.0", screen=2).estimate, atol=1e-6)


@pytest.mark.filterwarnings("ignore::dispersive_heads.PlainPathNotice")
def test_a_layer_without_attention_has_no_heads_to_patch_or_sweep():
    model = tiny.pair("lfm2", "bridge", "whole")[1]
    assert patch(model, "1.0").sender.values.tolist() == ["embed", "mlp0"]
    swept = dh.sweep(model, SAMPLES, lengths=[2], progress=False)
    assert swept.exact.all("head").values.tolist() == [False, True, False]
    with pytest.raises(dh.InputError, match="layer 0 has no attention heads"):
        patch(model, "1.0", ["0.1"])
    with pytest.raises(dh.InputError, match="layer 2 has no softmax attention"):
        dh.extract(model, SAMPLES, lengths=[2], ablate=dh.Ablation(["2.1"]))


def test_the_screen_estimates_the_slope_of_the_exact_patch():
    model = tiny.pair("llama", tiny.CLASSES[0], "whole")[1]
    screened, exact = patch(model, "2.0", screen=4), patch(model, "2.0")
    assert screened.exact.sum() == 4
    small = exact.sel(measure="cross_entropy").effect.drop_sel(sender=["embed", "mlp0", "mlp1"])
    assert np.corrcoef(small.values.ravel(), screened.estimate.sel(sender=small.sender).values.ravel())[0, 1] > 0.8


@pytest.mark.parametrize(
    ("receiver", "senders", "options", "message"),
    [
        ("1.0", ["1.1"], {}, "1.0 does not come after the sender 1.1"),
        ("1.0", ["mlp1"], {}, "does not come after the sender mlp1"),
        ("logits", ["logits"], {}, "does not come after the sender logits"),
        ("embed", None, {}, "embed cannot be a receiver"),
        ("1.9", None, {}, "does not exist"),
        ("logits", ["mlp3"], {}, "mlp3 does not exist"),
        ("1.0", ["attention"], {}, "expected a name such as"),
        ("1.0", [], {}, "senders is empty"),
        (["1.0", "mlp1"], None, {}, "cannot be receivers together"),
        ("mlp1", None, {"inputs": "q"}, "must be one of in"),
    ],
)
def test_bad_input_is_named(receiver, senders, options, message):
    with pytest.raises(dh.InputError, match=message):
        patch(tiny.pair("llama", tiny.CLASSES[0], "whole")[1], receiver, senders, **options)
