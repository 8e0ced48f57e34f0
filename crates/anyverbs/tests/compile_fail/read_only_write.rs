//! Memory that requests or a peer may be reading cannot change.
use anyverbs::*;

fn shared(mut shared: SharedBuffer) {
    shared[0] = 1;
}

fn readable(mut readable: ReadableBuffer) {
    readable[0] = 1;
}

fn main() {}
