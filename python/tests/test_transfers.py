"""Leases, notices and the exceptions."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyverbs


def test_no_byte_lands_after_the_block_is_left(engine):
    ours, theirs = np.ones(8 << 20, np.uint8), np.zeros(8 << 20, np.uint8)
    with anyverbs.Engine() as sender:
        source, target = sender.register(ours), engine.register(theirs)
        for _ in range(10):
            with target.lease("w") as lease:
                transfers = [sender.write(source, lease.ticket) for _ in range(50)]
                lease.filled().wait(10)
            theirs[:] = 0
            for transfer in transfers:
                transfer.cancel()
            with pytest.raises(anyverbs.RevokedError, match="has been revoked"):
                sender.write(source, lease.ticket).wait()
            assert not theirs.any()


def test_dropped_lease_is_revoked(engine):
    memory = engine.register(bytearray(8))
    pytest.raises(anyverbs.RevokedError, engine.write(memory, memory.lease("w").ticket).wait)


def test_notices_arrive_in_order_and_each_pending_keeps_its_own(engine):
    with engine.register(bytearray(1))[:0].lease("") as mailbox:
        first = mailbox.notice()
        with pytest.raises(TimeoutError, match="no notice has come within 0.01 s"):
            first.wait(0.01)
        for notice in b"one", bytearray(b"two"), np.arange(2, dtype=np.uint8):
            engine.notify(mailbox.ticket, notice)
        assert [first.wait(10), first.wait(), first.done()] == [b"one", b"one", True]
        assert [mailbox.notice().wait(10) for _ in range(2)] == [b"two", b"\0\1"]
        with pytest.raises(anyverbs.InvalidInputError, match="at most 4096"):
            engine.notify(mailbox.ticket, bytes(4097))
    pytest.raises(anyverbs.RevokedError, mailbox.notice().wait)


def test_threads_share_an_engine(engine):
    ours = np.arange(8 * 50_000).reshape(8, -1)
    theirs = np.zeros_like(ours)
    source, target = engine.register(ours), engine.register(theirs)

    def move(row):
        for _ in range(20):
            with target[row].lease("w") as lease:
                engine.write(source[row], lease.ticket).wait()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(move, range(8)))
    assert (theirs == ours).all()


def test_wrong_call_raises_at_once(engine):
    memory = engine.register(bytearray(8))
    lease = memory.lease("r")
    for misuse, words in [
        (lambda: engine.write(memory, lease.ticket), "its lease is not for writing"),
        (lambda: engine.read(memory[1:], lease.ticket), "7 bytes, but the ticket is for 8"),
        (lambda: memory[[1, 1]].lease("w"), "has byte 1 twice"),
        (lambda: memory.lease("x"), 'the mode is "x"'),
        (lambda: lease.fetched().wait(float("nan")), "NaN"),
        (lambda: memory.share("w").filled().wait(), "shared"),
        (lambda: anyverbs.Engine().register(b"x").lease("r"), "does not listen"),
        (lambda: anyverbs.Engine("nowhere"), "not a host and a port"),
        (lambda: anyverbs.Engine(peer_timeout=-1), "peer_timeout is -1"),
        (lambda: anyverbs.Engine(devices=[]), "devices is empty"),
    ]:
        with pytest.raises(anyverbs.InvalidInputError, match=words):
            misuse()
    with pytest.raises(TypeError, match="no truth value"):
        bool(lease.fetched())
    with pytest.raises(TypeError, match="devices is 'soft0', but must be a list"):
        anyverbs.Engine(devices="soft0")
    with pytest.raises(anyverbs.DeviceError, match="mlx9"):
        anyverbs.Engine(devices=["mlx9"])


def test_closed_engine_says_so_and_fails_its_transfers(engine, silent_ticket):
    memory = engine.register(bytearray(8))
    lease, transfer = memory.lease("w"), engine.write(memory, silent_ticket)
    engine.close()
    for use in [
        transfer.wait,
        lambda: engine.register(b"x"),
        lambda: memory.lease("w"),
        lambda: engine.write(memory, lease.ticket),
        lambda: engine.notify(lease.ticket, b""),
        lambda: engine.connect(lease.ticket),
    ]:
        with pytest.raises(anyverbs.ClosedError, match="the engine is closed"):
            use()
    pytest.raises(anyverbs.RevokedError, lease.filled().wait)


def test_peer_that_has_ended_or_restarted_is_named(engine):
    with anyverbs.Engine("127.0.0.1:0") as peer:
        lease = peer.register(bytearray(8)).lease("w")
    with pytest.raises(anyverbs.PeerError, match=f"nothing listens at {peer.address}") as raised:
        engine.connect(lease.ticket).wait()
    assert repr(pickle.loads(pickle.dumps(raised.value))) == repr(raised.value)
    with anyverbs.Engine(peer.address) as peer:
        with pytest.raises(anyverbs.PeerError, match="restarted"):
            engine.connect(lease.ticket).wait()
        with peer.register(bytearray(8)).lease("w") as lease:
            engine.connect(lease.ticket).wait()
            assert f"peer {peer.address}: 1 succeeded" in engine.explain()
