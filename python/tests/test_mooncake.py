"""Mooncake's methods, with its arguments and return codes."""

import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

import anyverbs
from anyverbs.mooncake import TransferEngine

PAGE = 4096


def start(*arrays, host="127.0.0.1"):
    engine = TransferEngine()
    assert engine.initialize(host, "P2PHANDSHAKE", "rdma", "") == 0
    addresses, sizes = [it.ctypes.data for it in arrays], [it.nbytes for it in arrays]
    assert engine.batch_register_memory(addresses, sizes) == 0
    return engine, f"127.0.0.1:{engine.get_rpc_port()}"


def test_batch_spans_the_buffers_of_every_layer():
    rng = np.random.default_rng(1)
    ours = [rng.integers(1, 256, (16, PAGE), np.uint8) for _ in range(6)]
    theirs = [np.zeros_like(it) for it in ours]
    (sender, _), (_receiver, name) = start(*ours), start(*theirs, host=" localhost:12345 ")
    moves = [(layer, page, 15 - 2 * page) for page in range(5) for layer in range(6)]
    here = [ours[layer][page].ctypes.data for layer, page, _ in moves]
    there = [theirs[5 - layer][page].ctypes.data for layer, _, page in moves]
    assert sender.batch_transfer_sync_write(name, here, there, [PAGE] * 30) == 0
    expected = np.zeros_like(theirs)
    for layer, source, target in moves:
        expected[5 - layer, target] = ours[layer][source]
    assert (theirs == expected).all()

    before = np.array(ours)
    for layer in ours:
        layer[:5] = 0
    arguments = {"buffers": np.array(here), "peer_buffer_addresses": there, "lengths": [PAGE] * 30}
    assert sender.batch_transfer_sync_read(target_hostname=name, **arguments) == 0
    assert (ours == before).all()


def test_target_may_have_a_byte_twice_and_pieces_may_be_empty():
    ours, theirs = np.arange(8, dtype=np.uint8), np.zeros(4, np.uint8)
    engine, name = start(ours, theirs)
    here, there = ours.ctypes.data, theirs.ctypes.data
    pieces = [here + 1, here + 6, 0], [there, there + 1, 0], [3, 2, 0]
    assert engine.batch_transfer_sync_write(name, *pieces) == 0
    assert engine.batch_transfer_sync_write(name, [], [], []) == 0
    assert theirs.tolist() == [1, 6, 7, 0]


def test_memory_is_reached_from_its_registration_until_its_end():
    ours, theirs = np.ones(8, np.uint8), np.zeros(8, np.uint8)
    (sender, _), (receiver, name) = start(ours), start()
    for value in 1, 2:
        ours[:] = value
        assert receiver.register_memory(theirs.ctypes.data, 8) == 0
        assert sender.transfer_sync_write(name, ours.ctypes.data, theirs.ctypes.data, 8) == 0
        assert receiver.unregister_memory(theirs.ctypes.data) == 0
    ours[:] = 3
    assert sender.transfer_sync_write(name, ours.ctypes.data, theirs.ctypes.data, 8) == -1
    assert (theirs == 2).all()


@pytest.mark.parametrize("location", anyverbs.locations())
def test_location_is_found_from_the_address(location):
    allocation, found = anyverbs.Pool(location, PAGE).alloc(8), np.zeros(4, np.uint8)
    allocation.write(b"abcdefgh")
    engine, name = start(found)
    assert engine.register_memory(allocation.data_ptr(), 8) == 0
    assert engine.transfer_sync_read(name, found.ctypes.data, allocation.data_ptr() + 2, 4) == 0
    assert found.tobytes() == b"cdef"


