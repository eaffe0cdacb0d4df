"""One class, with a student for each thing that a hand-in can be, graded once."""

import codecs
import csv
import html
import json
import os
import re
import signal
import subprocess
import sys
import time

import nbformat
import psutil
import pytest
from class_material import (
    CHECK,
    IMPORTS,
    MODULE,
    RIGHT,
    ROUNDS,
    answer,
    notebook,
    write,
    write_lesson,
)

from lab import classroom
from lab.classroom.grading import pool
from simulators.errors import FileError, InvalidFormat

pytestmark = pytest.mark.slow

SIX, STUB = ROUNDS.format(6), answer("raise NotImplementedError")
SUM = "x = np.array([value]); dist.all_reduce(x); return x[0]"
SPIN = "while True:\n    pass"
PRINTS = nbformat.v4.new_code_cell(
    f'{STUB}\nprint("✓ Passed: The largest")',
    outputs=[nbformat.v4.new_output("stream", text="✓ Passed: The largest (5 of 5 points)")],
)
USES_OP = RIGHT.replace("dist.ReduceOp.MAX", "op()")


def nb(*cells):
    return notebook("# Week 1", IMPORTS, *cells)


# The file, its content, the points for the two exercises, and what the note must say.
CLASS = {
    "right.ipynb": (nb(answer(), SIX), 5, 0.5, "^$"),
    "blank.ipynb": (nb(STUB, ROUNDS.format("...")), 0, 0, "largest: The answer is not written"),
    "sum.ipynb": (nb(answer(SUM), SIX), 0, 0.5, "Wrong results"),
    "sum too.ipynb": (nb(answer(f"pass\n{SUM}"), SIX), 0, 0.5, "Wrong results"),
    "no return.ipynb": (nb(answer("print(value)"), SIX), 0, 0.5, r"return missing\?$"),
    "slow.ipynb": (nb(answer(f"sim.compute('1 ms'); {RIGHT}"), SIX), 3, 0.5, "budget for time"),
    "second.ipynb": (nb(answer(f"sim.compute('1 us'); {RIGHT}"), SIX), 5, 0.5, "^$"),
    "from zero.ipynb": (
        nb(answer(f"value = max(value, 0); {RIGHT}"), ROUNDS.format(3)),
        0,
        0,
        "both",
    ),
    "hangs.ipynb": (
        nb(answer("if value == -9: dist.barrier()\nreturn 9"), SIX),
        0,
        0.5,
        "Deadlock",
    ),
    # Only the teacher's checkers count.
    "prints.ipynb": (nb(PRINTS, SIX), 0, 0.5, "not written"),
    "patches.ipynb": (nb("exercises.rounds._checker = print", ROUNDS.format(7)), 0, 0, "both"),
    "peeks.ipynb": (
        nb(CHECK.replace("my_largest", "exercises.find_the_largest.solution")),
        0,
        0,
        "not written",
    ),
    "borrows.ipynb": (nb("my_largest = exercises.largest", CHECK), 0, 0, "own solution"),
    # What fails costs only what needs it.
    "experiments.ipynb": (
        nb("1 / 0", SPIN, "input()", "exit()", "!rm x", answer(), "oops(", SIX),
        5,
        0.5,
        "^$",
    ),
    "typo.ipynb": (nb(answer("return ("), SIX), 0, 0.5, "SyntaxError at cell 3:2"),
    "raises.ipynb": (
        nb(answer(), "n = 6 / 0", ROUNDS.format("n")),
        5,
        0,
        "ZeroDivisionError at cell 4:1",
    ),
    "spins.ipynb": (
        nb(f"{SPIN}; op = 1", answer(USES_OP), SIX),
        0,
        0.5,
        "cell 3:1 was stopped.* 2 s",
    ),
    "spins in C.ipynb": (
        nb(answer("return sum(range(10**15))"), SIX),
        0,
        0.5,
        "check was stopped at the time",
    ),
    "spins nearby.ipynb": (
        nb(
            "ops = [dist.ReduceOp.MAX]\nop = lambda: ops[0]",
            "while ops: pass",
            answer(USES_OP),
            SIX,
        ),
        5,
        0.5,
        "^$",
    ),
    "dies.ipynb": (
        nb(answer("import os; os._exit(3)"), SIX),
        0,
        0.5,
        "ended Python, with status 3",
    ),
    # People use notebooks in many ways.
    "reversed.ipynb": (notebook(SIX, CHECK, answer(check=""), IMPORTS), 5, 0.5, "out of order"),
    "renames.ipynb": (
        nb(answer().replace("my_largest", "best"), f"v = {SIX}\nprint(v)"),
        5,
        0.5,
        "^$",
    ),
    "no checks.ipynb": (nb(answer(check="")), 5, 0, "rounds: The answer is missing"),
    "answers below.ipynb": (nb(STUB, answer(check=""), SIX, ROUNDS.format("...")), 5, 0.5, "^$"),
    "thinks again.ipynb": (nb(answer(SUM), answer(), SIX, ROUNDS.format(5)), 5, 0, "both"),
    "reuses a name.ipynb": (
        nb(
            answer(check="x = my_largest"),
            CHECK.replace("my_largest", "x"),
            "x = 6",
            ROUNDS.format("x"),
            "x = 0",
        ),
        5,
        0.5,
        "^$",
    ),
    "builds up.ipynb": (
        nb(
            "n = []",
            "def add():\n    n.append(1)",
            "for _ in range(6): add()",
            ROUNDS.format("len(n)"),
        ),
        0,
        0.5,
        "missing",
    ),
    "magics.ipynb": (
        nb("%matplotlib inline\n%time n = 6", f"%%time\n{answer()}", ROUNDS.format("n")),
        5,
        0.5,
        "^$",
    ),
    "writes a module.ipynb": (
        nb("%%writefile mine.py\nN = 6", "from mine import *", ROUNDS.format("N")),
        0,
        0.5,
        "missing",
    ),
    "on ranks.ipynb": (
        nb("%%ranks 3 --keep run\nrank + 1", ROUNDS.format("sum(run.results)")),
        0,
        0.5,
        "missing",
    ),
    "tries a bug.ipynb": (
        nb(answer(), answer(SUM).replace("my_largest", "buggy"), SIX),
        5,
        0.5,
        "^my_largest counts for find_the_largest",
    ),
    "leaves a scrap.ipynb": (nb(answer(), SIX, f"print({CHECK}"), 5, 0.5, "my_largest counts"),
    "wraps the check.ipynb": (
        nb(answer(check=""), "def test(f):\n    exercises.find_the_largest.check(f)", SIX),
        5,
        0.5,
        "^$",
    ),
    "saves a file.ipynb": (
        nb(answer(), "np.save('n.npy', 6)", "1 / 0", ROUNDS.format("int(np.load('n.npy'))")),
        5,
        0.5,
        "^$",
    ),
    "lacks a file.ipynb": (
        nb(answer(), "n = int(np.load('n.npy'))", ROUNDS.format("n")),
        5,
        0,
        "FileNotFoundError at cell 4:1",
    ),
    "fails nearby.ipynb": (
        nb("ns = [5]", "plot(ns)", answer(), ROUNDS.format("ns[0]")),
        5,
        0,
        "^rounds: Count both phases",
    ),
    "from nbconvert.py": (
        f"{IMPORTS}\nget_ipython().run_cell_magic('time', '', {answer()!r})\n"
        f"get_ipython().run_line_magic('time', 'n = 6')\n{ROUNDS.format('n')}",
        5,
        0.5,
        "^$",
    ),
    "script.py": (
        f"{IMPORTS}\n\n{answer(check='')}\nif __name__ == '__main__':\n    print({SIX})",
        5,
        0.5,
        "^$",
    ),
    "slip.py": (f"{IMPORTS}\n\ndef other(:\n    pass\n\n{answer()}", 5, 0, "missing"),
    "windows.PY": (
        codecs.BOM_UTF8 + f"{IMPORTS}\n{answer()} # é".replace("\n", "\r\n").encode(),
        5,
        0,
        "missing",
    ),
    "browser.ipynb.json": (codecs.BOM_UTF8 + nb(answer(), SIX).encode(), 5, 0.5, "^$"),
    "another lesson.ipynb": (
        nb("x = 1"),
        0,
        0,
        "no call of find_the_largest.check, and nothing is named my_largest",
    ),
    "cut.ipynb": (nb(answer(), SIX)[:300], 0, 0, "cut.ipynb is damaged"),
    "empty.ipynb": ("", 0, 0, "it is empty"),
    "list.ipynb": ("[1, 2]", 0, 0, "damaged, or is no notebook"),
    "printed.pdf": (b"%PDF", 0, 0, "neither a notebook nor"),
    "Zoë <b>&.ipynb": (
        nb(answer("raise ValueError('<script>alert(1)</script>')"), SIX),
        0,
        0.5,
        "<script>",
    ),
}


