"""Models as people hold them, and the check of whatever is loaded against its checkpoint."""

import copy
import json
import shutil
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import dispersive_heads as dh
from dispersive_heads.lens.models import loading, placement
from dispersive_heads.lens.models.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore:HookedTransformer cannot reproduce")
SAMPLES = [[3, 7, 9, 5, 4, 0, 4, 8]]


def saved(reference, folder):
    reference.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def assert_computes(model, reference, atol=1e-5):
    expected, _ = tiny.plain_trajectory(tiny.hf_forward(reference), tiny.tokenizer(), SAMPLES, [8], digits=1)
    np.testing.assert_allclose(dh.extract(model, SAMPLES, lengths=[8], digits=1).pdf, expected, atol=atol)


def refused(message, *arguments, **options):
    with pytest.raises(dh.InputError, match=message) as error:
        dh.load_model(*arguments, **options)
    assert "\n" not in str(error.value)


def configured(kind, **settings):
    """Of a family that `tiny` need not know."""
    size = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    tokens = dict(vocab_size=len(tiny.tokenizer()), bos_token_id=0, eos_token_id=1, pad_token_id=1)
    config = transformers.AutoConfig.for_model(kind, **size, **tokens, initializer_range=0.2, **settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("architecture", "bias"), [("llama", "mlp_bias"), ("qwen3", "attention_bias")])
def test_a_bias_is_kept_in_half_precision_even_if_it_is_below_the_rounding(tmp_path, architecture, bias, dtype):
    reference = tiny.checkpoint(architecture, **{bias: True})
    assert_computes(dh.load_model(saved(reference, tmp_path / "large"), dtype=dtype), reference, atol=0.02)
    for name, weight in reference.named_parameters():
        weight.data *= 0.01 if name.endswith("bias") else 1
    assert type(dh.load_model(saved(reference, tmp_path / "small"), dtype=dtype)).__name__ == "TransformerBridge"


@pytest.mark.parametrize("architecture", ["gemma2", "gpt_neox"])
def test_half_precision_alone_fails_no_check(tmp_path, architecture):
    model = dh.load_model(saved(tiny.checkpoint(architecture), tmp_path), dtype="bfloat16")
    assert type(model) is type(tiny.pair()[1])
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_cohere_is_its_checkpoint(tmp_path):
    reference = configured("cohere", logit_scale=0.25)
    assert_computes(dh.load_model(saved(reference, tmp_path)), reference)


def test_a_bridge_that_is_not_its_checkpoint_is_refused(model_folder, monkeypatch):
    def wrongly(checkpoint, *arguments, as_bridge=loading.as_bridge):
        checkpoint.model.layers[2].mlp.down_proj.weight.data *= 1.02
        return as_bridge(checkpoint, *arguments)

    monkeypatch.setattr(loading, "as_bridge", wrongly)
    refused("does not compute what this MistralForCausalLM does", model_folder, device_map="cpu", dtype="bfloat16")


@pytest.mark.parametrize("kind", tiny.CLASSES)
def test_the_check_reaches_a_long_window_in_a_later_layer(kind):
    def windowed(size):
        return tiny.checkpoint("qwen2", sliding_window=size, max_position_embeddings=2048)

    with torch.no_grad():
        reference = Reference.of(windowed(700), tiny.tokenizer())
        assert reference.difference(tiny.wrap(windowed(700), kind)) is None
        assert "on a prompt of 764 tokens, layer 1" in reference.difference(tiny.wrap(windowed(2000), kind))


def test_the_tokens_are_those_of_tokenizer_json(tmp_path):
    pieces = ["<s>", "</s>", ",", *"0123456789", "49"]
    rules = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("4", "9")]))
    rules.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    rules.decoder = decoders.ByteLevel()
    tiny.checkpoint("gpt2").save_pretrained(tmp_path)
    rules.save(str(tmp_path / "tokenizer.json"))
    declared = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(declared))
    assert dh.load_model(tmp_path).tokenizer.tokenize("49,49") == ["4", "9", ",", "4", "9"]

    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    refused(r"departs from the tokenizer.json .* gives \['49'", tiny.checkpoint("gpt2"), tokenizer=theirs)


