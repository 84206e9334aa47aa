"""The options that several commands share, in groups, and the parsing of those that are typed as text."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import dispersive_heads as dh
from dispersive_heads.errors import InputError
from dispersive_heads.format import Format

if TYPE_CHECKING:
    import xarray as xr

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[str, Option(help="A Hugging Face name or local folder, of a model or a PEFT adapter.")] = (
        DEFAULT_MODEL
    )
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub, such as step1000.")] = None
    allow_bin: Annotated[
        bool, Option("--allow-bin", help="Read .bin weights, which are pickles, with PyTorch's weights-only loader.")
    ] = False
    device: Annotated[
        str | None,
        Option(help="cpu, cuda, cuda:1, ...; or auto, to spread the model over all GPUs.  [default: CUDA if present]"),
    ] = None
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32"
    memory_gb: Annotated[
        float | None, Option(help="The most working memory to plan for, in GiB.  [default: half of what is free]")
    ] = None

    def load(self) -> Any:
        place: dict[str, Any] = {"device_map": "auto"} if self.device == "auto" else {"device": self.device}
        return dh.load_model(self.model, revision=self.revision, dtype=self.dtype, allow_bin=self.allow_bin, **place)


@dataclass(frozen=True)
class FormatOptions:
    """How the prompt is written for the model."""

    separator: Annotated[str, Option(help=r"Between two numbers in the prompt. \n is a newline and \t a tab.")] = ","
    prefix: Annotated[str, Option(help=r"Text before the prompt's first number, with \n and \t as above.")] = ""
    bos: Annotated[
        str | None, Option(metavar="TOKEN", help="The prompt's first token.  [default: the tokenizer's BOS, if any]")
    ] = None
    no_bos: Annotated[bool, Option("--no-bos", help="Start the prompt with no BOS.")] = False
    chat: Annotated[
        bool, Option("--chat", help="Use the chat template: the prefix is the user's turn, the numbers the reply.")
    ] = False
    decimals: Annotated[int, Option(min=0, help="Digits after a point in the prompt: with 1, bin 49 is 4.9.")] = 0

    def as_format(self) -> Format:
        if self.no_bos and self.bos is not None:
            raise InputError("give --bos or --no-bos, not both")
        bos = False if self.no_bos else self.bos
        return Format(
            _unescaped(self.separator), _unescaped(self.prefix), bos=bos, chat=self.chat, decimals=self.decimals
        )


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)


@dataclass(frozen=True)
class FileOptions:
    """How the user's file is read. All but the first are the options of `read_samples`."""

    samples: Annotated[Path | None, Option(help="Your own numbers: a text, CSV, TSV, .xlsx or .npy file.")] = None
    column: Annotated[str | None, Option(help="The file's column: its heading, or its number from 1.")] = None
    rows: Annotated[bool, Option("--rows", help="Each row of the file is a prompt.")] = False
    value_range: Annotated[
        tuple[str, str] | None,
        Option("--range", metavar="LOW HIGH | auto", help="Bin the file's real values over this range."),
    ] = None
    delimiter: Annotated[str | None, Option(help="Between the file's cells: a character, tab or space.")] = None
    decimal_mark: Annotated[str | None, Option(help="The file's decimal mark: '.' or ','.")] = None
    header: Annotated[
        str | None, Option(metavar="ROW | none", help="The file's last row above the data, counted from 1.")
    ] = None
    sheet: Annotated[str | None, Option(help="The workbook's sheet: its name, or its number from 1.")] = None
    skip_blank: Annotated[bool, Option("--skip-blank", help="Leave out the file's empty cells.")] = False
    summary_rows: Annotated[str, Option(help="For rows such as Total or Median: refuse, skip or keep.")] = "refuse"
    drop_outside: Annotated[bool, Option("--drop-outside", help="Leave out values outside --range.")] = False
    drop_remainder: Annotated[
        bool, Option("--drop-remainder", help="Leave out the last numbers, if they do not divide into --prompts.")
    ] = False

    def read(self, prompts: int | None, digits: int) -> "xr.Dataset | None":
        if self.samples is None:
            if self != FileOptions():
                given = next(each.name for each in fields(self) if getattr(self, each.name) != each.default)
                raise InputError(f"options such as --{given.removeprefix('value_').replace('_', '-')} need --samples")
            return None
        options: dict[str, Any] = asdict(self)
        options |= {"value_range": _range(self.value_range), "header": _header(self.header)}
        return dh.read_samples(options.pop("samples"), prompts=prompts, digits=digits, **options)


def _range(ends: tuple[str, str] | None) -> Any:
    if ends is None or ends[0] == "auto":
        return ends and "auto"
    try:
        return float(ends[0]), float(ends[1])
    except ValueError:
        raise InputError(f"--range must be two numbers, or auto, not {' '.join(ends)}") from None


def _header(text: str | None) -> int | None:
    if text is None:
        return None
    if text.lower() == "none":
        return False
    if not text.isdecimal() or not int(text):
        raise InputError(f"--header must be a row's number from 1, or none, not {text!r}")
    return int(text)


def with_range_pairs(arguments: list[str]) -> list[str]:
    """An option has a fixed number of values, so `--range auto` is given its word twice."""
    paired: list[str] = []
    for argument in arguments:
        if argument == "--range=auto":
            paired += ["--range", "auto", "auto"]
        else:
            paired += ["auto", "auto"] if paired[-1:] == ["--range"] and argument.lower() == "auto" else [argument]
    return paired


def parse_lengths(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\s*\d{1,18}([,\s]+\d{1,18})*[,\s]*", text):
        raise InputError(f"--lengths must be whole numbers such as 4,16, not {text!r}")
    return [int(each) for each in re.findall(r"\d+", text)]


def parse_heads(text: str) -> list[tuple[int, int | None]]:
    """Pairs of layer and head, with None for all of a layer's heads."""
    matches = [
        re.fullmatch(r"L?(\d+)[.H:](\d+|\*)", each, re.IGNORECASE) for each in re.split(r"[,\s]+", text.strip(", "))
    ]
    if not all(matches):
        raise InputError(f"--heads must be like 3.1,5.*, not {text!r}")
    return [(int(match[1]), None if match[2] == "*" else int(match[2])) for match in matches if match]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each parameter that is a dataclass, and hand the command the filled-in dataclass."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[name] = group
            flat += inspect.signature(group).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def grouped(**options: Any) -> None:
        filled = {name: group(*(options.pop(each.name) for each in fields(group))) for name, group in groups.items()}
        command(**filled, **options)

    grouped.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])  # type: ignore[attr-defined]
    grouped.__annotations__ = {each.name: each.annotation for each in flat}
    return grouped
