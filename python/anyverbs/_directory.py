"""How a caller of Mooncake's API, who knows only "host:port", gets a peer's tickets.

The server sends its buffers to whoever connects, as JSON, and reads nothing.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress

from ._errors import InvalidInputError, PeerError
from ._native import PeerTable, Ticket

_MAX_BYTES = 64 << 20
_SEND_TIMEOUT = 2.0
_OUT_OF_DESCRIPTORS = 0.01


class Server:
    """Listens at a free port."""

    def __init__(self, family: socket.AddressFamily, host: str) -> None:
        self._listener = socket.create_server((host, 0), family=family, backlog=4096)
        self._listing, self._pid, self._is_open = b"[]", os.getpid(), True
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._serve, name="anyverbs-directory", daemon=True).start()

    def publish(self, tickets: dict[int, str]) -> None:
        """Takes the ticket of each buffer, by its address."""
        self._listing = json.dumps(list(tickets.items())).encode()

    def close(self) -> None:
        # In a forked child this would stop the parent's socket.
        if self._pid == os.getpid():
            self._is_open = False
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with self._listener:
            while self._is_open:
                try:
                    with self._listener.accept()[0] as peer:
                        peer.settimeout(_SEND_TIMEOUT)
                        peer.sendall(self._listing)
                        peer.shutdown(socket.SHUT_WR)
                except OSError:
                    time.sleep(_OUT_OF_DESCRIPTORS)


def split(name: str) -> tuple[str, str]:
    """The host and any port of "host", "host:port", "::1" or "[::1]:port"."""
    name = name.strip().lstrip("/")
    if name.startswith("["):
        host, _, port = name[1:].partition("]")
        return host, port.removeprefix(":")
    host, _, port = name.partition(":")
    return (name, "") if ":" in port else (host, port)


def fetch(name: str, timeout: float) -> PeerTable:
    """Raises OSError if the peer does not answer."""
    host, port = split(name)
    if not port:
        # vLLM and SGLang have joined IPv6 addresses and ports without brackets.
        host, _, port = host.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise InvalidInputError(f"{name!r} is not a host and a port")
    with socket.create_connection((host, int(port)), timeout) as peer, peer.makefile("rb") as file:
        listing = file.read(_MAX_BYTES)
    try:
        return PeerTable([(address, Ticket(ticket)) for address, ticket in json.loads(listing)])
    except (ValueError, TypeError, OverflowError) as error:
        raise PeerError(f"what listens at {name} is not an anyverbs.mooncake engine") from error
