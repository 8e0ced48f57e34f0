"""Writes 1,000 scattered 32 KiB pages through Mooncake's Transfer Engine, and reads them back.

The engine finds the devices by itself. Each transfer has other bytes, and every one is checked.
"""

import importlib
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pages import DESTINATION_PAGES, PAGE, Pool, meet, parse, parser


def succeed(status: int, action: str) -> None:
    if status != 0:
        sys.exit(f"Mooncake cannot {action}: {status}")


def is_down(device: str) -> bool:
    return "DOWN" in Path(f"/sys/class/infiniband/{device}/ports/1/state").read_text()


def initiate(engine: Any, pool: Pool, target: Connection, count: int, device: str | None) -> None:
    name, base = target.recv_bytes().decode().split()
    local = [pool.address + page * PAGE for page in pool.pages]
    remote = [int(base) + page * PAGE for page in DESTINATION_PAGES]
    places = [slice(page * PAGE, (page + 1) * PAGE) for page in pool.pages]
    contents = [pool.memory[place] for place in places]

    def round_trip(shift: int) -> None:
        """Moves the contents on by `shift` pages, so that no earlier transfer can pass for this."""
        expected = contents[shift:] + contents[:shift]
        for place, content in zip(places, expected, strict=True):
            pool.memory[place] = content
        succeed(engine.batch_transfer_sync_write(name, local, remote, [PAGE] * len(local)), "write")
        for place in places:
            pool.memory[place] = bytes(PAGE)
        succeed(engine.batch_transfer_sync_read(name, local, remote, [PAGE] * len(local)), "read")
        if [pool.memory[place] for place in places] != expected:
            sys.exit("the pages that were read are not those that were written")

    early = 0
    while device and not is_down(device):
        round_trip(count + early % (len(places) - count))
        early += 1
    # The last leaves the contents where the target expects them.
    for shift in reversed(range(count)):
        round_trip(shift)
    print(f"{early + count} transfers each way")
    target.send_bytes(b"done")


def main() -> None:
    own = parser(__doc__)
    own.add_argument("--until-down", metavar="DEVICE", help="first go on until its port is down")
    args = parse(own)

    pool = Pool(is_source=args.role == "initiator")
    # Imported by name, as the linters run without Mooncake.
    engine = importlib.import_module("mooncake.engine").TransferEngine()
    succeed(engine.initialize(args.own, "P2PHANDSHAKE", "rdma", ""), "start")
    succeed(engine.register_memory(pool.address, len(pool.memory)), "register memory")
    peer = meet(args)
    if args.role == "target":
        peer.send_bytes(f"{args.own}:{engine.get_rpc_port()} {pool.address}".encode())
        peer.recv_bytes()
    else:
        initiate(engine, pool, peer, args.transfers, args.until_down)
    pool.check()


if __name__ == "__main__":
    main()
