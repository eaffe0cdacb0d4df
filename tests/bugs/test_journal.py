"""Whatever a run does to files, and whatever interrupts the undoing, the user loses none."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from simulators import errors
from simulators.runtime import journal


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Go into a folder with some files, and return an empty journal."""
    for name in ("work/data/x", "work/other/x", "work/other/deep/y", "work/best", "work/latest"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path / "work")
    Path("shortcut").symlink_to("other/deep")
    (tmp_path / "journal").mkdir()
    return str(tmp_path / "journal")


def contents():
    return {p: p.is_dir() or p.read_text() for p in Path().rglob("*")}


def a_hard_link_takes_a_name():
    os.remove("latest")
    os.link("best", "latest")


def a_file_is_written_through_a_new_hard_link():
    os.link("best", "new")
    Path("new").write_text("changed")


def a_folder_becomes_a_link_to_another():
    os.mkdir("new")
    Path("new/x").write_text("new")
    shutil.rmtree("new")
    os.symlink("other", "new")


def a_path_goes_up_from_a_link():
    os.remove("shortcut/../x")


def a_file_is_left_open():
    file = open("latest", "w")  # noqa: SIM115
    file.write("still in its buffer")
    return file


@pytest.mark.parametrize(
    "change",
    [
        a_hard_link_takes_a_name,
        a_file_is_written_through_a_new_hard_link,
        a_folder_becomes_a_link_to_another,
        a_path_goes_up_from_a_link,
        a_file_is_left_open,
    ],
)
def test_the_files_are_as_before(kept, change):
    before = contents()
    with journal.keeping(kept):
        file = change()
    assert journal.roll_back(kept)
    if file:
        file.close()
    assert (contents(), os.path.exists(kept)) == (before, False)


@pytest.mark.parametrize("call", [os.rmdir, os.remove, lambda name: os.rename("best", name)])
def test_a_folder_that_a_call_fails_to_remove_is_left_alone(kept, call):
    with journal.keeping(kept), suppress(OSError):
        call("data")
    Path("data/by another program").write_text("mine")
    journal.roll_back(kept)
    assert sorted(os.listdir("data")) == ["by another program", "x"]


def test_the_draft_of_a_process_that_was_killed_is_not_put_back(kept):
    with journal.keeping(kept):
        open("best", "a").close()
    [entry] = Path(kept).iterdir()
    (entry / "original").write_text("half")
    entry.rename(entry.with_suffix(".123"))
    journal.roll_back(kept)
    assert Path("best").read_text() == "work/best"


def fail_once(monkeypatch, error):
    def copy(*args, **options):
        monkeypatch.setattr(shutil, "copy2", real)
        raise error

    real = shutil.copy2
    monkeypatch.setattr(shutil, "copy2", copy)


def test_ctrl_c_waits_until_all_is_back(kept, monkeypatch):
    before = contents()
    with journal.keeping(kept):
        os.replace("latest", "best")
    fail_once(monkeypatch, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        journal.roll_back(kept)
    assert contents() == before


def test_what_cannot_be_put_back_is_kept_and_named(kept, monkeypatch):
    with journal.keeping(kept):
        os.remove("latest")
        os.remove("best")
    fail_once(monkeypatch, OSError("No space left on device"))
    with pytest.raises(errors.FileError, match=r"best.*No space") as caught:
        journal.roll_back(kept)
    copy = Path(str(caught.value).partition("kept in ")[2].rstrip("."))
    assert (copy.read_text(), Path("latest").read_text()) == ("work/best", "work/latest")
