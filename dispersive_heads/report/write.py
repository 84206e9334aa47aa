"""Write a folder's report and tables, from results that belong together and over no file but our own."""

import json
import os
import warnings
from pathlib import Path

import xarray as xr

from dispersive_heads.density import rival_verdicts
from dispersive_heads.density.schedule import schedule
from dispersive_heads.errors import InputError, require_result
from dispersive_heads.heads.ablate.leaders import with_verdicts
from dispersive_heads.io import identity
from dispersive_heads.io.folder import MANIFEST, Folder, Job, job_of, refuse_taken, resumable_job
from dispersive_heads.io.ledger import LEDGER, Ledger
from dispersive_heads.io.storage import load
from dispersive_heads.report.answer import findings
from dispersive_heads.report.page import RESULTS, render
from dispersive_heads.report.parts import Results
from dispersive_heads.report.tables import csv_bytes, csv_tables

PAGE = "report.html"
# The tables that version 0.1 wrote. It kept no ledger, so its folders own these by name.
_UNLISTED_TABLES = ("fit", "sweep", "heads", "controls", "carry-over", "correlation")


def write_report(path: str | os.PathLike) -> list[str]:
    """Write a page and CSV tables from saved results, and return the findings. Needs no model.

    Args:
        path: A folder of results, or one file from `extract` or `fit`. `page_of(path)` is the page.

    Raises:
        InputError: Before anything is written, if a result is damaged or of another job than the rest, or if a file
            that no command wrote is in the way.
    """
    source, page = Path(path).expanduser(), page_of(path)
    ledger = Ledger(page.parent)
    if source.is_file():
        check_outside_jobs(source)
        job, results = None, _read_file(source)
    else:
        job = job_of(source)
        results = _read_folder(source, job, ledger)
    if all(name in ("trajectory", "fit") and each["n"].max() == 0 for name, each in results.items()):
        raise InputError(f"{path} only holds length 0, so there is nothing to report or for `dispersive-heads fit`")
    results = _completed(results)

    files = {page.name: render(results, job, os.fspath(path)).encode()}
    if source.is_dir():
        files |= {f"{name}.csv": csv_bytes(table) for name, table in csv_tables(results).items()}
    owned = [PAGE, *(f"{name}.csv" for name in _UNLISTED_TABLES)] if job and not job.is_identified else []
    for name in files:
        if ledger.lists(name) or name not in owned:
            ledger.refuse_foreign(name)
    for name, content in files.items():
        ledger.write(name, content)
    return [str(finding) for finding in findings(results)]


def page_of(path: str | os.PathLike) -> Path:
    """Where `write_report` puts the page: in a folder, or beside a file and named after it."""
    source = Path(path).expanduser()
    return source.with_name(f"{source.stem}-{PAGE}") if source.is_file() else source / PAGE


def _read_file(file: Path) -> Results:
    result = require_result(load(file), "a folder of results, or a file from `extract` or `fit`", "pdf", "n", "samples")
    if "layer" in result.dims:
        raise InputError(f"{file} is not from `extract` or `fit`; give the folder that holds it")
    return {"fit" if "width" in result else "trajectory": result}


def _read_folder(folder: Path, job: Job | None, ledger: Ledger) -> Results:
    names = _results_of(job.settings["command"] if job else None)
    results = {name: load(folder / f"{name}.nc") for name in names if (folder / f"{name}.nc").is_file()}
    if not results:
        raise InputError(f"{folder} holds no results; `dispersive-heads run --out DIR` makes them")
    _check_together(results, job, ledger)
    if others := [f"{name}.nc" for name in RESULTS if name not in names and (folder / f"{name}.nc").exists()]:
        warnings.warn(f"the report leaves out {', '.join(others)}, which this job did not make", stacklevel=3)
    return results


def _completed(results: Results) -> Results:
    """With what follows from the results without a model, and what earlier versions did not store."""
    results, fit = dict(results), results.get("fit")
    if fit is not None and "trajectory" not in results and "observed_pdf" in fit:
        results["trajectory"] = fit[[name for name in ("samples", "truth") if name in fit]].assign(
            pdf=fit["observed_pdf"]
        )
    if fit is not None and "schedule" not in results and fit["n"].max() > 0:
        results["schedule"] = schedule(fit)
    if "sweep" in results and "confirmed" not in results["sweep"]:
        results["sweep"] = with_verdicts(results["sweep"])
    if "accounts" in results and "beats_kernel" not in results["accounts"]:
        results["accounts"] = rival_verdicts.with_verdicts(results["accounts"])
    return results


def check_room(folder: Path, command: str) -> None:
    """Refuse, before the work, a folder in which `run` or `sweep` would find a file in its way at the end."""
    if (job := resumable_job(folder)) is None:
        refuse_taken(folder, _files_of(command))
    elif job.settings["command"] == command:
        for name in _files_of(command):
            if name.endswith(".nc"):
                Folder(folder).has(name.removesuffix(".nc"))
            else:
                Ledger(folder).refuse_foreign(name)


def check_outside_jobs(file: Path) -> None:
    """Refuse a file name that is a job's, whether or not the job has written it yet."""
    file = file.resolve()
    folder = file.parent.parent if file.parent.name == "parts" else file.parent
    if (job := job_of(folder)) is not None:
        command = job.settings["command"]
        if folder != file.parent or file.name in (MANIFEST, LEDGER, *_files_of(command)):
            raise InputError(f"{file} belongs to the `{command}` job in {folder}; choose another --out")


def _results_of(command: str | None) -> tuple[str, ...]:
    return ("sweep",) if command == "sweep" else tuple(RESULTS)


def _files_of(command: str) -> list[str]:
    return [PAGE, *(f"{name}.{ending}" for name in _results_of(command) for ending in ("nc", "csv"))]


def _check_together(results: Results, job: Job | None, ledger: Ledger) -> None:
    def refuse(name: str, other: str, difference: str | None) -> None:
        if difference:
            raise InputError(
                f"{ledger.folder / name}.nc does not belong with {other} ({difference}); make it again, or move it"
            )

    if job is not None and job.is_identified:
        # What the job wrote itself needs no check. A user may also have saved a result there, as after `dh.sweep`.
        for name in (name for name in results if ledger.is_foreign(f"{name}.nc")):
            refuse(name, "the folder's job", _differing_from_job(name, results[name], job, ledger))
    elif from_models := [name for name, result in results.items() if "model" in result.attrs]:
        first, *rest = from_models
        for name in rest:
            refuse(name, f"{first}.nc", identity.differing_model(results[first], results[name]))
    if "trajectory" in results and "fit" in results:
        refuse("fit", "trajectory.nc", identity.differing_fit(results["trajectory"], results["fit"]))
    if "trajectory" in results and "accounts" in results:
        refuse("accounts", "trajectory.nc", identity.differing_inputs(results["trajectory"], results["accounts"]))


def _differing_from_job(name: str, result: xr.Dataset, job: Job, ledger: Ledger) -> str | None:
    if job.settings["command"] != "sweep":
        replaced = ledger.lists(f"{name}.nc")
        return "it has replaced the job's own" if replaced else identity.differing_model(job.record, result)
    settings = json.loads(result.attrs.get("settings", "{}"))
    return (
        identity.differing_model(job.record, result)
        or identity.differing_inputs(job.record, result)
        or identity.differing_entry(job.settings, settings, [name for name in settings if name in job.settings])
    )
