"""Who owns a file, and which results may share a report."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import xarray as xr

import dispersive_heads as dh
from dispersive_heads.io.folder import claim
from dispersive_heads.provenance import IDENTITY
from dispersive_heads.report.write import write_report

SAMPLES = dh.targets.gaussian(5, 1, digits=1).sample(5, prompts=2)
CLEAN = dh.estimators.histogram(SAMPLES).assign_attrs(dict.fromkeys(IDENTITY, "first"), value_range=np.array([1.5, 2]))


def claimed(path, inputs=CLEAN):
    return claim(path, {"command": "run"}, inputs, 1.0, ["fit.nc"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def first():
    run = dh.extract(tiny.pair()[1], SAMPLES)
    return {"trajectory": run, "fit": dh.fit_kernel(run)}


@pytest.fixture
def loose(first, tmp_path):
    for name, result in first.items():
        dh.save(result, tmp_path / f"{name}.nc")
    return tmp_path


@pytest.fixture
def released(tmp_path):
    """Folders that version 0.1 wrote, without their pages of 5 MB.

    `run` and `sweep` are of a random model. `circuit` holds every stage of a study of the planted one.
    """
    with tarfile.open(Path(__file__).with_name("fixtures") / "folders-0.1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("change", [*({name: "second"} for name in (*IDENTITY, "target")), {"value_range": [150, 200]}])
def test_a_folder_goes_by_identity_however_near_the_outputs_are(tmp_path, change):
    for _ in range(2):
        with claimed(tmp_path):
            pass
    with pytest.raises(dh.InputError, match=f"{next(iter(change))} is"), claimed(tmp_path, CLEAN.assign_attrs(change)):
        pass


def test_a_damaged_stage_is_computed_again_and_a_users_file_is_not(tmp_path):
    with claimed(tmp_path) as folder:
        folder.put("fit", CLEAN)
        (tmp_path / "fit.nc").write_bytes((tmp_path / "fit.nc").read_bytes()[:-4096] + bytes(4096))
        assert not folder.has("fit")
        assert folder.reuse("fit", lambda: SAMPLES).equals(SAMPLES)

        dh.save(CLEAN.sel(n=[2]), tmp_path / "fit.nc")
        (tmp_path / "heads.nc").write_text("mine")
        before = contents(tmp_path)
        for name, cause in [("fit", "has been changed"), ("heads", "was not written by this job")]:
            with pytest.raises(dh.InputError, match=f"{name}.nc {cause}"):
                folder.reuse(name, lambda: SAMPLES)
            with pytest.raises(dh.InputError, match=f"{name}.nc {cause}"):
                folder.put(name, SAMPLES)
        assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["report.html", "fit.csv"])
def test_a_report_replaces_only_what_it_wrote(loose, name):
    for _ in range(2):  # before there is a report, and after
        (loose / name).write_text("mine")
        before = contents(loose)
        with pytest.raises(dh.InputError, match=f"{name} .* is left alone"):
            write_report(loose)
        assert contents(loose) == before
        (loose / name).unlink()
        assert write_report(loose) == write_report(loose)


def test_a_fit_is_only_reported_with_the_densities_that_it_fitted(loose):
    model = tiny.pair()[1]
    others = {
        "weights_checksum": dh.extract(tiny.wrap(tiny.checkpoint(seed=1), tiny.CLASSES[0]), SAMPLES),
        "other samples": dh.extract(model, SAMPLES.isel(prompt=[1, 0])),
        "other lengths": dh.extract(model, SAMPLES, lengths=[2, 4]),
        "other densities": dh.extract(model, SAMPLES, ablate=dh.Ablation([(0, 0)], "zero")),
    }
    for cause, run in others.items():
        dh.save(run, loose / "trajectory.nc")
        with pytest.raises(dh.InputError, match=f"fit.nc does not belong with trajectory.nc .*({cause})"):
            write_report(loose)
    assert not (loose / "report.html").exists()


def test_a_sweeps_report_holds_that_sweep_alone(loose):
    effects = dh.sweep(tiny.pair()[1], SAMPLES, heads=[(0, 0)], folder=loose)
    dh.save(effects, loose / "sweep.nc")
    with pytest.warns(UserWarning, match="leaves out trajectory.nc, fit.nc"):
        write_report(loose)
    assert [path.name for path in loose.glob("*.csv")] == ["sweep.csv"]

    dh.save(dh.sweep(tiny.pair()[1], SAMPLES, heads=[(0, 0)], method="zero"), loose / "sweep.nc")
    with pytest.raises(dh.InputError, match="sweep.nc does not belong with the folder's job"):
        write_report(loose)


@pytest.mark.parametrize("made", ["run", "sweep", "circuit"])
def test_a_released_folder_opens_whole_and_owns_its_report(released, made):
    folder = released / made
    for path in folder.rglob("*.nc"):
        assert dh.load(path).equals(xr.load_dataset(path))
    table = pd.read_csv(folder / "sweep.csv").dropna(axis=1)
    for name in ("report.html", "sweep.csv"):
        (folder / name).write_text("the old one")
    assert write_report(folder) == write_report(folder)
    assert (folder / "report.html").read_text("utf-8").startswith("<!doctype html>")
    rebuilt = pd.read_csv(folder / "sweep.csv").merge(table, on=["layer", "head"])
    assert len(rebuilt) == len(table) and rebuilt["cross_entropy_x"].equals(rebuilt["cross_entropy_y"])

    with pytest.raises(dh.InputError, match="did not record the model's weights"), claimed(folder):
        pass
