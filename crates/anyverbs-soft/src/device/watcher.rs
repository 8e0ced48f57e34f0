//! Keeping the open contexts up to date with the host's addresses and links.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::io::Errno;

use super::{Context, Device};
use crate::error::Result;
use crate::host::Listening;
use crate::nic::{GidTable, Interfaces, Settings};
use crate::os::{links, unpoisoned};

/// The wait before the interfaces are read again, if there was no descriptor or memory for that.
const RETRY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Watcher {
    /// The lock is held from reading the interfaces to applying them, so that no older reading
    /// replaces a newer one.
    contexts: Mutex<Vec<Weak<Context>>>,
    /// Absent where netlink is refused. A context then stays as it was when it was opened.
    notifications: Mutex<Option<Listening>>,
    is_retry_due: AtomicBool,
}

impl Watcher {
    pub(super) fn start(device: &Arc<Device>) -> Result<()> {
        let socket = match links::subscribe() {
            Ok(socket) => socket,
            Err(errno @ Errno::MFILE) => return Err(errno.into()),
            Err(_) => return Ok(()),
        };
        let owner = Arc::downgrade(device);
        let listening = device.host.service.listen(socket, move || {
            if let Some(device) = owner.upgrade() {
                unpoisoned(device.watcher.notifications.lock())
                    .as_ref()
                    .inspect(|it| links::discard_notifications(it.fd()));
                Self::update(&device);
            }
        })?;
        *unpoisoned(device.watcher.notifications.lock()) = Some(listening);
        Ok(())
    }

    /// Frees the descriptor, since a closed context keeps its device.
    pub(super) fn stop(&self) {
        unpoisoned(self.notifications.lock()).take();
    }

    /// Has `open` make a context from the present GIDs, and keeps that up to date from now on.
    pub(super) fn add(
        &self,
        settings: Settings,
        open: impl FnOnce(Settings, GidTable) -> Arc<Context>,
    ) -> Result<Arc<Context>> {
        let mut contexts = unpoisoned(self.contexts.lock());
        let interfaces = Interfaces::read()?;
        interfaces.check(&settings)?;
        // A program may read an index in one context, and use it in another.
        let mut others = contexts.iter().filter_map(Weak::upgrade);
        let alike = others.find(|other| other.settings.has_ports_of(&settings));
        let earlier = alike.map(|other| other.gids.current());
        let gids = GidTable::new(&settings, &interfaces, earlier.as_deref());
        let context = open(settings, gids);
        contexts.push(Arc::downgrade(&context));
        Ok(context)
    }

    /// The first to be opened of those that are open on the device with this index.
    pub(super) fn oldest_context(&self, index: u8) -> Option<Arc<Context>> {
        let contexts = unpoisoned(self.contexts.lock());
        contexts.iter().filter_map(Weak::upgrade).find(|it| it.fabric.port_map.device == index)
    }

    /// No update of `context` runs after this.
    pub(super) fn remove(&self, context: &Context) {
        unpoisoned(self.contexts.lock()).retain(|other| !std::ptr::eq(other.as_ptr(), context));
    }

    /// Runs on the service thread.
    fn update(device: &Arc<Device>) {
        let contexts = unpoisoned(device.watcher.contexts.lock());
        match Interfaces::read() {
            Ok(interfaces) => {
                contexts
                    .iter()
                    .filter_map(Weak::upgrade)
                    .for_each(|it| it.follow_host(&interfaces));
            }
            Err(_) => Self::retry_later(device),
        }
    }

    fn retry_later(device: &Arc<Device>) {
        if !device.watcher.is_retry_due.swap(true, Relaxed) {
            let owner = Arc::downgrade(device);
            device.host.service.set_alarm(RETRY, move || {
                if let Some(device) = owner.upgrade() {
                    device.watcher.is_retry_due.store(false, Relaxed);
                    Self::update(&device);
                }
            });
        }
    }
}