@pytest.mark.parametrize("architecture", ["llama", "olmo2"])
def test_a_loaded_model_is_copied_and_left_as_it_was(architecture):
    reference, words = tiny.checkpoint(architecture), tiny.tokenizer()
    theirs = copy.deepcopy(reference)
    theirs(torch.tensor([[0, 7]]), output_hidden_states=True)
    theirs.train().set_attn_implementation("sdpa")

    def state():
        kinds = [type(module) for module in theirs.modules()]
        return tiny.snapshot(theirs), kinds, theirs.config.to_dict(), theirs.config._attn_implementation

    before = state()
    model = dh.load_model(theirs, tokenizer=words)
    assert_computes(model, reference)
    assert dh.extract(model, SAMPLES, lengths=[1]).user_hooks == 0
    for weight in model.parameters():
        weight.data.zero_()
    assert state() == before and words.pad_token is None
    assert all(map(torch.equal, theirs.parameters(), reference.parameters()))


def test_a_loaded_model_keeps_its_dtype_and_finds_its_tokenizer(model_folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    run = dh.extract(dh.load_model(theirs), SAMPLES, lengths=[8])
    from_files = dh.extract(dh.load_model(model_folder, dtype="bfloat16"), SAMPLES, lengths=[8])
    assert run.equals(from_files) and run.weights_checksum == from_files.weights_checksum
    assert (run.attrs["dtype"], run.model, run.revision) == ("bfloat16", model_folder, "in memory")
    assert dh.load_model(theirs, dtype="float32").embed.W_E.dtype == torch.float32 and theirs.dtype == torch.bfloat16


def test_what_is_wrong_with_a_loaded_model_is_named(model_folder):
    theirs = tiny.checkpoint()
    refused("give tokenizer=", theirs)
    refused("tokenizer must be", theirs, tokenizer=3)
    refused("already loaded", theirs, revision="main")
    refused("not a LlamaModel", theirs.model)
    refused("not a NoneType", None)
    refused("pass that model straight", tiny.pair()[1])
    refused("a local folder has no revisions", model_folder, revision="step8")
    with theirs.model.norm.register_forward_hook(lambda *_: None):
        refused("a hook of yours on model.norm", theirs, tokenizer=model_folder)
    theirs.lm_head.weight.data[3, 3] = torch.nan
    refused("not finite", theirs, tokenizer=model_folder)
    theirs.lm_head.weight = torch.nn.Parameter(theirs.lm_head.weight.to(torch.int8), requires_grad=False)
    refused("is quantised", theirs, tokenizer=model_folder)


LORA = dict(r=2, lora_alpha=8, target_modules=["o_proj", "q_proj"], init_lora_weights=False)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A LoRA model, the folder of its adapter alone, and a plain model with the adapter's products added by hand."""
    base = saved(tiny.checkpoint(), tmp_path_factory.mktemp("base"))
    torch.manual_seed(0)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**LORA))
    model.save_pretrained(adapter := tmp_path_factory.mktemp("adapter"))
    summed = tiny.checkpoint()
    for name, module in model.base_model.model.named_modules():
        if hasattr(module, "lora_A"):
            product = module.lora_B["default"].weight @ module.lora_A["default"].weight
            summed.get_submodule(name).weight.data += LORA["lora_alpha"] / LORA["r"] * product
    return model, adapter, summed


@pytest.mark.parametrize("held_as", ["object", "injected", "adapter alone", "beside its base", "on the hub"])
def test_an_adapter_is_merged(tuned, held_as, tmp_path, hub):
    theirs, adapter, summed = tuned
    forms = {
        "object": lambda: theirs,
        "injected": lambda: theirs.base_model.model,
        "adapter alone": lambda: adapter,
        "beside its base": lambda: saved(tiny.checkpoint(), shutil.copytree(adapter, tmp_path / "both")),
        "on the hub": lambda: shutil.copytree(adapter, hub("main", "c"), dirs_exist_ok=True) and "owner/model",
    }
    model = dh.load_model(forms[held_as]())
    assert_computes(model, summed)
    ours, right = (dh.weight_kernels(each) for each in (model, tiny.wrap(summed, tiny.CLASSES[0])))
    np.testing.assert_allclose(ours.ov, right.ov, atol=1e-4)
    np.testing.assert_allclose(ours.qk, right.qk, atol=1e-3)
    assert not theirs.base_model.model.model.layers[0].self_attn.o_proj.merged


def test_an_adapter_merges_in_half_precision(tuned):
    assert_computes(dh.load_model(tuned[1], dtype="bfloat16"), tuned[2], atol=0.03)


