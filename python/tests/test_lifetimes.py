"""Dropping things in mid-transfer, exiting, and forking."""

import gc
import time
import weakref

import numpy as np
import pytest

import anyverbs


def test_transfer_goes_on_after_it_and_its_tensor_are_dropped(engine):
    theirs = np.zeros(16 << 20, np.uint8)
    with engine.register(theirs).lease("w") as lease, anyverbs.Engine() as sender:
        ours = np.full_like(theirs, 7)
        alive = weakref.ref(ours)
        sender.write(sender.register(ours), lease.ticket)
        del ours
        gc.collect()
        np.full_like(theirs, 9)
        lease.filled().wait(20)
    assert (theirs == 7).all() and alive() is None


def test_collector_releases_the_tensor_of_a_last_dropped_transfer(silent_ticket, caplog):
    with anyverbs.Engine(peer_timeout=0.05) as sender:
        ours, deadline = np.zeros(8, np.uint8), time.monotonic() + 20
        alive = weakref.ref(ours)
        sender.write(sender.register(ours), silent_ticket)
        del ours
        while alive() is not None and time.monotonic() < deadline:
            gc.collect()
        assert alive() is None
        assert "nobody waited for has failed: cannot write 8 bytes" in caplog.text


def test_failure_that_nobody_waited_for_is_logged(engine, silent_ticket, caplog):
    memory = engine.register(bytearray(8))
    engine.write(memory, silent_ticket).cancel()
    pytest.raises(TimeoutError, engine.write(memory, silent_ticket).wait, 0)
    engine.read(memory, silent_ticket)
    engine.close()
    [message] = caplog.messages
    assert "nobody waited for has failed: cannot read 8 bytes" in message


@pytest.mark.parametrize("location", anyverbs.locations())
@pytest.mark.parametrize("ending", ["pass", "sys.exit()", "atexit._clear()"])
def test_interpreter_exits_with_transfers_and_waits_in_flight(run, location, ending):
    script = f"""
        import asyncio, atexit, contextlib, logging, sys, threading, time, anyverbs

        logging.disable()
        engine, size = anyverbs.Engine("127.0.0.1:0"), 8 << 20
        ours = engine.register(anyverbs.Pool({location!r}, size).alloc(size))
        lease = engine.register(bytearray(size)).lease("rw")
        transfers = [engine.read(ours, lease.ticket) for _ in range(200)]

        async def later():
            await lease.notice()

        def forever(work):
            while True:
                with contextlib.suppress(anyverbs.Error, RuntimeError):
                    work()

        for work in [
            lambda: engine.write(ours, lease.ticket).wait(),
            lambda: lease.notice().wait(0.001),
            lambda: engine.register(bytearray(99)).lease("w"),
            lambda: asyncio.run(later()),
        ]:
            threading.Thread(target=forever, args=[work], daemon=True).start()
        time.sleep(0.03)
        {ending}
    """
    for _ in range(3):
        run(script)


def test_forked_child_is_refused_harms_nothing_and_can_make_its_own_engine(run):
    script = """
        import asyncio, os, sys, anyverbs

        async def awaiting(waited):
            await waited

        engine, found = anyverbs.Engine("127.0.0.1:0"), bytearray(4)
        memory, pool = engine.register(found), anyverbs.Pool("host", 4096)
        with engine, memory.lease("rw") as lease:
            pending, transfer = lease.filled(), engine.connect(lease.ticket)
            transfer.wait()
            if os.fork() == 0:
                for use in [
                    lambda: engine.register(b"x"), lambda: engine.write(memory, lease.ticket),
                    lambda: engine.notify(lease.ticket, b""), lambda: memory.lease("w"),
                    lambda: asyncio.run(awaiting(pending)), lambda: asyncio.run(awaiting(transfer)),
                    engine.explain, lease.revoke, lease.filled, pending.wait, transfer.wait,
                    transfer.cancel, lambda: pool.alloc(1),
                ]:
                    try:
                        use()
                    except anyverbs.ClosedError as error:
                        assert "before a fork" in str(error)
                    else:
                        sys.exit(f"{use} works")
                own = anyverbs.Engine()
                own.write(own.register(b"kid!"), lease.ticket).wait(20)
                sys.exit()
            assert os.wait()[1] == 0
            pending.wait(0)
            assert found == b"kid!"
            engine.write(engine.register(b"self"), lease.ticket).wait(20)
            assert found == b"self"
    """
    run(script)


def test_port_is_free_after_close_although_a_forked_child_lives(run):
    script = """
        import os, anyverbs

        engine, (reader, writer) = anyverbs.Engine("127.0.0.1:0"), os.pipe()
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        engine.close()
        print(anyverbs.Engine(engine.address).address == engine.address)
    """
    assert run(script) == "True\n"
