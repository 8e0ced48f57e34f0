"""Puts values into Mooncake's Store, and gets them back.

The target gives the store all its memory, so each of the initiator's values crosses RDMA twice. The
store's master runs at the target's address.
"""

import importlib
import random
import sys

from pages import meet, parse, parser

VALUES_PER_TRANSFER = 10


def main() -> None:
    own = parser(__doc__)
    own.add_argument("--master-port", type=int, required=True)
    args = parse(own)

    # Imported by name, as the linters run without Mooncake.
    store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
    size = args.size * args.pages // VALUES_PER_TRANSFER
    count, master = args.transfers * VALUES_PER_TRANSFER, f"{args.address}:{args.master_port}"
    segment = 2 * count * size if args.role == "target" else 0
    if status := store.setup(args.own, "P2PHANDSHAKE", segment, 4 * size, "rdma", "", master):
        sys.exit(f"the store does not start: {status}")
    peer = meet(args)
    if args.role == "target":
        peer.recv_bytes()
    else:
        values = {f"value{seed}": random.Random(seed).randbytes(size) for seed in range(count)}
        if any(store.put(key, value) for key, value in values.items()):
            sys.exit("a put has failed")
        if any(store.get(key) != value for key, value in values.items()):
            sys.exit("a value has come back changed")
        peer.send_bytes(b"done")
    store.close()


if __name__ == "__main__":
    main()
