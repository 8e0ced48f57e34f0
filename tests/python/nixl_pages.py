"""Moves scattered pages through NIXL, as an inference engine moves a KV cache.

Start the target, and then the initiator with the same verb and the target's address. The initiator
prints the median time of a transfer, and the side that got the pages checks its whole pool.
UCX_TLS and UCX_NET_DEVICES choose the transport.
"""

import importlib
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

from pages import Pool, meet, parse, parser, print_time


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
        pages = [(base + page * pool.page, pool.page, 0) for page in range(pool.slots)]
        return agent.prep_xfer_dlist(owner, pages, "DRAM")

    name = agent.add_remote_agent(target.recv_bytes())
    local = prepare("NIXL_INIT_AGENT", pool.address)
    remote = prepare(name, int(target.recv_bytes()))

    def transfer() -> None:
        """As vLLM does it: prepared lists, and a new request each time."""
        request = agent.make_prepped_xfer(verb.upper(), local, pool.pages, remote, pool.peer_pages)
        state = agent.transfer(request)
        while state == "PROC":
            state = agent.check_xfer_state(request)
        if state != "DONE":
            sys.exit(f"a transfer ended in {state}")
        agent.release_xfer_handle(request)

    print_time(transfer, count)
    target.send_bytes(b"done")


def main() -> None:
    own = parser(__doc__)
    own.add_argument("verb", choices=["write", "read"])
    args = parse(own)

    pool = Pool(args, is_source=(args.role == "initiator") == (args.verb == "write"))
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
