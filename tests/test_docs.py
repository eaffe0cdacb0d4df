"""The manual says what the code does. `make docs` checks its links."""

import importlib
import importlib.util
import re
import warnings
from pathlib import Path

import pytest
from page_examples import run_page
from public_api import LISTED

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WITH_EXAMPLES = {
    page: text
    for page in PAGES
    if re.search("^```(python|pycon|console)", text := page.read_text("utf-8"), re.M)
}
STARTS_PROCESSES = re.compile(r'^```console|backend="|lab\.sweep\(', re.M)
SIMULATE_LARGE_MODELS = "large-models.md", "planning.md"


@pytest.mark.parametrize("module", LISTED)
def test_the_public_names_are_those_in_the_docs(module):
    assert sorted(importlib.import_module(module).__all__) == sorted(LISTED[module])


def case(page):
    is_slow = STARTS_PROCESSES.search(WITH_EXAMPLES[page]) or page.name in SIMULATE_LARGE_MODELS
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("page", list(map(case, WITH_EXAMPLES)))
def test_every_example_does_what_its_page_shows(page, tmp_path, monkeypatch, request, needs):
    if 'device="cuda")' in WITH_EXAMPLES[page]:
        request.getfixturevalue("cupy")
    if "torchrun --" in WITH_EXAMPLES[page] and "```console" in WITH_EXAMPLES[page]:
        needs(importlib.util.find_spec("torch"), "PyTorch")
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        assert run_page(page) > 0


@pytest.mark.parametrize(
    "block",
    [
        "```python\n1 / 0\n```",
        "```python\nprint(1)\n```\n\n```text\n2\n```",
        "```pycon\n>>> 1\n2\n```",
        "```console\n$ false\n```",
        "```py\nprint(1)\n```",
    ],
)
def test_a_wrong_example_is_noticed(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (page := tmp_path / "page.md").write_text(block)
    with pytest.raises(AssertionError):
        run_page(page)


def test_every_page_is_in_the_index():
    linked = re.findall(r"\]\(([^)]+)\)", (ROOT / "docs/index.md").read_text("utf-8"))
    pages = {page.relative_to(ROOT / "docs").as_posix() for page in PAGES[1:]}
    assert pages - set(linked) == {"index.md"}
