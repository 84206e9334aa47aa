import shutil
import subprocess
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest
import tiny
import torch
import transformers

import dispersive_heads as dh
from dispersive_heads.lens.engine.batching import Budget

pytestmark = pytest.mark.filterwarnings("error::dispersive_heads.lens.engine.parity.PlainPathNotice")
SAMPLES = [[0, 7, 99, 50, 49]]
DONORS = np.random.default_rng(0).integers(100, size=(2, 6))


@pytest.mark.parametrize("options", [{}, {"device_map": "auto"}])
def test_a_local_folder(model_folder, options):
    model = dh.load_model(model_folder, **options)
    hooked = "hooked" in tiny.CLASSES and not options
    assert type(model).__name__ == ("HookedTransformer" if hooked else "TransformerBridge")
    expected, _ = tiny.plain_trajectory(tiny.hf_forward(tiny.checkpoint("mistral")), model.tokenizer, SAMPLES, [0, 5])
    np.testing.assert_allclose(dh.extract(model, SAMPLES, lengths=[0, 5]).pdf, expected, atol=1e-5)
    assert model.to_tokens("49,").tolist() == [tiny.encode(model.tokenizer, [49])]
    assert (
        dh.extract(dh.load_model(model_folder, dtype=torch.bfloat16, **options), SAMPLES).attrs["dtype"] == "bfloat16"
    )


def test_there_is_one_bos_whatever_the_tokenizer_and_the_model_add():
    for kind in tiny.CLASSES:
        words = tiny.tokenizer()
        words.add_bos_token = True
        assert words.encode("4")[0] == words.bos_token_id
        model = tiny.wrap(tiny.checkpoint(), kind, words)
        model.cfg.default_prepend_bos = False
        assert dh.extract(model, SAMPLES).equals(dh.extract(tiny.pair("llama", kind)[1], SAMPLES))


@pytest.mark.parametrize("kind", tiny.CLASSES)
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_folding_and_centring_change_no_density_but_zero_ablations(architecture, kind):
    plain, folded = tiny.pair(architecture, kind)[1], tiny.wrap(tiny.checkpoint(architecture), kind)
    if kind == "hooked":
        folded.process_weights_(center_writing_weights=architecture == "gpt2")
    else:
        folded.enable_compatibility_mode(disable_warnings=True)
    assert not torch.allclose(folded.blocks[1].attn.W_Q, plain.blocks[1].attn.W_Q)
    for ablation in (None, dh.Ablation([(1, 2)], donors=DONORS), dh.Ablation([(1, 2)], "resample", donors=DONORS)):
        one, other = (dh.extract(model, SAMPLES, ablate=ablation).pdf for model in (plain, folded))
        np.testing.assert_allclose(one, other, atol=1e-5)
    assert dh.direct_effects(folded, SAMPLES).direct.notnull().all()


def test_what_cannot_be_loaded_is_named(model_folder, tmp_path):
    pickled = shutil.copytree(model_folder, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.checkpoint("mistral").state_dict(), pickled / "pytorch_model.bin")
    cases = [
        (tmp_path / "absent", {}, "neither a local folder nor a hub model"),
        (tmp_path, {}, "no config.json"),
        (pickled, {}, "safetensors"),
        (model_folder, {"dtype": "int8"}, "not 'int8'"),
        (model_folder, {"device": "cuda:99"}, "device 'cuda:99' cannot be used"),
    ]
    for name, options, message in cases:
        with pytest.raises(dh.InputError, match=message) as error:
            dh.load_model(name, **options)
        assert "\n" not in str(error.value)


@pytest.mark.real
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "EleutherAI/pythia-160m"])
def test_real_models_match_hugging_face_and_plain_hooks(name):
    model = dh.load_model(name, device="cpu")
    # Ours runs in float32. The references do not, because on Pythia their own rounding would use up the tolerance.
    plain = dh.load_model(name, device="cpu", dtype="float64")
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    words = transformers.AutoTokenizer.from_pretrained(name)
    run = dh.extract(model, SAMPLES, lengths=[0, 1, 3, 5])
    pdf, mass = tiny.plain_trajectory(tiny.hf_forward(reference), words, SAMPLES, [0, 1, 3, 5])
    np.testing.assert_allclose(run.pdf, pdf, atol=5e-4)
    np.testing.assert_allclose(run.format_mass, mass, atol=5e-4)
    assert len(run.revision) == 40

    for method in ("mean", "resample", "zero"):
        donors = None if method == "zero" else DONORS
        swept = dh.sweep(
            model, SAMPLES, truth=np.full(100, 0.01), lengths=[5], method=method, donors=donors, heads=[(5, 1), (5, 6)]
        )
        cell = swept.pdf.sel(layer=5, head=1)
        assert abs(cell - swept.clean_pdf).max() > 2e-5
        np.testing.assert_allclose(cell, tiny.plain_ablation(plain, SAMPLES, [5], [(5, 1)], method, donors), atol=1e-4)
    without, _ = tiny.plain_trajectory(tiny.hf_forward(tiny.hf_without_head(reference, 5, 1)), words, SAMPLES, [5])
    np.testing.assert_allclose(cell, without, atol=1e-4)
    assert dh.direct_effects(model, SAMPLES).direct.notnull().all()


def test_every_job_runs_on_the_second_of_two_devices_and_spread_over_both():
    script = Path(tiny.__file__).with_name("second_device.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-9000:]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03), ("float16", 0.005)])
def test_a_gpu_gives_what_the_cpu_gives(model_folder, dtype, tolerance):
    cpu, gpu = dh.load_model(model_folder, device="cpu"), dh.load_model(model_folder, device="cuda", dtype=dtype)
    samples = dh.targets.gaussian().sample(8, prompts=3)
    for options in ({}, {"method": "resample"}, {"screen": 12}):
        np.testing.assert_allclose(
            dh.sweep(gpu, samples, **options).pdf, dh.sweep(cpu, samples, **options).pdf, atol=tolerance
        )
    here, there = (dh.find_heads(model, prompts=4) for model in (cpu, gpu))
    np.testing.assert_allclose(there.profile, here.profile, atol=30 * tolerance)
    here, there = (dh.head_activity(model, samples).sel(measure="number_mass") for model in (cpu, gpu))
    np.testing.assert_allclose(there.activity, here.activity, atol=10 * tolerance)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("spread", [False, True])
def test_every_job_on_a_ranks_own_gpu_and_spread_over_two(tmp_path, monkeypatch, spread):
    tiny.checkpoint("mistral", tie_word_embeddings=True).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setenv("LOCAL_RANK", "1")
    model = dh.load_model(tmp_path, device_map=jobs.spread_over(0, 1) if spread else None)
    assert {weight.device.index for weight in model.parameters()} == ({0, 1} if spread else {1})
    on_cpu = dh.load_model(tmp_path, device="cpu")
    for name, job in jobs.JOBS.items():
        np.testing.assert_allclose(job(model), job(on_cpu), **jobs.TOLERANCE, err_msg=name)


@pytest.mark.gpu
def test_a_layer_left_on_the_host_is_refused(model_folder):
    with pytest.raises(dh.InputError, match="offloads"):
        dh.load_model(model_folder, device_map=jobs.spread_over(0, "cpu"))


@pytest.mark.gpu
def test_a_batch_that_overflows_the_gpu_is_halved():
    each, done = torch.cuda.mem_get_info()[0] // 3, []

    def work(part):
        done.append(len(torch.empty(part.stop - part.start, each, dtype=torch.uint8, device="cuda")))

    Budget.halving(8, 8, work)
    torch.cuda.empty_cache()
    assert done == [2, 2, 2, 2]
