"""What the scripts for transfer engines share: scattered pages, timing, and meeting by TCP."""

import argparse
import ctypes
import importlib
import mmap
import random
import socket
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy


class Pool:
    """Memory whose pages are zero, but for those of the transfer at its source."""

    def __init__(self, args: argparse.Namespace, is_source: bool) -> None:
        self.page: int = args.size
        self.slots: int = 4 * args.pages
        tables = [random.Random(seed).sample(range(self.slots), args.pages) for seed in (1, 2)]
        self.pages, self.peer_pages = tables if is_source else reversed(tables)
        size = self.slots * self.page
        if args.memory == "numpy":
            self.memory = numpy.empty(size, numpy.uint8).data
        elif args.memory == "pool":
            pool = importlib.import_module("anyverbs").Pool("host", size)
            self.memory = numpy.from_dlpack(pool.alloc(size)).data
        else:
            self.memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.memory[:] = self.filled() if is_source else bytes(len(self.memory))

    def filled(self) -> bytearray:
        """What the pool holds after a transfer."""
        content, generator = bytearray(len(self.memory)), random.Random(3)
        for page in self.pages:
            content[page * self.page : (page + 1) * self.page] = generator.randbytes(self.page)
        return content

    def check(self) -> None:
        if bytes(self.memory) != self.filled():
            sys.exit("the pool does not hold the pages that were sent")


def print_time(transfer: Callable[[], None], count: int) -> None:
    """Prints the median, without the first transfer, which also connects."""

    def seconds() -> float:
        start = time.perf_counter()
        transfer()
        return time.perf_counter() - start

    transfer()
    print(f"{statistics.median(seconds() for _ in range(count)) * 1e3:.6f} ms a transfer")


def parser(description: str | None) -> argparse.ArgumentParser:
    """The role comes first. A script adds its own arguments, and then calls `parse`."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("role", choices=["target", "initiator"])
    return result


def parse(own: argparse.ArgumentParser) -> argparse.Namespace:
    own.add_argument("address", help="the target's IPv4 address")
    own.add_argument("port", type=int, help="the TCP port on which the two meet")
    own.add_argument("--own", help="this side's address, for an engine that must be told")
    own.add_argument("--transfers", type=int, default=30, help="how many the initiator makes")
    own.add_argument("--pages", type=int, default=1000, help="how many pages each has")
    own.add_argument("--size", type=int, default=32 << 10, help="the bytes in a page")
    own.add_argument("--memory", choices=["mmap", "numpy", "pool"], help="who allocates the pages")
    return own.parse_intermixed_args()


def meet(args: argparse.Namespace) -> Connection:
    """The target waits for the initiator."""
    if args.role == "initiator":
        return Connection(socket.create_connection((args.address, args.port)).detach())
    with socket.create_server((args.address, args.port)) as listener:
        return Connection(listener.accept()[0].detach())
