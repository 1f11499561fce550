"""The scheduler and its pages, with a model whose next token is a hash of all that it can see in its cache."""

import random
from collections import deque

import pytest

from tgd.models.cache_size import CacheSize
from tgd.models.kernels.paging import PAGE
from tgd.models.serving.requests import Request, Sequence
from tgd.models.serving.scheduler import Scheduler, Shape

VOCABULARY = 5


def following(tokens):
    return hash(tuple(tokens)) % VOCABULARY


class Simulation:
    """A place in a page holds the hash of the tokens up to it, as a key depends on all of them."""

    def __init__(self, shape, size):
        self.scheduler, self.windows, self.size = Scheduler(shape, size), shape.windows, size
        self.memory = [{} for _ in shape.windows]
        self.sent, self.steps, self.whole = deque(), [], {}

    def add(self, prompt, count, stop=()):
        sequence = Sequence(Request(prompt, count, stop), {}, VOCABULARY, self.size.context)
        self.whole[sequence] = whole = list(prompt)
        while len(whole) < sequence.limit and (len(whole) == len(prompt) or whole[-1] not in stop):
            whole.append(following(whole))
        self.scheduler.add(sequence)
        return sequence

    def turn(self):
        while step := self.scheduler.plan():
            for pool, source, target in step.copies:
                self.memory[pool][target] = dict(self.memory[pool][source])
            self.sent.append((step, [self._run(*row, step.length) for row in zip(step.sequences, step.starts)]))
            self.steps.append(step)
        if self.sent:
            self.scheduler.finish(*self.sent.popleft())
        else:
            assert not (self.scheduler.waiting or self.scheduler.running), "it is stuck"

    def drain(self):
        while self.sent or self.scheduler.waiting or self.scheduler.running:
            self.turn()

    def _run(self, sequence, start, length):
        tokens = (self.whole[sequence] + [0, 0])[: start + length]
        for memory, pages, window, pool in zip(self.memory, sequence.chain.pages, self.windows, self.scheduler.pools):
            for at in range(start, start + length):
                assert 1 <= pages[at // PAGE].number <= pool.size
                memory.setdefault(pages[at // PAGE].number, {})[at % PAGE] = hash(tuple(tokens[: at + 1]))
            for at in range(max(start - window + 1, 0) if window else 0, start):
                assert memory[pages[at // PAGE].number][at % PAGE] == hash(tuple(tokens[: at + 1]))
        return following(tokens)


@pytest.mark.parametrize("seed", range(60))
def test_every_answer_is_right_and_every_page_comes_back(seed):
    pick = random.Random(seed)
    context = pick.choice([PAGE + 3, 3 * PAGE, 5 * PAGE + 1])
    size = CacheSize(context, pick.choice([1, 1, 2, 8]) * context, pick.randint(1, 6), pick.choice([7, PAGE, 2 * PAGE]))
    windows = pick.choice([(None,), (5,), (PAGE + 2, None)])
    simulation = Simulation(Shape(windows, pick.randint(1, 3)), size)
    known, kept = [[pick.randrange(VOCABULARY) for _ in range(context)] for _ in range(2)], []
    for _ in range(25):
        prompt = pick.choice(known)[: pick.randint(1, context)]
        prompt[-1] = pick.choice([prompt[-1], 0])
        kept.append(simulation.add(prompt, pick.choice([1, 3, PAGE + 5]), pick.choice([(), (), (0,)])))
        known.append(simulation.whole[kept[-1]])
        for _ in range(pick.choice([0, 1, 5, 40])):
            simulation.turn()
        if pick.random() < 0.2:
            simulation.scheduler.remove(kept.pop(pick.randrange(len(kept))))
    simulation.drain()
    assert [sequence.tokens for sequence in kept] == [simulation.whole[sequence] for sequence in kept]
    assert all(pool.available == pool.size for pool in simulation.scheduler.pools)


def test_a_second_turn_computes_only_its_new_tokens():
    simulation = Simulation(Shape((None,)), CacheSize(400, 800, 2, 32))
    first = simulation.add([1] * 150, 21)
    simulation.drain()
    simulation.steps.clear()
    second = simulation.add([*first.tokens, 2, 3], 1)
    simulation.drain()
    assert (second.cached, [step.length for step in simulation.steps]) == (170, [3])


def test_a_stream_gets_a_token_between_the_chunks_of_a_long_prompt():
    simulation = Simulation(Shape((None,)), CacheSize(400, 800, 2, 32))
    simulation.add([1], 100)
    simulation.turn()
    simulation.add([2] * 320, 1)
    simulation.drain()
    kinds = "".join("c" if step.lane is None else "t" for step in simulation.steps[1:])
    assert kinds.count("c") == 10 and "cc" not in kinds


def test_each_stage_of_a_pipeline_has_a_batch_on_its_way():
    simulation = Simulation(Shape((None,), stages=2), CacheSize(100, 800, 8, 32))
    for number in range(8):
        simulation.add([number % VOCABULARY], 60)
    for _ in range(80):
        simulation.turn()
    assert {(step.lane, len(step.sequences)) for step, _ in simulation.sent} == {(0, 4), (1, 4)}
    assert [step.lane for step in simulation.steps[-8:]] in ([0, 1] * 4, [1, 0] * 4)
