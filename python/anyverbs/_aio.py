"""The coroutines behind `await`. The engine's threads wake a loop through one descriptor."""

import asyncio
from typing import TypeVar

from ._native import Lease, Pending, Transfer, Waiter, Wakeups

T = TypeVar("T")


class _Tasks:
    """Those that wait on one loop, by their tokens."""

    def __init__(self) -> None:
        self.wakeups = Wakeups()
        self.events: dict[int, asyncio.Event] = {}

    def wake(self) -> None:
        for token in self.wakeups.take():
            if event := self.events.get(token):
                event.set()


# A loop is here only while a task waits on it.
_loops: dict[asyncio.AbstractEventLoop, _Tasks] = {}


async def _ready(waiter: Waiter) -> None:
    loop, token = asyncio.get_running_loop(), id(waiter)
    if not (tasks := _loops.get(loop)):
        tasks = _Tasks()
        loop.add_reader(tasks.wakeups.fileno(), tasks.wake)
        _loops[loop] = tasks
    event = tasks.events[token] = asyncio.Event()
    try:
        while not waiter.poll(tasks.wakeups, token):
            await event.wait()
            event.clear()
    finally:
        del tasks.events[token]
        if not tasks.events:
            del _loops[loop]
            loop.remove_reader(tasks.wakeups.fileno())


async def pending(pending: Pending[T]) -> T:
    if not pending.done():
        await _ready(pending._waiter())
    return pending.wait()


async def transfer(transfer: Transfer) -> None:
    try:
        if not transfer.done():
            await _ready(transfer._waiter(cancels=False))
    except (asyncio.CancelledError, Exception):
        try:
            await _ready(transfer._waiter(cancels=True))
        finally:
            # This blocks only if that wait was cut short too.
            transfer.cancel()
        raise
    transfer.wait()


async def enter(lease: Lease) -> Lease:
    return lease


async def revoke(lease: Lease) -> None:
    try:
        await _ready(lease._revocation())
    finally:
        lease.revoke()
