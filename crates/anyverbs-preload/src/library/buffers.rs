//! The handles from `ibv_alloc_buf`, which are opaque and so do not say whose they are.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyverbs_sys::*;

use super::owner::Owned;
use super::{report, soft};

/// The cards' handles. A program that uses only `soft0` never takes the lock.
static ON_CARDS: OnceLock<Mutex<BTreeSet<usize>>> = OnceLock::new();

fn on_cards() -> Option<MutexGuard<'static, BTreeSet<usize>>> {
    ON_CARDS.get().map(|set| set.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Owned for *mut ibv_buf {
    unsafe fn is_on_card(&self) -> bool {
        on_cards().is_some_and(|set| set.contains(&self.addr()))
    }
}

pub(super) unsafe fn allocate(pd: *mut ibv_pd, size: usize, buf: *mut *mut ibv_buf) -> *mut c_void {
    // SAFETY: `pd` is null or live, and `buf` is read only after the verb has written it.
    unsafe {
        if !pd.is_on_card() {
            return (soft().ibv_alloc_buf)(pd, size, buf);
        }
        let next = next!(ibv_alloc_buf: fn(*mut ibv_pd, usize, *mut *mut ibv_buf) -> *mut c_void);
        let Some(next) = next else { return (Verbs::UNSUPPORTED.ibv_alloc_buf)(pd, size, buf) };
        let memory = next(pd, size, buf);
        if !memory.is_null() {
            ON_CARDS.get_or_init(Mutex::default);
            on_cards().map(|mut set| set.insert(buf.read().addr()));
        }
        memory
    }
}

pub(super) unsafe fn free(buf: *mut ibv_buf) {
    // SAFETY: `buf` came from `allocate`, and goes to the library that made it.
    unsafe {
        if on_cards().is_some_and(|mut set| set.remove(&buf.addr())) {
            next!(ibv_free_buf: fn(*mut ibv_buf)).inspect(|free| free(buf));
        } else {
            (soft().ibv_free_buf)(buf);
        }
    }
}

pub(super) unsafe fn export(buf: *mut ibv_buf) -> c_int {
    // SAFETY: only a card's live handle is passed on, to a symbol of this type.
    unsafe {
        let next = next!(ibv_export_buf_dmabuf_fd: fn(*mut ibv_buf) -> c_int);
        if let Some(next) = next.filter(|_| buf.is_on_card()) {
            return next(buf);
        }
    }
    match buf.is_null() {
        true => report::failure(libc::EINVAL, "cannot export a buffer: buf is null"),
        false => report::failure(libc::ENODATA, "cannot export a buffer: it is not a dma-buf"),
    }
    -1
}
