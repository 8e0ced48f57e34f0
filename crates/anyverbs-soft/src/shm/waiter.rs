//! The direct waiter: a program's thread that sleeps until a completion. Peers wake it in place of
//! the service thread, which saves one wake-up of two.
//!
//! Nothing depends on the waiter: whoever fails to wake it wakes the service thread.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::thread::futex::{self, Flags};
use zerocopy::FromBytes;

/// In place of a token, which is odd: the waiter has been woken, and has yet to drain the service
/// doorbell.
const WOKEN: u32 = 2;

/// A futex that holds the waiter's token, or zero.
#[derive(FromBytes)]
#[repr(transparent)]
pub(crate) struct DirectWaiter(pub(crate) AtomicU32);

impl DirectWaiter {
    /// Registers the caller, unless there is a waiter. It may then sleep while the word holds
    /// `token`.
    pub(crate) fn register(&self, token: u32) -> bool {
        self.replace(0, token)
    }

    /// The caller drains the service doorbell next.
    pub(crate) fn unregister(&self, token: u32) {
        let _ = self.replace(token, 0) || self.replace(WOKEN, 0);
    }

    /// Returns whether a thread will drain the service doorbell.
    pub(crate) fn wake(&self) -> bool {
        match self.0.load(SeqCst) {
            0 => false,
            // A reply often follows an ACK, and needs no second wake-up. This state is trusted only
            // once, since the thread may have been cancelled.
            WOKEN => self.replace(WOKEN, 0),
            token => {
                let has_woken = self.replace(token, WOKEN) && self.wake_futex();
                if !has_woken {
                    self.replace(WOKEN, 0);
                }
                has_woken
            }
        }
    }

    /// Ends any waiter's sleep, whatever a peer has written to the word.
    pub(crate) fn cancel(&self) {
        self.0.store(0, SeqCst);
        self.wake_futex();
    }

    fn wake_futex(&self) -> bool {
        futex::wake(&self.0, Flags::empty(), i32::MAX as u32).is_ok_and(|woken| woken > 0)
    }

    fn replace(&self, from: u32, to: u32) -> bool {
        self.0.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }
}
