"""A model that stays loaded, takes requests from any thread, and answers them together in a thread of its own.

A request's state is its tokens. So when a host is lost, the others load its layers, and every open request is read
again like a prompt and goes on.
"""

from __future__ import annotations

import contextvars
import logging
import threading
from collections import abc, deque
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np

from tgd.client.cluster import Cluster
from tgd.client.tensor import Tensor
from tgd.models.kernels.paging import PAGE
from tgd.models.loading import Loader
from tgd.models.penalties import GenerationConfig
from tgd.models.progress import Progress, Report, silent
from tgd.models.sampling import Sampling
from tgd.models.serving.batcher import Batcher
from tgd.models.serving.deployment import Deployment, Limits
from tgd.models.serving.requests import Request, Sequence, Token
from tgd.runtime.errors import Error, HostLost

log = logging.getLogger("tgd.serving")

Listener: TypeAlias = abc.Callable[[Token | Exception], None]

_WATCH = 0.2  # seconds between looks at the hosts while there is no work
_RETRY = 2.0  # seconds between attempts to get enough hosts back
_STRIKES = 3  # recoveries with no token and no rest between them, after which the open requests fail


class Busy(Error):
    """The queue is full."""


class Unavailable(Error):
    """The model is not loaded, and cannot be for now."""


@dataclass
class Status:
    problem: str | None = None  # why requests are refused
    is_recovering: bool = False  # they are then taken, and wait
    context: int = 0
    devices: tuple[str, ...] = ()
    running: int = 0
    waiting: int = 0
    cache_tokens: int = 0  # the cache's size
    pages: int = 0
    pages_held: int = 0  # by running requests. The others may hold prefixes for later ones
    # Totals since the start:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    recoveries: int = 0


