"""A student passes an exercise, saves the lesson, and finds it ticked in the index."""

import shutil

import nbformat
import pytest
from jupyter_session import Notebook
from playwright.sync_api import expect

from lab import course

pytestmark = pytest.mark.slow

ANSWER = """from lab.exercises import tour as exercises
exercises.keep_in_step.check(exercises.keep_in_step.solution)"""


def test_a_saved_pass_is_ticked_and_its_link_opens_the_copy(browser, server):
    folder = server[0] / "my course"
    shutil.copytree(course.SOURCE, folder)
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell("")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "try 1.ipynb")
    lesson = Notebook(browser, *server, "my course/try 1.ipynb")
    expect(lesson.show(ANSWER)).to_contain_text("Passed")
    lesson.do("docmanager:save")
    lesson.page.close()

    index = Notebook(browser, *server, "my course/index.ipynb")
    table = index.page.locator(".jp-OutputArea-output table")
    # The stored output is not trusted, so this is what JupyterLab's sanitizer has left of it.
    expect(table.locator("td").first).to_have_css("text-align", "left")
    expect(table.get_by_text("✗").first).to_have_css("color", "rgb(204, 102, 0)")

    index.do("notebook:run-all-cells")
    expect(table.get_by_title("Passed")).to_have_text(["✓ Keep in step"])
    table.get_by_role("link", name="1. The tour").click()
    index.page.wait_for_function(
        "jupyterapp.shell.currentWidget.context.path == 'my course/try 1.ipynb'"
    )
    index.page.close()
