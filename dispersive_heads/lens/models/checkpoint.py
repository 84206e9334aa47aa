"""A Hugging Face model with plain floating-point weights, read from its files straight to its device."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dispersive_heads.lens.models.source import ADAPTER_CONFIG, MODEL_WEIGHTS, Source

# The methods whose weights transformers expands on loading. The tests hold both to an expansion of their own.
DEQUANTISED = ("mxfp4", "fp8")


def read_checkpoint(source: Source, dtype: torch.dtype, device_map: Any, allow_bin: bool) -> Any:
    """Without any adapter that lies beside it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(source.name, revision=source.commit, trust_remote_code=False)
    is_quantised = _ask_to_dequantise(config, source)
    own_file = getattr(config, "transformers_weights", None)
    is_safetensors = source.fetch_weights((own_file,) if own_file else MODEL_WEIGHTS, allow_bin)
    source.file("generation_config.json")
    with _without_adapter(source.folder) as folder:
        checkpoint, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            device_map=device_map,
            use_safetensors=is_safetensors,
            weights_only=True,
            trust_remote_code=False,
            attn_implementation="eager",
            output_loading_info=True,
        )
    checkpoint.config.name_or_path = source.name
    if missing := sorted(report["missing_keys"]):
        raise source.refusal(f"its files lack {len(missing)} weights, such as {missing[0]}")
    if scales := _unused_scales(checkpoint, report["unexpected_keys"]):
        raise source.refusal(f"its weights are quantised in a way that its config does not declare ({scales[0]})")
    if is_quantised:
        # The expansion can come out in bfloat16, whatever was asked for.
        for weight in checkpoint.parameters():
            weight.data = weight.data.to(dtype)
    return checkpoint.eval()


def _ask_to_dequantise(config: Any, source: Source) -> bool:
    """Whether the checkpoint is quantised."""
    settings = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if not settings:
        return False
    if (method := settings.get("quant_method", "bitsandbytes")) not in DEQUANTISED:
        raise source.refusal(
            f"it is quantised with {method}, and only {' and '.join(DEQUANTISED)} can be expanded to plain weights; "
            "load the unquantised checkpoint, or save a dequantised copy"
        )
    settings["dequantize"] = True
    return True


def _unused_scales(checkpoint: Any, unused: set[str]) -> list[str]:
    """Without its scale, a quantised weight would be read as if it were the weight itself."""
    linear = {name for name, module in checkpoint.named_modules() if isinstance(module, nn.Linear)}
    return sorted(key for key in unused if key.rpartition(".")[0] in linear and "scale" in key.rpartition(".")[2])


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers attaches any adapter that it finds, unmerged, and then reports on the adapter's weights alone."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for file in folder.iterdir():
            if file.name != ADAPTER_CONFIG:
                Path(view, file.name).symlink_to(file.resolve())
        yield Path(view)
