//! The ports of ids that resolve an address without having been bound.
//!
//! Nothing is routed by such a port, so it needs no socket. It is reserved by one of the
//! [`NetnsLocks`], and all of a process's ports share one descriptor.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use anyverbs_proto::cm::Service;
use rustix::io::Errno;
use rustix::process::geteuid;

use crate::os::{self, NetnsLocks, unpoisoned};

pub(super) const EPHEMERAL: Range<u16> = 32_768..61_000;
/// After so many ports that are taken, an id shares one. The kernel also shares a port between
/// connections, and another user's locks must not stop ours.
const ATTEMPTS: usize = 64;

pub(super) fn ephemeral(step: u16) -> u16 {
    EPHEMERAL.start + step % EPHEMERAL.len() as u16
}

fn lock_number(Service { space, port }: Service) -> i64 {
    1 << 62 | i64::from(space) << 48 | i64::from(geteuid().as_raw()) << 16 | i64::from(port)
}

/// Gives nothing where there is no `/proc`.
fn open_locks() -> Result<Option<NetnsLocks>, Errno> {
    match NetnsLocks::open() {
        Err(errno @ (Errno::MFILE | Errno::NFILE)) => Err(errno),
        opened => Ok(opened.ok()),
    }
}

/// Whether an id of this user has the service's port as its source port.
pub(super) fn is_taken(service: Service) -> Result<bool, Errno> {
    let is_held = |locks: NetnsLocks| locks.is_held(lock_number(service)) == Ok(true);
    Ok(EPHEMERAL.contains(&service.port) && open_locks()?.is_some_and(is_held))
}

struct Held {
    locks: NetnsLocks,
    /// A handle does not see its own locks.
    numbers: Mutex<HashSet<i64>>,
}

/// Keeps a port until it is dropped.
pub(super) struct SourcePort {
    held: Arc<Held>,
    number: i64,
}

impl SourcePort {
    fn take(held: &Arc<Held>, service: Service) -> Option<Self> {
        let number = lock_number(service);
        let is_new = unpoisoned(held.numbers.lock()).insert(number);
        let port = is_new.then(|| Self { held: Arc::clone(held), number })?;
        // Others' locks are tested after ours is taken, so that two processes cannot both win.
        let is_shared = held.locks.acquire(number).and_then(|()| held.locks.is_held(number));
        (is_shared == Ok(false)).then_some(port)
    }
}

impl Drop for SourcePort {
    fn drop(&mut self) {
        self.held.locks.release(self.number);
        unpoisoned(self.held.numbers.lock()).remove(&self.number);
    }
}

pub(super) struct SourcePorts {
    held: Weak<Held>,
    /// Ports are taken in a row, since the kernel merges neighbouring locks.
    step: u16,
}

impl SourcePorts {
    pub(super) fn new() -> Self {
        Self { held: Weak::new(), step: os::random() as u16 }
    }

    /// Chooses a port in `space` that no other id has, and that is not `is_bound`.
    pub(super) fn choose(
        &mut self,
        space: u16,
        is_bound: impl Fn(Service) -> Result<bool, Errno>,
    ) -> Result<(u16, Option<SourcePort>), Errno> {
        let held = match self.held.upgrade() {
            None => open_locks()?.map(|locks| Arc::new(Held { locks, numbers: Mutex::default() })),
            held => held,
        };
        self.step = self.step.wrapping_add(1);
        if let Some(held) = held {
            self.held = Arc::downgrade(&held);
            for _ in 0..ATTEMPTS {
                let service = Service { space, port: ephemeral(self.step) };
                if let Some(port) = SourcePort::take(&held, service)
                    && !is_bound(service)?
                {
                    return Ok((service.port, Some(port)));
                }
                self.step = os::random() as u16;
            }
        }
        Ok((ephemeral(self.step), None))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn port_that_is_held_or_bound_is_passed_over() {
        // No real port space has this number.
        const SPACE: u16 = 0x3ff0;
        let choose = |ports: &mut SourcePorts, step, bound| {
            ports.step = step;
            ports.choose(SPACE, |service| Ok(service.port == bound)).unwrap()
        };
        let (ours, theirs) = (&mut SourcePorts::new(), &mut SourcePorts::new());
        let step = ours.step;
        let (port, held) = choose(ours, step, 0);
        assert_ne!(choose(ours, step, 0).0, port);
        assert_ne!(choose(theirs, step, 0).0, port);
        drop(held);
        assert_ne!(choose(theirs, step, port).0, port);
        assert_eq!(choose(theirs, step, 0).0, port);
    }
}
