import json

import pytest
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)></script>"


@pytest.fixture
def trace(run):
    return json.loads((run / "trace.json").read_text())


def slices(trace, **fields):
    return [event for event in trace["traceEvents"] if event["ph"] == "X" and fields.items() <= event.items()]


def around(event):
    """An address in which the slice takes the middle half of the view."""
    return f"#{event['ts'] - event['dur'] / 2},{event['ts'] + 1.5 * event['dur']}"


def point(page, lane, share=0.5):
    """On the canvas, beside a lane's label."""
    label, canvas = lane.bounding_box(), page.locator("canvas").bounding_box()
    return canvas["x"] + share * canvas["width"], label["y"] + 11


def lane(page, name, pid):
    return page.locator(".labels > div", has_text=name).nth(pid - 1)


def colour_at(page, x, y):
    script = """async ([x, y]) => {
        for (const _ of "12") await new Promise(requestAnimationFrame);
        const canvas = document.querySelector("canvas"), box = canvas.getBoundingClientRect();
        return [...canvas.getContext("2d").getImageData(x - box.x, y - box.y, 1, 1).data].slice(0, 3);
    }"""
    return page.evaluate(script, [x, y])


def test_all_hosts_and_the_summary_are_shown(show, run, trace):
    page, summary = show(run / "trace.json"), trace["tgd"]["summary"]
    names = ["client", *(device["name"].rpartition("/")[2] for device in summary["devices"])]
    expect(page.locator(".labels .process")).to_have_text(names)
    expect(page.locator(".devices > span")).to_have_text(names[1:])
    expect(page.locator(".verdict")).to_contain_text(summary["bottleneck"][:25])
    expect(page.locator(".summary tbody td:first-child")).to_have_text(
        [kernel["name"] for kernel in summary["kernels"]]
    )
    expect(page.locator("header")).to_contain_text(f"{len(slices(trace))} events")


def test_a_kernel_is_drawn_where_it_ran_and_a_click_gives_its_source(show, run, trace):
    kernel = slices(trace, cat="kernel")[0]
    page = show(run / "trace.json", around(kernel))
    compute = lane(page, "COMPUTE", kernel["pid"])
    inside = colour_at(page, *point(page, compute, 0.7))
    assert max(inside) - min(inside) > 50
    assert min(colour_at(page, *point(page, compute, 0.2))) > 220
    page.mouse.click(*point(page, compute))
    expect(page.locator(".tooltip")).to_contain_text(kernel["name"])
    expect(page.locator(".facts")).to_contain_text(kernel["args"]["line"])
    assert page.locator(".source").text_content().strip() == trace["tgd"]["sources"][kernel["name"]].strip()
    expect(page.locator(".summary [aria-current]")).to_contain_text(kernel["name"])
    page.mouse.click(*point(page, compute, 0.1))
    expect(page.locator(".source")).to_have_count(0)


def test_a_send_leads_to_its_receive(show, run, trace):
    start, finish = (next(event for event in trace["traceEvents"] if event["ph"] == ph) for ph in "sf")
    [send], [receive] = (slices(trace, pid=end["pid"], tid=end["tid"], ts=end["ts"]) for end in (start, finish))
    page = show(run / "trace.json", around(send))
    page.mouse.click(*point(page, lane(page, "COPY", send["pid"])))
    expect(page.locator(".facts")).to_contain_text(f"{53 * 53 * 4 / 1024:.0f} KiB")
    page.get_by_role("button", name="Other end").click()
    receiver = page.locator(".labels .process").nth(receive["pid"]).text_content()
    expect(page.locator(".facts h2")).to_have_text(f"{receive['name']}{receiver} · COPY")


def test_an_arrow_joins_a_send_to_its_receive(show, tmp_path, trace):
    start = next(event for event in trace["traceEvents"] if event["ph"] == "s")
    for event in trace["traceEvents"]:
        if event["ph"] in "sf" or event.get("cat") == "copy":
            event |= {"ts": 150, "dur": 10}
    (tmp_path / "t").write_text(json.dumps(trace))
    page = show(tmp_path / "t", "#100,200")
    x, y = point(page, page.locator(".labels .process").nth(start["pid"] + 1))
    assert max(colour_at(page, x, y)) < 220 < min(colour_at(page, x + 20, y))


def test_the_pointer_and_the_keys_zoom_and_pan(show, run):
    page = show(run / "trace.json", "#1000,2000")
    compute = lane(page, "COMPUTE", 1)

    def assert_shows(start, end):
        script = "want => location.hash.slice(1).split(',').every((time, at) => Math.abs(time - want[at]) < 3)"
        page.wait_for_function(script, arg=[start, end])

    def drag(first, last):
        page.mouse.move(*point(page, compute, first))
        page.mouse.down()
        page.mouse.move(*point(page, compute, last))
        page.mouse.up()

    drag(0.75, 0.25)
    assert_shows(1500, 2500)
    page.keyboard.down("Shift")
    drag(0.2, 0.8)
    page.keyboard.up("Shift")
    assert_shows(1700, 2300)
    page.mouse.move(*point(page, compute, 0.25))
    page.mouse.wheel(0, -231)  # which doubles
    assert_shows(1775, 2075)
    page.keyboard.press("w")
    page.keyboard.press("d")
    assert_shows(1865, 2065)
    page.keyboard.press("0")
    page.wait_for_function("() => !location.hash")


