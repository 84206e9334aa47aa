"""Run the study on each model, or resume it, and print the controls' tables in docs/findings.md."""

import subprocess
import sys

import numpy as np
from common import columns_table, head_names, interval, parser, short, study_folder

import dispersive_heads as dh

arguments = parser(__doc__, several=True)
arguments.add_argument("--seeds", type=int, nargs="+", default=[0])
args = arguments.parse_args()


def about_carry_over(carried):
    rows = {task: carried.sel(task=task) for task in carried.task.values}
    return {
        f"{task}: gain; kept; lost": "; ".join(
            [interval(one, "gain"), interval(one, "kept", ".0%"), interval(one, "lost", ".0%")]
        )
        for task, one in rows.items()
    }


def about_order(traced, found):
    row = {f"order: {name}": interval(traced, name) for name in ("distance", "carried", "random_carried")}
    return row | {"order: dispersive carriers": int((traced.carrier & (found.kind == "dispersive")).sum())}


def about_controls(controls):
    row = {"dose verdict": controls.dose_verdict.item(), "at dose": float(controls.verdict_dose)}
    for group in ("dispersive", "equal damage") if np.isfinite(controls.verdict_dose) else ():
        one = controls.sel(group=group, dose=controls.verdict_dose)
        row[f"{group}: heads"] = f"{float(one.dosed_heads):.0f}"
        for name, style in (
            ("dose_loss_change", "+.2f"),
            ("dose_width_change", "+.1f"),
            ("width_beyond_temperature", "+.1f"),
        ):
            row[f"{group}: {name}"] = interval(one, name, style)
    return row


columns = {}
for model in args.model:
    for seed in args.seeds:
        folder = study_folder(args, model, seed)
        options = ["--model", model, "--seed", str(seed), "--out", str(folder)]
        subprocess.run([sys.executable, "-m", "dispersive_heads", "run", *options], check=True)
        if dh.load(folder / "heads.nc").does_task:
            columns[f"{short(model)}, seed {seed}"] = (
                about_carry_over(dh.load(folder / "carry-over.nc"))
                | about_order(dh.load(folder / "order.nc"), dh.load(folder / "heads.nc"))
                | about_controls(dh.load(folder / "controls.nc"))
                | {"heads that stand out from placebos": head_names(dh.load(folder / "correlation.nc").stands_out)}
                | {"heads with a clear dose slope": int(dh.load(folder / "slopes.nc").significant.sum())}
            )
columns_table(columns)
