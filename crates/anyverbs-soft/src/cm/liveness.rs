//! Learning that an id's peer on this host has ended.
//!
//! The id holds a [`Contact`] with the peer's process, whose queue pairs need the same one. So the
//! connection manager takes no descriptor of its own for a peer, and a request finds out on
//! arrival whether there are descriptors for its sender.

use std::sync::Arc;

use rustix::io::Errno;

use crate::host::{Contact, Host};

/// The range of an id's peer, and the contact with its process.
#[derive(Default)]
pub(super) struct Liveness(Option<(u32, Result<Arc<Contact>, Errno>)>);

impl Liveness {
    /// Watches the process that has `range`, unless it does so already. Returns false if there is
    /// no such process.
    pub(super) fn watch(&mut self, host: &Host, range: u32) -> bool {
        if !matches!(&self.0, Some((_, Ok(it))) if it.has_ended() || !it.has_failed()) {
            match host.peers.contact(host, range) {
                Err(Errno::CONNREFUSED) => return false,
                contact => self.0 = Some((range, contact)),
            }
        }
        true
    }

    /// Repeats a [`Self::watch`] that has failed, as there may be descriptors now.
    pub(super) fn retry(&mut self, host: &Host) -> bool {
        self.0.as_ref().map(|(range, _)| *range).is_none_or(|range| self.watch(host, range))
    }

    /// Whether this process had no descriptors for the peer.
    pub(super) fn lacks_descriptors(&self) -> bool {
        matches!(self.0, Some((_, Err(Errno::MFILE))))
    }

    /// Whether the peer has ended. That is reported once.
    pub(super) fn take_death(&mut self) -> bool {
        self.0.take_if(|(_, contact)| contact.as_ref().is_ok_and(|it| it.has_ended())).is_some()
    }
}
