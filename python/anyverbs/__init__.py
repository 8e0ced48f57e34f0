"""Moves tensors between processes, hosts and GPUs by RDMA, with or without a card.

The receiver lends a part of a tensor, and sends the lease's ticket in any way. Once the lease is
revoked no byte lands, so that part can be used again at once.

>>> import anyverbs
>>> ours, theirs = bytearray(b"abcd"), bytearray(b"....")
>>> with anyverbs.Engine("127.0.0.1:0") as receiver, anyverbs.Engine() as sender:
...     with receiver.register(theirs)[[3, 0]].lease("w") as lease:
...         sender.write(sender.register(ours)[:2], lease.ticket).wait()
...         lease.filled().wait()
>>> theirs
bytearray(b'b..a')
"""

import atexit as _atexit
import gc as _gc
import os as _os

from . import _native
from ._errors import (
    CancelledError,
    ClosedError,
    DeviceError,
    Error,
    InvalidInputError,
    PeerError,
    RevokedError,
    TimedOutError,
)
from ._native import Engine, Lease, Memory, Pending, Ticket, Transfer, __version__, locations
from ._pools import Allocation, HandleType, Pool

__all__ = [
    "Allocation",
    "CancelledError",
    "ClosedError",
    "DeviceError",
    "Engine",
    "Error",
    "HandleType",
    "InvalidInputError",
    "Lease",
    "Memory",
    "PeerError",
    "Pending",
    "Pool",
    "RevokedError",
    "Ticket",
    "TimedOutError",
    "Transfer",
    "__version__",
    "locations",
]

_atexit.register(_native.close_engines)
_gc.callbacks.append(_native.on_collection)
_os.register_at_fork(
    before=_native.before_fork,
    after_in_parent=lambda: _native.after_fork(False),
    after_in_child=lambda: _native.after_fork(True),
)
