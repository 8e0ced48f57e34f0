"""Pools at every location that the machine, or the doubles of its GPUs, have."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys

import numpy as np
import pytest

import anyverbs

everywhere = pytest.mark.parametrize("location", anyverbs.locations())


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("int64"), " Complex64 ", "bool"])
def test_numpy_views_an_allocation_and_keeps_it(dtype):
    pool = anyverbs.Pool("host", 8192)
    allocation = pool.alloc((2, np.int8(3)), dtype)
    view = np.from_dlpack(allocation)
    view[:] = [[1, 0, 1], [0, 0, 1]]
    assert (view.shape, view.dtype.name) == (allocation.shape, allocation.dtype)
    assert (view.tobytes(), view.ctypes.data) == (allocation.tobytes(), allocation.data_ptr())
    unused = [allocation.__dlpack__(), allocation.__dlpack__(max_version=(1, 0))]
    del allocation
    unused.clear()
    assert pool.available == pool.capacity - 4096
    del view
    assert pool.available == pool.capacity


def test_asarray_views_an_allocation_and_array_copies_it():
    allocation = anyverbs.Pool("host", 8).alloc(2, "int32")
    np.asarray(allocation)[:] = [1, 2]
    np.array(allocation)[:] = 9
    assert np.asarray(allocation, float).tolist() == [1.0, 2.0]


@everywhere
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_engine_moves_between_allocations_and_to_the_host(engine, location, dtype):
    pool = anyverbs.Pool(location, 1 << 20)
    ours, theirs = pool.alloc((4, 4096), dtype), pool.alloc((4, 4096), dtype)
    data = np.random.default_rng(1).integers(1, 256, (4, ours.nbytes // 4), np.uint8)
    ours.write(data)
    theirs.write(bytes(theirs.nbytes))
    expected, found = np.zeros_like(data), np.ones_like(data)
    expected[[3, 0]] = data[:2]
    target = engine.register(theirs)
    assert (target.location, target.shape) == (location, (4, 4096))
    with target.share("rw") as lease:
        engine.write(engine.register(ours)[:2], lease.ticket[[3, 0]]).wait()
        engine.read(engine.register(found), lease.ticket).wait()
    assert theirs.tobytes() == found.tobytes() == expected.tobytes()
    assert ("GPU to GPU: " in engine.explain()) == (location != "host")
    assert "not GPU to GPU" not in engine.explain()


@everywhere
def test_view_of_an_allocation_is_known_as_the_pools(engine, location):
    class View:
        def __init__(self, allocation):
            self.capsule = allocation.__dlpack__()

        def __dlpack__(self):
            return self.capsule

    pool = anyverbs.Pool(location, 8192)
    ours, theirs = (engine.register(View(pool.alloc(4096))) for _ in range(2))
    assert pool.available == pool.capacity - 8192
    with theirs.lease("w") as lease:
        engine.write(ours, lease.ticket).wait()
    assert ("GPU to GPU: 4096" in engine.explain()) == (location != "host")
    del ours, theirs, lease
    assert pool.available == pool.capacity


def answer(allocation, parent):
    parent.recv()
    allocation.write(allocation.tobytes()[:2].upper())
    parent.send(allocation.shape)
    parent.recv()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("location", "method"),
    [(it, "spawn") for it in anyverbs.locations()] + [("host", "fork"), ("host", "forkserver")],
)
def test_allocation_is_shared_through_multiprocessing_and_not_reused_meanwhile(location, method):
    context, pool = multiprocessing.get_context(method), anyverbs.Pool(location, 1 << 20)
    allocation, (ours, theirs) = pool.alloc((2, 2)), context.Pipe()
    child = context.Process(target=answer, args=(allocation, theirs), daemon=True)
    child.start()
    allocation.write(b"abcd")
    ours.send("written")
    assert ours.poll(60) and ours.recv() == (2, 2) and allocation.tobytes() == b"ABcd"
    del allocation
    assert pool.available == pool.capacity - 4096
    child.kill()
    child.join()
    assert pool.available == pool.capacity


def test_forks_leave_no_descriptors_behind(run):
    script = """
        import os, anyverbs

        allocation, counts = anyverbs.Pool("host", 4096).alloc(1), set()
        for _ in range(20):
            if os.fork() == 0:
                os._exit(0)
            os.wait()
            counts.add(len(os.listdir("/proc/self/fd")))
        print(len(counts))
    """
    assert run(script) == "1\n"


@everywhere
def test_allocation_is_sent_over_a_socket(location):
    pool, (ours, theirs) = anyverbs.Pool(location, 1 << 20), socket.socketpair()
    script = (
        "import socket, anyverbs; peer = socket.socket(fileno=0)\n"
        "for _ in 'ab': it = anyverbs.Allocation.recv(peer); it.write(it.dtype.encode())"
    )
    with ours, theirs:
        allocations = [pool.alloc(5, "uint8"), pool.alloc(4, "int8")]
        descriptors = len(os.listdir("/proc/self/fd"))
        for allocation in allocations:
            allocation.send(ours)
        subprocess.run([sys.executable, "-c", script], stdin=theirs, check=True, timeout=60)
        assert [it.tobytes() for it in allocations] == [b"uint8", b"int8"]
        assert pool.available == pool.capacity - 8192
        # A GPU's pool keeps the descriptor of its first export.
        assert len(os.listdir("/proc/self/fd")) <= descriptors + (location != "host")


def test_misuse_of_a_pool_is_named():
    pool, (ours, theirs) = anyverbs.Pool(" Host ", 4096), socket.socketpair()
    allocation = pool.alloc(8)
    private = anyverbs.Pool("host", 1, anyverbs.HandleType.NONE).alloc(1)
    allocation.send(ours)
    imported = anyverbs.Allocation.recv(theirs)
    ours.sendall(b"junk")
    invalid, device = anyverbs.InvalidInputError, anyverbs.DeviceError
    with ours, theirs, socket.socket() as tcp:
        for misuse, error, words in [
            (lambda: anyverbs.Pool("gpu", 1), invalid, '"gpu" is not a location'),
            (lambda: anyverbs.Pool("cuda:99", 1), device, "cuda:99"),
            (lambda: anyverbs.Pool("host", -1), invalid, "the capacity is -1"),
            (lambda: anyverbs.Pool("host", 1, 2), device, "only on Windows"),
            (lambda: pool.alloc(1), device, "0 of 4096 free"),
            (lambda: pool.alloc((-1, -1)), invalid, "each of at least 1"),
            (lambda: pool.alloc((10**20, 2)), invalid, "the pool's 4096 bytes"),
            (lambda: pool.alloc(1, object), invalid, "must be one of"),
            (lambda: allocation.write(b"123", 6), invalid, "has 8 bytes"),
            (lambda: allocation.write(b"", -1), invalid, "the offset is -1"),
            (lambda: np.from_dlpack(allocation, copy=True), BufferError, "only be viewed"),
            (lambda: pickle.dumps(allocation), TypeError, "multiprocessing"),
            (lambda: allocation.send(tcp), invalid, "must be AF_UNIX"),
            (lambda: private.send(ours), device, "handle type is None"),
            (lambda: imported.send(ours), device, "it was imported"),
            (lambda: anyverbs.Allocation.recv(theirs), anyverbs.PeerError, "something else"),
        ]:
            with pytest.raises(error, match=words):
                misuse()
        ours.close()
        pytest.raises(anyverbs.PeerError, anyverbs.Allocation.recv, theirs).match("closed")
