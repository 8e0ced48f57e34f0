"""What can be registered, and for how long it is kept."""

import array
import ctypes
import gc
import mmap
import weakref

import ml_dtypes
import numpy as np
import pytest

import anyverbs


def contents(engine, memory):
    found = bytearray(memory.nbytes)
    with memory.lease("r") as lease:
        engine.read(engine.register(found), lease.ticket).wait()
        lease.fetched().wait(10)
    return bytes(found)


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, "datetime64[s]", ">i4", "i1,f8", "U3"]
)
def test_array_of_any_dtype_is_moved(engine, dtype):
    source = np.arange(12).reshape(3, 4).astype(dtype)
    memory = engine.register(source)
    assert (memory.shape, memory.itemsize, memory.location) == ((3, 4), source.itemsize, "host")
    assert contents(engine, memory[1:, ::2]) == source[1:, ::2].tobytes()


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack, memoryview])
def test_strided_view_is_moved_through_each_protocol(engine, wrap):
    view = np.arange(60, dtype=np.int32).reshape(3, 4, 5).T[1:, ::2]
    assert contents(engine, engine.register(wrap(view))) == view.tobytes()
    assert contents(engine, engine.register(wrap(view[0, 0, 1, ...]))) == view[0, 0, 1].tobytes()


def test_buffers_of_the_standard_library_are_moved(engine):
    for buffer in b"abc", bytearray(b"abc"), array.array("d", [1, 2]), (ctypes.c_int * 2)(3, 4):
        assert contents(engine, engine.register(buffer)) == bytes(buffer)


def test_read_only_memory_is_a_source_and_never_a_target(engine, tmp_path):
    (path := tmp_path / "weights").write_bytes(data := bytes(range(256)) * 1024)
    frozen = np.frombuffer(data, np.uint8)
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for source in data, mapped, frozen, OnlyDLPack(frozen):
        memory, found = engine.register(source), bytearray(len(data))
        assert memory.readonly and contents(engine, memory) == data
        with engine.register(found).lease("rw") as lease:
            engine.write(memory, lease.ticket).wait()
            assert found == data
            with pytest.raises(anyverbs.InvalidInputError, match="read-only"):
                engine.read(memory, lease.ticket)
        with pytest.raises(anyverbs.InvalidInputError, match="read-only"):
            memory[:1].lease("w")


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (np.zeros(4)[::-1], "axis 0 runs backwards"),
        (np.zeros((3, 0)), "it is empty"),
        (b"", "it is empty"),
        (np.array([None]), "Python objects"),
        (np.zeros(1, "i4,O"), "Python objects"),
        (memoryview(np.zeros(1, "i4,O")), "Python objects"),
        ((ctypes.py_object * 1)(), "Python objects"),
        (OnlyDLPack(np.zeros(1, ">i4")), "byte order"),
        (type("Fake", (), {"__dlpack__": lambda *_, **__: 7})(), "no unused DLPack capsule"),
    ],
    ids=lambda it: type(it).__name__,
)
def test_tensor_that_cannot_be_expressed_is_refused(engine, tensor, words):
    with pytest.raises(anyverbs.InvalidInputError, match=words):
        engine.register(tensor)


def test_field_that_is_named_o_is_not_taken_for_an_object(engine):
    assert engine.register(memoryview(np.zeros(2, [("O", "i4")]))).nbytes == 8


def test_what_is_not_registered_is_refused(engine):
    tensor = np.zeros(8, np.uint8)
    ticket = engine.register(tensor).lease("rw").ticket
    with pytest.raises(TypeError, match="neither DLPack nor the buffer protocol"):
        engine.register(tensor.ctypes.data)
    for local in tensor, tensor.ctypes.data:
        with pytest.raises(TypeError, match="is not registered"):
            engine.write(local, ticket)
    with anyverbs.Engine() as other, pytest.raises(ValueError, match="another engine"):
        engine.read(other.register(tensor), ticket)


@pytest.mark.parametrize("wrap", [lambda it: it, OnlyDLPack, memoryview])
def test_tensor_lives_exactly_as_long_as_something_uses_it(engine, wrap):
    tensor = np.arange(1000)
    alive, lease = weakref.ref(tensor), engine.register(wrap(tensor))[5:7].lease("r")
    del tensor
    gc.collect()
    found = np.zeros(2, int)
    engine.read(engine.register(found), lease.ticket).wait()
    assert alive() is not None and found.tolist() == [5, 6]
    del lease
    assert alive() is None


def test_registered_buffer_cannot_be_resized_or_closed(engine):
    growing, mapped = bytearray(8), mmap.mmap(-1, 4096)
    with memoryview(growing) as view:
        memories = [engine.register(view), engine.register(mapped)]
    pytest.raises(BufferError, growing.extend, bytes(1 << 20))
    pytest.raises(BufferError, mapped.close)
    memories.clear()
    growing.extend(b"x")
    mapped.close()
