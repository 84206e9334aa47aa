import numpy as np
import pytest

import dispersive_heads as dh

NUMBERS = [49, 7, 52, 0]


def read(tmp_path, content, **options):
    path = tmp_path / "mine.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return dh.read_samples(path, **options)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("49\n07\n52\n0", {}),
        ("49,07,52,00,", {}),
        ("my prompt\n49, 07, 52, 00,\n", {}),
        ("49 7  52 0\n", {}),
        ("49;7;52;0\r\n", {}),
        ("49,\n7,\n52,\n0,\n", {}),
        ("\ufeff49.0\r\n7.0\r\n\r\n5.2e1\r\n0\r\n", {}),
        ("Trial 3, March 2024\n\nmy value\n49\n7\n\n52\n0\n\n", {}),
        ('name,value\n"Ng, A",49\nb,"7"\nc, 52\nd,0\n,\n', {}),
        ("Results;;\n;;\nid;name;VALUE\n1;a;49,0\n2;b;7\n3;c;52\n4;d;0\n", {"column": "value"}),
        ("id\tvalue\n1\t49\n2\t7\n3\t52\n4\t0\n", {"column": "2"}),
        ("Exported,2024\nid,value\n1,49\n2,7\n3,52\n4,0\n", {"column": "Value"}),
        ("id,2024\n1,49\n2,7\n3,52\n4,0\n", {"column": "2024"}),
        (",0\n0,49\n1,7\n2,52\n3,0\n", {"column": 2}),
    ],
)
def test_files_as_people_save_them(tmp_path, content, options):
    assert read(tmp_path, content, **options).samples.values.tolist() == [NUMBERS]


def test_several_prompts(tmp_path):
    assert read(tmp_path, "49,07,\n52,00,\n", rows=True).samples.values.tolist() == [[49, 7], [52, 0]]
    assert read(tmp_path, "49,07,52,00,", prompts=2).samples.values.tolist() == [[49, 7], [52, 0]]
    for shape, prompts in [((4,), 1), ((4, 1), 1), ((2, 2), 2)]:
        np.save(tmp_path / "mine.npy", np.reshape(NUMBERS, shape))
        assert (
            dh.read_samples(tmp_path / "mine.npy").samples.values.tolist()
            == np.reshape(NUMBERS, (prompts, -1)).tolist()
        )


def test_real_values_are_binned_over_a_recorded_range(tmp_path):
    assert read(tmp_path, "0\n0.29\n0.999\n1\n", value_range=(0, 1)).samples.values.tolist() == [[0, 29, 99, 99]]
    auto = read(tmp_path, "-5\n0\n15\n", value_range="auto", digits=3)
    assert auto.samples.values.tolist() == [[0, 250, 999]]
    assert dh.fit_kernel(dh.estimators.kde(auto)).value_range.tolist() == [-5, 15]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("value\n49\n\n5x2\n7\n", {}, "row 4 has '5x2'"),
        ("4x9\n52\n7\n", {}, "row 1 has '4x9'"),
        ("value\nNaN\n52\n7\n", {}, "row 2 has 'NaN'"),
        ("name,value\na,\nb,52\nc,7\n", {}, "row 2 has an empty cell"),
        ("name,value\na,lost\nb,52\nc,7\n", {}, "row 2 has 'lost'"),
        ("name,value\na,49\nb,\nc,7\n", {}, "row 3 has an empty cell"),
        ("name,value\na,49\nb,7\nTotal,56\n", {}, "row 4 is a summary"),
        ("49,,52,", {}, "row 1 has an empty cell"),
        ("49\n100\n", {}, "row 2 has 100, outside 0..99; give --range"),
        ("49\n5.5\n", {}, "row 2 has 5.5, not a whole number"),
        ("1\n7\n", {"value_range": (0, 5)}, "row 2 has 7, outside the range"),
        ("3\n3\n", {"value_range": "auto"}, "low below high"),
        ("id,value\n1,49\n2,7\n", {}, r"2 columns hold numbers \('id', 'value'\)"),
        ("49,5\n7,25\n", {}, "decimal mark"),
        ("a;1,234\nb;7\n", {"value_range": "auto"}, "thousands or a decimal"),
        ("id,value\n1,49\n2,7\n", {"column": "size"}, "no column 'size'"),
        ("1,2,3\n4,5\n", {"rows": True}, "row 2 has 2 cells"),
        ("1\n2\n3\n", {"prompts": 2}, "do not divide"),
        ("", {}, "no numbers"),
        ("49\n7\n".encode("utf-16"), {}, "not UTF-8"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, options, message):
    with pytest.raises(dh.InputError, match=message):
        read(tmp_path, content, **options)


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "mine.npy", np.array([1, {}], dtype=object))
    with pytest.raises(dh.InputError, match="not a plain NumPy array"):
        dh.read_samples(tmp_path / "mine.npy")
