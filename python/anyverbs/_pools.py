"""Memory pools, and passing their allocations to other processes."""

from __future__ import annotations

import enum
import json
import math
import operator
import os
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import reduction, resource_sharer
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

from ._errors import InvalidInputError, PeerError
from ._native import RawAllocation, RawPool

if TYPE_CHECKING:
    from typing_extensions import Buffer

# DLPack's code and bits.
_DTYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "complex64": (5, 64),
    "complex128": (5, 128),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
_MAX_AXES = 64
# Every message on a socket is padded to this, so that a receiver takes no byte too many.
_MESSAGE = 2048


class HandleType(enum.IntEnum):
    """What a pool's memory is exported as. The numbers are HIP's and CUDA's."""

    NONE = 0
    POSIX_FILE_DESCRIPTOR = 1


class Pool:
    """At least `capacity` bytes at a location: "host", "cuda:0" or "hip:0".

    Transfers on one host are fastest in a pool's memory, since a peer maps it, or copies from GPU
    to GPU. The engine recognizes that memory in any tensor that is a view of it.
    """

    __module__ = "anyverbs"

    def __init__(
        self,
        location: str,
        capacity: int,
        handle_type: HandleType = HandleType.POSIX_FILE_DESCRIPTOR,
    ) -> None:
        if not 1 <= capacity <= sys.maxsize:
            raise InvalidInputError(f"the capacity is {capacity}, but must be 1 to {sys.maxsize}")
        self._raw = RawPool(location, capacity, handle_type)

    @property
    def location(self) -> str:
        """Where the memory lies."""
        return self._raw.location()

    @property
    def capacity(self) -> int:
        """Its bytes: what was asked for, rounded up to whole pages of the device."""
        return self._raw.capacity()

    @property
    def available(self) -> int:
        """The bytes that no allocation has, in this process or in another."""
        return self._raw.available()

    def alloc(
        self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: object = "uint8"
    ) -> Allocation:
        """Allocates a contiguous tensor, which is not cleared.

        The dtype is a name such as "bfloat16" or "float8_e4m3fn", or NumPy's or PyTorch's object.
        """
        counts = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
        if name not in _DTYPES:
            raise InvalidInputError(f"the dtype is {dtype!r}, but must be one of {list(_DTYPES)}")
        nbytes = math.prod(counts) * _DTYPES[name][1] // 8
        if len(counts) > _MAX_AXES or min(counts, default=1) < 1 or nbytes > self.capacity:
            raise InvalidInputError(
                f"cannot allocate the shape {counts} of {name}: it must have at most {_MAX_AXES} "
                f"axes, each of at least 1, and at most the pool's {self.capacity} bytes"
            )
        return Allocation(self._raw.alloc(nbytes), counts, name)

    def __repr__(self) -> str:
        return f"<anyverbs.Pool of {self.capacity} bytes on {self.location}>"


class Allocation:
    """A tensor from `Pool.alloc`. View it with `numpy.asarray` or `torch.from_dlpack`.

    To share it with another process, pass it through `multiprocessing`, or `send` it. Its bytes go
    back to the pool once no process has it or a view of it.
    """

    __module__ = "anyverbs"

    def __init__(self, raw: RawAllocation, shape: tuple[int, ...], dtype: str) -> None:
        self._raw, self._shape, self._dtype = raw, shape, dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._shape

    @property
    def dtype(self) -> str:
        """The name of its items' type."""
        return self._dtype

    @property
    def nbytes(self) -> int:
        """The bytes in all its items."""
        return self._raw.nbytes()

    @property
    def location(self) -> str:
        """Where the memory lies."""
        return self._raw.location()

    def data_ptr(self) -> int:
        """Returns its address in this process."""
        return self._raw.address()

    def tobytes(self) -> bytes:
        """Copies all of it to the host, without waiting for a GPU's kernels."""
        return self._raw.read()

    def write(self, data: Buffer, offset: int = 0) -> None:
        """Copies `data` from the host to a byte offset, without waiting for a GPU's kernels."""
        if not 0 <= offset <= self.nbytes:
            raise InvalidInputError(f"the offset is {offset}, but must be 0 to {self.nbytes}")
        self._raw.write(offset, data if isinstance(data, bytes) else memoryview(data).tobytes())

    def send(self, unix_socket: socket.socket) -> None:
        """Sends it to a process that calls `recv`. Only the process with its pool can do that."""
        _check_family(unix_socket)
        with _closing(self._raw.export()) as (description, fds):
            message = json.dumps([description.hex(), self._shape, self._dtype]).encode()
            message = message.ljust(_MESSAGE)
            if rest := message[socket.send_fds(unix_socket, [message], fds) :]:
                unix_socket.sendall(rest)

    @staticmethod
    def recv(unix_socket: socket.socket) -> Allocation:
        """Receives one that another process has sent, and maps the same memory here."""
        _check_family(unix_socket)
        with _closing(socket.recv_fds(unix_socket, _MESSAGE, 2)[:2]) as (message, fds):
            while fds and (rest := _MESSAGE - len(message)) and (more := unix_socket.recv(rest)):
                message += more
            if not message:
                raise PeerError("cannot receive an allocation: the socket was closed")
            try:
                (description, shape, dtype), (memory, pipe) = json.loads(message), fds
                parts = bytes.fromhex(description), tuple(map(operator.index, shape))
                _DTYPES[dtype]
            except (ValueError, TypeError, KeyError) as error:
                reason = "the peer has sent something else, or no descriptor is free here"
                raise PeerError(f"cannot receive an allocation: {reason}") from error
            return Allocation(RawAllocation(parts[0], (memory, pipe)), parts[1], dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._raw.dlpack_device()

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # No work on it is ever left in a stream, so the consumer's has nothing to wait for.
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"an allocation can only be viewed where it is, on {self.location}")
        is_versioned = max_version is not None and max_version[0] >= 1
        return self._raw.dlpack(self._shape, _DTYPES[self._dtype], is_versioned)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        # Without this, `numpy.asarray` gives an array of one object. Only NumPy calls it.
        view = sys.modules["numpy"].from_dlpack(self)
        return view.copy() if copy else view

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Allocation cannot be pickled; use `multiprocessing`, or its `send`")

    def __repr__(self) -> str:
        return f"<anyverbs.Allocation of shape {self._shape}, {self._dtype} on {self.location}>"


def _check_family(unix_socket: socket.socket) -> None:
    if unix_socket.family != socket.AF_UNIX:
        raise InvalidInputError(f"the socket is {unix_socket.family!r}, but must be AF_UNIX")


@contextmanager
def _closing(parts: tuple[bytes, Iterable[int]]) -> Iterator[tuple[bytes, list[int]]]:
    """Closes the descriptors that come with some bytes."""
    fds = list(parts[1])
    try:
        yield parts[0], fds
    finally:
        for fd in fds:
            os.close(fd)


def _reduce(allocation: Allocation) -> tuple[Any, ...]:
    with _closing(allocation._raw.export()) as (description, fds):
        # Unlike `reduction.DupFd`, these are duplicates also while a process is being spawned.
        duplicates = [resource_sharer.DupFd(fd) for fd in fds]
    return _rebuild, (description, duplicates, allocation.shape, allocation.dtype)


def _rebuild(
    description: bytes, duplicates: list[resource_sharer.DupFd], shape: tuple[int, ...], dtype: str
) -> Allocation:
    with _closing((description, (it.detach() for it in duplicates))) as (_, (memory, pipe)):
        return Allocation(RawAllocation(description, (memory, pipe)), shape, dtype)


reduction.register(Allocation, _reduce)