def stem(name):
    return name.partition(".")[0]


def rows_of(folder):
    with open(folder / "grades.csv", encoding="utf-8-sig", newline="") as file:
        return {row["student"]: row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def lesson(tmp_path_factory):
    return write_lesson(tmp_path_factory.mktemp("lesson"))


@pytest.fixture(scope="module")
def book(lesson, tmp_path_factory):
    hand_ins = write(tmp_path_factory.mktemp("in"), {name: x[0] for name, x in CLASS.items()})
    out = tmp_path_factory.mktemp("out")
    return classroom.grade(lesson, hand_ins, out, time_limit="2 s")


def page_of(book, name):
    return (book.folder / "feedback" / f"{name}.html").read_text("utf-8")


@pytest.mark.parametrize("name", CLASS)
def test_a_hand_in_gets_its_points_and_a_reason(book, name):
    row, (_, largest, rounds, note) = rows_of(book.folder)[stem(name)], CLASS[name]
    assert [*row] == ["student", "points", "find_the_largest", "rounds", "note"]
    points = [float(row[column]) for column in ("find_the_largest", "rounds", "points")]
    assert points == [largest, rounds, largest + rounds], row["note"]
    assert re.search(note, row["note"]), row["note"]


def test_the_table_in_python_is_that_of_the_file(book):
    assert dict(zip(book.table.student, book.table.points, strict=True)) == {
        student: float(row["points"]) for student, row in rows_of(book.folder).items()
    }


def test_a_page_has_the_verdict_the_stages_and_a_picture_of_what_failed(book):
    slow = html.unescape(page_of(book, "slow"))
    assert "3 of 5, for right values" in slow
    assert re.search("over the budget of 16 µs.*1 ms computing at cell 3:2", slow, re.DOTALL)
    assert "image/png" in slow
    assert "image/png" in page_of(book, "hangs")
    assert "image/png" not in page_of(book, "right")


def test_names_and_errors_stay_text_in_the_pages(book):
    for page in (page_of(book, "Zoë _b_&"), (book.folder / "summary.html").read_text("utf-8")):
        assert "Zoë &lt;b&gt;&amp;" in page
        assert "&lt;script&gt;" in page
        assert "<script>" not in page


def test_the_teacher_gets_the_commonest_mistakes_and_a_ranking(book):
    commonest = book.mistakes("find_the_largest")[0]
    assert commonest.students == ["from zero", "sum", "sum too"]
    first, second = book.ranking("find_the_largest")
    assert (first.place, "right" in first.students) == (1, True)
    assert second == (len(first.students) + 1, pytest.approx(first.time + 1e-6), ["second"])
    assert f"3 × {commonest.text}" in repr(book)


def test_gradescope_gets_a_score_for_each_exercise(book):
    results = json.loads((book.folder / "gradescope" / "slow" / "results.json").read_text())
    tests = [(x["name"], x["score"], x["max_score"], x["status"]) for x in results["tests"]]
    assert tests == [("The largest", 3, 5, "failed"), ("A ring's rounds", 0.5, 0.5, "passed")]
    assert (results["score"], results["visibility"]) == (3.5, "after_published")


def test_no_process_is_left(book):
    assert not [x for x in psutil.Process().children() if pool.__name__ in " ".join(x.cmdline())]


def test_an_answer_that_hoards_memory_costs_only_its_exercise(lesson, tmp_path):
    hoards = answer("x = [np.ones(10**7) for _ in range(12)]; sum(range(10**15))")
    write(tmp_path / "in", {"a.ipynb": nb(hoards, SIX)})
    [row] = classroom.grade(lesson, tmp_path / "in", tmp_path / "out", memory_limit="400 MB").rows()
    assert (row["points"], "memory limit of 400 MB" in row["note"]) == (0.5, True)


def counted(log):
    """A hand-in that adds a line to a file each time that it is run."""
    return nb(f"n = open({str(log)!r}, 'a').write('123456')", ROUNDS.format("n"))


def test_only_what_has_changed_is_graded_again_and_edits_are_kept(lesson, tmp_path):
    hand_ins = write(tmp_path / "in", {f"{x}.ipynb": counted(tmp_path / x) for x in "ab"})
    classroom.grade(lesson, hand_ins, tmp_path / "out")
    write(tmp_path, {"in/b.ipynb": nb(answer()), "out/grades.csv": "with a bonus"})
    book = classroom.grade(lesson, hand_ins, tmp_path / "out")
    assert (tmp_path / "a").read_text() == "123456"
    assert ([*book.table.points], book.known) == ([0.5, 5], 1)
    assert (tmp_path / "out" / "grades-edited-1.csv").read_text() == "with a bonus"


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_keeps_the_marks_so_far_and_ends_all_processes(lesson, tmp_path):
    waits = f"import os\nn = open({str(tmp_path / 'began')!r}, 'w').write('123456')"
    waits += f"\nwhile not os.path.exists({str(tmp_path / 'go')!r}): n += 0"
    write(
        tmp_path / "in",
        {"a.ipynb": counted(tmp_path / "a"), "b.ipynb": nb(waits, ROUNDS.format("n"))},
    )
    main = "import sys; from lab.cli import main; sys.exit(main())"
    line = [sys.executable, "-c", main, "grade", lesson, "in", "-o", "out", "-j", "1"]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not ((tmp_path / "began").exists() and [*tmp_path.glob("out/.marks/*.json")]):
            assert process.poll() is None
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, signal.SIGINT)
        assert "1 of 2 are graded" in process.communicate()[1]
    assert process.returncode == 130
    assert not [x for x in psutil.wait_procs(family, 5)[1] if x.status() != psutil.STATUS_ZOMBIE]
    (tmp_path / "go").touch()
    assert "1 had been graded before" in subprocess.check_output(line, cwd=tmp_path, text=True)


