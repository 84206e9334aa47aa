"""Tiny random models and tokenizers, and the plain Hugging Face computation that the fast path is held to."""

import copy
import functools
from importlib.metadata import version

import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from dispersive_heads.lens.models.loading import as_bridge

CLASSES = ["hooked", "bridge"] if version("transformer-lens").startswith("3.") else ["bridge"]
LAYERS, HEADS = 3, 4

_SIZE = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=LAYERS, num_attention_heads=HEADS)
_GROUPED = dict(_SIZE, num_key_value_heads=2, max_position_embeddings=512)
ARCHITECTURES = {
    "llama": _GROUPED,
    "mistral": dict(_GROUPED, sliding_window=7),
    "gemma": dict(_GROUPED, head_dim=16),
    "gemma2": dict(
        _GROUPED,
        head_dim=16,
        sliding_window=5,
        query_pre_attn_scalar=12,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
    ),
    "qwen2": dict(_GROUPED, use_sliding_window=True, sliding_window=8, max_window_layers=1),
    "qwen3": dict(_GROUPED, head_dim=16),
    "gpt2": dict(n_embd=32, n_layer=LAYERS, n_head=HEADS, n_positions=512),
    "gpt_neox": dict(_SIZE, max_position_embeddings=512),
}
_DENSE = dict(_SIZE, max_position_embeddings=512)
_BARE = dict(hidden_size=32, num_hidden_layers=LAYERS, num_attention_heads=HEADS, max_position_embeddings=512)
_LIKE_GPT2 = ARCHITECTURES["gpt2"]
_WINDOWS = dict(_GROUPED, sliding_window=14, layer_types=["sliding_attention", "full_attention", "sliding_attention"])
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=24)
_YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=128)
# By Hugging Face's model type. What follows a slash names a variant.
OTHERS = {
    "apertus": _GROUPED,
    "bloom": dict(hidden_size=32, n_layer=LAYERS, n_head=HEADS),
    "cohere": dict(_GROUPED, logit_scale=0.25),
    "cohere2": dict(_WINDOWS, logit_scale=0.25),
    "exaone4": _WINDOWS,
    "falcon": _BARE,
    "falcon/40b": dict(_BARE, new_decoder_architecture=True, num_kv_heads=2),
    "falcon/alibi": dict(_BARE, alibi=True, multi_query=False, parallel_attn=False, bias=True),
    "gemma3_text": dict(_WINDOWS, head_dim=16, query_pre_attn_scalar=12),
    "glm4": dict(_GROUPED, head_dim=8),
    "gpt_bigcode": _LIKE_GPT2,
    "gpt_neo": dict(_BARE, window_size=14, num_layers=LAYERS, attention_types=[[["global", "local", "global"], 1]]),
    "gpt_oss": dict(_WINDOWS, head_dim=8, num_local_experts=4, num_experts_per_tok=2, rope_parameters=_YARN),
    "gptj": dict(_LIKE_GPT2, rotary_dim=4),
    "granite": dict(
        _GROUPED, logits_scaling=2.0, embedding_multiplier=3.0, residual_multiplier=0.5, attention_multiplier=0.125
    ),
    "lfm2": dict(_GROUPED, layer_types=["conv", "full_attention", "conv"]),
    "mixtral": dict(_GROUPED, sliding_window=14, num_local_experts=4),
    "olmo": dict(_GROUPED, clip_qkv=1.0),
    "olmo2": _GROUPED,
    "olmo3": _WINDOWS,
    "opt": dict(_BARE, ffn_dim=48),
    "opt/350m": dict(_BARE, ffn_dim=48, do_layer_norm_before=False, word_embed_proj_dim=16),
    "phi": _DENSE,
    "phi3": dict(_GROUPED, sliding_window=14),
    "qwen3_moe": dict(_GROUPED, **_EXPERTS, head_dim=16, num_experts=4),
    "smollm3": dict(_GROUPED, no_rope_layer_interval=2),
    "stablelm": dict(_GROUPED, use_qkv_bias=True, partial_rotary_factor=0.5),
    "starcoder2": dict(_GROUPED, sliding_window=14),
}