def test_a_search_dims_the_rest_and_a_row_of_the_summary_finds_its_kernel(show, run, trace):
    first, *_, last = slices(trace, cat="kernel")
    page = show(run / "trace.json", around(first))
    at = point(page, lane(page, "COMPUTE", first["pid"]), 0.7)
    plain = colour_at(page, *at)
    page.get_by_role("searchbox").fill(last["name"].upper())
    expect(page.get_by_role("status")).to_contain_text("1 found")
    assert min(colour_at(page, *at)) > 220 > min(plain)
    page.locator(".summary tbody tr", has_text=first["name"]).click()
    expect(page.locator(".source")).to_contain_text(f"void {first['name']}(")
    assert colour_at(page, *at) == plain


def test_a_line_marks_the_end_of_a_call_and_a_crowd_of_transfers_keeps_its_times(show, tmp_path, trace):
    copy = {"ph": "X", "name": "send", "cat": "copy", "pid": 1, "tid": 1, "dur": 1, "args": {"full_duration_us": 50}}
    mark = {"ph": "X", "name": "token 1", "cat": "mark", "pid": 0, "tid": 0, "ts": 0, "dur": 60}
    trace["traceEvents"] = [*(e for e in trace["traceEvents"] if e["ph"] == "M"), mark]
    trace["traceEvents"] += [copy | {"ts": start} for start in range(50)]
    (tmp_path / "t").write_text(json.dumps(trace))
    page = show(tmp_path / "t", "#1,99&find=send&event=1")
    expect(page.get_by_role("status")).to_have_text("50 found, 2.5 ms")
    expect(page.locator(".facts")).to_contain_text("Duration50 µs")
    assert lane(page, "COPY", 1).bounding_box()["height"] == 8 * 22
    x, y = point(page, lane(page, "COMPUTE", 1), 59 / 98)
    assert min(max(colour_at(page, x + shift, y)) for shift in (-1.5, -0.5, 0.5)) < 190 < min(colour_at(page, x + 9, y))


def test_memory_is_shown_over_time(show, tmp_path, trace):
    counter = {"ph": "C", "name": "memory", "pid": 1}
    samples = [
        counter | {"ts": time, "args": {"bytes": size << 20}} for time, size in [(0, 1), (40, 8), (60, 2), (100, 0)]
    ]
    trace["traceEvents"] = [event for event in trace["traceEvents"] if event["ph"] == "M"] + samples
    (tmp_path / "t").write_text(json.dumps(trace))
    page = show(tmp_path / "t")
    memory = lane(page, "MEMORY", 1)
    expect(memory).to_contain_text("peak 8 MiB")
    for share, text, is_filled in [(0.25, "1 MiB", False), (0.55, "8 MiB", True), (0.75, "2 MiB", False)]:
        page.mouse.move(*point(page, memory, share))
        expect(page.locator(".tooltip b")).to_have_text(text)
        assert (colour_at(page, *point(page, memory, share)) != [255] * 3) == is_filled


def test_names_stay_text_and_losses_are_told(show, tmp_path, trace):
    kernel, notes = slices(trace, cat="kernel")[0], trace["tgd"]
    for named in [kernel, *notes["summary"]["devices"], *(e["args"] for e in trace["traceEvents"] if e["ph"] == "M")]:
        named["name"] = MARKUP
    kernel["args"] |= {"line": MARKUP, "constructor": {"onclick": MARKUP}}
    notes["summary"]["kernels"][0] |= {"name": MARKUP, "line": MARKUP}
    notes["summary"]["bottleneck"] = notes["sources"][MARKUP] = notes["clocks"][0]["host"] = MARKUP
    notes["dropped"] = {MARKUP: 1234}
    (path := tmp_path / "<img src=é>").write_text(json.dumps(trace))
    page = show(path)
    page.locator(".summary tbody tr").first.click()
    for part in (".verdict", ".labels", ".devices", ".summary table", ".clocks", ".facts h2", ".facts dl", ".source"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    expect(page.locator(".verdict")).to_contain_text("dropped 1,234 events")
    expect(page.locator("h1")).to_have_text(path.name)
    expect(page.locator("img")).to_have_count(1)


def test_a_reload_shows_the_file_as_it_is_now(show, tmp_path, trace):
    trace["traceEvents"] = []
    trace["tgd"]["summary"] |= {"seconds": 0, "kernels": []}
    (tmp_path / "t").write_text(json.dumps(trace))
    page = show(tmp_path / "t")
    expect(page.locator(".summary")).to_contain_text("No kernel ran.")
    (tmp_path / "t").write_text(json.dumps(trace)[:-9])
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("is cut short")
