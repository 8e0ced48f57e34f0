"""Indexing a Memory or a Ticket selects the items that NumPy would."""

import pickle
import random

import numpy as np
import pytest

import anyverbs


def random_index(rng, shape):
    """Returns a key, and the positions that it selects on each axis, or one position."""
    keys, listed = [], rng.randrange(len(shape) + 1)
    for axis, count in enumerate(shape):
        if axis == listed:
            chosen = [it - count * rng.randrange(2) for it in rng.sample(range(count), count // 2)]
            keys.append(rng.choice([list, np.array])(chosen) if chosen else [])
        elif count and rng.random() < 0.25:
            keys.append(rng.choice([int, np.int32])(rng.randrange(-count, count)))
        else:
            start, stop = rng.choice([None, 0, 1, -3]), rng.choice([None, -1, 4, 99])
            keys.append(slice(start, stop, rng.choice([None, 1, 2, 3])))
    start = rng.randrange(len(keys) + 1)
    stop = rng.randrange(start, len(keys) + 1) if rng.random() < 0.3 else start
    full = keys[:start] + [slice(None)] * (stop - start) + keys[stop:]
    return tuple(keys[:start] + [...] + keys[stop:]), full


def select(array, keys):
    """One axis at a time, since NumPy moves a list's axis where an integer is apart from it."""
    for axis, key in reversed(list(enumerate(keys))):
        array = np.asarray(array[(slice(None),) * axis + (key,)])
    return array


@pytest.mark.parametrize("seed", range(4))
def test_random_views_move_the_items_that_numpy_selects(engine, seed):
    rng = random.Random(seed)
    for _ in range(100):
        shape = [rng.randint(1, 7) for _ in range(rng.randint(1, 4))]
        base = np.arange(1, 2 * np.prod(shape) + 1, dtype=rng.choice(["i2", "i4", "c16"]))
        array = base[:: rng.randint(1, 2)][: np.prod(shape)].reshape(shape)
        array = array.transpose(rng.sample(range(len(shape)), len(shape)))
        part = engine.register(array)
        with part.share("rw") as lease:
            ticket, expected = pickle.loads(pickle.dumps(lease.ticket)), array
            for _ in range(rng.randint(1, 3)):
                key, full = random_index(rng, expected.shape)
                part, ticket, expected = part[key], ticket[key], select(expected, full)
            assert part.shape == ticket.shape == expected.shape
            assert part.nbytes == ticket.nbytes == expected.nbytes

            found = np.zeros(expected.size + 1, array.dtype)
            dense = engine.register(found)[:-1]
            engine.read(dense, ticket).wait()
            assert found[:-1].tolist() == expected.ravel().tolist()
            found[:] = 0
            with dense.lease("w") as target:
                engine.write(part, target.ticket).wait()
            assert found[:-1].tolist() == expected.ravel().tolist()


def test_senders_fill_one_lease_by_heads(engine):
    cache = np.zeros((2, 10, 4, 8), np.float16)
    halves = [np.full((2, 3, 2, 8), rank + 1, np.float16) for rank in range(2)]
    with engine.register(cache)[:, [7, 0, 4]].lease("w") as lease:
        for rank, half in enumerate(halves):
            assert not lease.filled().done()
            engine.write(engine.register(half), lease.ticket[:, :, 2 * rank : 2 * rank + 2]).wait()
        lease.filled().wait(10)
    expected = np.zeros_like(cache)
    expected[:, [7, 0, 4]] = np.concatenate(halves, axis=2)
    assert (cache == expected).all()


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        (4, IndexError, "index 4 is out of range for axis 0 of size 4"),
        ((0, -6), IndexError, "index -6 is out of range for axis 1 of size 5"),
        ((..., [1, 5]), IndexError, "index 5 is out of range for axis 1"),
        (np.array([2**63], np.uint64), IndexError, "out of range"),
        (10**30, IndexError, "out of range"),
        ((0, 0, 0), IndexError, "3 indices are given for 2 axes"),
        ((..., ...), IndexError, "only one"),
        (slice(None, None, -1), anyverbs.InvalidInputError, "step -1"),
        (slice(None, None, 0), ValueError, "step"),
        (([0, 1], [0, 1]), anyverbs.InvalidInputError, "more than one list"),
        (np.ones(4, bool), TypeError, "bool"),
        (True, TypeError, "bool"),
        ([[0]], TypeError, "flat list"),
        (1.0, TypeError, "float"),
        ("0", TypeError, "str"),
        (None, TypeError, "NoneType"),
    ],
)
def test_bad_index_is_named(engine, key, error, words):
    memory = engine.register(np.zeros((4, 5)))
    for indexed in memory, memory.lease("r").ticket:
        with pytest.raises(error, match=words):
            indexed[key]


def test_huge_step_selects_the_first_item(engine):
    assert engine.register(np.zeros((4, 5)))[1 :: 2**63 - 1][:: 10**30].shape == (1, 5)


def test_ticket_travels_as_bytes_or_text_and_is_given_its_shape_again(engine):
    ticket = engine.register(np.zeros((4, 5))).lease(" RW\n").ticket
    assert (ticket.mode, ticket.address, ticket.nbytes) == ("rw", engine.address, 160)
    assert str(ticket) not in repr(ticket)
    for data in bytes(ticket), bytearray(bytes(ticket)), f"\ufeff {str(ticket).upper()}\r\n":
        assert {anyverbs.Ticket(data)} == {ticket}
        assert anyverbs.Ticket(data, (4, 5))[1:, 2] == ticket[1:, 2] != ticket
    part = pickle.loads(pickle.dumps(ticket[1]))
    assert part == ticket[1]
    for misuse, words in [
        (lambda: anyverbs.Ticket(bytes(ticket))[0], "has no shape"),
        (lambda: anyverbs.Ticket(bytes(ticket), (3,)), "do not divide the ticket's 160 bytes"),
        (lambda: anyverbs.Ticket(bytes(ticket), (0,)), "do not divide"),
        (lambda: anyverbs.Ticket(bytes(ticket)[:-3]), "cut short"),
        (lambda: anyverbs.Ticket(bytes(part), (5,)), "a part"),
        (lambda: part[0], "send the whole ticket"),
    ]:
        with pytest.raises(anyverbs.InvalidInputError, match=words):
            misuse()
