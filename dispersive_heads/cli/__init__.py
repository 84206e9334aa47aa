"""The command line. Heavy imports wait inside the commands, so that `--help` and a mistyped option answer at once."""

import os
import shlex
import sys
import warnings

import typer

from dispersive_heads.cli.commands import app
from dispersive_heads.cli.options import with_range_pairs
from dispersive_heads.errors import InputError
from dispersive_heads.provenance import command_line

PROGRAM = "dispersive-heads"


def main(arguments: list[str] | None = None) -> None:
    # Both are read when their library is imported. Threads that spin while they wait slow a shared machine down.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.formatwarning = lambda message, *_, **__: f"note: {message}\n"
    arguments = sys.argv[1:] if arguments is None else arguments
    # A file's name may hold bytes that are not text, which netCDF cannot store.
    before = command_line.set(shlex.join([PROGRAM, *arguments]).encode(errors="backslashreplace").decode())
    try:
        app(with_range_pairs(arguments), prog_name=PROGRAM)
    except (InputError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    finally:
        command_line.reset(before)
