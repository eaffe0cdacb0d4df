"""Write `simulators/tensors/methods.pyi`, the list of Tensor's methods for static tools.

Run this after you add an op, or change its signature or the first line of its docstring.
tests/tensors/test_static_tools.py fails until you do.
"""

import ast
import inspect
import subprocess
import sys
import textwrap
from itertools import groupby
from pathlib import Path

from simulators import Tensor

STUB = Path(__file__).parents[1] / "simulators" / "tensors" / "methods.pyi"

HEAD = '''"""Every method that the ops attach to `Tensor`, for editors and type checkers.

Python never runs this file, and `tools/write_tensor_stub.py` writes it. The code and the whole
docstring of a method are in the file that the comment above its group names.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, Unpack

import numpy as np

from simulators.autograd.engine import Tensors
from simulators.autograd.hooks import Handle
from simulators.tensors.ops.creation import TensorOptions
from simulators.tensors.ops.random import Generator
from simulators.tensors.ops.selection import Picked
from simulators.tensors.shapes import Dims
from simulators.tensors.sparse.tensor import MemoryLayout
from simulators.tensors.tensor import Tensor
'''
NAMED_LIKE_TYPES = ("bool", "float", "int", "type")
FROM_OBJECT = ("__repr__", "__format__")  # type checkers know these of every class


def source_function(name: str):
    """Return the function whose `def` has the signature of this method or property."""
    member = vars(Tensor)[name]
    if hasattr(member, "__signature__"):  # `add_` is made from `add`
        member = vars(Tensor)[name.removesuffix("_")]
    return inspect.unwrap(member.fget if isinstance(member, property) else member)


def file_of(name: str) -> str:
    return source_function(name).__module__.removeprefix("simulators.").replace(".", "/") + ".py"


def attached_names() -> list[str]:
    """Return the methods and properties that other files add to the class, file by file."""
    names = [
        name
        for name, member in vars(Tensor).items()
        if (inspect.isfunction(member) or isinstance(member, property)) and name not in FROM_OBJECT
    ]
    own = ("tensors/tensor.py", "tensors/ops/missing.py")
    return sorted((name for name in names if file_of(name) not in own), key=file_of)


def works_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name.startswith("__i") and f"__r{name[3:]}" in vars(Tensor)  # such as `__iadd__`
    return name.endswith("_")


def declaration(name: str) -> str:
    """Return the method's `def`, with the first line of its docstring for a body."""
    member = vars(Tensor)[name]
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(source_function(name)))).body
    definition.args.args[0] = ast.arg("self")
    returns = "Self" if works_in_place(name) else ast.unparse(definition.returns)
    head = f"def {name}({ast.unparse(definition.args)}) -> {returns}:"
    if name in ("__eq__", "__ne__"):
        return f"{head} ...  # type: ignore[override]"  # those of `object` return a bool
    if name.startswith("__"):
        return f"{head} ..."
    decorator = "@property\n" if isinstance(member, property) else ""
    return f'{decorator}{head}\n    """{inspect.getdoc(member).splitlines()[0]}"""'


def class_body(names: list[str]) -> str:
    groups = [
        "\n".join([f"# {file}", *map(declaration, group)])
        for file, group in groupby(names, file_of)
    ]
    return textwrap.indent("\n\n".join(groups), "    ")


def stub() -> str:
    names = attached_names()
    return (
        f"{HEAD}\nclass _NamedLikeTypes:\n"
        '    """These stand apart, since beside them an annotation `int` would mean the method."""'
        f"\n\n{class_body([name for name in names if name in NAMED_LIKE_TYPES])}\n\n"
        "class TensorMethods(_NamedLikeTypes):\n"
        f"{class_body([name for name in names if name not in NAMED_LIKE_TYPES])}\n"
    )


if __name__ == "__main__":
    STUB.write_text(stub(), "utf-8")
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", STUB], check=True)