def tokenizer(style="digits", bos=True):
    """`digits`; `word_start`, as LLaMA-2; `whole`, as GPT-2; `threes`, as LLaMA-3; or `merged`, which has a ",4".

    A style that ends in `+text` also has the pieces of other formats, and a chat template. Then `whole` takes a space
    into the number after it, and `word_start` writes a space as its word-start token.
    """
    style, _, with_text = style.partition("+")
    pieces = ["<s>", "</s>", "<unk>", "_", ",", "x", *"0123456789"]
    pattern = {"whole": r"\d\d?|.", "threes": r"\d{1,3}|.", "merged": ",4|."}.get(style, ".")
    if style in ("whole", "threes"):
        pieces += [f"{number:02d}" for number in range(100)]
    pieces += {"threes": [f"{number:03d}" for number in range(1000)], "merged": [",4"]}.get(style, [])
    if with_text:
        pieces += [" ", "\n", ".", ";", ":", "a", "<user>", "<reply>"]
        if style == "whole":
            pieces += [f" {piece}" for piece in pieces if piece.isdigit()]
        pattern = "<s>|<user>|<reply>|" + (r" ?\d\d?" if style == "whole" else pattern) + r"|[\s\S]"
    core = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    core.decoder = decoders.Fuse()
    if style == "word_start":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    special = dict(eos_token="</s>", unk_token="<unk>") | (dict(bos_token="<s>") if bos else {})
    if with_text:
        special["chat_template"] = "{{ bos_token }}<user>{{ messages[0].content }}\n<reply>"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def checkpoint(architecture="llama", style="digits", seed=0, **changes):
    """Weights large enough, biases and norms included, that a mistake anywhere moves the output."""
    settings = copy.deepcopy((ARCHITECTURES | OTHERS)[architecture] | changes)
    architecture = architecture.partition("/")[0]
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=len(tokenizer(style)), bos_token_id=0, eos_token_id=1, pad_token_id=1, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            gain = weight.ndim == 1 and "bias" not in name and not architecture.startswith("gemma")
            weight.copy_(gain + 0.2 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def wrap(reference, kind, words=None):
    words = tokenizer() if words is None else words
    if kind == "bridge":
        return as_bridge(copy.deepcopy(reference), words, "tiny", torch.device("cpu"))
    from dispersive_heads.lens.models.conversion import as_hooked_transformer

    model = as_hooked_transformer(copy.deepcopy(reference), words, "tiny", torch.device("cpu"))
    assert model is not None
    return model


@functools.cache
def pair(architecture="llama", kind=CLASSES[0], style="digits"):
    """A Hugging Face model and its TransformerLens twin, shared between tests: do not change them."""
    reference = checkpoint(architecture, style)
    return reference, wrap(reference, kind, tokenizer(style))


def encode(words, numbers, digits=2, tail=""):
    text = "".join(f"{number:0{digits}d}," for number in numbers) + tail
    return ([] if words.bos_token is None else [words.bos_token_id]) + words.encode(text, add_special_tokens=False)


def encode_in(form, words, numbers, digits=2):
    """The tokenizer's own reading of these numbers in a `dh.Format`, worked out without the library."""
    written = [f"{number:0{digits}d}" for number in numbers]
    if form.decimals:
        written = [f"{n / 10**form.decimals:0{digits + 1}.{form.decimals}f}" for n in numbers]
    opening = form.prefix
    if form.chat:
        turn = [{"role": "user", "content": form.prefix}]
        opening = words.apply_chat_template(turn, tokenize=False, add_generation_prompt=True, bos_token="")
    tokens = words.encode(opening + form.separator.join(written), add_special_tokens=False)
    bos = {None: words.bos_token, False: None}.get(form.bos, form.bos)
    lead = [] if bos is None else [words.convert_tokens_to_ids(bos)]
    return tokens if tokens[: len(lead)] == lead else lead + tokens


@torch.no_grad()
def plain_density(forward, words, numbers, digits=2, form=None):
    """Hierarchy-PDF and format mass after `numbers`, from the text of each continuation; `forward` gives logits."""
    spelled = [encode(words, numbers, digits, f"{number:0{digits}d}") for number in range(10**digits)]
    if form is not None:
        spelled = [encode_in(form, words, [*numbers, number], digits) for number in range(10**digits)]
    start = next(at for at in range(len(spelled[0])) if len({tokens[at] for tokens in spelled}) > 1)
    following = {}
    for tokens in spelled:
        for at in range(start, len(tokens)):
            following.setdefault(tuple(tokens[:at]), set()).add(tokens[at])
    softmax = {prefix: forward(torch.tensor([prefix]))[0, -1].double().softmax(-1) for prefix in following}
    share = {prefix: float(softmax[prefix][list(valid)].sum()) for prefix, valid in following.items()}
    steps = [[(tuple(tokens[:at]), tokens[at]) for at in range(start, len(tokens))] for tokens in spelled]
    pdf = np.array([np.prod([float(softmax[before][token]) / share[before] for before, token in s]) for s in steps])
    return pdf, np.prod([share[before] for before, _ in steps[pdf.argmax()]])


def plain_trajectory(forward, words, samples, lengths, digits=2, form=None):
    cells = [[plain_density(forward, words, prompt[:n], digits, form) for n in lengths] for prompt in samples]
    return tuple(np.array([[cell[part] for cell in row] for row in cells]) for part in (0, 1))


def hf_forward(reference):
    return lambda tokens: reference(tokens).logits


def z_name(layer):
    return f"blocks.{layer}.attn.hook_z"


@torch.no_grad()
def donor_activations(model, donors, name, form=None):
    """[donor, position, ...] from ordinary forwards."""
    tokens = torch.tensor(
        [encode_in(form, model.tokenizer, [*donor, 0]) if form else encode(model.tokenizer, donor) for donor in donors]
    )
    return model.run_with_cache(tokens, names_filter=name)[1][name]


def plain_ablation(
    model, samples, lengths, heads, method, donors=None, dose=0.0, at=lambda position: True, mlps=(), form=None
):
    """The pdf [prompt, n, bin] under ordinary hooks on ordinary prompts."""
    sites = [(z_name(layer), head) for layer, head in heads] + [(f"blocks.{layer}.hook_mlp_out", ...) for layer in mlps]
    cached = {name: donor_activations(model, donors, name, form) for name, _ in sites} if method != "zero" else {}

    def hook_for(name, unit, prompt):
        def hook(value, hook):
            value = value.clone()
            for position in filter(at, range(value.shape[1])):
                other = 0.0
                if method != "zero":
                    source = cached[name].mean(0) if method == "mean" else cached[name][prompt]
                    other = source[position][unit]
                value[0, position][unit] = other + dose * (value[0, position][unit] - other)
            return value

        return name, hook

    pdfs = []
    for prompt, numbers in enumerate(samples):
        with model.hooks([hook_for(name, unit, prompt) for name, unit in sites]):
            pdfs.append(plain_trajectory(model, model.tokenizer, [numbers], lengths, form=form)[0][0])
    return np.array(pdfs)


def hf_without_head(reference, layer, head):
    """A copy whose output projection ignores one head."""
    edited = copy.deepcopy(reference)
    projections = [
        module for name, module in edited.named_modules() if name.endswith(("o_proj", "attn.c_proj", "attention.dense"))
    ]
    weight = projections[layer].weight.data
    by_input = weight if type(projections[layer]).__name__ == "Conv1D" else weight.T
    size = len(by_input) // reference.config.num_attention_heads
    by_input[head * size : (head + 1) * size] = 0
    return edited


def snapshot(model):
    """Everything that a call might leave changed."""
    return [
        (
            module.training,
            list(module._forward_hooks.values()),
            len(getattr(module, "fwd_hooks", ())),
            "forward" in vars(module),
            [(weight.requires_grad, weight.grad) for weight in module.parameters(recurse=False)],
        )
        for module in model.modules()
    ]
