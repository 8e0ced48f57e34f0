//! On a processor for which no sequences are written, the kernel or the owner does every store.

use std::sync::atomic::AtomicU64;

use super::{Atomic, Permit};
use crate::os::Span;

#[derive(Clone, Copy)]
pub(crate) enum Restartable {}

impl Restartable {
    pub(crate) fn for_this_thread() -> Option<Self> {
        None
    }

    pub(crate) fn copy(self, _: Permit, _: Span, _: Span) -> bool {
        match self {}
    }

    pub(crate) fn atomic(self, _: Permit, _: &AtomicU64, _: Atomic) -> Option<u64> {
        match self {}
    }
}
