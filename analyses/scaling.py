"""Time and peak memory of the public functions, on a job and on one ten times its size."""

import argparse
import functools
import tempfile
from pathlib import Path

from common import DEFAULT_MODEL, table
from timing import timed

import dispersive_heads as dh

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=DEFAULT_MODEL)
parser.add_argument("--only", default="", help="run the jobs whose name holds this")
args = parser.parse_args()

loading = timed(lambda: dh.load_model(args.model))
model = loading.value
first, second = (timed(lambda: dh.extract(model, [49, 52])) for _ in range(2))
print(f"load_model {loading.seconds:.1f} s; the first call's parity check {first.seconds - second.seconds:.2f} s\n")


@functools.cache
def drawn(count, prompts=1, digits=2):
    unit = 10**digits / 100
    return dh.targets.gaussian((25 * unit, 75 * unit), (2 * unit, 8 * unit), digits=digits).sample(
        count, prompts=prompts, seed=7
    )


@functools.cache
def smooth(count, prompts=1, digits=2):
    """A stand-in for a trajectory that no kernel fits exactly."""
    samples = drawn(count, prompts, digits)
    kde = dh.estimators.kde(samples, "scott")
    return kde.assign(pdf=0.8 * kde.pdf + 0.2 * dh.estimators.histogram(samples, 0.1).pdf)


def correlate(prompts):
    activity = dh.head_activity(model, drawn(32, prompts), progress=False)
    return dh.correlate(activity, dh.fit_kernel(smooth(32, prompts).sel(n=activity.n)))


def round_trip(run):
    with tempfile.TemporaryDirectory() as folder:
        dh.save(run, Path(folder, "run.nc"))
        return dh.load(Path(folder, "run.nc"))


def read(rows):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mine.csv").write_text("id,height\n" + "1,172.5\n" * rows)
        return dh.read_samples(Path(folder, "mine.csv"), column="height", value_range=(100, 200))


quiet, some_heads = {"progress": False}, [(layer, 0) for layer in range(0, model.cfg.n_layers, 6)]
jobs = {
    "extract, samples": (20, lambda size: dh.extract(model, drawn(size), **quiet)),
    "extract, long prompts": (200, lambda size: dh.extract(model, drawn(size), **quiet)),
    "extract, prompts of 32": (8, lambda size: dh.extract(model, drawn(32, size), lengths=[4, 8, 16, 32], **quiet)),
    "extract, three-digit samples": (4, lambda size: dh.extract(model, drawn(size, 1, 3), **quiet)),
    "sweep of a few heads, prompts": (8, lambda size: dh.sweep(model, drawn(32, size), heads=some_heads, **quiet)),
    "head_activity and correlate, prompts": (12, correlate),
    "cache of one layer, samples": (20, lambda size: dh.cache(model, drawn(size), "blocks.5.attn.hook_z")),
    "attention and its view, samples": (
        20,
        lambda size: dh.plot.attention(dh.attention(model, drawn(size), some_heads)),
    ),
    "direct_effects, prompts": (2, lambda size: dh.direct_effects(model, drawn(32, size))),
    "head_kernels, prompts": (8, lambda size: dh.head_kernels(model, prompts=size, **quiet)),
    "read_samples, rows": (100_000, read),
    "fit_kernel, samples": (200, lambda size: dh.fit_kernel(smooth(size))),
    "fit_kernel, three-digit samples": (20, lambda size: dh.fit_kernel(smooth(size, 1, 3))),
    "compare_accounts, samples": (20, lambda size: dh.compare_accounts(smooth(size))),
    "kde, samples": (200, lambda size: dh.estimators.kde(drawn(size))),
    "gaussian_mixture, samples": (200, lambda size: dh.estimators.gaussian_mixture(drawn(size))),
    "score, prompts of 200": (6, lambda size: dh.score(smooth(200, size))),
    "inpca, prompts of 200": (6, lambda size: dh.inpca(smooth(200, size))),
    "save and load, prompts of 200": (6, lambda size: round_trip(smooth(200, size))),
}
for inputs in [(20,), (200,), (2000,), (20, 1, 3), (200, 1, 3), (200, 6), (200, 60)]:
    smooth(*inputs)
rows = []
for name, (size, job) in jobs.items():
    if args.only in name:
        try:
            small, large = (timed(functools.partial(job, each)) for each in (size, 10 * size))
        except dh.InputError as refusal:
            print(f"{name}: {refusal}")
            continue
        rows.append(
            {
                "job": f"{name}: {size:,} and {10 * size:,}",
                "seconds": f"{small.seconds:.3g} and {large.seconds:.3g}",
                "ratio": f"{large.seconds / small.seconds:.1f}",
                "peak GiB": f"{small.peak_gib:.1f} and {large.peak_gib:.1f}",
            }
        )
table(rows)