class Job:
    """A request that the service has taken."""

    def __init__(self, service: Service, sequence: Sequence, listener: Listener) -> None:
        self._service, self._sequence, self._listener = service, sequence, listener

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens needed no computing. It is known by the first token."""
        return min(self._sequence.cached or 0, self._sequence.given)

    def cancel(self) -> None:
        """Frees its place. It does nothing to one that has ended. A token that is on its way may still be heard."""
        self._service._drop(self._sequence)


class Service:
    """It loads the model and captures its graphs before it returns. Use it in a `with` block, or call `close()`.

    `connect` opens the cluster, which the service then owns. `reconnect` opens one of those hosts that answer, once
    the living ones cannot hold the model. `generation_config` takes the place of the model's.
    """

    def __init__(
        self,
        loader: Loader,
        limits: Limits,
        connect: abc.Callable[[], Cluster],
        reconnect: abc.Callable[[], Cluster] | None = None,
        generation_config: abc.Mapping[str, Any] | None = None,
        progress: Progress = silent,
        report: Report = silent,
    ) -> None:
        self.limits, self._reconnect = limits, reconnect or connect
        self._deployment, self._status = Deployment(loader, limits), Status()
        self.generation_config = loader.source.generation_config() if generation_config is None else generation_config
        self._changed = threading.Condition()
        self._jobs: dict[Sequence, Job] = {}  # the open ones, the oldest first
        self._news: list[Sequence] = []  # those that were opened or dropped, for the scheduler to learn of
        self._is_closed, self._strikes = False, 0
        self._batcher: Batcher | None = None
        self._rehearsals: deque[tuple[str, abc.Callable[[], Tensor]]] = deque()
        try:
            self._deployment.open(connect, progress, report)
            self.vocabulary = self._start()
            for done in range(total := len(self._rehearsals)):
                name, rehearse = self._rehearsals.popleft()
                report(f"compiling kernels for {name}", done, total)
                rehearse().numpy()
        except BaseException:
            self._deployment.close()
            raise
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._run,), name="tgd service", daemon=True
        )
        self._thread.start()

    @property
    def context(self) -> int:
        """The most tokens of a prompt. An answer ends when it has filled that. A lost host can make it smaller."""
        return self._status.context

    def submit(self, request: Request, listener: Listener) -> Job:
        """Raises ValueError or FormatError for a request that it cannot follow, or else Unavailable or Busy.

        The listener is called in the service's thread, and must not wait. It hears each token, up to one with an
        `ending`, or up to an exception.
        """
        if request.max_tokens < 1:
            raise ValueError(f"an answer needs room for at least one token, not {request.max_tokens}")
        job = Job(self, Sequence(request, self.generation_config, self.vocabulary, self.context), listener)
        with self._changed:
            if self._status.problem:
                raise Unavailable(self._status.problem)
            if len(self._jobs) >= self.limits.slots + self.limits.queue:
                raise Busy(f"all {self.limits.slots} slots are taken, and {self.limits.queue} requests are waiting")
            self._jobs[job._sequence] = job
            self._news.append(job._sequence)
            self._changed.notify()
        return job

    def status(self) -> Status:
        with self._changed:
            running = min(self._status.running, len(self._jobs))
            return replace(self._status, running=running, waiting=len(self._jobs) - running)

    def close(self) -> None:
        """Open requests hear Unavailable."""
        self._is_closed = True
        self._refuse("the service has stopped")
        self._thread.join(_WATCH)
        self._deployment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        while not self._is_closed:
            try:
                self._turn()
                continue
            except Exception as error:
                if self._is_closed:
                    break
                log.warning("%s", error, exc_info=not isinstance(error, Error))
                reason, is_cut_off = str(error), isinstance(error, HostLost)
            self._recover(reason, is_cut_off)  # outside the handler, whose traceback would keep the old cache alive
        self._deployment.close()

    def _turn(self) -> None:
        batcher, cluster = self._batcher, self._deployment.cluster
        assert batcher and cluster
        with self._changed:
            if not (self._news or self._jobs or batcher.next_step or self._rehearsals):
                self._changed.wait(_WATCH)
            news, self._news = [(sequence, sequence in self._jobs) for sequence in dict.fromkeys(self._news)], []
        for sequence, is_open in news:
            sequence.limit = min(sequence.limit, self.context + 1)
            if not is_open:
                batcher.scheduler.remove(sequence)
            elif not sequence.ending:
                batcher.scheduler.add(sequence)
            else:
                self._fail([sequence], Unavailable(f"the hosts that are left hold a context of only {self.context}"))
        batcher.send()
        if batcher.next_step:
            made = batcher.receive()
            self._count(batcher, made)
            for sequence, token in made:
                self._deliver(sequence, token)
            return
        self._count(batcher, [])
        if any(device._is_lost for device in batcher.devices):
            cluster.synchronize()  # which raises the loss
        elif self._rehearsals:
            self._rehearsals.popleft()[1]().numpy()
        elif not self._jobs:
            self._strikes = 0

    def _count(self, batcher: Batcher, made: list[tuple[Sequence, Token]]) -> None:
        status, scheduler = self._status, batcher.scheduler
        started = [sequence for sequence, _ in made if len(sequence.tokens) == sequence.given + 1]
        status.prompt_tokens += sum(sequence.given for sequence in started)
        status.cached_tokens += sum(sequence.cached or 0 for sequence in started)
        status.generated_tokens += len(made)
        status.preemptions, scheduler.preemptions = status.preemptions + scheduler.preemptions, 0
        status.running = len(scheduler.running)
        status.pages_held = sum(pool.size - pool.available for pool in scheduler.pools)

    def _deliver(self, sequence: Sequence, token: Token) -> None:
        self._strikes = 0
        with self._changed:
            job = self._jobs.pop(sequence, None) if token.ending else self._jobs.get(sequence)
        try:
            if job:
                job._listener(token)
            if job and not token.ending and (guide := sequence.request.guide):
                guide.accept(token.id)
                sequence.allowed = guide.allowed()
        except Exception as error:  # of the caller's own code, so it ends only that request
            self._fail([sequence], error)

    def _drop(self, sequence: Sequence) -> Job | None:
        with self._changed:
            if job := self._jobs.pop(sequence, None):
                self._news.append(sequence)
                self._changed.notify()
        return job

    def _fail(self, sequences: abc.Iterable[Sequence], error: Exception) -> None:
        for job in filter(None, map(self._drop, list(sequences))):
            try:
                job._listener(error)
            except Exception:
                log.exception("a listener has failed")

    def _refuse(self, problem: str) -> None:
        with self._changed:
            self._status.problem, self._status.is_recovering = problem, False
            self._changed.notify()
        self._fail(self._jobs, Unavailable(problem))

    def _recover(self, reason: str, is_cut_off: bool) -> None:
        deployment, status = self._deployment, self._status
        self._strikes += 1
        if self._strikes > _STRIKES or not (is_cut_off or deployment.has_lost_a_host):
            self._fail([each for each in list(self._jobs) if each.chain] or self._jobs, Unavailable(reason))
        self._batcher, status.is_recovering, status.running, status.pages_held = None, True, 0, 0
        self._rehearsals.clear()
        # Hosts that live but cannot reach each other are connected anew, and so are those that fail again and again.
        is_mendable = self._strikes <= _STRIKES and (deployment.has_lost_a_host or not is_cut_off)
        problem = self._attempt(deployment.mend) if is_mendable else reason
        while problem and not self._is_closed:
            if problem := self._attempt(lambda: deployment.open(self._reconnect)):
                if not status.problem:
                    log.error("the model is unavailable until enough hosts are back: %s", problem)
                self._refuse(f"{reason}. The model cannot be loaded again for now: {problem}")
                deployment.close()
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, _RETRY)
        with self._changed:
            if not self._is_closed:
                status.problem, status.is_recovering, status.recoveries = None, False, status.recoveries + 1
                self._news = list(self._jobs)
                log.warning("the model is now on %s", ", ".join(status.devices))

    def _attempt(self, load: abc.Callable[[], None]) -> str | None:
        """Returns what went wrong."""
        try:
            load()
            self._start()
        except Exception as error:
            return str(error) or repr(error)
        return None

    def _start(self) -> int:
        """Begins with an empty cache, and returns the size of the vocabulary."""
        graphs = self._deployment.graphs
        assert graphs
        self._batcher = batcher = Batcher(graphs)
        status, size, vocabulary = self._status, graphs.paged.size, graphs.paged.model.vocabulary
        status.context, status.cache_tokens = size.context, -(-size.positions // PAGE) * PAGE
        status.devices = tuple(map(str, batcher.devices))
        status.pages = sum(pool.size for pool in batcher.scheduler.pools)
        settings = Request([0], 1, presence_penalty=1, logit_bias={0: 1})
        sequences = [Sequence(each, {}, vocabulary, 2) for each in (settings, replace(settings, sampling=Sampling(1)))]
        sequences[0].allowed = np.full(1, -1, np.int32)
        if GenerationConfig.read(self.generation_config, vocabulary, is_sampling=False).has_changes:
            sequences.append(Sequence(settings, {"encoder_repetition_penalty": 2.0}, vocabulary, 2))
        self._rehearsals.extend(batcher.rehearsals(sequences, is_cached=True))
        return vocabulary
