"""The programs' and the narrowing's tables in docs/findings.md, on more prompts than `run` uses."""

import numpy as np
from common import heads_in, interval, model_named, parser, saved, show, study_folder, table

import dispersive_heads as dh

arguments = parser(__doc__)
arguments.add_argument(
    "--heads", nargs="+", help="by default the dispersive heads of the circuit that findings.py found"
)
args = arguments.parse_args()

TARGET = dh.targets.gaussian((25, 75), (2, 8))
if (heads := args.heads) is None:
    found = dh.load(study_folder(args, args.model, 0) / "heads.nc")
    heads = heads_in(found.circuit & (found.kind == "dispersive"))
new = TARGET.sample(32, prompts=48, seed=2)


def stage(name, verb, *inputs, **options):
    return saved(args, args.model, name, lambda: verb(model_named(args.model), *inputs, **options))


tag = " ".join(heads)
programs = stage(f"programs {tag}", dh.fit_programs, heads, TARGET.sample(32, prompts=64, seed=1))
restored = stage(f"restored {tag}", dh.evaluate_programs, programs, new, singly=False)
test = stage(f"dispersion {tag}", dh.dispersion_test, programs, new.isel(prompt=slice(32)))
traced = stage("narrowing", dh.trace_narrowing)

print(programs[[name for name in programs if programs[name].dims == ("program",)]].to_dataframe().round(2).to_string())
print(f"{programs.numbers} numbers each restore {interval(restored, 'restored', '.1%')}\n")
table(
    [
        {"run": run, **{name: interval(restored.sel(run=run), name) for name in ("kl", "loss")}}
        for run in restored.run.values
    ]
)
table(
    [
        {
            "edit": edit,
            "loss": interval(test.sel(edit=edit), "loss_change", "+.3f"),
            "fitted width": interval(test.sel(edit=edit), "width_factor"),
        }
        | {
            f"{quantity}, {origin}": interval(
                test.sel(edit=edit, quantity=quantity, origin=origin), "number" if edit == "none" else "factor"
            )
            for quantity in test.quantity.values
            for origin in test.origin.values
        }
        for edit in test.edit.values
    ]
)
print(test[[name for name in test if test[name].dims == ("source",)]].to_dataframe().round(3).T)
print(f"neighbours left: {float(test.neighbours_left):.0%}\n")
table([{str(shown): interval(traced.sel(shown=shown), "width", ".1f") for shown in traced.shown.values}])
table(
    [
        {"intervention": intervention, "direction": direction}
        | {
            name: interval(traced.sel(intervention=intervention, direction=direction), name, ".0%")
            for name in ("carried", "random_carried")
        }
        for intervention in traced.intervention.values
        for direction in traced.direction.values
    ]
)
for name in ("head_carrier", "mlp_carrier", "sink_carrier"):
    print(name, [".".join(map(str, site)) for site in np.argwhere(traced[name].values)])
show(args, "Edits", dh.plot.edits(test))
show(args, "Narrowing", dh.plot.narrowing(traced))
