"""The injector's search, and the findings that it shows."""

import pytest
from playwright.sync_api import expect

RACE = """
def race(rank):
    if rank == 0:
        return [dist.recv(np.zeros(1)) for _ in range(2)]
    sim.compute(f"{rank} ms")
    dist.send(np.ones(1), dst=0)

lab.FaultInjector(race, 3)
"""


@pytest.mark.slow
def test_the_button_searches_and_a_finding_can_be_chosen(notebook):
    view = notebook.view(RACE)
    notebook.output.get_by_role("button", name="Find bugs").click()
    view.get_by_role("radio", name="late").first.click(timeout=60_000)
    expect(view.locator(".cl-symptom")).to_contain_text("gets the message of rank 2")
    expect(view.locator(".cl-parting circle")).to_have_count(1)
    view.get_by_role("radio", name="crashes").first.click()
    expect(view.locator(".cl-repeat")).to_contain_text("found = [Crash(")
    notebook.output.get_by_role("combobox", name="fault").select_option(label="Freeze")
    expect(view.locator("h3").first).to_contain_text("Freeze(")
