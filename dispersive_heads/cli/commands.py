"""The five commands."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import dispersive_heads as dh
from dispersive_heads.cli.options import (
    FileOptions,
    FormatOptions,
    ModelOptions,
    parse_heads,
    parse_lengths,
    with_option_groups,
)
from dispersive_heads.cli.outputs import check_output_file, default_folder
from dispersive_heads.errors import InputError, one_of, require_result
from dispersive_heads.provenance import command_line

EXTRACTED_SAMPLES = 200

app = typer.Typer(
    help="Find the attention heads with which a language model estimates a density in context.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Seed = Annotated[int, Option(min=0, help="Draws the prompts and the donors.")]
Digits = Annotated[int, Option(min=1, max=3, help="Digits per number: 10, 100 or 1,000 bins.")]
Prompts = Annotated[
    int | None, Option(min=1, help="How many prompts to draw, or to cut --samples into.  [default: 8 drawn]")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output file if it exists.")]


@app.command()
@with_option_groups
def run(
    *,
    runner: ModelOptions,
    out: Annotated[Path | None, Option(help="The folder for the results.  [default: results/run-MODEL]")] = None,
    quick: Annotated[bool, Option("--quick", help="Fewer prompts, and a screened sweep.")] = False,
    prompts: Annotated[int | None, Option(min=1, help="How many prompts to cut --samples into.")] = None,
    seed: Seed = 0,
    digits: Digits = 2,
    writing: FormatOptions,
    file: FileOptions,
) -> None:
    """The whole study: trajectories, kernel fits, a head sweep, the search for dispersive heads, and a report."""
    if prompts is not None and file.samples is None:
        raise InputError("--prompts cuts your own numbers into prompts, so it needs --samples")
    format, own = writing.as_format(), file.read(prompts, digits)
    from dispersive_heads.report.write import check_room
    from dispersive_heads.study import run_study

    variants = ["quick"] * quick + [f"seed{seed}"] * bool(seed)
    out = (out or default_folder("run", runner.model, format, *variants, revision=runner.revision)).expanduser()
    check_room(out, "run")
    if own is not None:
        typer.echo(own.reading)
    findings = run_study(
        runner.load(),
        out,
        quick=quick,
        seed=seed,
        samples=own,
        digits=digits,
        format=format,
        tell=typer.echo,
        memory_gb=runner.memory_gb,
    )
    _conclude(findings, out)


@app.command()
@with_option_groups
def sweep(
    *,
    runner: ModelOptions,
    out: Annotated[Path | None, Option(help="The folder for the results.  [default: results/sweep-MODEL]")] = None,
    over: Annotated[str, Option(help="heads, mlps, or layers for all the heads of a layer at once.")] = "heads",
    prompts: Prompts = None,
    lengths: Annotated[str | None, Option(help="Context lengths.  [default: 4,8,16,32]")] = None,
    method: Annotated[str, Option(help="mean, zero or resample.")] = "mean",
    heads: Annotated[
        str | None, Option(help="Only these, as layer.head, or layer.* for all of a layer: 3.1,5.*")
    ] = None,
    screen: Annotated[int | None, Option(min=1, help="Ablate only this many, those with the largest gradient.")] = None,
    seed: Seed = 0,
    digits: Digits = 2,
    writing: FormatOptions,
    file: FileOptions,
) -> None:
    """Ablate every head, MLP or layer in turn. The same command resumes; under torchrun the ranks share the work."""
    one_of("--over", over, ("heads", "mlps", "layers"))
    one_of("--method", method, ("mean", "zero", "resample"))
    chosen, named = parse_lengths(lengths), None if heads is None else parse_heads(heads)
    format, samples = writing.as_format(), file.read(prompts, digits)
    from dispersive_heads.cli.prompts import about_use, check_fits, drawn, samples_that_fit
    from dispersive_heads.io.folder import Folder
    from dispersive_heads.io.ranks import launched_ranks
    from dispersive_heads.report.write import check_room, write_report
    from dispersive_heads.task import USUAL_LENGTHS, Task

    variants = [over] * (over != "heads")
    out = (out or default_folder("sweep", runner.model, format, *variants, revision=runner.revision)).expanduser()
    check_room(out, "sweep")
    ranks = launched_ranks()
    if samples is not None and ranks.index == 0:
        swept = Task.given(samples, lengths=chosen).at_usual_lengths(scored=True).lengths or ()
        # With no truth, the number after the longest context is the one that is scored.
        typer.echo(f"{samples.reading} {about_use(samples, max(swept) + 1)}")
    model = runner.load()
    if samples is None:
        longest = max(chosen or USUAL_LENGTHS)
        check_fits(longest, samples_that_fit(model, format, digits))
        samples = drawn(longest, prompts, digits, seed)
    pairs: Any = named and [
        (layer, each) for layer, head in named for each in (range(model.cfg.n_heads) if head is None else [head])
    ]
    effects = dh.sweep(
        model,
        samples,
        over=over,
        lengths=chosen,
        method=method,
        heads=pairs,
        screen=screen or False,
        format=format,
        seed=seed,
        folder=out,
        memory_gb=runner.memory_gb,
    )
    if ranks.index == 0:
        Folder(out).put("sweep", effects)
        _conclude(write_report(out), out)
    ranks.close()


@app.command()
@with_option_groups
def extract(
    *,
    runner: ModelOptions,
    out: Annotated[Path, Option(help="The file to write.")] = Path("results/trajectory.nc"),
    overwrite: Overwrite = False,
    prompts: Prompts = None,
    lengths: Annotated[
        str | None, Option(help="Context lengths, such as 4,16.  [default: 0 to 200, or all of --samples]")
    ] = None,
    seed: Seed = 0,
    digits: Digits = 2,
    writing: FormatOptions,
    file: FileOptions,
) -> None:
    """Save the model's densities, for `fit` to read on any machine."""
    chosen, format, samples = parse_lengths(lengths), writing.as_format(), file.read(prompts, digits)
    check_output_file(out := out.expanduser(), overwrite, file.samples)
    from dispersive_heads.cli.prompts import about_use, check_fits, drawn, samples_that_fit

    model = runner.load()
    room = samples_that_fit(model, format, digits)
    if samples is None:
        longest = max(chosen or [min(EXTRACTED_SAMPLES, room)])
        check_fits(longest, room)
        samples = drawn(longest, prompts, digits, seed)
    else:
        longest = max(chosen or [samples.sizes["sample"]])
        check_fits(longest, room, "; cut the numbers into more --prompts, or give shorter --lengths")
        typer.echo(f"{samples.reading} {about_use(samples, longest)}")
    run = dh.extract(model, samples, lengths=chosen, format=format, memory_gb=runner.memory_gb)
    dh.save(run.assign_attrs(command_line=command_line.get()), out)
    typer.echo(f"Wrote {out}")


