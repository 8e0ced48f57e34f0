"""Times writes or reads of scattered pages through anyverbs' own Python API.

As with NIXL's prepared lists, the target shares its memory once, and each transfer picks pages.
The side that got the pages checks its whole pool.
"""

import pickle

import anyverbs
from pages import Pool, meet, parse, parser, print_time


def main() -> None:
    own = parser(__doc__)
    own.add_argument("verb", choices=["write", "read"])
    args = parse(own)

    pool = Pool(args, is_source=(args.role == "initiator") == (args.verb == "write"))
    with anyverbs.Engine(f"{args.address}:0" if args.role == "target" else None) as engine:
        ours, peer = engine.register(pool.memory.cast("B", (pool.slots, pool.page))), meet(args)
        if args.role == "target":
            with ours.share("rw") as lease:
                peer.send_bytes(pickle.dumps(lease.ticket))
                peer.recv_bytes()
        else:
            theirs, move = pickle.loads(peer.recv_bytes()), getattr(engine, args.verb)
            here, there = (it if args.pages > 1 else it[0] for it in (pool.pages, pool.peer_pages))
            print_time(lambda: move(ours[here], theirs[there]).wait(), args.transfers)
            peer.send_bytes(b"done")
    pool.check()


if __name__ == "__main__":
    main()
