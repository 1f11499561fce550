import functools
import inspect
import threading
import weakref

import pytest

from tgd import Tensor, UOp, dtypes
from tgd.client.recording import record_rewrites
from tgd.compiler import Op, PatternMatcher, UPat, graph_rewrite, track_rewrites

X = UOp(Op.MATH, dtypes.int32, (), "x")


def drop_times_one(x):
    return x


def scale(ctx, c):
    return c.like(ctx[c.arg]) if c.arg in ctx else None


DROP = PatternMatcher([(UPat(Op.MUL, src=(UPat.var("x"), UPat(Op.CONST, arg=1))), drop_times_one)])
SCALE = PatternMatcher([(UPat.cvar("c"), scale)])


def helper(*args, **options):
    return graph_rewrite(*args, **options)


@track_rewrites
def tracked(*args, **options):
    return helper(*args, **options)


def spell(recording, number):
    node = recording.nodes[number]
    return f"{node.op}({', '.join(spell(recording, source) for source in node.src)})" if node.src else node.arg


def story(recording, rewrite):
    names = [rule.place.function for rule in recording.rules]
    return [(names[s.rule], spell(recording, s.before), spell(recording, s.after)) for s in rewrite.steps]


def test_each_rewrite_has_a_numbered_name_the_inner_place_and_its_rules():
    with record_rewrites() as recording:
        assert tracked(X * 1 + 2, DROP) is X + 2
        tracked(X, DROP)
    assert [call.name for call in recording.calls] == ["tracked 1", "tracked 2"]
    [first], [second] = (call.rewrites for call in recording.calls)
    assert (first.name, first.place.file, first.place.line) == (
        "helper 1",
        __file__,
        inspect.getsourcelines(helper)[1] + 1,
    )
    assert (spell(recording, first.before), spell(recording, first.after)) == ("ADD(MUL(x, 1), 2)", "ADD(x, 2)")
    assert story(recording, first) == [("drop_times_one", "MUL(x, 1)", "x")]
    [rule] = recording.rules
    assert (rule.place.file, rule.place.line) == (__file__, inspect.getsourcelines(drop_times_one)[1])
    assert second.steps == [] and second.before == second.after


@pytest.mark.parametrize(
    ("bottom_up", "expected"),
    [
        (True, [("scale", "5", "7"), ("drop_times_one", "MUL(ADD(x, 7), 1)", "ADD(x, 7)")]),
        (False, [("drop_times_one", "MUL(ADD(x, 5), 1)", "ADD(x, 5)"), ("scale", "5", "7")]),
    ],
)
def test_both_directions_are_recorded_with_a_context(bottom_up, expected):
    with record_rewrites() as recording:
        assert tracked((X + 5) * 1, DROP + SCALE, {5: 7}, bottom_up=bottom_up) is X + 7
    assert story(recording, recording.calls[0].rewrites[0]) == expected


def test_the_innermost_tracked_function_gets_a_rewrite():
    @track_rewrites(name="outside")
    def outer():
        graph_rewrite(tracked(X * 1, DROP) + 5, SCALE, {5: 7})

    with record_rewrites() as recording:
        outer()
    found = [(call.name, call.parent, [story(recording, r)[0][0] for r in call.rewrites]) for call in recording.calls]
    assert found == [("outside 1", None, ["scale"]), ("tracked 1", 0, ["drop_times_one"])]


def test_a_rewrite_within_a_rule_is_one_of_its_own():
    nested = PatternMatcher([(UPat(Op.NEG, name="node"), functools.partial(lambda node: helper(node.src[0], DROP)))])
    with record_rewrites() as recording:
        tracked(-(X * 1), nested)
    outer, inner = (story(recording, rewrite) for rewrite in recording.calls[0].rewrites)
    assert (outer, inner) == ([("<lambda>", "NEG(MUL(x, 1))", "x")], [("drop_times_one", "MUL(x, 1)", "x")])


def test_what_came_before_an_error_is_kept_and_written(tmp_path):
    with pytest.raises(TypeError), record_rewrites(tmp_path / "r.json") as recording:
        tracked((X * 1) + -X, DROP + PatternMatcher([(UPat(Op.NEG), lambda: 1 + None)]))
    [call] = recording.calls
    assert call.error.startswith("TypeError: unsupported operand")
    assert story(recording, call.rewrites[0]) == [("drop_times_one", "MUL(x, 1)", "x")]
    assert call.rewrites[0].after is None
    assert "def drop_times_one(x):" in (tmp_path / "r.json").read_text()


def test_results_shared_from_an_earlier_call_are_noted():
    done = {}
    with record_rewrites() as recording:
        tracked(X * 1, DROP, done=done)
        tracked((X * 1 + 2) * 1, DROP, done=done)
    [rewrite] = recording.calls[1].rewrites
    assert [(spell(recording, old), spell(recording, new)) for old, new in rewrite.reused] == [("MUL(x, 1)", "x")]
    assert story(recording, rewrite) == [("drop_times_one", "MUL(ADD(x, 2), 1)", "ADD(x, 2)")]


def test_untracked_calls_and_calls_outside_the_block_record_nothing():
    @track_rewrites()
    def start_thread():
        (thread := threading.Thread(target=helper, args=(X * 1, DROP))).start()
        thread.join()

    with record_rewrites() as recording:
        helper(X * 1, DROP)
        start_thread()
    assert tracked(X * 1, DROP) is X
    assert [call.rewrites for call in recording.calls] == [[]]
    assert recording.nodes == recording.rules == []


def test_a_recording_keeps_no_tensor_and_shows_it_as_it_was(cluster):
    tensor = -Tensor([1.0, 2.0])
    with record_rewrites() as recording:
        tracked(tensor.uop, DROP)
        tracked(tensor.realize().uop, DROP)
    ops = [recording.nodes[call.rewrites[0].before].op for call in recording.calls if call.name.startswith("tracked")]
    assert ops == ["NEG", "BUFFER"]
    node = weakref.ref(tensor.uop)
    del tensor
    assert node() is None


@pytest.mark.parametrize(("name", "message"), [("", "is a folder"), ("missing/r.json", "no folder")])
def test_a_path_that_cannot_be_written_fails_before_the_work(tmp_path, name, message):
    with pytest.raises(OSError, match=message), record_rewrites(tmp_path / name):
        pytest.fail("the block ran")
