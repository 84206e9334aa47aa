"""PEFT adapters, merged into the weights. Unmerged, they act in a forward but are in no head's weight matrices."""

import json
import os
import warnings
from typing import Any

import torch

from dispersive_heads.errors import InputError, first_line
from dispersive_heads.lens.models.reference import logit_error, short_logits
from dispersive_heads.lens.models.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Source

# The most that merging may move the logits, as a share of their spread. The sum is rounded to the weights' dtype.
TOLERANCE = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


def base_of(source: Source) -> Source:
    """The checkpoint that holds the full weights: `source` itself, unless it holds an adapter alone."""
    if (file := source.file(ADAPTER_CONFIG)) is None or source.file(CONFIG):
        return source
    settings = json.loads(file.read_text("utf-8"))
    if not (name := settings.get("base_model_name_or_path")):
        raise source.refusal(f"it holds an adapter alone, and its {ADAPTER_CONFIG} names no base model")
    try:
        return Source.at(name, None if os.path.isdir(name) else settings.get("revision"))
    except InputError as error:
        raise source.refusal(f"it holds an adapter alone, whose base model is needed too; {error}") from None


def with_saved_adapter(checkpoint: Any, source: Source, allow_bin: bool) -> Any:
    from peft import PeftModel

    source.fetch_weights(ADAPTER_WEIGHTS, allow_bin)
    with warnings.catch_warnings():
        # peft would carry on, with an adapter that does nothing.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        try:
            return PeftModel.from_pretrained(checkpoint, str(source.folder), torch_device="cpu").eval()
        except UserWarning:
            raise source.refusal("its adapter's file lacks weights that the adapter's config asks for") from None


def has_adapter(model: Any) -> bool:
    return hasattr(model, "peft_config") or any(hasattr(module, "base_layer") for module in model.modules())


def merged(model: Any, tokenizer: Any) -> Any:
    """The plain Hugging Face model that computes what `model` does. `model` is used up."""
    from peft import PeftModel

    before = short_logits(model, tokenizer)
    try:
        with warnings.catch_warnings(action="ignore"):  # the comparison below settles what they warn of
            plain = model.merge_and_unload() if isinstance(model, PeftModel) else _merge_injected(model)
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise InputError(f"its adapter is of a kind that cannot be merged ({first_line(error)})") from None
    if not (error_size := logit_error(short_logits(plain, tokenizer), before)) <= TOLERANCE[plain.dtype]:
        raise InputError(f"merging its adapter changes the model: the logits move by {error_size:.2g} of their spread")
    return plain


def _merge_injected(model: Any) -> Any:
    """transformers' own `load_adapter` puts the adapter's layers into the model, with no wrapper around it."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, module in list(model.named_modules()):
        if isinstance(module, BaseTunerLayer):
            if not module.disable_adapters and not module.merged:
                module.merge()
            model.set_submodule(name, module.get_base_layer())
    vars(model).pop("peft_config", None)
    model._hf_peft_config_loaded = False
    return model
