//! Model checks of what `soft0`'s processes share. `shm` is the device's own code.
//!
//! Each check runs under every schedule, and then again with each ordering that it relies on
//! weakened, which must make it fail.
#![cfg(test)]

mod atomic;
mod check;
mod doorbells;
mod lanes;
mod rings;
mod surroundings;
mod wakeups;

use surroundings::{limits, memory, os};

#[allow(dead_code)]
mod shm {
    macro_rules! copied {
        ($($name:ident)*) => {
            $(pub(crate) mod $name {
                include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".rs"));
            })*
        };
    }
    copied!(board directory doorbell inbox lane offer ring);

    pub(crate) use doorbell::Doorbell;

    use crate::surroundings::{Apart, ArenaHeader, Deputy};
}
