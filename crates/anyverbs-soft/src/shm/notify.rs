//! How a writer makes sure that a segment's owner notices what it wrote.
//!
//! The writer stores, fences, and reads the notify mode. The owner sets the mode, fences, and looks
//! at the segment. So at least one of them sees the other.

use super::atomic::Ordering::{Relaxed, SeqCst};
use super::atomic::fence;

use super::directory::Directory;
use super::segment::{AckWord, RxSegment};

/// What a writer must do to have its message noticed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NotifyMode {
    /// Nothing: every poll of the receive CQ looks at the segment.
    Polled,
    /// Ring that CQ's doorbell.
    Parked,
    /// That, and wake the service thread, since the program has not been polling.
    Asleep,
}

/// The writer's side. `owner` is the directory of the segment's process. Each function returns
/// whether that process's service thread must be woken.
impl RxSegment {
    /// Follows the publishing of requests.
    #[inline(always)]
    pub(crate) fn notify_requests(&self, owner: &Directory) -> bool {
        fence(SeqCst);
        let bell = owner.bell(self.attrs.recv_cq.load(Relaxed));
        let mode = self.attrs.notify_mode.load(Relaxed);
        if mode == NotifyMode::Polled as u32 {
            return bell.is_armed();
        }
        self.mark_active(owner);
        bell.ring(self.attrs.qp_num.load(Relaxed));
        mode != NotifyMode::Parked as u32 || bell.is_armed()
    }

    /// The fence would delay the receive's completion, so it is left out for an owner that has only
    /// ever polled. If that goes to sleep at this very moment, its timer finds the ACK.
    #[inline(always)]
    pub(crate) fn notify_ack(&self, owner: &Directory, ack: AckWord) -> bool {
        self.store_ack(ack);
        let (mode, bell) = (&self.attrs.notify_mode, owner.bell(self.attrs.send_cq.load(Relaxed)));
        if mode.load(Relaxed) <= NotifyMode::Parked as u32 && !bell.was_ever_armed() {
            return false;
        }
        fence(SeqCst);
        mode.load(Relaxed) > NotifyMode::Parked as u32 || bell.is_armed()
    }

    /// Tells a shared receiver which of its sender channels to look at.
    #[inline(never)]
    pub(crate) fn mark_active(&self, owner: &Directory) {
        if let bit @ 1.. = self.attrs.sender_bit.load(Relaxed) {
            owner.active_senders(self.attrs.qp_num.load(Relaxed)).fetch_or(bit, SeqCst);
        }
    }
}

/// The owner's side.
impl RxSegment {
    /// Unless the mode is [`NotifyMode::Polled`], the caller looks at the segment next.
    pub(crate) fn set_notify_mode(&self, mode: NotifyMode) {
        self.attrs.notify_mode.store(mode as u32, Relaxed);
        fence(SeqCst);
    }
}

/// Waking the service thread.
impl Directory {
    /// Asks for a QP to be served. Returns whether the service thread must be signalled.
    pub(crate) fn request_service(&self, qp_num: u32) -> bool {
        self.service.ring(qp_num);
        !self.waiter.wake() && self.service.disarm()
    }

    /// The service thread's last step before it sleeps. Returns false if it must not.
    pub(crate) fn may_sleep(&self) -> bool {
        self.service.arm();
        !self.service.is_rung()
    }
}
