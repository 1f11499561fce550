"""A trace and a recording that the first release wrote. In the trace, the costliest kernel has three lines."""

import json

import msgspec
import pytest
from playwright.sync_api import expect
from viz.browser import RELEASED

from tgd.client.profiling.summary import Summary
from tgd.client.profiling.tables import tabulate
from tgd.viz import files

OFTEN, ONCE = "reduce_768_768_768_4d500771", "reduce_1280_768_768_0ab47236"
VERDICT = (
    f"The bottleneck is compute (57% of the time), 57% of it in {OFTEN}, "
    "from 3 lines, most of all matmul (train.py:13)."
)


def test_a_trace_is_kept_whole_and_its_summary_is_worked_out_again():
    old, new = json.loads((RELEASED / "trace.json").read_text()), json.loads(files.read(RELEASED / "trace.json"))
    before, after = old["tgd"].pop("summary"), new["tgd"].pop("summary")
    assert new == old and (after["seconds"], after["devices"]) == (before["seconds"], before["devices"])
    rows = [line.split() for line in tabulate(msgspec.convert(after, Summary)).splitlines()]
    lines = [(kernel["name"], cost) for kernel in after["kernels"][::-1] for cost in kernel["lines"]]
    for (name, cost), row in zip(lines, before["kernels"], strict=True):
        assert (name, cost.pop("line")) == (row.pop("name"), row.pop("line")) and cost == pytest.approx(row, 1e-4)
    assert rows[3][:4] == [OFTEN, "3", "106.76", "ms"] and after["bottleneck"] == VERDICT
    assert ["host0#0", "to", "host1#0", "2", "3.4", "MiB", "45.29", "ms", "0.0391"] in rows


def test_a_trace_is_ranked_by_kernel_and_a_click_selects_that_very_row(show):
    page = show(RELEASED / "trace.json")
    expect(page.locator(".verdict")).to_have_text(VERDICT)
    names = page.locator(".summary tbody td:first-child")
    expect(names).to_have_text([OFTEN, *(f"matmul (train.py:{line})" for line in (13, 12, 14)), ONCE])
    for row, found in [(2, "1 found, 31.9 ms"), (0, "3 found, 107 ms"), (4, "1 found, 79.8 ms")]:
        names.nth(row).click()
        expect(page.locator(".summary [aria-current] td").first).to_have_text(names.nth(row).text_content())
        expect(page.get_by_role("status")).to_have_text(found)
    expect(page.locator(".source")).to_contain_text(f"void {ONCE}(")


def test_a_transfer_that_the_file_cuts_short_shows_its_true_times(show):
    page = show(RELEASED / "trace.json", "#265000,265200&find=send")
    page.keyboard.press("Enter")
    expect(page.locator(".facts h2")).to_have_text("send to host1#0host0#0 · COPY")
    expect(page.locator(".facts dl")).to_contain_text("Duration46.9 msSender to receiver39.5 ms")
    page.get_by_role("button", name="Other end").click()
    expect(page.locator(".facts dl")).to_contain_text("Duration23.6 msSender to receiver39.5 ms")
    expect(page.locator(".routes tbody td")).to_have_text(["host0#0 to host1#0", "2", "3.38 MiB", "45.3 ms", "0.0391"])
    assert "ipc:" not in page.locator("body").text_content()


def test_a_recording_opens_whole_and_says_what_it_lacks(show):
    path = RELEASED / "recording.json"
    assert files.read(path) == path.read_bytes()
    page, (_, compiled) = show(path), json.loads(path.read_text())["calls"]
    page.locator(".schedule td", has_text="map_3_f5b4e5ba").click()
    expect(page.locator(".call")).to_contain_text("compiled before the recording began")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".source")).to_have_text(compiled["source"])
    page.get_by_role("tab", name="rewrites").click()
    expect(page.get_by_role("status")).to_have_text(f"1 of {sum(len(r['steps']) for r in compiled['rewrites'])}")
