//! Memory that a peer can write gives no slices without `unsafe`.
use anyverbs::*;

fn deref(exposed: &ExposedBuffer) -> &[u8] {
    exposed
}

fn view(exposed: &ExposedBuffer) -> &[u8] {
    exposed.view(..)
}

fn main() {}
