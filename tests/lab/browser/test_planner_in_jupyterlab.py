"""The planner and a folded run's dashboard, with a live kernel."""

import json

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

expect.set_options(timeout=60_000)

BREAKOUT = "<b class=injected>$x$</b>"
CONFIG = {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 128, "n_positions": 32}
PLANNER = """
planner = lab.Planner("gpt2", tp=[1, 2], pp=2, micro_batch=1, sharding=["none", "zero1"], top=3)
planner"""


def type_in(box, text):
    box.fill(text)
    box.press("Tab")


def test_keys_choose_a_layout_and_the_button_searches_again(notebook):
    view = notebook.view(PLANNER)
    expect(view).to_contain_text("Expect an error of")
    expect(view.locator(".cl-row-totals")).to_contain_text("× 4")
    view.locator(".cl-stacked div").first.focus()
    expect(view.get_by_role("tooltip")).to_contain_text("pipeline")

    type_in(notebook.output.get_by_label("nodes"), "2")
    expect(notebook.output).to_contain_text("The settings have changed")
    expect(view).to_contain_text("on 8 × h100")
    notebook.output.get_by_role("button", name="Search").click()
    expect(notebook.output.get_by_text("Simulating the best")).to_be_visible()
    expect(view).to_contain_text("on 16 × h100")
    expect(notebook.output).not_to_contain_text("The settings have changed")

    view.get_by_role("radio").first.press("ArrowUp")
    name = view.locator("tr:has(:checked) label").inner_text().splitlines()[0]
    expect(view.locator(".cl-timeline h4")).to_contain_text(f"One step: {name}")
    is_last = "planner.prediction is planner.ranking[-1] is not planner.ranking[0]"
    expect(notebook.show(is_last)).to_contain_text("True")


def test_long_names_leave_room_for_the_bars(notebook):
    view = notebook.view(
        "lab.Planner('mixtral-8x7b', nodes=4, tp=2, pp=2, ep=8, micro_batch=1, virtual_stages=4, "
        "recompute='selective', top=2)"
    )
    assert view.locator(".cl-table").evaluate("(box) => box.scrollWidth <= box.clientWidth")


def test_errors_and_uploads_stay_text_and_lose_nothing(notebook):
    view = notebook.view(PLANNER)
    search = notebook.output.get_by_role("button", name="Search")
    rows = view.get_by_role("radio").count()
    type_in(notebook.output.get_by_label("config", exact=True), BREAKOUT)
    search.click()
    expect(view.get_by_role("alert")).to_contain_text(f"Cannot read {BREAKOUT}")
    expect(view.get_by_role("radio")).to_have_count(rows)

    content = json.dumps(CONFIG | {"model_type": BREAKOUT, "sliding_window": 8}).encode()
    with notebook.page.expect_file_chooser() as chooser:
        notebook.output.get_by_role("button", name="Upload").click()
    chooser.value.set_files({"name": "mine.json", "mimeType": "text/json", "buffer": content})
    expect(notebook.output.get_by_label("model")).to_have_value("mine.json (uploaded)")
    search.click()
    expect(view.get_by_role("alert")).to_contain_text("mine.json describes a sliding window")
    expect(view.locator("h4").first).to_contain_text(BREAKOUT)
    expect(notebook.page.locator(".injected")).to_have_count(0)


def test_a_rank_that_was_not_simulated_selects_its_representative(notebook):
    view = notebook.view("""
from simulators.planning import Layout, Transformer, simulate_step
model = Transformer(layers=2, width=64, heads=4, vocabulary=128, sequence=32)
lab.show(simulate_step(model, Layout(pp=2), sim.Topology.preset("dgx-h100")))
""")
    view.get_by_role("button", name="rank 2", exact=True).click()
    expect(view.locator(".cl-memory")).to_contain_text("Rank 0 was simulated in place of rank 2.")
    expect(view.locator(".cl-memory")).to_contain_text("Rank 0 (× 4) peaks at")
    expect(view.locator(".cl-timeline .cl-row")).to_have_count(1)
