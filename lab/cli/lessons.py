"""JupyterLab on a copy of the lessons that is the reader's to change."""

import os
from argparse import Namespace
from pathlib import Path

from lab.course import SOURCE
from simulators import fileio

FIRST = "01-tour.ipynb"


def copy_lessons(folder: Path) -> list[str]:
    """Add the lessons that are missing, and name those that are there but differ."""
    fileio.make_folder(folder)
    differing = []
    for lesson in sorted(SOURCE.glob("*.ipynb")):
        copy = folder / lesson.name
        if not os.path.lexists(copy):
            fileio.write(copy, lesson.read_bytes())
        elif not copy.is_file() or copy.read_bytes() != lesson.read_bytes():
            differing.append(lesson.name)
    return differing


def open_lab(options: Namespace) -> int:
    """Copy the lessons and start JupyterLab, by default on loopback and behind a token."""
    folder = fileio.locate(options.dir).resolve()
    differing = copy_lessons(folder)
    print(f"Your lessons are in {folder}", flush=True)
    if differing:
        print(f"Kept your own {', '.join(differing)}. Delete one to get it afresh.", flush=True)
    arguments = [f"--ServerApp.root_dir={folder}", f"--LabApp.default_url=/lab/tree/{FIRST}"]
    if options.port is not None:
        arguments.append(f"--port={options.port}")
    if options.no_browser:
        arguments.append("--no-browser")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in most containers
        arguments.append("--allow-root")

    from jupyterlab.labapp import LabApp  # slow, and only this command needs it

    LabApp.launch_instance([*arguments, *options.passed_on])  # type: ignore[no-untyped-call]
    return 0
