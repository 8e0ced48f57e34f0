"""Moves 1,000 scattered 32 KiB pages through NIXL, as an inference engine moves a KV cache.

Start the target, and then the initiator with the same verb and the target's address. The initiator
prints the median time of a transfer, and the side that got the pages checks its whole pool.
UCX_TLS and UCX_NET_DEVICES choose the transport.
"""

import importlib
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from pages import DESTINATION_PAGES, PAGE, POOL_PAGES, SOURCE_PAGES, Pool, meet, parse, parser


def new_agent(role: str, pool: Pool) -> Any:
    # Imported by name, as the linters run without NIXL.
    nixl = importlib.import_module("nixl_cu12")
    # Over TCP, the target's progress thread is what serves a transfer.
    config = nixl.nixl_agent_config(enable_prog_thread=role == "target", backends=["UCX"])
    agent = nixl.nixl_agent(role, config)
    agent.register_memory([(pool.address, len(pool.memory), 0, "")], "DRAM")
    return agent


def serve(agent: Any, pool: Pool, initiator: Connection) -> None:
    initiator.send_bytes(agent.get_agent_metadata())
    initiator.send_bytes(str(pool.address).encode())
    # The initiator sends this once its transfers are done.
    initiator.recv_bytes()


def initiate(agent: Any, pool: Pool, target: Connection, verb: str, count: int) -> None:
    def prepare(owner: str, base: int) -> Any:
        pages = [(base + page * PAGE, PAGE, 0) for page in range(POOL_PAGES)]
        return agent.prep_xfer_dlist(owner, pages, "DRAM")

    name = agent.add_remote_agent(target.recv_bytes())
    local = prepare("NIXL_INIT_AGENT", pool.address)
    remote = prepare(name, int(target.recv_bytes()))
    remote_pages = DESTINATION_PAGES if verb == "write" else SOURCE_PAGES

    def transfer() -> float:
        """As vLLM does it: prepared lists, and a new request each time. Returns seconds."""
        start = time.perf_counter()
        request = agent.make_prepped_xfer(verb.upper(), local, pool.pages, remote, remote_pages)
        state = agent.transfer(request)
        while state == "PROC":
            state = agent.check_xfer_state(request)
        if state != "DONE":
            sys.exit(f"a transfer ended in {state}")
        agent.release_xfer_handle(request)
        return time.perf_counter() - start

    # The first transfer also connects.
    transfer()
    print(f"{statistics.median(transfer() for _ in range(count)) * 1e3:.2f} ms a transfer")
    target.send_bytes(b"done")


def main() -> None:
    own = parser(__doc__)
    own.add_argument("verb", choices=["write", "read"])
    args = parse(own)

    pool = Pool(is_source=(args.role == "initiator") == (args.verb == "write"))
    agent = new_agent(args.role, pool)
    if args.role == "target":
        serve(agent, pool, meet(args))
    else:
        initiate(agent, pool, meet(args), args.verb, args.transfers)
    pool.check()
    sys.stdout.flush()
    # Without soft0, the wheel's own libnl crashes in its exit handler.
    os._exit(0)


if __name__ == "__main__":
    main()
