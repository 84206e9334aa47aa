"""Where a command writes."""

import hashlib
import re
from pathlib import Path

from dispersive_heads.cli.options import DEFAULT_MODEL
from dispersive_heads.errors import InputError
from dispersive_heads.format import Format


def default_folder(command: str, model: str, format: Format, *variants: str, revision: str | None = None) -> Path:
    """Under `results/`, and never the same for two models, revisions or prompt formats."""
    formats = [] if format == Format() else [f"format-{_tag(repr(format))}"]
    return Path("results", "-".join([command, _model_name(model) + _revision_name(revision), *variants, *formats]))


def _model_name(model: str) -> str:
    if (local := Path(model).expanduser()).exists():
        # Checkpoints are often all called "final", so the whole path counts.
        return f"{_safe(local.resolve().name)}-{_tag(str(local.resolve()))}"
    # The hub allows no double hyphen in a name, so two names cannot meet.
    return Path(model).name if model == DEFAULT_MODEL else _safe(model.replace("/", "--"))


def _revision_name(revision: str | None) -> str:
    """After an @, which no model's name has. Where a character such as / had to go, a tag keeps two names apart."""
    if revision is None:
        return ""
    return f"@{revision}" if _safe(revision) == revision else f"@{_safe(revision)}-{_tag(revision)}"


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)


def _tag(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]


def check_output_file(out: Path, overwrite: bool, source: Path | None) -> None:
    """Refuse, before the work, a file that may not be written. `source` is the command's input."""
    from dispersive_heads.report.write import check_outside_jobs

    if out.is_dir():
        raise InputError(f"{out} is a folder; --out needs a file name, such as {out / 'result.nc'}")
    check_outside_jobs(out)
    if out.exists() and source is not None and source.exists() and out.samefile(source):
        raise InputError(f"{out} is the input itself; choose another --out")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists; choose another --out, or give --overwrite")