def test_dask_workers_give_the_same_marks(lesson, book, tmp_path):
    from distributed import Client

    names = "right.ipynb", "slow.ipynb", "dies.ipynb"
    write(tmp_path / "in", {name: CLASS[name][0] for name in names})
    with Client(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as client:
        classroom.grade(lesson, tmp_path / "in", tmp_path / "out", client=client)
        assert [*client.run(lambda: len(psutil.Process().children())).values()] == [0]
    assert rows_of(tmp_path / "out") == {x: rows_of(book.folder)[x] for x in map(stem, names)}


def test_one_students_files_give_one_result_and_her_checkers_are_not_used(
    lesson, command, tmp_path
):
    files = {
        "week1.ipynb": lesson.read_bytes(),
        "week1-Copy1.ipynb": nb("from mine import my_largest", CHECK, ROUNDS.format(7)),
        "mine.py": f"{IMPORTS}\n{answer(check='')}",
        "exercises.py": MODULE.replace("== 6", "== 7"),
    }
    write(tmp_path / "submission", files)
    status, out, _ = command(f"grade {lesson} submission -o results --one-student")
    assert (status, "1 hand-in to week1.ipynb" in out) == (0, True)
    results = json.loads((tmp_path / "results" / "results.json").read_text())
    assert (results["score"], results["output"]) == (5, "Of 2 files, week1-Copy1 did best.")


def test_a_module_with_the_teachers_answer_is_not_lent_to_a_student(tmp_path):
    master = nb("import mine", CHECK.replace("my_largest", "mine.my_largest"))
    right = f"{IMPORTS}\n{answer(check='')}"
    write(tmp_path, {"week1.ipynb": master, "exercises.py": MODULE, "mine.py": right})
    write(
        tmp_path / "in", {"ann/week1.ipynb": master, "ann/mine.py": right, "bo/week1.ipynb": master}
    )
    rows = classroom.grade(tmp_path / "week1.ipynb", tmp_path / "in", tmp_path / "out").rows()
    assert [row["points"] for row in rows] == [5, 0]
    assert "No module named 'mine'" in rows[1]["note"]


def test_a_lesson_whose_solution_fails_grades_nobody(lesson, tmp_path):
    write(tmp_path, {"a.ipynb": lesson.read_bytes(), "in/b.ipynb": nb()})
    write(tmp_path, {"exercises.py": MODULE.replace("16 us", "1 us")})
    with pytest.raises(InvalidFormat, match=r"(?s)find_the_largest.*own solution.*budget of 1 µs"):
        classroom.grade(tmp_path / "a.ipynb", tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(
    ("hand_ins", "options", "error", "message"),
    [
        ("nowhere", {}, FileError, "no folder, zip or notebook"),
        (".", {}, FileError, "a folder of their own"),
        (".", {"time_limit": "soon"}, ValueError, "the time limit"),
        (".", {"memory_limit": 0}, ValueError, "above 0"),
    ],
)
def test_bad_arguments_are_refused(lesson, tmp_path, hand_ins, options, error, message):
    with pytest.raises(error, match=message):
        classroom.grade(lesson, tmp_path / hand_ins, tmp_path, **options)
