//! Learning that an id's peer on this host has ended.
//!
//! The id holds a [`Contact`] with the peer's process, whose queue pairs need the same one. So the
//! connection manager takes no descriptor of its own for a peer, and a request finds out on
//! arrival whether there are descriptors for its sender.

use std::sync::Arc;

use rustix::io::Errno;

use super::{Id, State};
use crate::host::Contact;

pub(super) struct Watch {
    range: u32,
    contact: Result<Arc<Contact>, Errno>,
}

impl Id {
    /// Whether this process had no descriptors for its peer.
    pub(super) fn lacks_descriptors(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| matches!(watch.contact, Err(Errno::MFILE)))
    }

    /// Returns its exchange, if the peer has ended. That is reported once.
    pub(super) fn take_death(&mut self) -> Option<u32> {
        let has_ended = |watch: &mut Watch| watch.contact.as_ref().is_ok_and(|it| it.has_ended());
        self.watch.take_if(has_ended).and(self.exchange)
    }
}

impl State {
    /// Watches the process that has `range`, unless the exchange's id does so already.
    pub(super) fn watch_peer(&mut self, exchange: u32, range: u32) {
        let id = self.owners.get(&exchange).and_then(|key| self.ids.all.get_mut(key));
        let Some(id) = id else { return };
        let is_good = |contact: &Arc<Contact>| contact.has_ended() || !contact.has_failed();
        if !id.watch.as_ref().is_some_and(|watch| watch.contact.as_ref().is_ok_and(is_good)) {
            let host = &id.nic.host;
            match host.peers.contact(host, range) {
                Err(Errno::CONNREFUSED) => self.orphaned.push(exchange),
                contact => id.watch = Some(Watch { range, contact }),
            }
        }
    }

    /// Tries again if watching has failed, as there may be descriptors now.
    pub(super) fn renew_watch(&mut self, exchange: u32) {
        let id = self.owners.get(&exchange).and_then(|key| self.ids.all.get(key));
        if let Some(range) = id.and_then(|id| Some(id.watch.as_ref()?.range)) {
            self.watch_peer(exchange, range);
        }
    }
}
