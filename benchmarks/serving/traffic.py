"""When requests are sent: by a fixed number of users, or at a rate."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from veribench.core.analysis.metrics.load import LoadSize, Window
from veribench.core.schema.serving import Phase, Request

# From when it was due, and whether it is a question, to its record.
Ask = Callable[[float, bool], Awaitable[Request]]

TICK_S = 0.02
SETTLED_AFTER = 2  # replies, at a rate


class Traffic:
    """The load goes on before and after the steady requests, so that those meet a server in its steady state."""

    def __init__(self, ask: Ask, size: LoadSize, patience_s: float) -> None:
        """No request is begun after `patience_s`."""
        self.requests: list[Request] = []
        self.lags_ms: list[float] = []  # how late this process was, each time that it should have woken
        self.is_steady = True
        self._ask = ask
        self._size = size
        self._began = time.perf_counter()
        self._gives_up_at = self._began + patience_s
        self._opened: float | None = None
        self._closed: float | None = None
        self._begun = {"ramp-up": 0, "steady": 0, "drain": 0}
        self._steady_in_flight = 0
        self._questions = 0

    @property
    def window(self) -> Window:
        closed = self._closed or time.perf_counter()
        return Window(1000 * ((self._opened or closed) - self._began), 1000 * (closed - self._began))

    async def of_users(self, users: int, idle_latency_s: float, starts_apart: bool) -> None:
        async def user(number: int) -> None:
            await asyncio.sleep(idle_latency_s * number / users if starts_apart else 0)
            while turn := self._next_turn():
                record = await self._request(time.perf_counter(), *turn)
                if record.error:  # or a user who is turned away at once would use up the round
                    await asyncio.sleep(idle_latency_s - record.latency_ms / 1000)

        await self._watched(asyncio.gather(*map(user, range(users))))

    def _next_turn(self) -> tuple[Phase, bool] | None:
        size, now = self._size, time.perf_counter()
        if now > self._gives_up_at:
            self._closed, self.is_steady = self._closed or now, self.is_steady and bool(self._closed)
            return None
        if self._opened is None:
            if self._begun["ramp-up"] < size.ramp_up:
                return "ramp-up", False
            self._opened = now
        if self._closed is None:
            if self._begun["steady"] < size.steady or now < self._opened + size.seconds:
                return "steady", False
            self._closed = now
        return self._turn_in_the_drain()

    def _turn_in_the_drain(self) -> tuple[Phase, bool] | None:
        """Every other one is a question. The load is still whole here, and a short request upsets no figure."""
        are_left, drained = self._questions < self._size.questions, self._begun["drain"]
        may_go_on = drained < self._size.drain and (are_left or self._steady_in_flight)
        if are_left and (self._questions < drained or not may_go_on):
            self._questions += 1
            return "drain", True
        return ("drain", False) if may_go_on else None

    async def at_a_rate(self, rate: float, rng: random.Random, settles_itself: bool) -> None:
        """Given their number, the arrivals of a Poisson process are uniform. So each round offers the very rate."""

        def arrivals(start: float, count: int, seconds: float) -> list[float]:
            return sorted(start + rng.uniform(0, seconds) for _ in range(count))

        async def offer() -> None:
            size, seconds = self._size, self._size.steady / rate
            async with asyncio.TaskGroup() as group:
                opened = self._began + size.ramp_up / rate
                for due in arrivals(self._began, size.ramp_up, size.ramp_up / rate):
                    if not await self._wait_for(due) or (settles_itself and len(self.requests) >= SETTLED_AFTER):
                        opened = due
                        break
                    group.create_task(self._request(due, "ramp-up", False))
                self.is_steady = bool(self.requests) or not settles_itself
                self._opened = opened
                for due in arrivals(opened, size.steady, seconds):
                    if not await self._wait_for(due):
                        self._closed, self.is_steady = time.perf_counter(), False
                        return
                    group.create_task(self._request(due, "steady", False))
                self._closed = opened + seconds
                for due in arrivals(self._closed, count := size.drain + size.questions, count / rate):
                    if not await self._wait_for(due) or not (turn := self._turn_in_the_drain()):
                        break
                    group.create_task(self._request(due, *turn))

        await self._watched(offer())

    async def _wait_for(self, due: float) -> bool:
        if due > self._gives_up_at:
            return False
        await asyncio.sleep(max(0, due - time.perf_counter()))  # even if it is late, so that earlier ones begin
        return True

    async def _request(self, due: float, phase: Phase, is_a_question: bool) -> Request:
        self._begun[phase] += not is_a_question
        self._steady_in_flight += phase == "steady"
        record = await self._ask(due, is_a_question)
        self._steady_in_flight -= phase == "steady"
        record.phase, record.due_ms = phase, 1000 * (due - self._began)
        self.requests.append(record)
        return record

    async def _watched(self, work: Awaitable[object]) -> None:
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
