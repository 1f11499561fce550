import contextlib
import json

from playwright.sync_api import expect

from tgd import Tensor, UOp, dtypes
from tgd.client.recording import record_rewrites
from tgd.compiler import Op, PatternMatcher, UPat, graph_rewrite, track_rewrites

X = UOp(Op.MATH, dtypes.int32, (), "x")
MARKUP = "<img src=x onerror=alert(1)>"


def drop_times_one(x):
    return x


def double(x):
    return x << 1


RULES = PatternMatcher(
    [
        (UPat(Op.MUL, src=(UPat.var("x"), UPat(Op.CONST, arg=1))), drop_times_one),
        (UPat(Op.ADD, src=(UPat.var("x"), UPat.var("x"))), double),
    ]
)


def recorded(folder, root, matcher=RULES, name="mine", **options):
    with contextlib.suppress(RecursionError), record_rewrites(folder / "r.json"):
        track_rewrites(name=name)(lambda: graph_rewrite(root, matcher, **options))()
    return folder / "r.json"


def titles(parent, kind=""):
    return sorted(parent.locator(f".node{kind} text:first-of-type").all_text_contents())


def test_stepping_shows_the_whole_graph_with_the_change_marked(show, tmp_path):
    page = show(recorded(tmp_path, (X * 1 + X) - 7))
    before, after = (page.locator(".sides .graph").nth(side) for side in (0, 1))
    assert titles(before) == ["ADD", "MATH x", "MUL (•, 1)", "SUB (•, 7)"]
    assert titles(after) == ["ADD", "MATH x", "SUB (•, 7)"]
    assert (titles(before, ".removed"), titles(after, ".added")) == (["MUL (•, 1)"], ["MATH x"])
    expect(page.locator(".source")).to_contain_text("def drop_times_one(x):")
    expect(page.locator(".caption")).to_contain_text(f"test_recording_page.py:{drop_times_one.__code__.co_firstlineno}")
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("status")).to_have_text("2 of 2")
    assert (titles(before), titles(after)) == (["ADD", "MATH x", "SUB (•, 7)"], ["MATH x", "SHL (•, 1)", "SUB (•, 7)"])
    assert (titles(before, ".removed"), titles(after, ".added")) == (["ADD"], ["SHL (•, 1)"])
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    page.get_by_role("button", name="Back").click()
    expect(page.locator(".steps [aria-current]")).to_have_text("drop_times_one")


def test_a_top_down_rewrite_is_stepped_in_its_own_order(show, tmp_path):
    page = show(recorded(tmp_path, X * 1 + X * 1, bottom_up=False))
    after = page.locator(".sides .graph").last
    assert titles(after) == ["MATH x", "MUL (•, 1)", "SHL (•, 1)"]
    page.keyboard.press("ArrowRight")
    assert titles(after) == ["MATH x", "SHL (•, 1)"]


def test_the_steps_of_every_real_rewrite_lead_to_its_result(show, run):
    script = """async () => {
        const { Nodes } = await import("./recording/nodes.js");
        const file = await (await fetch("file")).json(), nodes = new Nodes(file.nodes);
        return file.calls.flatMap((call) => call.rewrites).filter(({ steps }) => steps.length).map((rewrite) => {
            const sides = rewrite.steps.map((_, index) => nodes.step(rewrite, index));
            const isPresent = sides.every(([old]) => nodes.under([old.root]).has(old.focus));
            return isPresent && sides.at(-1)[1].root === rewrite.after;
        });
    }"""
    verdicts = show(run / "recording.json").evaluate(script)
    assert len(verdicts) > 5 and all(verdicts)


def test_a_large_graph_is_shown_in_parts(show, tmp_path):
    node = X * 1
    for number in range(5000):
        node -= number
    page = show(recorded(tmp_path, node))
    before = page.locator(".sides .graph").first
    expect(before.locator(".note")).to_contain_text("11 of 5,002 nodes")
    before.get_by_role("button", name="More").click()
    expect(before.locator(".node")).to_have_count(33)
    before.get_by_role("button", name="Fit").click()
    before.locator(".fringe").click()
    expect(before.locator(".fringe")).to_have_count(2)


def test_endless_rules_can_be_stepped_and_names_stay_text(show, tmp_path):
    endless = PatternMatcher([(UPat(Op.NEG, name="x"), lambda x: x * 2)])
    page = show(recorded(tmp_path, -UOp(Op.MATH, dtypes.int32, (), MARKUP), endless, MARKUP))
    expect(page.locator(".heading .error")).to_contain_text("RecursionError: the rules never stop")
    assert titles(page.locator(".sides .graph").last) == ["MATH", "MUL (•, 2)", "NEG"]
    for part in (".calls", ".heading", ".sides"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(1)


def test_a_schedule_leads_to_each_kernels_graphs_and_source(show, run):
    page = show(run / "recording.json")
    sources = json.loads((run / "trace.json").read_text())["tgd"]["sources"]
    product, sums = sources
    expect(page.locator(".schedule td:nth-child(2)")).to_have_text([product, "transfer", sums])
    expect(page.locator(".schedule .edge")).to_have_count(2)
    page.locator(".schedule td", has_text=product).click()
    expect(page.locator("h2")).to_have_text(product)
    assert {"RANGE (53)", "RANGE (59)", "ADD (•, 1.0)", "REDUCE ADD"} <= set(loops := titles(page))
    assert not any(title.startswith("CONST") for title in loops)
    page.get_by_role("tab", name="source").click()
    expect(page.locator(".source")).to_contain_text(sources[product].split("\n\n")[-1])
    page.keyboard.press("ArrowDown")
    expect(page.locator(".source")).to_contain_text(sources[sums].split("\n\n")[-1])
    page.go_back()
    expect(page.locator("h2")).to_have_text(product)


def test_a_kernel_that_was_compiled_earlier_opens_with_its_source(show, cluster, tmp_path):
    x = Tensor([1.0] * 61, cluster.devices[0]).realize()
    with record_rewrites() as earlier:
        (x * x).realize()
    with record_rewrites(tmp_path / "r.json") as later:
        (x * x).to(cluster.devices[2]).realize()
    [(name, source)] = later.cached.items()
    assert name == earlier.calls[1].kernel and not earlier.cached
    page = show(tmp_path / "r.json")
    page.locator(".schedule .node", has_text=name).click()
    expect(page.locator("h2")).to_have_text(name)
    expect(page.locator(".source")).to_have_text(source)
    assert source.split("\n\n")[-1] in earlier.calls[1].source
