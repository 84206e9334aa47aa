import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dispersive_heads as dh
from dispersive_heads.lens.engine import attention
from dispersive_heads.lens.engine.parity import PlainPathNotice

pytestmark = pytest.mark.filterwarnings("error::dispersive_heads.lens.engine.parity.PlainPathNotice")
SAMPLES = [[0, 7, 99, 50, 49, 12, 70], [88, 88, 3, 41, 9, 90, 55]]
every_class = pytest.mark.parametrize("kind", tiny.CLASSES)


def assert_matches_plain(reference, model, samples=SAMPLES, lengths=(0, 1, 4, 7), digits=2):
    run = dh.extract(model, samples, lengths=lengths, digits=digits)
    pdf, mass = tiny.plain_trajectory(tiny.hf_forward(reference), model.tokenizer, samples, lengths, digits)
    assert pdf.max() > 1.5 * pdf.mean()
    np.testing.assert_allclose(run.pdf, pdf, atol=1e-5, rtol=0)
    np.testing.assert_allclose(run.format_mass, mass, atol=1e-5, rtol=0)


@every_class
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_matches_hugging_face(architecture, kind):
    assert_matches_plain(*tiny.pair(architecture, kind))


@every_class
@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
def test_matches_when_attention_is_split_into_many_blocks(architecture, kind, monkeypatch):
    monkeypatch.setattr(attention, "CPU_BLOCK_ROWS", 7)
    assert_matches_plain(*tiny.pair(architecture, kind), lengths=(7, 0, 3))


@every_class
@pytest.mark.parametrize(
    ("style", "digits"),
    [("word_start", 2), ("whole", 2), ("threes", 2), ("digits", 1), ("digits", 3), ("threes", 3), ("whole", 3)],
)
def test_tokenizers_and_digits(style, digits, kind):
    samples = np.random.default_rng(0).integers(10**digits, size=(1, 5)).tolist()
    assert_matches_plain(*tiny.pair("llama", kind, style), samples, (0, 5), digits)


@every_class
def test_llama3_rotary_and_ungrouped_heads(kind):
    rope = dict(rope_type="llama3", rope_theta=100.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
    reference = tiny.checkpoint(num_key_value_heads=4, rope_parameters=rope | {"original_max_position_embeddings": 32})
    assert_matches_plain(reference, tiny.wrap(reference, kind))


@every_class
def test_a_tokenizer_without_bos_starts_at_one_sample(kind):
    reference = tiny.checkpoint("qwen2")
    model = tiny.wrap(reference, kind, tiny.tokenizer(bos=False))
    assert_matches_plain(reference, model, lengths=(1, 7))
    run = dh.extract(model, SAMPLES)
    assert list(run.n) == [1, 2, 3, 4, 5, 6, 7]
    with pytest.raises(dh.InputError, match="no BOS"):
        dh.extract(model, SAMPLES, lengths=[0])
    model.tokenizer.bos_token = model.tokenizer.eos_token  # as TransformerLens's own loaders do
    assert dh.extract(model, SAMPLES).equals(run)


@every_class
def test_a_wrong_fast_path_is_caught_by_the_parity_check(kind, monkeypatch):
    reference = tiny.checkpoint()
    monkeypatch.setattr("dispersive_heads.lens.prompt.tree.Tree.sees", lambda _, q, k, window: q[:, None] >= k)
    with pytest.warns(PlainPathNotice, match="differ"):
        assert_matches_plain(reference, tiny.wrap(reference, kind), SAMPLES[:1], (2,))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 99), min_size=1, max_size=12), st.data())
def test_a_density_depends_only_on_the_samples_before_it(samples, data):
    _, model = tiny.pair("mistral")
    n = data.draw(st.integers(1, len(samples)))
    together = dh.extract(model, [samples[::-1], samples])
    alone = dh.extract(model, samples[:n], lengths=n)
    np.testing.assert_allclose(together.pdf.sel(prompt=1, n=n), alone.pdf[0, 0], atol=1e-5)
    np.testing.assert_allclose(together.pdf.sum("bin"), 1, atol=1e-12)


@every_class
def test_training_mode_changes_nothing_and_is_kept(kind):
    reference = tiny.checkpoint("gpt2")
    model = tiny.wrap(reference, kind).train()
    assert_matches_plain(reference, model)
    assert model.training
    assert all(weight.requires_grad for weight in model.blocks[0].parameters())


@every_class
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_takes_the_fast_path(kind, dtype):
    _, model = tiny.pair("llama", kind)
    half = dh.extract(tiny.wrap(tiny.checkpoint().to(dtype), kind), SAMPLES)
    np.testing.assert_allclose(half.pdf.sum("bin"), 1, atol=1e-12)
    np.testing.assert_allclose(half.pdf, dh.extract(model, SAMPLES).pdf, atol=0.02)


def test_the_result_records_its_model_and_passes_the_truth_on():
    samples = dh.targets.gaussian().sample(5, prompts=2, seed=3)
    run = dh.extract(tiny.pair()[1], samples)
    assert run.pdf.dims == ("prompt", "n", "bin")
    assert list(run.n) == list(range(6))
    assert run.truth.equals(samples.truth)
    assert (run.model, run.attrs["dtype"], run.seed) == ("tiny", "float32", 3)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([1, 100], {}, "sample 1 of prompt 0 is 100: outside 0..99"),
        ([-1], {}, "is -1: outside"),
        ([1, 2.5], {}, "2.5: not a whole number"),
        ([1, float("nan")], {}, "nan: not a number"),
        ([], {}, "empty"),
        ([[1, 2], [3]], {}, "equal length"),
        ("49,52", {}, "must be numbers, not '49,52'"),
        ([1, 2], {"lengths": [3]}, "length 3 is past the 2 samples"),
        ([1, 2], {"lengths": [-1]}, "not -1"),
        ([1] * 171, {}, "context window of 512 tokens; at most 170 do"),
        ([1], {"truth": np.ones(100)}, "must sum to 1"),
        ([1], {"ablate": [(0, 0)]}, "must be an Ablation"),
    ],
)
def test_bad_input_is_named(samples, options, message):
    with pytest.raises(dh.InputError, match=message) as error:
        dh.extract(tiny.pair()[1], samples, **options)
    assert "\n" not in str(error.value)


@every_class
def test_the_longest_prompt_that_is_said_to_fit_does(kind):
    reference, model = tiny.pair("gpt2", kind)
    assert_matches_plain(reference, model, [list(range(85)) * 2], (170,))


def test_a_tokenizer_that_merges_commas_is_refused():
    with pytest.raises(dh.InputError, match=r"count of tokens.*'00,40' is .*',4'"):
        dh.extract(tiny.pair("llama", style="merged")[1], [1, 2])


def test_other_objects_are_refused():
    with pytest.raises(dh.InputError, match="not a LlamaForCausalLM"):
        dh.extract(tiny.pair()[0], [1, 2])
