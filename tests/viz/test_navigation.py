"""The address, the keys and the layout, in both views."""

import pytest
from playwright.sync_api import expect
from viz.browser import RELEASED

TRACE, RECORDING = RELEASED / "trace.json", RELEASED / "recording.json"


def reloaded(page, *parts):
    """The texts of these parts, which have to be the same after a reload."""
    texts = [page.locator(part).text_content() for part in parts]
    wanted = page.get_by_role("searchbox").input_value()
    page.reload()
    for part, text in zip(parts, texts):
        expect(page.locator(part)).to_have_text(text)
    expect(page.get_by_role("searchbox")).to_have_value(wanted)
    return texts


def test_enter_zooms_to_a_match_and_hands_the_keys_back_and_the_address_keeps_it_all(show):
    page, parts = show(TRACE), (".labels .span", ".tally", ".facts", ".summary [aria-current]")
    page.keyboard.press("/")
    page.keyboard.type("768_768_768")
    page.keyboard.press("Enter")
    expect(page.locator(".labels .span")).to_have_text("146 ms in view")  # three times the call of line 13
    page.keyboard.press("Shift+Enter")
    page.keyboard.press("w")
    expect(page.get_by_role("searchbox")).to_have_value("768_768_768")
    span, found, facts, _ = reloaded(page, *parts)
    assert (span, found) == ("63.9 ms in view", "3 found, 107 ms") and "train.py:12" in facts
    page.locator(".beneath", has_text="train.py:14").click()
    assert reloaded(page, *parts)[-1].startswith("matmul (train.py:14)")
    page.locator(".source").click()
    page.keyboard.press("ArrowRight")
    page.wait_for_function("() => document.querySelector('.source').scrollLeft > 0")
    expect(page.locator(".facts")).to_contain_text("train.py:14")
    page.keyboard.press("Escape")
    page.keyboard.press("0")
    page.wait_for_function("() => !location.hash")


def test_a_recordings_address_keeps_the_tab_the_search_and_the_step(show):
    page, parts = show(RECORDING), ("h2", "[aria-selected=true]", ".progress", ".caption")
    page.get_by_role("searchbox").fill("add (train.py:")
    page.keyboard.press("Enter")
    page.get_by_role("tab", name="rewrites").click()
    page.get_by_role("checkbox").check()
    page.locator(".steps .rewrite").first.click()
    for key in ("ArrowRight", "ArrowDown", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    name, tab, step, _ = reloaded(page, *parts)
    assert (name, tab) == ("map_3_61fab302", "rewrites") and step.startswith("5 of")
    expect(page.locator(".calls button:visible")).to_have_count(1)
    page.keyboard.press("Escape")
    page.get_by_role("tab", name="source").click()
    page.locator(".source").click()
    page.keyboard.press("ArrowUp")
    page.go_back()
    expect(page.locator(".progress")).to_have_text(step)


@pytest.mark.parametrize(
    ("path", "fragment"), [(TRACE, "#&event=3"), (RECORDING, "#1/rewrites")], ids=["trace", "rules"]
)
def test_nothing_sticks_out_of_a_narrow_window(show, path, fragment):
    page = show(path, fragment)
    script = """() => [...document.querySelectorAll("header *, button, table, canvas, .graph, .source, .facts")]
        .filter((node) => node.getBoundingClientRect().right > innerWidth).map((node) => node.outerHTML)"""
    for width in (360, 700, 900):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate(script) == []
        assert page.locator("canvas, .graph").first.bounding_box()["width"] > 240


def test_the_rulers_labels_are_whole(show):
    page = show(TRACE)
    script = """async (hash) => {
        const context = document.querySelector("canvas").getContext("2d"), labels = [];
        context.fillText = (text, x) =>
            /^[\\d.]+ m?s$/.test(text) && labels.push([x, x + context.measureText(text).width]);
        location.hash = hash;
        while (!labels.length) await new Promise(requestAnimationFrame);
        return labels.every(([left, right]) => left >= 0 && right <= context.canvas.clientWidth);
    }"""
    assert all(page.evaluate(script, f"{start},{start + 10_000}") for start in (100_050, 100_150, 100_900))
