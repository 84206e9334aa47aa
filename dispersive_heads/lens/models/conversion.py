"""A `HookedTransformer` from a Hugging Face model's own config.

TransformerLens 3 knows models by name and guesses the architecture of a local folder from its path.
"""

import warnings
from typing import Any

import torch
from torch import nn
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.pretrained import weight_conversions

from dispersive_heads.lens.models.reference import Reference
from dispersive_heads.lens.models.tokenizer import give_tokenizer
from dispersive_heads.lens.models.widening import HALVES, widened

_CONVERTERS = {
    "gemma": "convert_gemma_weights",
    "gemma2": "convert_gemma_weights",
    "gpt2": "convert_gpt2_weights",
    "gpt_neox": "convert_neox_weights",
    "llama": "convert_llama_weights",
    "mistral": "convert_mistral_weights",
    "qwen2": "convert_qwen2_weights",
    "qwen3": "convert_qwen3_weights",
}
# The same function, in one fused kernel.
_ACTIVATIONS = {"gelu_new": "gelu_pytorch_tanh", "swish": "silu"}


def as_hooked_transformer(
    checkpoint: Any, tokenizer: Any, name: str, device: torch.device, reference: Reference | None = None
) -> Any | None:
    """None for an architecture that it lacks, or where it departs from `reference`. Weights are shared, not copied."""
    config = checkpoint.config
    if config.model_type not in _CONVERTERS or _rope_type(config) not in ("default", "llama3"):
        return None
    cfg = HookedTransformerConfig(
        **_settings(config),
        model_name=name,
        original_architecture=type(checkpoint).__name__,
        dtype=checkpoint.dtype,
        device=str(device),
        init_weights=False,
    )
    # What is derived, such as rotary tables and Gemma's gains, is rounded last, since that would blur the comparison.
    with torch.no_grad(), widened(cfg.dtype), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        model = HookedTransformer(cfg, move_to_device=False)
        weights = getattr(weight_conversions, _CONVERTERS[config.model_type])(checkpoint, cfg)
    weights = {key: value.detach() for key, value in weights.items()}
    if cfg.dtype not in HALVES:
        weights = {key: value.to(cfg.dtype) for key, value in weights.items()}
    if weights["unembed.W_U"].data_ptr() == weights["embed.W_E"].data_ptr():
        weights["unembed.W_U"] = weights["unembed.W_U"].clone()
    # Assigning keeps Hugging Face's memory layout, which spares a transposed copy of each weight in every forward.
    model.load_state_dict(weights, strict=False, assign=True)
    del weights
    give_tokenizer(model, tokenizer)
    # As a string: of a torch.device, TransformerLens keeps the type and drops the index.
    model.to(str(device), print_details=False)
    if reference is not None and reference.difference(model.eval()):
        return None
    return nn.Module.to(model, cfg.dtype)


def _rope_type(config: Any) -> str:
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")


def _sliding_windows(config: Any) -> list[int | None]:
    """Each layer's attention window."""
    # These keys can be left over in a config whose architecture does not read them.
    window = None if config.model_type in ("gemma", "llama") else getattr(config, "sliding_window", None)
    kinds = None if config.model_type == "mistral" else getattr(config, "layer_types", None)
    kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _settings(config: Any) -> dict[str, Any]:
    kind, heads = config.model_type, config.num_attention_heads
    d_head = getattr(config, "head_dim", None) or config.hidden_size // heads
    activation = next(
        getattr(config, key)
        for key in ("activation_function", "hidden_activation", "hidden_act")
        if getattr(config, key, None)
    )
    settings = {
        "n_layers": config.num_hidden_layers,
        "n_heads": heads,
        "d_model": config.hidden_size,
        "d_head": d_head,
        "d_vocab": config.vocab_size,
        "n_ctx": config.max_position_embeddings,
        "act_fn": _ACTIVATIONS.get(activation, activation),
    }
    if kind == "gpt2":
        return settings | {
            "d_mlp": config.n_inner or 4 * config.hidden_size,
            "eps": config.layer_norm_epsilon,
            "use_attn_scale": config.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
        }

    rope = config.rope_parameters
    settings |= {
        "d_mlp": config.intermediate_size,
        "positional_embedding_type": "rotary",
        "rotary_base": rope["rope_theta"],
        "rotary_dim": int(d_head * rope.get("partial_rotary_factor", 1)),
    }
    if _rope_type(config) == "llama3":
        settings |= {
            "use_NTK_by_parts_rope": True,
            "NTK_by_parts_factor": rope["factor"],
            "NTK_by_parts_low_freq_factor": rope["low_freq_factor"],
            "NTK_by_parts_high_freq_factor": rope["high_freq_factor"],
            "NTK_original_ctx_len": rope["original_max_position_embeddings"],
        }
    if kind == "gpt_neox":
        return settings | {"eps": config.layer_norm_eps, "parallel_attn_mlp": config.use_parallel_residual}

    ungrouped = kind == "llama" and config.num_key_value_heads == heads
    settings |= {
        "eps": config.rms_norm_eps,
        "n_key_value_heads": None if ungrouped else config.num_key_value_heads,
        "normalization_type": "RMS",
        "final_rms": True,
        "gated_mlp": True,
        "use_qk_norm": kind == "qwen3",
    }
    if any(windows := _sliding_windows(config)):
        kinds = ["local" if window else "global" for window in windows]
        settings |= {"use_local_attn": True, "window_size": config.sliding_window, "attn_types": kinds}
    if kind == "gemma2":
        settings |= {
            "use_normalization_before_and_after": True,
            "attn_scale": config.query_pre_attn_scalar**0.5,
            "attn_scores_soft_cap": config.attn_logit_softcapping or -1.0,
            "output_logits_soft_cap": config.final_logit_softcapping or -1.0,
        }
    return settings
