"""Decides when a load's requests are sent: by a fixed number of concurrent users, or at an arrival rate."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from veribench.core.analysis.metrics.load import LoadSize, SteadyWindow
from veribench.core.schema.serving import Phase, Request

# Sends one request, given when it was due and whether it is a known-answer question, and returns its record.
SendRequest = Callable[[float, bool], Awaitable[Request]]

TICK_S = 0.02
REPLIES_TO_END_RAMP_UP = 2


class Traffic:
    """One round's load, in three phases: ramp-up, steady and drain.

    Only the steady requests are measured. The load goes on before and after them, so that they meet a server in its
    steady state.
    """

    def __init__(self, ask: SendRequest, size: LoadSize, timeout_s: float) -> None:
        """No request starts later than `timeout_s` from now."""
        self.requests: list[Request] = []
        self.lags_ms: list[float] = []  # How late this process woke from each of its regular sleeps.
        self.is_steady = True
        self._ask = ask
        self._size = size
        self._began = time.perf_counter()
        self._deadline = self._began + timeout_s
        self._window_start: float | None = None
        self._window_end: float | None = None
        self._started = {"ramp-up": 0, "steady": 0, "drain": 0}
        self._steady_in_flight = 0
        self._questions = 0

    @property
    def window(self) -> SteadyWindow:
        """Return when the steady phase began and ended, in milliseconds from the start of the load."""
        closed = self._window_end or time.perf_counter()
        return SteadyWindow(1000 * ((self._window_start or closed) - self._began), 1000 * (closed - self._began))

    async def send_with_concurrency(self, users: int, idle_latency_s: float, staggers_users: bool) -> None:
        """Keep `users` requests in flight: each user sends the next request as soon as the last has ended."""

        async def user(number: int) -> None:
            await asyncio.sleep(idle_latency_s * number / users if staggers_users else 0)
            while request_kind := self._next_request():
                record = await self._request(time.perf_counter(), *request_kind)
                if record.error:  # Otherwise requests that are rejected at once would use up the round.
                    await asyncio.sleep(idle_latency_s - record.latency_ms / 1000)

        await self._run_measuring_lag(asyncio.gather(*map(user, range(users))))

    def _next_request(self) -> tuple[Phase, bool] | None:
        """Return the next request's phase and whether it is a question, or None once the load is over."""
        size, now = self._size, time.perf_counter()
        if now > self._deadline:
            self._window_end, self.is_steady = self._window_end or now, self.is_steady and bool(self._window_end)
            return None
        if self._window_start is None:
            if self._started["ramp-up"] < size.ramp_up:
                return "ramp-up", False
            self._window_start = now
        if self._window_end is None:
            if self._started["steady"] < size.steady or now < self._window_start + size.seconds:
                return "steady", False
            self._window_end = now
        return self._next_drain_request()

    def _next_drain_request(self) -> tuple[Phase, bool] | None:
        """Return the kind of the next request in the drain, where every other one is a known-answer question.

        The server is still fully loaded then, and a short request changes no figure.
        """
        has_questions_left, drained = self._questions < self._size.questions, self._started["drain"]
        may_go_on = drained < self._size.drain and (has_questions_left or self._steady_in_flight)
        if has_questions_left and (self._questions < drained or not may_go_on):
            self._questions += 1
            return "drain", True
        return ("drain", False) if may_go_on else None

    async def send_at_rate(self, rate: float, rng: random.Random, ends_ramp_up_early: bool) -> None:
        """Send Poisson arrivals at `rate` requests a second.

        Given their number, such arrivals are uniformly distributed. Drawing them so makes every round offer exactly the
        rate.
        """

        def arrivals(start: float, count: int, seconds: float) -> list[float]:
            return sorted(start + rng.uniform(0, seconds) for _ in range(count))

        async def offer() -> None:
            size, seconds = self._size, self._size.steady / rate
            async with asyncio.TaskGroup() as group:
                opened = self._began + size.ramp_up / rate
                for due in arrivals(self._began, size.ramp_up, size.ramp_up / rate):
                    if not await self._wait_for(due) or (
                        ends_ramp_up_early and len(self.requests) >= REPLIES_TO_END_RAMP_UP
                    ):
                        opened = due
                        break
                    group.create_task(self._request(due, "ramp-up", False))
                self.is_steady = bool(self.requests) or not ends_ramp_up_early
                self._window_start = opened
                for due in arrivals(opened, size.steady, seconds):
                    if not await self._wait_for(due):
                        self._window_end, self.is_steady = time.perf_counter(), False
                        return
                    group.create_task(self._request(due, "steady", False))
                self._window_end = opened + seconds
                for due in arrivals(self._window_end, count := size.drain + size.questions, count / rate):
                    if not await self._wait_for(due) or not (request_kind := self._next_drain_request()):
                        break
                    group.create_task(self._request(due, *request_kind))

        await self._run_measuring_lag(offer())

    async def _wait_for(self, due: float) -> bool:
        """Sleep until `due`. Return False at once if that is past the deadline."""
        if due > self._deadline:
            return False
        await asyncio.sleep(max(0, due - time.perf_counter()))  # Sleeping even when late lets earlier requests start.
        return True

    async def _request(self, due: float, phase: Phase, is_a_question: bool) -> Request:
        self._started[phase] += not is_a_question
        self._steady_in_flight += phase == "steady"
        record = await self._ask(due, is_a_question)
        self._steady_in_flight -= phase == "steady"
        record.phase, record.due_ms = phase, 1000 * (due - self._began)
        self.requests.append(record)
        return record

    async def _run_measuring_lag(self, work: Awaitable[object]) -> None:
        """Await `work`, and meanwhile record how late the event loop wakes up."""

        async def watch() -> None:
            while True:
                due = time.perf_counter() + TICK_S
                await asyncio.sleep(TICK_S)
                self.lags_ms.append(1000 * (time.perf_counter() - due))

        watcher = asyncio.create_task(watch())
        try:
            await work
        finally:
            watcher.cancel()
