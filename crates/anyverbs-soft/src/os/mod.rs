//! What the device needs of the machine. With `abi`, this holds all of the crate's `unsafe`.
#![allow(unsafe_code)]

mod block;
mod close_on_fork;
pub(crate) mod epoll;
pub(crate) mod fd;
pub(crate) mod filter;
pub(crate) mod fork;
pub(crate) mod last_report;
mod lines;
pub(crate) mod links;
mod lock;
mod mapping;
pub(crate) mod maps;
mod netns_lock;
mod placement;
pub(crate) mod prefetch;
pub(crate) mod process;
mod registered;
pub(crate) mod restartable;
mod semaphore;
mod snapshot;
pub(crate) mod sock_diag;
mod span;
mod staging;
pub(crate) mod threads;
pub(crate) mod udp;
mod unsealed;
mod userfault;

pub(crate) use block::{Allocator, Block};
pub(crate) use close_on_fork::CloseOnFork;
pub(crate) use lock::{
    Guard, Lock, enable_biased_locks, lock_if_biased, lock_within, try_lock_fairly, unpoisoned,
};
pub(crate) use mapping::{Mapping, Shared, SharedPart, lock_limit, max_map_count};
pub(crate) use netns_lock::NetnsLocks;
pub(crate) use placement::Placement;
pub(crate) use registered::{Registered, suspend_accesses};
pub(crate) use semaphore::Semaphore;
pub(crate) use snapshot::CopiedOnFork;
pub(crate) use span::Span;
pub(crate) use staging::StagingBuffer;
pub(crate) use unsealed::UnsealedMapping;
pub(crate) use userfault::{Unmapped, Userfault};

use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{ClockId, clock_gettime};

/// A number that another host cannot guess.
pub(crate) fn random() -> u64 {
    let mut bytes = [0; 8];
    match getrandom(&mut bytes, GetRandomFlags::NONBLOCK) {
        Ok(8) => u64::from_ne_bytes(bytes),
        _ => nanoseconds(ClockId::Realtime).wrapping_mul(0x9e37_79b9_7f4a_7c15),
    }
}

pub(crate) fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
