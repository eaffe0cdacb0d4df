"""Exports of learning platforms, and names in a spreadsheet."""

import io
import re
import zipfile

import pytest
from class_material import notebook, write

from lab.classroom import lesson
from lab.classroom.grading import reports
from lab.classroom.grading.hand_ins import collect
from simulators.errors import FileError, InvalidFormat

ANSWERS, OTHER = notebook("ex.check(1)"), notebook("x = 1")


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def found_in(source, is_one=False):
    return collect(source, re.compile(r"ex\.check"), [], is_one)


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize(
    ("files", "students", "left_out"),
    [
        ({"ann.ipynb": ANSWERS, "Bo.py": "", "j.r.ipynb": OTHER}, ["ann", "Bo", "j.r"], []),
        ({"week 1/all/ann.ipynb": ANSWERS, "week 1/all/bo.ipynb": ANSWERS}, ["ann", "bo"], []),
        (  # a folder for each student, as from Moodle
            {
                "Ann Li_1_file_/hw.ipynb": ANSWERS,
                "Bo_2_file_/x.ipynb": ANSWERS,
                "Bo_2_file_/a.ipynb": OTHER,
            },
            ["Ann Li_1_file_", "Bo_2_file_"],
            ["Bo_2_file_/a.ipynb"],
        ),
        (
            {"ann.ipynb": ANSWERS, "ann.pdf": "", "index.html": "", "meta.yml": "", "bo.pdf": ""},
            ["ann", "bo"],
            ["ann.pdf", "index.html", "meta.yml"],
        ),
        (
            {
                "ann.ipynb": ANSWERS,
                ".ipynb_checkpoints/a.ipynb": "",
                "__MACOSX/._ann.ipynb": "",
                ".DS_Store": "",
            },
            ["ann"],
            [],
        ),
        ({"ann.ipynb": ANSWERS, "ann.py": ""}, ["ann.ipynb", "ann.py"], []),
        ({"a/x.ipynb": ANSWERS, "a/y.ipynb": ANSWERS, "b/x.docx": ""}, ["a/x", "a/y", "b"], []),
        ({"ann.zip": zipped({"hw/hw.ipynb": ANSWERS}), "bo.zip": "damaged"}, ["ann", "bo"], []),
        (
            {"a/up.zip": zipped({"hw.py": "ex.check(1)", "util.py": ""}), "b/x.py": ""},
            ["a", "b"],
            ["a/util.py"],
        ),
        (  # a folder for each group
            {"g/a.ipynb": ANSWERS, "g/b.ipynb": ANSWERS, "g/c.py": "ex.check(1)", "g/d.pdf": ""}
            | {"g/a.py": "ex.check(1)", "list.csv": ""},
            ["g/a", "g/b", "g/c"],
            ["g/a.py", "g/d.pdf", "list.csv"],
        ),
        (
            {"g/a/x.ipynb": ANSWERS, "g/b/x.py": "ex.check(1)", "h/c/x.ipynb": ANSWERS},
            ["g/a", "g/b", "h/c"],
            [],
        ),
        (
            {f"g/{x}.zip": zipped({"hw.ipynb": ANSWERS}) for x in "ab"} | {"h/.ipynb": ANSWERS},
            ["g/a", "g/b", "h"],
            [],
        ),
        ({"a/x.py": "import y\nex.check(1)", "a/y.py": "ex.check(1)", "b.py": ""}, ["a", "b"], []),
        ({"Jose\u0301.ipynb": ANSWERS, "李.ipynb": ANSWERS}, ["José", "李"], []),
    ],
)
def test_each_student_is_found(tmp_path, as_zip, files, students, left_out):
    write(tmp_path, {"all.zip": zipped(files)} if as_zip else files)
    found, others = found_in(tmp_path / "all.zip" if as_zip else tmp_path)
    assert ([each.student for each in found], others) == (students, left_out)


def test_a_hand_in_brings_only_the_files_that_it_uses(tmp_path):
    code = notebook("import mine\nopen('data/x.txt')\nex.check(1)")
    files = {"hw.ipynb": code, "mine.py": "from pkg import a", "pkg/a.py": "", "data/x.txt": ""}
    write(tmp_path / "ann", files | {"unused.py": "", "video.mp4": ""})
    write(tmp_path / "bo", {"hw.ipynb": code})
    ann, bo = found_in(tmp_path)[0]
    assert (sorted(ann.files), bo.files) == (["data/x.txt", "mine.py", "pkg/a.py"], {})


def test_no_name_in_a_zip_leads_out_of_the_hand_in(tmp_path):
    files = {"a\\hw.ipynb": notebook("open('../x'); ex.check(1)"), "a/../x": "", "/b/hw.py": ""}
    found, _ = found_in(write(tmp_path, {"all.zip": zipped(files)}) / "all.zip")
    assert [(each.student, each.files) for each in found] == [("a", {}), ("b", {})]


def test_a_file_that_is_too_large_or_cannot_be_unpacked_gets_a_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(lesson, "MOST_BYTES", 1000)
    data = bytearray(zipped({"a.ipynb": ANSWERS, "b.ipynb": " " * 2000, "c.ipynb": ANSWERS}))
    data[45] ^= 0xFF
    found, _ = found_in(write(tmp_path, {"all.zip": bytes(data)}) / "all.zip")
    assert "a.ipynb cannot be unpacked" in found[0].refusal
    assert "larger than the limit of 1 kB" in found[1].refusal
    assert found[2].cells


def test_a_source_with_no_hand_ins_is_refused(tmp_path):
    with pytest.raises(FileError, match="no notebook or .py file"):
        found_in(write(tmp_path, {"README.txt": ""}))
    with pytest.raises(InvalidFormat, match="damaged, or is no zip"):
        found_in(tmp_path / "README.txt")


@pytest.mark.parametrize(
    "name", ["=1+1", "@a", "-b", " +c", "007", "1e5", "3-4", "mar12", "TRUE", "1" * 16]
)
def test_what_a_spreadsheet_would_change_is_marked_as_text(name):
    assert reports._cell(name) == f"'{name}"


@pytest.mark.parametrize("name", ["Li, Ann", 'a"b', "20231234", "Mary", "ann-2", "s007"])
def test_other_names_stay_as_they_are(name):
    assert reports._cell(name) == name
