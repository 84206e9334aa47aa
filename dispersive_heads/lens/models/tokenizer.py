"""A checkpoint's tokenizer, held to its tokenizer.json, and handed to a TransformerLens model."""

import copy
from pathlib import Path
from typing import Any

from dispersive_heads.errors import InputError
from dispersive_heads.lens.models.source import Source

RULES = "tokenizer.json"
_NUMBERS = [f"{number:0{digits}d}" for digits in (1, 2, 3) for number in range(10**digits)]
_SEPARATORS = (",", ", ", " ", "  ", "\n", "\n\n", "\t", ";", ".")


def read_tokenizer(source: Source) -> Any:
    """A tokenizer class of transformers rebuilds its rules from code, and can lose those that the file has."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source.name, revision=source.commit, trust_remote_code=False)
    rules = _rules_in(source.file(RULES))
    if _difference(tokenizer, rules) and hasattr(tokenizer, "backend_tokenizer"):
        for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(tokenizer.backend_tokenizer, step, getattr(rules, step))
    if difference := _difference(tokenizer, rules):
        raise InputError(f"its tokenizer departs from its {RULES}: {difference}")
    return tokenizer


def copy_of_tokenizer(tokenizer: Any) -> Any:
    """Of one that the user holds. It is theirs to mend, since they may have changed it on purpose."""
    from huggingface_hub import try_to_load_from_cache
    from transformers import PreTrainedTokenizerBase

    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"tokenizer must be a Hugging Face tokenizer, or its name, not a {type(tokenizer).__name__}")
    tokenizer, name = copy.deepcopy(tokenizer), tokenizer.name_or_path
    file: Any = Path(name, RULES) if name else None
    if name and not Path(name).is_dir():
        try:
            file = try_to_load_from_cache(name, RULES)
        except ValueError:  # a folder that is gone
            file = None
    rules = _rules_in(Path(file) if isinstance(file, str | Path) else None)
    if difference := _difference(tokenizer, rules):
        raise InputError(
            f"the tokenizer departs from the {RULES} of {name!r}: {difference}; give tokenizer={name!r} to follow that "
            "file, or save your tokenizer to a folder and give that"
        )
    return tokenizer


def _rules_in(file: Path | None) -> Any | None:
    from tokenizers import Tokenizer

    if file is None or not file.is_file():
        return None
    rules = Tokenizer.from_file(str(file))
    rules.no_padding()
    rules.no_truncation()
    return rules


def _difference(tokenizer: Any, rules: Any | None) -> str | None:
    """On every number of up to three digits, after each of the usual separators."""
    if rules is None:
        return None
    for separator in _SEPARATORS:
        text = separator.join(_NUMBERS)
        ours = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        theirs = rules.encode(text, add_special_tokens=False).ids
        if ours != theirs:
            at = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), 0)
            wanted = [rules.id_to_token(token) for token in theirs[at : at + 3]]
            return f"it gives {tokenizer.convert_ids_to_tokens(ours[at : at + 3])} where the file gives {wanted}"
    return None


def give_tokenizer(model: Any, tokenizer: Any) -> None:
    """What TransformerLens's own calls need, without its second download of the tokenizer."""
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    model.tokenizer = tokenizer
    model.cfg.tokenizer_prepends_bos = tokenizer.encode("0")[0] == tokenizer.bos_token_id
    model.cfg.default_prepend_bos = tokenizer.bos_token is not None
