"""Run the examples on a page of the manual, from the top, in the current folder.

The language of a fenced block says what is done with it:

- `python` is run as a notebook's cell. If its first line is a file's name in a comment, as in
  `# train.py`, it is saved as that file instead, and so is such a `toml` block.
- `text` straight after a cell is what the cell prints, with `...` for anything.
- `pycon` is a doctest, with the variables of the cells.
- `console` has shell commands after `$`, each followed by what it prints, if that matters.
- `sh` is for commands that install something or need another machine, and is not run.

`python tools/page_examples.py PAGE ...` also saves what a cell has drawn, if an image follows it.
"""

import doctest
import io
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import CapturingDisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from markdown_it import MarkdownIt
from traitlets.config import Config

import lab.display

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class _DisplayResult(DisplayHook):
    """Treats the value of a cell as if it had been passed to `display`."""

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, data: Any, metadata: Any = None) -> None:
        self.shell.display_pub.publish(data, metadata)


@contextmanager
def _notebook() -> Iterator[InteractiveShell]:
    main, path = sys.modules["__main__"], sys.path[:]
    shell = InteractiveShell.instance(
        config=Config({"HistoryManager": {"enabled": False}}),
        ipython_dir=os.getcwd(),
        displayhook_class=_DisplayResult,
        display_pub_class=CapturingDisplayPublisher,
    )
    sys.path.insert(0, os.getcwd())
    lab.display.register(shell)
    try:
        yield shell
    finally:
        shell.reset()
        InteractiveShell.clear_instance()
        sys.modules["__main__"], sys.path[:] = main, path


def _expect(wanted: str, printed: str) -> None:
    if not doctest.OutputChecker().check_output(wanted, printed, FLAGS):
        raise AssertionError(f"The page shows:\n{wanted}\nBut the example prints:\n{printed}")


def _run_cell(shell: InteractiveShell, source: str) -> str:
    shell.display_pub.outputs = []
    with redirect_stdout(io.StringIO()) as printed:
        result = shell.run_cell(source, store_history=True)
    if not result.success:
        raise AssertionError(f"This example fails:\n{source}\n{printed.getvalue()}")
    return printed.getvalue()


def _run_doctest(shell: InteractiveShell, source: str) -> None:
    test, report = doctest.DocTestParser().get_doctest(source, {}, "page", None, 0), io.StringIO()
    test.globs = shell.user_ns
    runner = doctest.DocTestRunner(optionflags=FLAGS)
    if runner.run(test, out=report.write, clear_globs=False).failed:
        raise AssertionError(report.getvalue())


def _run_commands(source: str) -> None:
    environment = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.defpath}
    for command, wanted in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", source, re.M):
        done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise AssertionError(f"`{command}` fails:\n{done.stdout}{done.stderr}")
        _expect(wanted or "...", done.stdout)


def run_page(page: Path, save_pictures: bool = False) -> int:
    """Run a page's examples, and return how many there were. A wrong one raises AssertionError."""
    count, printed = 0, None
    with _notebook() as shell:
        for token in MarkdownIt().parse(page.read_text("utf-8")):
            language, source = token.info if token.type == "fence" else None, token.content
            if language == "text" and printed is not None:
                _expect(source, printed)
            elif language in ("python", "toml") and (name := re.match(r"# (\w+\.\w+)\n", source)):
                Path(name[1]).write_text(source, "utf-8")
                sys.modules.pop(Path(name[1]).stem, None)  # another page's may have that name
            elif language == "python":
                count, printed = count + 1, _run_cell(shell, source)
                continue
            elif language == "pycon":
                _run_doctest(shell, source)
            elif language == "console":
                _run_commands(source)
            elif language not in (None, "sh", "text"):
                raise AssertionError(f"A block in {language!r} would not be run:\n{source}")
            elif save_pictures and (image := re.fullmatch(r"!\[.*\]\((.*\.png)\)", source)):
                drawn = [each["data"] for each in shell.display_pub.outputs]
                for data in (each for each in drawn if "image/png" in each):
                    (page.parent / image[1]).write_bytes(data["image/png"])
            count, printed = count + (language in ("pycon", "console")), None
    return count


if __name__ == "__main__":
    for each in [Path(argument).resolve() for argument in sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            print(f"{each.name}: {run_page(each, save_pictures=True)} examples")
