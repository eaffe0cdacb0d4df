"""The index: each lesson's length and prerequisites, and the student's progress."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

import lab
from lab import course
from lab.exercises import Verdict, exercise
from simulators.errors import FileError

ROOT = Path(__file__).parents[2]
LESSONS = {int(path.name[:2]): path for path in sorted(ROOT.glob("notebooks/[0-9]*.ipynb"))}
CHECK = re.compile(r"exercises\.\w+\.check\(")
TOUR = "from lab.exercises import tour as exercises"


def read(path):
    return nbformat.from_dict(json.loads(path.read_bytes()))


def row_of(number):
    table = "".join(read(ROOT / "notebooks/index.ipynb").cells[0].source)
    return re.search(rf"(?m)^\| \[{number}\. .*", table)[0].strip("| ").split(" | ")


def sources(number, kind):
    return ["".join(cell.source) for cell in read(LESSONS[number]).cells if cell.cell_type == kind]


@pytest.mark.parametrize("number", LESSONS)
def test_a_length_follows_the_rule_under_the_table(number):
    words = sum(len(source.split()) for source in sources(number, "markdown"))
    cells = sum(15 if CHECK.search(source) else 3 for source in sources(number, "code"))
    assert row_of(number)[3] == str(15 * round((words / 100 + cells) / 15))


@pytest.mark.parametrize("number", LESSONS)
def test_prerequisites_are_earlier_direct_and_lead_back_to_the_tour(number):
    needs = course.prerequisites()

    def all_before(name):
        return {each for needed in needs[name] for each in {needed, *all_before(needed)}}

    name = LESSONS[number].name
    labels = re.findall(r"\[(\d+)\]", row_of(number)[4])
    assert needs[name] == [LESSONS[int(label)].name for label in labels]
    assert all(needed < name for needed in needs[name])
    assert not any(set(needs[name]) & all_before(needed) for needed in needs[name])
    assert number == 1 or LESSONS[1].name in all_before(name)


@pytest.mark.parametrize("number", LESSONS)
def test_the_table_says_what_must_be_installed(number):
    code, needs = "\n".join(sources(number, "code")), row_of(number)[4]
    assert ("PyTorch" in needs) == ("import torch" in code)
    assert ("g++" in needs) == ("cuda_on_cpu" in code)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def take(number, passes=0, name=None, cleared=False):
    """Save a copy of a lesson in which the first exercises show that they have passed."""
    notebook = read(LESSONS[number])
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in [cell for cell in code if CHECK.search("".join(cell.source))][:passes]:
        title = cell.outputs[0].data["text/plain"][0].partition(": ")[2].strip()
        cell.outputs = [shown(Verdict(title, "passed", "It took 3 µs."))]
    for cell in code if cleared else []:
        cell.outputs = []
    Path(name or LESSONS[number].name).write_text(json.dumps(notebook))


def shown(thing):
    return new_output("execute_result", {"text/plain": repr(thing)}, execution_count=1)


def printed(*things):
    return new_output("stream", text=" ".join(map(str, things)) + "\n")


def write(name, heading, *cells):
    code = [new_code_cell(source, outputs=outputs) for source, *outputs in cells]
    Path(name).write_text(json.dumps(new_notebook(cells=[new_markdown_cell(heading), *code])))


def summary():
    return repr(lab.CourseProgress()).split("\n\n")[0].splitlines()


def rows():
    return repr(lab.CourseProgress()).split("\n\n")[1].splitlines()


def test_a_fresh_copy_has_every_exercise_and_is_what_the_index_stores():
    for path in LESSONS.values():
        shutil.copy(path, path.name)
    shutil.copy(ROOT / "notebooks/index.ipynb", "index.ipynb")
    count = sum(len(CHECK.findall("".join(sources(number, "code")))) for number in LESSONS)
    assert summary() == [
        f"You have passed 0 of {count} exercises, and finished 0 of {len(LESSONS)} lessons.",
        "You are ready for: 1. The tour",
    ]
    stored = read(Path("index.ipynb")).cells[-1].outputs[0].data
    assert "".join(stored["text/plain"]) == repr(lab.CourseProgress())


def test_it_suggests_what_is_begun_and_then_what_is_open():
    for number in range(1, 9):
        take(number, {1: 3, 2: 3, 6: 1}.get(number, 0))
    assert summary() == [
        "You have passed 7 of 24 exercises, and finished 2 of 8 lessons.",
        "Go on with: 6. Tensors, autograd and memory",
        "You are ready for: 3. Collectives · 8. Stale updates",
    ]


def test_a_missing_lesson_gives_way_to_its_own_prerequisites():
    take(1), take(12), take(17)
    assert summary()[1:] == ["You are ready for: 1. The tour"]
    take(1, 3)
    assert summary()[1:] == ["You are ready for: 12. Data parallelism"]
    take(12, 3), take(17, 3)
    assert summary() == ["You have passed 9 of 9 exercises, and finished 3 of 3 lessons."]


@pytest.mark.parametrize("name", ["01-tour-Copy1.ipynb", "Ada's work.ipynb", "02-oops.ipynb"])
def test_a_copy_counts_under_any_name_and_gets_the_link(name):
    take(1), take(1, 2, name)
    assert rows() == [f"1. The tour (in {name}): ✓ Keep in step  ✓ One accuracy  ○ Talk less often"]
    take(1, 2)
    assert set(re.findall('href="(.*?)"', lab.CourseProgress()._repr_html_())) == {"01-tour.ipynb"}


def test_passes_add_up_over_copies_and_a_later_experiment_takes_none_away():
    take(1, 1)
    call = "exercises.talk_less_often.check(f)"
    right, wrong = (Verdict("Talk less often", status, "") for status in ("passed", "wrong"))
    typo = ["exercises.one_acuracy.check(f)"]
    write("Untitled.ipynb", "", [TOUR], [call, shown(right)], [call, shown(wrong)])
    write("mine.ipynb", "# 1. The tour", [TOUR], typo)
    assert rows() == ["1. The tour: ✓ Keep in step  ○ One accuracy  ✓ Talk less often"]


def test_cleared_outputs_leave_the_exercises_unanswered():
    take(5, 3, cleared=True)
    assert rows() == ["5. Why jobs hang: ○ Report the loss  ○ Uneven batches  ○ The same order"]


@pytest.mark.parametrize("show", [shown, printed, lambda v: printed("First:", v)])
@pytest.mark.parametrize("title", ["Sum", "Sum (on a ring)", "Why: a, b", "a.* [b"])
@pytest.mark.parametrize("points", [1, 2.5])
def test_it_reads_what_a_real_check_shows(show, title, points):
    @exercise(title, hint="", points=points)
    def task(attempt):
        attempt.award(0.5, "values (all of them)")
        attempt.require(attempt.answer == 1, "No.")

    for answer, mark in [(1, "✓"), (2, "✗"), (..., "○")]:
        write("a.ipynb", "# Mine", ["v = task.check(x)"], ["v", show(task.check(answer))])
        assert rows() == [f"Mine: {mark} {title}"]


def test_verdicts_in_a_list_count_and_examples_in_help_do_not():
    both = [Verdict("Keep in step", "passed", ""), Verdict("One accuracy", "wrong", "")]
    help_text = printed(Verdict.__doc__, lab.exercises.Exercise.check.__doc__)
    write("01-tour.ipynb", "", [TOUR], ["verdicts", shown(both)], ["help(check)", help_text])
    assert rows() == ["1. The tour: ✓ Keep in step  ✗ One accuracy  ○ Talk less often"]


def test_a_title_is_not_taken_for_a_longer_one():
    short, long = Verdict("Sum", "wrong", ""), Verdict("Sum, again", "passed", "")
    write("a.ipynb", "# A", ["a.check(f)", shown(short)], ["b.check(f)", shown(long)])
    assert rows() == ["A: ✗ Sum  ✓ Sum, again"]


def test_a_teachers_lessons_come_after_the_labs_own():
    take(1)
    borrowed = ["exercises.keep_in_step.check(f)", shown(Verdict("Keep in step", "passed", ""))]
    own = ["ring_sum.check(f)", shown(Verdict("A ring", "passed", ""))]
    write("0-week.ipynb", "# Course", [TOUR], borrowed, own[:1])
    write("0-week-Copy1.ipynb", "# Course", [TOUR], borrowed[:1], own)
    write("1-week.ipynb", "# Course", ["import exercises"], ["# old.check(f)\ntree_sum.check(f)"])
    write("notes.ipynb", "# Notes", ["spelling.check(text)"])
    assert rows()[1:] == ["Course: ✓ Keep in step  ✓ A ring", "Course: ○ tree_sum"]
    assert rows()[0].startswith("1. The tour: ○ Keep in step")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00\xfe",
        b"[]",
        b"[" * 100_000,
        b'{"worksheets": []}',
        b'{"cells": [3]}',
        b'{"cells": [{"cell_type": "code", "source": [1]}]}',
        b'{"cells": [{"cell_type": "code", "source": "", "outputs": [null]}]}',
    ],
    ids=lambda content: repr(content[:20]),
)
def test_a_damaged_notebook_gets_a_note_and_spoils_nothing(content):
    take(1, 3)
    Path("bad.ipynb").write_bytes(content)
    Path("._01-tour.ipynb").write_bytes(content)  # as macOS leaves on some disks
    text = repr(lab.CourseProgress())
    assert text.startswith("You have passed 3 of 3 exercises")
    assert text.endswith(
        "count.\nbad.ipynb is not counted, because it is damaged, or is not a notebook."
    )


def test_a_huge_notebook_and_a_folder_get_notes():
    with open("huge.ipynb", "wb") as file:
        file.truncate(course.LARGEST + 1)
    Path("folder.ipynb").mkdir()
    assert repr(lab.CourseProgress()).splitlines() == [
        f"No notebook in {Path.cwd()} has exercises.",
        "",
        "folder.ipynb is not counted, because it is not an ordinary file.",
        "huge.ipynb is not counted, because it is over 50 MB. Clear its longest outputs.",
    ]


def test_another_folder_is_linked_from_here_and_a_missing_one_is_named():
    Path("my work").mkdir()
    take(1, name="my work/a#1.ipynb")
    assert 'href="my%20work/a%231.ipynb"' in lab.CourseProgress("my work")._repr_html_()
    with pytest.raises(FileError, match="Cannot read the folder .*nowhere"):
        lab.CourseProgress("nowhere")


def test_text_from_a_notebook_stays_text():
    verdict = Verdict("<i>x</i> \x1b[2J\ud800", "passed", "")
    write("a&b.ipynb", "# <img src=x> & co", ["a.check(f)", shown(verdict)])
    assert rows() == ["<img src=x> & co: ✓ <i>x</i> ?[2J?"]
    page = lab.CourseProgress()._repr_html_()
    assert '<a href="a%26b.ipynb">&lt;img src=x&gt; &amp; co</a>' in page
    assert "&lt;i&gt;x&lt;/i&gt; ?[2J?" in page


@pytest.mark.slow
def test_it_imports_no_exercises_and_writes_nothing():
    take(17, 1)
    code = "import sys, lab; print(lab.CourseProgress()); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-X", "utf8", "-c", code], capture_output=True)
    assert b"You have passed 1 of 3" in result.stdout
    slow_to_import = {b"lab.exercises.pytorch_scripts", b"nbformat", b"torch"}
    assert not slow_to_import & set(result.stdout.split())
    assert [path.name for path in Path().iterdir()] == [LESSONS[17].name]