def test_failures_have_mooncakes_codes_and_a_logged_reason(caplog):
    array, other, unused = np.zeros(64, np.uint8), np.zeros(8, np.uint8), TransferEngine()
    (engine, name), at = start(array), array.ctypes.data
    gone = start()[1]
    for call, code, words in [
        (lambda: unused.initialize("127.0.0.1", "etcd://x", "rdma", ""), -1, "P2PHANDSHAKE"),
        (lambda: unused.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "mlx9"), -1, "mlx9"),
        (lambda: unused.send_probe(name), -1, "not been initialized"),
        (lambda: unused.transfer_sync_read(name, at, at, 1), -1, "not been initialized"),
        (lambda: engine.register_memory(at + 64, 0), -1, "at least 1"),
        (lambda: engine.register_memory(at + 63, 1), -7, "overlap"),
        (lambda: engine.batch_register_memory([other.ctypes.data, PAGE], [8, 8]), -202, "regist"),
        (lambda: engine.unregister_memory(other.ctypes.data), -3, "no buffer begins at"),
        (lambda: engine.transfer_sync_write(name, at - 1, at, 1), -1, "local address"),
        (lambda: engine.transfer_sync_write(name, at, at + 60, 5), -1, "peer's address"),
        (lambda: engine.batch_transfer_sync_read(name, [at], [at], []), -1, "differ in length"),
        (lambda: engine.transfer_sync_write("127.0.0.1", at, at, 1), -1, "a host and a port"),
        (lambda: engine.transfer_sync_write(gone, at, at, 1), -1, "refused"),
        (lambda: engine.send_probe(gone), -102, "refused"),
        (lambda: engine.batch_unregister_memory([at + 1, at]), -3, "no buffer begins at"),
        (lambda: engine.unregister_memory(at), -3, "no buffer begins at"),
    ]:
        caplog.clear()
        assert call() == code, words
        assert words in caplog.text
    assert engine.send_probe(name) == 0


PEER = """
import sys, numpy
from anyverbs.mooncake import TransferEngine

engine, array = TransferEngine(), numpy.full(8, int(sys.argv[1]), numpy.uint8)
engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "")
engine.register_memory(array.ctypes.data, 8)
print(engine.get_rpc_port(), array.ctypes.data, flush=True)
sys.stdin.read()
"""


def test_peer_that_is_killed_and_restarts_under_the_same_name_is_reached_at_once():
    found = np.zeros(8, np.uint8)
    engine, _ = start(found)

    def relay(port):
        """Keeps the name the same, although each engine takes a free port."""
        with listener.accept()[0] as asker, socket.create_connection(("127.0.0.1", port)) as peer:
            asker.sendall(peer.makefile("rb").read())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        name = f"127.0.0.1:{listener.getsockname()[1]}"
        for life in range(1, 4):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen([sys.executable, "-c", PEER, str(life)], **pipes) as peer:
                port, address = map(int, peer.stdout.readline().split())
                threading.Thread(target=relay, args=[port], daemon=True).start()
                assert engine.transfer_sync_read(name, found.ctypes.data, address, 8) == 0
                assert (found == life).all()
                peer.kill()
    assert engine.transfer_sync_read(name, found.ctypes.data, address, 8) == -1


def test_ipv6_peer_is_named_with_or_without_brackets():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("the machine has no IPv6")
    engine, _ = start(host="::1")
    assert [engine.send_probe(f"{it}:{engine.get_rpc_port()}") for it in ("[::1]", "::1")] == [0, 0]


def test_bytes_go_over_all_devices_or_the_named_ones(run):
    script = """
        import re, sys, numpy
        from anyverbs.mooncake import TransferEngine

        engine, array = TransferEngine(), numpy.arange(1 << 20)
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", sys.argv[1]) == 0
        at, half, name = array.ctypes.data, 4 << 20, f"127.0.0.1:{engine.get_rpc_port()}"
        assert engine.register_memory(at, 2 * half) == 0
        for _ in range(200):
            assert engine.transfer_sync_write(name, at, at + half, half) == 0
        assert (array.reshape(2, -1) == numpy.arange(1 << 19)).all()
        print(*sorted({*re.findall(r"(soft.):1 -> .*: [1-9]", engine.get_engine().explain())}))
    """
    variables = {"ANYVERBS_DEVICES": "3", "ANYVERBS_HIDE_CARDS": "1"}
    assert run(script, "", **variables) == "soft0 soft1 soft2\n"
    assert run(script, "soft2, soft0", **variables) == "soft0 soft2\n"
