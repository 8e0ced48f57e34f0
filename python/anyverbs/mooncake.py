"""Mooncake's `TransferEngine`, as far as vLLM and SGLang call it, on anyverbs' engine.

Replace `from mooncake.engine import TransferEngine` on both sides: the two do not talk to each
other. As in Mooncake, a method returns 0 or a negative code. The reason for a code is logged to
the logger "anyverbs".

As in Mooncake, anyone who can connect to the port may read and write all registered memory, and
the caller must keep that memory valid until it is unregistered.
"""

from __future__ import annotations

import ipaddress
import itertools
import logging
import os
import socket
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from . import _directory
from ._errors import ClosedError, Error, InvalidInputError
from ._native import Engine, Lease, LocalTable, Memory, PeerTable, register_address

__all__ = ["TransferEngine"]

_FAILED = -1
_NOT_REGISTERED = -3
_OVERLAPPED = -7
_DNS = -101
_SOCKET = -102
_MALFORMED = -103
_CONTEXT = -202

_logger = logging.getLogger("anyverbs")


def _fail(code: int, action: str, reason: object) -> int:
    _logger.error("%s returns %d: %s", action, code, reason)
    return code


class _Buffer(NamedTuple):
    memory: Memory
    lease: Lease
    ticket: str


class _Running:
    """What `initialize` starts."""

    def __init__(self, hostname: str, devices: list[str], timeout: float) -> None:
        host = _directory.split(hostname)[0]
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        # IPv4 first, as in Mooncake.
        family, ip = min((it[0], str(it[4][0])) for it in found)
        form, anywhere = ("{}:0", "0.0.0.0") if family == socket.AF_INET else ("[{}]:0", "::")
        address = ipaddress.ip_address(ip)
        # Listening everywhere also gives soft0 a rail on each interface. A host's own name can stand
        # for a loopback address here and for another address at its peers.
        own = ip if address.is_loopback and host.lower() in (ip, "localhost") else anywhere
        self.engine = Engine(
            form.format(own),
            advertise=None if address.is_unspecified or address.is_loopback else form.format(ip),
            devices=devices or None,
            peer_timeout=timeout,
        )
        self.server = _directory.Server(family, own)
        weakref.finalize(self, self.server.close)
        self.timeout = timeout
        self.peers: dict[str, PeerTable] = {}
        self.lock = threading.Lock()
        self.buffers: dict[int, _Buffer] = {}
        self.publish()

    def publish(self) -> None:
        buffers = self.buffers.items()
        self.table = LocalTable(self.engine, [(address, it.memory) for address, it in buffers])
        self.server.publish({address: it.ticket for address, it in buffers})

    def register(self, address: int, length: int) -> _Buffer:
        memory = register_address(self.engine, address, length)
        lease = memory.share("rw")
        return _Buffer(memory, lease, str(lease.ticket))