def test_an_adapter_that_cannot_be_merged_is_refused(tuned, tmp_path):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    refused("cannot be merged", peft.get_peft_model(tiny.checkpoint(), prompt), tokenizer=tiny.tokenizer())

    folder = shutil.copytree(tuned[1], tmp_path / "adapter")
    weights = load_file(folder / "adapter_model.safetensors")
    save_file({key: weights[key] for key in sorted(weights)[1:]}, folder / "adapter_model.safetensors")
    refused("lacks weights", folder)
    (folder / "adapter_model.safetensors").unlink()
    torch.save(weights, folder / "adapter_model.bin")
    refused("allow_bin=True", folder)
    settings = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "/moved/away/base"}))
    refused("whose base model is needed too; cannot load model '/moved/away/base'", folder)


def test_an_adapter_on_tied_embeddings_is_right_or_refused():
    lora = peft.LoraConfig(**LORA | {"target_modules": ["lm_head"]})
    theirs = peft.get_peft_model(tiny.checkpoint(tie_word_embeddings=True), lora).eval()
    try:
        model = dh.load_model(theirs, tokenizer=tiny.tokenizer())
    except dh.InputError as error:
        assert "merging its adapter changes the model" in str(error)
    else:
        assert_computes(model, theirs)


def test_bin_weights_need_the_option_and_hold_only_tensors(tmp_path):
    reference = tiny.checkpoint()
    (saved(reference, tmp_path) / "model.safetensors").unlink()
    refused("has no model.safetensors", tmp_path)
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    refused("give allow_bin=True, or --allow-bin", tmp_path)
    assert_computes(dh.load_model(tmp_path, allow_bin=True), reference)
    torch.save(reference.state_dict() | {"extra": np.polynomial.Polynomial([1])}, tmp_path / "pytorch_model.bin")
    refused("Weights only load failed", tmp_path, allow_bin=True)


def test_a_sharded_revision_on_the_hub(hub):
    saved(tiny.checkpoint(), hub("main", "a"))
    early = saved(tiny.checkpoint(), hub("step8", "b"))
    (early / "model.safetensors").unlink()
    tiny.checkpoint(seed=1).save_pretrained(early, max_shard_size="40KB")
    assert len(list(early.glob("*.safetensors"))) > 1
    model = dh.load_model("owner/model", revision="step8")
    assert_computes(model, tiny.checkpoint(seed=1))
    assert model.cfg.revision == 40 * "b"


def quantised(reference, folder, weights, **settings):
    saved(reference, folder)
    save_file({key: value.contiguous() for key, value in weights.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return folder


def test_fp8_weights_are_expanded_and_undeclared_ones_refused(tmp_path):
    reference, block = tiny.checkpoint(), 16
    weights = {key: value.clone() for key, value in reference.state_dict().items()}
    for key in [key for key in weights if key.endswith("proj.weight")]:
        scales = 2.0 ** torch.randint(-6, -2, [size // block for size in weights[key].shape])
        by_entry = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
        weights[key], weights[f"{key}_scale_inv"] = (weights[key] / by_entry).to(torch.float8_e4m3fn), scales
        reference.get_parameter(key).data = weights[key].float() * by_entry
    settings = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[block, block])
    assert_computes(dh.load_model(quantised(reference, tmp_path / "fp8", weights, **settings)), reference)
    refused("does not declare", quantised(reference, tmp_path / "undeclared", weights))
    refused("quantised with gptq", quantised(reference, tmp_path / "gptq", weights, quant_method="gptq", bits=4))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="without a GPU, transformers needs torch 2.7 for this")
def test_mxfp4_weights_are_expanded(tmp_path):
    reference = configured("gpt_oss", head_dim=8, num_local_experts=4, num_experts_per_tok=2)
    weights = dict(reference.state_dict())
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key in [key for key in weights if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-5, -3, codes.shape[:-1])
        weights[f"{key}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        weights[f"{key}_scales"] = (exponents + 127).to(torch.uint8)
        values = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** exponents[..., None]
        reference.get_parameter(key).data = values.flatten(2).transpose(1, 2).contiguous()
    assert_computes(dh.load_model(quantised(reference, tmp_path, weights, quant_method="mxfp4")), reference)


def test_offloaded_weights_are_refused(model_folder):
    parts = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    device_map = dict.fromkeys(parts, "cpu") | {"model.layers.2": "disk"}
    refused("offloads 9 weights, such as model.layers.2", model_folder, device_map=device_map)


@pytest.mark.parametrize(
    ("asked", "visible", "expected"),
    [(None, 4, "cuda:2"), ("cuda", 4, "cuda:2"), (None, 1, "cuda:0"), ("cuda:1", 4, "cuda:1")],
)
def test_a_rank_takes_its_own_gpu(monkeypatch, asked, visible, expected):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch, "empty", lambda _, device: SimpleNamespace(device=torch.device(device)))
    assert placement.usable_device(asked) == torch.device(expected)
