import subprocess
import sys

import pandas as pd
import pytest

import dispersive_heads as dh
from dispersive_heads.cli import main


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err.rpartition("it/s]")[2].lstrip()

    return call


def test_import_and_help_load_no_heavy_library():
    program = (
        "import atexit, sys, dispersive_heads.cli as cli;"
        "atexit.register(lambda: print({'torch', 'transformer_lens', 'xarray'} & set(sys.modules)));"
        "cli.main(['run', '--help'])"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "--quick" in printed and printed.endswith("set()\n")


def test_every_public_name_loads():
    assert all(getattr(dh, name) for name in dh.__all__)


def test_run_says_first_that_a_random_model_cannot_do_the_task_and_keeps_its_folder(call, model_folder, tmp_path):
    code, printed = call("run", "--quick", "--model", model_folder, "--out", "out")
    assert code == 0
    assert printed.startswith("This model does not estimate a density")
    page, stamp = (tmp_path / "out/report.html").read_text(), (tmp_path / "out/heads.nc").stat().st_mtime_ns
    assert "does not estimate a density" in page

    assert call("run", "--quick", "--model", model_folder, "--out", "out")[0] == 0
    code, printed = call("run", "--quick", "--model", model_folder, "--out", "out", "--seed", 1)
    assert code == 2 and "seed is 0 there and 1 here" in printed
    assert (tmp_path / "out/heads.nc").stat().st_mtime_ns == stamp
    (tmp_path / "out/report.html").unlink()
    assert call("report", "out")[0] == 0
    assert len((tmp_path / "out/report.html").read_text()) == len(page)


def test_sweep_on_a_users_column(call, model_folder, tmp_path):
    (tmp_path / "mine.csv").write_text("Heights\nid;Metres\n" + "".join(f"{i};{1.5 + i % 7 / 20}\n" for i in range(20)))
    own = ["--samples", "mine.csv", "--column", "metres", "--range", "auto", "--prompts", 2]
    assert (
        call("sweep", "--model", model_folder, *own, "--heads", "0.1,2.*", "--lengths", "4,8", "--out", "out")[0] == 0
    )
    table, effects = pd.read_csv(tmp_path / "out/sweep.csv"), dh.load(tmp_path / "out/sweep.nc")
    assert sorted(zip(table["layer"], table["head"], strict=True)) == [(0, 1), (2, 0), (2, 1), (2, 2), (2, 3)]
    assert table["next_sample_loss"].is_monotonic_decreasing
    assert effects.value_range.tolist() == [1.5, 1.8]
    assert (tmp_path / "out/report.html").exists()


def test_extract_then_fit_and_neither_overwrites(call, model_folder, tmp_path):
    extract = ["extract", "--model", model_folder, "--lengths", "2,5,9", "--digits", 1]
    assert call(*extract)[0] == call("fit")[0] == 0
    assert dh.load(tmp_path / "results/fit.nc").pdf.shape == (8, 3, 10)
    assert "exists" in call(*extract)[1] and "exists" in call("fit")[1]
    assert call("fit", "--overwrite")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--model", "./absent/model/folder"], "cannot load model"),
        (["sweep", "--heads", "9.0"], "head (9, 0) does not exist"),
        (["sweep", "--heads", "nine"], "--heads must be like"),
        (["sweep", "--lengths", "4,x"], "--lengths must be"),
        (["sweep", "--lengths", "400"], "at most 170 do"),
        (["sweep", "--method", "median"], "not 'median'"),
        (["sweep", "--samples", "absent.csv"], "no such file"),
        (["extract", "--range", "0", "1"], "need --samples"),
        (["report", "."], "holds no results"),
        (["fit", "absent.nc"], "no such file"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(call, model_folder, tmp_path, arguments, message):
    code, printed = call(*arguments, *["--model", model_folder] * (arguments[0] == "sweep"))
    assert code == 2
    assert printed.startswith("error: ") and message in printed and printed.count("\n") == 1
    assert not list(tmp_path.iterdir())