@app.command()
def fit(
    trajectory: Annotated[Path, Argument(help="A file from `extract`.")] = Path("results/trajectory.nc"),
    out: Annotated[Path | None, Option(help="The file to write.  [default: fit.nc beside the trajectory]")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit the bespoke KDE to saved densities. Needs no model."""
    run = require_result(dh.load(trajectory), "a file from `extract`", "pdf", "n")
    out = (out or trajectory.with_name("fit.nc")).expanduser()
    check_output_file(out, overwrite, trajectory.expanduser())
    if run["n"].max() == 0:
        raise InputError(f"{trajectory} only holds length 0, where there are no samples to fit a kernel to")
    from dispersive_heads.report.answer import findings

    fitted = dh.fit_kernel(run).assign_attrs(fit_command_line=command_line.get())
    if "command_line" in run.attrs:
        fitted.attrs["command_line"] = run.attrs["command_line"]
    dh.save(fitted, out)
    if fitted["width"].ndim == 2:
        typer.echo("\n".join(map(str, findings({"schedule": dh.schedule(fitted)}))))
    typer.echo(f"Wrote {out}")


@app.command()
def report(
    path: Annotated[
        Path, Argument(help="A folder from `run` or `sweep`; or a file from `extract` or `fit`, or a folder of them.")
    ],
) -> None:
    """Write the report, and for a folder the CSV tables, from saved results. Needs no model."""
    from dispersive_heads.report.write import write_report

    _conclude(write_report(path), path)


def _conclude(findings: list[str], results: Path) -> None:
    from dispersive_heads.report.write import page_of

    typer.echo("\n".join([*findings, f"Report: {page_of(results)}"]))
