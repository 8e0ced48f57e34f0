//! The post of a program's thread that sleeps until a completion, and can be woken in place of the
//! service thread. That saves one wake-up of two.
//!
//! Nothing depends on the waiter: whoever fails to wake it wakes the service thread.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::thread::futex::{self, Flags};
use zerocopy::FromBytes;

/// In place of a token, which is odd: the waiter has been woken, and has yet to answer the bell.
const WOKEN: u32 = 2;

/// A futex that holds the waiter's token, or zero.
#[derive(FromBytes)]
#[repr(transparent)]
pub(crate) struct DirectWaiter(pub(crate) AtomicU32);

impl DirectWaiter {
    /// Takes the post if it is vacant. The caller may then sleep while the word holds `token`.
    pub(crate) fn register(&self, token: u32) -> bool {
        self.replace(0, token)
    }

    /// The caller answers the service bell next.
    pub(crate) fn unregister(&self, token: u32) {
        let _ = self.replace(token, 0) || self.replace(WOKEN, 0);
    }

    /// Returns whether a thread will answer the service bell.
    pub(crate) fn wake(&self) -> bool {
        match self.0.load(SeqCst) {
            0 => false,
            // A reply often follows an acknowledgement. It is believed once, since the thread may
            // have been cancelled.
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

    /// Ends any waiter's sleep, whatever a peer has made of the word.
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
