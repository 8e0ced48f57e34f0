"""A decode server gets KV caches from a prefill process, and aborts one request on the way.

It needs only anyverbs. With --memory cuda or --memory hip, the caches are on a GPU.
"""

import argparse
import itertools
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection

import anyverbs

# A cache is [layer][block][byte], and a request has 50 blocks in every layer: 1,000 pages in all.
LAYERS, BLOCKS, PAGE = 20, 101, 32 << 10
PREFILL_BLOCKS, DECODE_BLOCKS = ([n * step % BLOCKS for n in range(50)] for step in (11, 37))
ABORTED = 2
TIMEOUT = 60


def say(line: str) -> None:
    """In one write, since two processes print."""
    print(line + "\n", end="", flush=True)


def new_cache(location: str) -> anyverbs.Allocation:
    """Any tensor would do, such as PyTorch's or NumPy's. A pool's is fastest on one host."""
    return anyverbs.Pool(location, LAYERS * BLOCKS * PAGE).alloc((LAYERS, BLOCKS, PAGE))


def pages(request: int, blocks: list[int]) -> list[tuple[int, bytes]]:
    """The offset and the contents of each of a request's pages."""
    places = [(layer * BLOCKS + block) * PAGE for layer in range(LAYERS) for block in blocks]
    return [(at, f"{request:3}{n:5}".encode() * (PAGE // 8)) for n, at in enumerate(places)]


def prefill(decode: Connection, location: str) -> None:
    tensor = new_cache(location)
    with anyverbs.Engine() as engine:
        cache = engine.register(tensor)
        for request, ticket in iter(decode.recv, None):
            for offset, contents in pages(request, PREFILL_BLOCKS):
                tensor.write(contents, offset)
            try:
                for attempt in itertools.count():
                    start = time.perf_counter()
                    engine.write(cache[:, PREFILL_BLOCKS], ticket).wait(TIMEOUT)
                    if request != ABORTED:
                        break
                    # It writes again and again, so that the abort is sure to meet a transfer.
                    if attempt == 0:
                        engine.notify(ticket, b"writing")
                rate = ticket.nbytes / (time.perf_counter() - start) / 1e9
                say(f"prefill: wrote request {request} at {rate:.1f} GB/s")
            except anyverbs.RevokedError as error:
                say(f"prefill: {error}")


def decode(prefill: Connection, location: str) -> None:
    tensor = new_cache(location)
    with anyverbs.Engine(listen="127.0.0.1:0") as engine:
        cache = engine.register(tensor)
        for request in range(1, 5):
            # Leaving the block revokes the lease, so the next request can have the same pages.
            with cache[:, DECODE_BLOCKS].lease("w") as lease:
                prefill.send((request, lease.ticket))
                if request == ABORTED:
                    lease.notice().wait(TIMEOUT)
                    say(f"decode: aborts request {request}")
                    continue
                lease.filled().wait(TIMEOUT)
            found = tensor.tobytes()
            if any(found[at : at + PAGE] != page for at, page in pages(request, DECODE_BLOCKS)):
                sys.exit(f"decode: request {request} has wrong bytes")
            say(f"decode: request {request} has its 1,000 pages, and each is right")
        prefill.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="host", help="host, cuda:INDEX or hip:INDEX")
    location = parser.parse_args().memory
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=prefill, args=(theirs, location), daemon=True)
    process.start()
    try:
        decode(ours, location)
    except anyverbs.Error as error:
        sys.exit(f"decode: {error}")
    process.join()
    sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
