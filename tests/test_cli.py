import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import dispersive_heads as dh
from dispersive_heads.cli import main
from dispersive_heads.cli.options import DEFAULT_MODEL, FormatOptions
from dispersive_heads.cli.outputs import default_folder
from dispersive_heads.io.folder import job_of


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err.rpartition("it/s]")[2].lstrip()

    return call


def checkpoint_at(folder, **changes):
    tiny.checkpoint(**changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


SMALL = ["--digits", 1, "--prompts", 2, "--lengths", "2,4"]


def test_import_and_help_load_no_heavy_library():
    program = (
        "import atexit, sys, dispersive_heads.cli as cli;"
        "atexit.register(lambda: print({'torch', 'transformer_lens', 'xarray', 'pandas', 'numpy'} & set(sys.modules)));"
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

    before = contents(tmp_path)
    for arguments in (
        ["fit", "out/trajectory.nc"],
        ["extract", "--out", "out/controls.nc"],
        ["extract", "--out", "out/sweep/parts/estimate.nc"],
    ):
        code, printed = call(*arguments, "--overwrite")
        assert code == 2 and "belongs to the" in printed
    assert contents(tmp_path) == before


def test_run_cuts_a_users_file_and_keeps_to_its_units(call, model_folder, tmp_path, monkeypatch):
    def stop(*_, **__):
        raise dh.InputError("stopped after the claim")

    monkeypatch.setattr(dh, "fit_kernel", stop)
    heights = 1.5 + np.arange(405) % 7 / 16
    run = ["run", "--quick", "--model", model_folder, "--out", "out", "--samples", "mine.csv", "--range", "auto"]
    run += ["--prompts", 10, "--drop-remainder"]
    np.savetxt(tmp_path / "mine.csv", heights)
    printed = call(*run)[1]
    assert "Read 405 numbers" in printed and "dropped the last 5" in printed and "after the claim" in printed
    assert dh.load(tmp_path / "out/trajectory.nc").samples.shape == (10, 40)

    np.savetxt(tmp_path / "mine.csv", 100 * heights)
    assert "value_range is [1.5, 1.875] there and [150.0, 187.5] here" in call(*run)[1]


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
    assert dh.read_samples("mine.csv", column="metres", value_range="auto").value_name == "Metres"
    assert (tmp_path / "out/report.html").exists()


def test_sweep_says_how_much_of_a_file_it_uses(call, model_folder, tmp_path):
    (tmp_path / "x.txt").write_text("".join(f"{i % 97}\n" for i in range(400)))
    sweep = ["sweep", "--model", model_folder, "--samples", "x.txt", "--heads", "2.0"]
    code, printed = call(*sweep)
    assert code == 0 and "Read 400 numbers from x.txt" in printed and "Using the first 33 of the 400" in printed

    code, printed = call(*sweep, "--prompts", 20, "--lengths", 20, "--out", "unscored")
    assert code == 2 and "next sample" in printed and not (tmp_path / "unscored").exists()


def test_format_options_reach_the_model(call, model_folder, tmp_path):
    options = ["--model", model_folder, *SMALL, "--separator", "_", "--prefix", "xx", "--no-bos"]
    assert call("extract", *options)[0] == call("sweep", *options, "--heads", "2.0", "--out", "out")[0] == 0
    run, effects = dh.load(tmp_path / "results/trajectory.nc"), dh.load(tmp_path / "out/sweep.nc")
    model, format = dh.load_model(model_folder), dh.Format("_", "xx", bos=False)
    np.testing.assert_allclose(run.pdf, dh.extract(model, run, lengths=[2, 4], format=format).pdf, atol=1e-6)
    np.testing.assert_allclose(effects.clean_pdf, run.pdf, atol=1e-6)
    assert json.loads(effects.task)["format"]["prefix"] == "xx"
    code, printed = call("sweep", *options, "--heads", "2.0", "--out", "out", "--separator", ",")
    assert code == 2 and "format is" in printed

    typed = FormatOptions(separator=r"\n", prefix=r"é\t\\n", bos="<s>", chat=True, decimals=1)
    assert typed.as_format() == dh.Format("\n", "é\t\\n", bos="<s>", chat=True, decimals=1)


@pytest.mark.parametrize("over", ["mlps", "layers"])
def test_sweep_over_whole_layers(call, model_folder, tmp_path, over):
    assert call("sweep", "--model", model_folder, *SMALL, "--over", over)[0] == 0
    (folder,) = tmp_path.glob(f"results/sweep-*-{over}")
    effects = dh.load(folder / "sweep.nc")
    expected = dh.sweep(dh.load_model(model_folder), effects[["samples", "truth"]], lengths=[2, 4], over=over)
    np.testing.assert_allclose(effects.pdf, expected.pdf, atol=1e-6)
    assert sorted(pd.read_csv(folder / "sweep.csv")["layer"]) == [0, 1, 2]


def test_default_folders_tell_models_and_formats_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for parent in "ab":
        (tmp_path / parent / "final").mkdir(parents=True)
    plain = dh.Format()
    models = ["a/final", "b/final", "c/final", "d/final", "other/SmolLM2-135M", DEFAULT_MODEL]
    folders = [
        default_folder("run", model, form) for model in models for form in (plain, dh.Format(" "), dh.Format("\n"))
    ]
    folders += [default_folder("run", "a/b", plain, revision=each) for each in (None, "step1", "pr/1", "pr_1", "../..")]
    assert len(set(folders)) == len(folders) and {folder.parent.name for folder in folders} == {"results"}
    assert default_folder("run", DEFAULT_MODEL, plain).as_posix() == "results/run-SmolLM2-135M"
    assert default_folder("run", str(tmp_path / "a/final"), plain) == default_folder("run", "./a/final/", plain)


def test_a_half_precision_folder_notices_one_head_of_other_weights(call, tmp_path):
    reference = tiny.checkpoint()
    sweep = ["sweep", "--model", checkpoint_at(tmp_path / "model"), *SMALL, "--dtype", "bfloat16", "--heads", "2.0"]
    assert call(*sweep)[0] == 0
    tiny.hf_without_head(reference, 2, 3).save_pretrained(tmp_path / "model")
    code, printed = call(*sweep)
    assert code == 2 and "weights_checksum is" in printed


def test_commands_that_share_a_folder_neither_mix_nor_replace(call, model_folder, tmp_path):
    second, results = checkpoint_at(tmp_path / "second", seed=1), tmp_path / "results"
    assert call("extract", "--model", model_folder, *SMALL)[0] == call("fit")[0] == 0
    for name in ("report.html", "fit.csv"):
        (results / name).write_text("mine")
    sweep, before = ["sweep", "--model", second, *SMALL, "--heads", "2.0", "--out", results], contents(results)
    for arguments in (sweep, ["report", results]):
        assert call(*arguments)[0] == 2 and contents(results) == before

    assert call("extract", "--model", second, *SMALL, "--overwrite")[0] == 0
    assert "fit.nc does not belong with trajectory.nc (weights_checksum" in call("report", results)[1]

    (results / "report.html").unlink()
    with pytest.warns(UserWarning, match="leaves out trajectory.nc, fit.nc"):
        assert call(*sweep)[0] == 0
    assert (results / "fit.csv").read_text() == "mine"
    assert "gemma-llama" not in (results / "report.html").read_text("utf-8")


def test_length_zero_has_nothing_to_fit_or_report(call, model_folder, tmp_path):
    assert call("extract", "--model", model_folder, "--lengths", 0)[0] == 0
    for arguments, message in [(["fit"], "only holds length 0"), (["report", "results"], "`dispersive-heads fit`")]:
        code, printed = call(*arguments)
        assert code == 2 and message in printed
    assert [path.name for path in (tmp_path / "results").iterdir()] == ["trajectory.nc"]


@pytest.mark.parametrize("command", ["extract", "sweep"])
def test_an_oversized_request_is_refused_before_any_draw(call, model_folder, monkeypatch, command):
    monkeypatch.setattr(dh.targets.Target, "sample", lambda *_, **__: pytest.fail("samples were drawn"))
    code, printed = call(command, "--model", model_folder, "--lengths", 1_000_000)
    assert code == 2 and "1,000,000 samples do not fit" in printed and "at most 170 do" in printed


def test_extract_then_fit_and_neither_overwrites(call, model_folder, tmp_path):
    extract = ["extract", "--model", model_folder, "--lengths", "2,5,9", "--digits", 1]
    assert call(*extract)[0] == call("fit")[0] == 0
    assert dh.load(tmp_path / "results/fit.nc").pdf.shape == (8, 3, 10)
    assert "exists" in call(*extract)[1] and "exists" in call("fit")[1]
    assert call("fit", "--overwrite")[0] == 0
    code, printed = call("report", "results/fit.nc")
    assert code == 0 and Path(printed.rpartition("Report: ")[2].strip()).is_file()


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
        (["extract", "--skip-blank"], "--skip-blank need --samples"),
        (["extract", "--samples", "x.csv", "--header", "first"], "--header must be"),
        (["run", "--prompts", "3"], "needs --samples"),
        (["run", "--bos", "<s>", "--no-bos"], "not both"),
        (["run", "--separator", "1"], "no digit"),
        (["sweep", "--over", "neurons"], "not 'neurons'"),
        (["report", "."], "holds no results"),
        (["fit", "absent.nc"], "no such file"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(call, model_folder, tmp_path, arguments, message):
    code, printed = call(*arguments, *["--model", model_folder] * (arguments[0] == "sweep"))
    assert code == 2
    assert printed.startswith("error: ") and message in printed and printed.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_folder_keeps_the_command_that_began_it_and_resumes_under_another(call, model_folder, tmp_path):
    sweep = ["sweep", "--model", model_folder, *SMALL, "--heads", "2.*", "--out", "my out"]
    assert call(*sweep)[0] == call(*sweep, "--memory-gb", 1)[0] == 0
    options = f"--model {model_folder} --digits 1 --prompts 2 --lengths 2,4"
    assert job_of(tmp_path / "my out").command_line == f"dispersive-heads sweep {options} --heads '2.*' --out 'my out'"

    assert call("extract", "--model", model_folder, *SMALL)[0] == call("fit")[0] == 0
    fitted = dh.load(tmp_path / "results/fit.nc")
    assert fitted.command_line == f"dispersive-heads extract {options}"
    assert fitted.fit_command_line == "dispersive-heads fit"

    dh.sweep(tiny.pair()[1], [[1, 2, 3]], lengths=[2], heads=["2.0"], folder="from-python")
    assert job_of(tmp_path / "from-python").command_line is None


def test_a_revision_is_loaded_recorded_and_given_its_own_folder(call, hub, tmp_path):
    checkpoint_at(hub("main", "a"))
    early = checkpoint_at(hub("step8", "b"), seed=1)
    (early / "model.safetensors").unlink()
    torch.save(tiny.checkpoint(seed=1).state_dict(), early / "pytorch_model.bin")
    sweep = ["sweep", "--model", "owner/model", *SMALL, "--heads", "2.0"]
    code, printed = call(*sweep, "--revision", "step8")
    assert code == 2 and "--allow-bin" in printed
    assert call(*sweep)[0] == call(*sweep, "--revision", "step8", "--allow-bin")[0] == 0
    for folder, digit, seed in [("sweep-owner--model", "a", 0), ("sweep-owner--model@step8", "b", 1)]:
        effects = dh.load(tmp_path / "results" / folder / "sweep.nc")
        forward = tiny.hf_forward(tiny.checkpoint(seed=seed))
        expected, _ = tiny.plain_trajectory(forward, tiny.tokenizer(), effects.samples.values, [2, 4], digits=1)
        np.testing.assert_allclose(effects.clean_pdf, expected, atol=1e-5)
        assert effects.revision == 40 * digit
    for command in ("run", "extract"):
        assert "with the revision 'step9'" in call(command, "--model", "owner/model", "--revision", "step9")[1]
