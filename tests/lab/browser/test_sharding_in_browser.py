"""The view of a sharded tensor, as a saved page."""

import pytest
from playwright.sync_api import expect

import lab
from simulators.parallel import Shard


@pytest.mark.slow
def test_the_keys_lead_from_card_to_card_and_each_tells_its_senders(browser, tmp_path):
    lab.ShardingView((5, 7), (4,), [Shard(0)], to=[Shard(1)]).save_html(tmp_path / "view.html")
    with browser.new_context(offline=True) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.goto((tmp_path / "view.html").as_uri())
        expect(page.locator(".cl-piece")).to_have_count(3 + 4 * 3)
        for key in ["Tab", *["ArrowRight"] * 5]:
            page.keyboard.press(key)
        expect(page.get_by_role("tooltip")).to_contain_text("[4:5, 2:4] (8 B) from rank 2")
    assert errors == []
