//! Which memory a window may be bound to, as far as the polled completions say.
//!
//! Some cards deregister a region under a bound window, so the library keeps count itself.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use super::exposure::DeferredExposure;
use crate::sys::*;
use crate::{Device, lock};

/// A device's windows, by [`index`].
pub(crate) type Windows = Mutex<HashMap<u32, Weak<Binds>>>;

/// The bits of a window's key that no bind changes.
fn index(rkey: u32) -> u32 {
    rkey >> 8
}

/// The binds of one window that may be in force. The C object keeps this until it is deallocated.
pub(crate) struct Binds {
    device: Device,
    index: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    binds: Vec<Bind>,
    /// How many have been posted, which is the number of the next.
    posted: u64,
}

struct Bind {
    number: u64,
    rkey: u32,
    qp_num: u32,
    /// How many had been posted when its completion was polled.
    completed: Option<u64>,
    /// Absent if it closes the window.
    _memory: Option<Arc<DeferredExposure>>,
}

impl Binds {
    pub(super) fn new(device: &Device, rkey: u32) -> Arc<Self> {
        let (device, index) = (device.clone(), index(rkey));
        let binds = Arc::new(Self { device, index, state: Mutex::default() });
        lock(&binds.device.0.windows).insert(index, Arc::downgrade(&binds));
        binds
    }

    /// Notes a bind that is about to be posted, and returns its number.
    pub(super) fn add(&self, rkey: u32, qp_num: u32, memory: Option<Arc<DeferredExposure>>) -> u64 {
        let mut state = lock(&self.state);
        let number = state.posted;
        state.posted += 1;
        state.binds.push(Bind { number, rkey, qp_num, completed: None, _memory: memory });
        number
    }

    /// The bind had no effect.
    pub(super) fn cancel(&self, number: u64) {
        self.remove(|bind| bind.number == number);
    }

    pub(super) fn complete(&self, number: u64, qp_num: u32, status: ibv_wc_status) {
        let mut state = lock(&self.state);
        let posted = state.posted;
        if let Some(bind) = state.binds.iter_mut().find(|bind| bind.number == number) {
            bind.completed = Some(posted);
        }
        drop(state);
        match status {
            // One that was in flight on another queue pair may take effect after this one.
            IBV_WC_SUCCESS => self.remove(|other| {
                let was_done = other.completed.is_some_and(|posted| posted <= number);
                other.number < number && (was_done || other.qp_num == qp_num)
            }),
            IBV_WC_MW_BIND_ERR => self.cancel(number),
            // A flushed bind may have taken effect, so the window keeps both memories.
            _ => {}
        }
    }

    /// A request of ours or of a peer's has invalidated `rkey`.
    #[cold]
    #[inline(never)]
    pub(crate) fn invalidated(device: &Device, rkey: u32) {
        let binds = lock(&device.0.windows).get(&index(rkey)).and_then(Weak::upgrade);
        if let Some(binds) = binds {
            binds.remove(|bind| bind.rkey == rkey);
        }
    }

    fn remove(&self, is_over: impl Fn(&Bind) -> bool) {
        // They are dropped after the lock, since freeing memory runs the program's code.
        let _over: Vec<_> = lock(&self.state).binds.extract_if(.., |bind| is_over(bind)).collect();
    }
}

impl Drop for Binds {
    fn drop(&mut self) {
        let mut windows = lock(&self.device.0.windows);
        // A newer window may have the index already.
        if windows.get(&self.index).is_some_and(|binds| binds.strong_count() == 0) {
            windows.remove(&self.index);
        }
    }
}
