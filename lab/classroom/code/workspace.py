"""Running parts of a program, as a notebook's kernel would."""

import ast
import linecache
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from lab import magic
from lab.classroom.code.statements import ParsedCode


class Workspace:
    """A fresh `__main__`, in which chosen statements of a program are run.

    Attributes:
        errors: What went wrong with each statement that failed, by its index.
    """

    def __init__(self, program: ParsedCode) -> None:
        self._program, self.errors = program, dict[int, str]()
        self._main = sys.modules["__main__"] = ModuleType("__main__")
        vars(self._main).update(get_ipython=cache(self._shell), display=print, __file__="main.py")
        random.seed(0)  # so that the marks are the same each time
        np.random.seed(0)
        for name, lines in _lines_by_name(program).items():
            linecache.cache[name] = 0, None, lines, name  # verdicts quote the source

    def run(
        self,
        indices: Sequence[int],
        stopped: Mapping[int, str] | None = None,
        announce: Callable[[int], None] = lambda at: None,
    ) -> None:
        """Run these statements, but not those that had to be `stopped` before. None raises.

        One that lacks a name is tried again after the rest, in case the cells are out of order.
        """
        self.errors |= {at: why for at, why in (stopped or {}).items() if at in indices}
        waiting = [at for at in indices if at not in self.errors]
        while waiting:
            tried, waiting = waiting, []
            for at in tried:
                announce(at)
                statement = self._program.statements[at]
                self.errors.pop(at, None)
                try:
                    exec(statement.code, vars(self._main))
                except BaseException as error:  # even SystemExit is only this statement's failure
                    self.errors[at] = f"{type(error).__name__} at {statement.place}: {error}"
                    waiting += [at] * isinstance(error, NameError)
            if waiting == tried:
                break

    def evaluate(self, expression: ast.expr, cell: str) -> Any:
        """Return the value of an expression, or raise what it does."""
        return eval(compile(ast.Expression(expression), cell, "eval"), vars(self._main))

    def _shell(self) -> InteractiveShell:
        """Few answers need a magic, and a shell takes a while to start."""
        config = Config({"HistoryManager": {"enabled": False}})
        shell = InteractiveShell.instance(config=config)
        shell.user_module, shell.user_ns = self._main, vars(self._main)
        sys.modules["__main__"] = self._main
        magic.register(shell)
        return shell


def _lines_by_name(program: ParsedCode) -> dict[str, list[str]]:
    """The paragraphs of a script share its name, and each is padded to begin at its own line."""
    found: dict[str, list[str]] = {}
    for cell in program.cells:
        lines = found.setdefault(cell.name, [])
        lines += cell.source.splitlines(keepends=True)[len(lines) :]
    return found
