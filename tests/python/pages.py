"""What the scripts for transfer engines share: 1,000 scattered 32 KiB pages, and meeting by TCP."""

import argparse
import ctypes
import mmap
import random
import socket
import sys
from multiprocessing.connection import Connection

PAGE = 32 << 10
PAGES = 1000
POOL_PAGES = 4000
SOURCE_PAGES, DESTINATION_PAGES = (
    random.Random(seed).sample(range(POOL_PAGES), PAGES) for seed in (1, 2)
)


class Pool:
    """Memory whose pages are zero, but for those of the transfer at its source."""

    def __init__(self, is_source: bool) -> None:
        self.memory = mmap.mmap(-1, POOL_PAGES * PAGE, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.pages = SOURCE_PAGES if is_source else DESTINATION_PAGES
        self.memory[:] = self.filled() if is_source else bytes(len(self.memory))

    def filled(self) -> bytearray:
        """What the pool holds after a transfer."""
        content, generator = bytearray(len(self.memory)), random.Random(3)
        for page in self.pages:
            content[page * PAGE : (page + 1) * PAGE] = generator.randbytes(PAGE)
        return content

    def check(self) -> None:
        if self.memory[:] != self.filled():
            sys.exit("the pool does not hold the pages that were sent")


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
    return own.parse_intermixed_args()


def meet(args: argparse.Namespace) -> Connection:
    """The target waits for the initiator."""
    if args.role == "initiator":
        return Connection(socket.create_connection((args.address, args.port)).detach())
    with socket.create_server((args.address, args.port)) as listener:
        return Connection(listener.accept()[0].detach())
