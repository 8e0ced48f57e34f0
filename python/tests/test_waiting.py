"""Blocking and awaiting: the GIL, signals, timeouts and cancellation."""

import asyncio
import os
import signal
import threading
import time

import numpy as np
import pytest

import anyverbs


def waits(engine, silent_ticket):
    """One of each kind, neither of which ends by itself."""
    memory = engine.register(bytearray(8))
    return engine.write(memory, silent_ticket), memory.lease("w").filled()


def test_waiting_lets_other_threads_run_and_ends_at_ctrl_c(engine, silent_ticket):
    transfer, pending = waits(engine, silent_ticket)
    for waited in transfer, pending:
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        pytest.raises(KeyboardInterrupt, waited.wait, 20)
    assert transfer.done() and not pending.done()
    pytest.raises(anyverbs.CancelledError, transfer.wait)


def test_waiting_thread_sleeps(engine, silent_ticket):
    for waited in waits(engine, silent_ticket):
        start, used = time.monotonic(), time.thread_time()
        pytest.raises(anyverbs.TimedOutError, waited.wait, 0.5)
        assert time.monotonic() - start >= 0.5
        assert time.thread_time() - used < 0.05


def test_timeout_ends_a_transfer_and_says_what_held_it_up(engine, silent_ticket):
    transfer, _ = waits(engine, silent_ticket)
    with pytest.raises(TimeoutError, match="deadline has passed; it has yet to answer"):
        transfer.wait(0)
    assert transfer.done()


def test_many_tasks_await_with_one_descriptor(engine):
    ours, theirs = np.arange(2000 * 64).reshape(2000, 64), np.zeros((2000, 64), int)
    source, target = engine.register(ours), engine.register(theirs)

    async def move(row):
        async with target[row].lease("w") as lease:
            transfer = engine.write(source[row], lease.ticket)
            await asyncio.gather(lease.filled(), transfer, *(wait(transfer) for _ in range(2)))
            await engine.notify(lease.ticket, b"%d" % row)
            assert await lease.notice() == b"%d" % row
        with pytest.raises(anyverbs.RevokedError):
            await engine.write(source[row], lease.ticket)

    async def wait(transfer):
        await transfer

    async def main():
        await move(0)
        before = len(os.listdir("/proc/self/fd"))
        await asyncio.wait_for(asyncio.gather(*map(move, range(2000))), 100)
        assert len(os.listdir("/proc/self/fd")) <= before

    asyncio.run(main())
    assert (theirs == ours).all()


def test_cancelling_the_task_cancels_its_transfer(engine, silent_ticket):
    transfer, pending = waits(engine, silent_ticket)

    async def main():
        for waited in transfer, pending:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(waited, 0.05)

    asyncio.run(main())
    pytest.raises(anyverbs.CancelledError, transfer.wait, 0)


def test_revocation_from_a_stopped_holder_lets_the_loop_run_and_outlasts_its_task(run):
    script = """
        import asyncio, os, signal, subprocess, sys, anyverbs

        if sys.argv[1:]:
            engine = anyverbs.Engine()
            for line in sys.stdin:
                engine.connect(anyverbs.Ticket(line)).wait()
                os.kill(os.getpid(), signal.SIGSTOP)
            sys.exit()

        async def main():
            engine = anyverbs.Engine("127.0.0.1:0", revoke_timeout=2)
            lease = engine.register(bytearray(8)).lease("w")
            holder = subprocess.Popen([sys.executable, __file__, "holder"], stdin=subprocess.PIPE)
            try:
                holder.stdin.write(f"{lease.ticket}\\n".encode())
                holder.stdin.flush()
                os.waitpid(holder.pid, os.WUNTRACED)
                task = asyncio.create_task(lease.revoke_async())
                await asyncio.sleep(0)
                assert not task.done()
                task.cancel()
                await asyncio.wait([task])
                assert task.cancelled() and "leases: 0; holders cut off: 1" in engine.explain()
            finally:
                holder.kill()
                holder.wait()

        asyncio.run(main())
    """
    run(script)
