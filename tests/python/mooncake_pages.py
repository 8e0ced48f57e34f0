"""Writes scattered pages through Mooncake's Transfer Engine, and reads them back.

The engine finds the devices by itself. Each transfer has other bytes, and every one is checked.
With --time it only writes or only reads, and prints the median time.
"""

import importlib
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pages import Pool, meet, parse, parser, print_time


def succeed(status: int, action: str) -> None:
    if status != 0:
        sys.exit(f"Mooncake cannot {action}: {status}")


def is_down(device: str) -> bool:
    return "DOWN" in Path(f"/sys/class/infiniband/{device}/ports/1/state").read_text()


def describe(pool: Pool, target: Connection) -> tuple[str, list[int], list[int], list[int]]:
    """The arguments of a transfer."""
    name, base = target.recv_bytes().decode().split()
    local = [pool.address + page * pool.page for page in pool.pages]
    remote = [int(base) + page * pool.page for page in pool.peer_pages]
    return name, local, remote, [pool.page] * len(local)


def time(engine: Any, pool: Pool, target: Connection, verb: str, count: int) -> None:
    arguments: tuple[Any, ...] = describe(pool, target)
    move = getattr(engine, f"batch_transfer_sync_{verb}")
    if len(pool.pages) == 1:
        move = getattr(engine, f"transfer_sync_{verb}")
        arguments = (arguments[0], *(one for [one] in arguments[1:]))
    print_time(lambda: succeed(move(*arguments), verb), count)
    target.send_bytes(b"done")


def initiate(engine: Any, pool: Pool, target: Connection, count: int, device: str | None) -> None:
    arguments = describe(pool, target)
    places = [slice(page * pool.page, (page + 1) * pool.page) for page in pool.pages]
    contents = [bytes(pool.memory[place]) for place in places]

    def round_trip(shift: int) -> None:
        """Moves the contents on by `shift` pages, so that no earlier transfer can pass for this."""
        expected = contents[shift:] + contents[:shift]
        for place, content in zip(places, expected, strict=True):
            pool.memory[place] = content
        succeed(engine.batch_transfer_sync_write(*arguments), "write")
        for place in places:
            pool.memory[place] = bytes(pool.page)
        succeed(engine.batch_transfer_sync_read(*arguments), "read")
        if [bytes(pool.memory[place]) for place in places] != expected:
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
    own.add_argument("--time", choices=["write", "read"], help="time this verb instead")
    own.add_argument("--protocol", default="rdma", help="rdma or tcp")
    own.add_argument("--module", default="mooncake.engine", help="where TransferEngine is")
    args = parse(own)

    pool = Pool(args, is_source=(args.role == "initiator") != (args.time == "read"))
    engine = importlib.import_module(args.module).TransferEngine()
    succeed(engine.initialize(args.own, "P2PHANDSHAKE", args.protocol, ""), "start")
    succeed(engine.register_memory(pool.address, len(pool.memory)), "register memory")
    peer = meet(args)
    if args.role == "target":
        peer.send_bytes(f"{args.own}:{engine.get_rpc_port()} {pool.address}".encode())
        peer.recv_bytes()
    elif args.time:
        time(engine, pool, peer, args.time, args.transfers)
    else:
        initiate(engine, pool, peer, args.transfers, args.until_down)
    pool.check()


if __name__ == "__main__":
    main()