class TransferEngine:
    """Any thread may use it. It ends when it is dropped."""

    def __init__(self) -> None:
        self._running: _Running | None = None

    def _get(self) -> _Running:
        if self._running is None:
            raise ClosedError("the engine has not been initialized")
        return self._running

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str | None
    ) -> int:
        """Starts the engine, at a free port of the host. Returns 0 or -1.

        The metadata server must be "P2PHANDSHAKE". The protocol is ignored: bytes go over the
        devices in the comma-separated list, or else over all cards, or else over soft0.
        `MC_TRANSFER_TIMEOUT` is the seconds for which a peer may make no progress.
        """
        try:
            if metadata_server.strip().upper() != "P2PHANDSHAKE":
                raise ValueError(f"the metadata server is {metadata_server!r}, not 'P2PHANDSHAKE'")
            timeout = os.environ.get("MC_TRANSFER_TIMEOUT", "").strip() or "30"
            if not timeout.isdecimal():
                raise ValueError(f"MC_TRANSFER_TIMEOUT is {timeout!r}, not a number of seconds")
            devices = [name for name in (device_name or "").split(",") if name.strip()]
            self._running = _Running(local_hostname, devices, min(max(int(timeout), 5), 3600))
        except (Error, OSError, ValueError) as error:
            return _fail(_FAILED, f"initialize at {local_hostname!r}", error)
        return 0

    def get_rpc_port(self) -> int:
        """Returns the port by which peers name this engine, as "host:port"."""
        return self._get().server.port

    def get_engine(self) -> Engine:
        """Returns the `anyverbs.Engine` underneath. Mooncake's store cannot use that."""
        return self._get().engine

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        """Registers host or GPU memory, whose location is found from its address.

        Returns 0, -1 if it is empty, -7 if it overlaps another, or -202 if a device refuses it.
        """
        return self.batch_register_memory([buffer_addr], [capacity], location)

    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """Like `register_memory`, for all of them or none."""
        action, new = "registering", list(zip(map(int, buffer_addresses), map(int, capacities)))
        if len(buffer_addresses) != len(capacities) or any(length < 1 for _, length in new):
            return _fail(_FAILED, action, "each address must have a capacity of at least 1")
        try:
            running = self._get()
            with running.lock:
                old = [(address, it.memory.nbytes) for address, it in running.buffers.items()]
                for (first, length), (second, _) in itertools.pairwise(sorted(old + new)):
                    if first + length > second:
                        reason = f"the {length} bytes at {first:#x} overlap those at {second:#x}"
                        return _fail(_OVERLAPPED, action, reason)
                running.buffers |= {at: running.register(at, length) for at, length in new}
                running.publish()
        except Error as error:
            return _fail(_CONTEXT, action, error)
        return 0

    def unregister_memory(self, buffer_addr: int) -> int:
        """Once this returns no peer's byte lands there. Returns 0, or -3 for an unknown address."""
        return self.batch_unregister_memory([buffer_addr])

    def batch_unregister_memory(self, buffer_addresses: Sequence[int]) -> int:
        """Like `unregister_memory`. An unknown address does not hold up the others."""
        try:
            running = self._get()
            with running.lock:
                buffers = [(at, running.buffers.pop(at, None)) for at in map(int, buffer_addresses)]
                running.publish()
            for _, buffer in buffers:
                if buffer:
                    buffer.lease.revoke()
        except Error as error:
            return _fail(_CONTEXT, "unregistering", error)
        if unknown := [hex(address) for address, buffer in buffers if not buffer]:
            return _fail(_NOT_REGISTERED, "unregistering", f"no buffer begins at {unknown[0]}")
        return 0

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Copies registered bytes to a peer's, and waits until they are there. Returns 0 or -1."""
        return self._transfer(True, target_hostname, (buffer,), (peer_buffer_address,), (length,))

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Like `transfer_sync_write`, from the peer."""
        return self._transfer(False, target_hostname, (buffer,), (peer_buffer_address,), (length,))

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        """Like `transfer_sync_write`, for many pieces in any number of buffers."""
        return self._transfer(True, target_hostname, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        """Like `batch_transfer_sync_write`, from the peer."""
        return self._transfer(False, target_hostname, buffers, peer_buffer_addresses, lengths)

    def _transfer(
        self,
        is_write: bool,
        name: str,
        ours: Sequence[int],
        theirs: Sequence[int],
        lengths: Sequence[int],
    ) -> int:
        try:
            running = self._get()
            if peer := running.peers.get(name):
                try:
                    running.table.transfer(is_write, peer, ours, theirs, lengths)
                    return 0
                except Error as error:
                    # The peer may have restarted or registered other memory since it was asked.
                    running.peers.pop(name, None)
                    if isinstance(error, TimeoutError):
                        raise
            peer = running.peers[name] = _directory.fetch(name, running.timeout)
            running.table.transfer(is_write, peer, ours, theirs, lengths)
        except (Error, OSError, UnicodeError) as error:
            return _fail(_FAILED, f"a transfer with {name}", error)
        return 0

    def send_probe(self, peer_server_name: str) -> int:
        """Returns 0 if the peer answers, -101 if its name is unknown, or -102 if it is not there."""
        action = f"probing {peer_server_name}"
        try:
            running = self._get()
            running.peers[peer_server_name] = _directory.fetch(peer_server_name, running.timeout)
        except (socket.gaierror, UnicodeError, InvalidInputError) as error:
            return _fail(_DNS, action, error)
        except OSError as error:
            return _fail(_SOCKET, action, error)
        except Error as error:
            return _fail(_FAILED if isinstance(error, ClosedError) else _MALFORMED, action, error)
        return 0
