//! The list of devices, and the verbs that concern no one object.

use std::ffi::{c_int, c_uint};
use std::path::Path;
use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use anyverbs_sys::*;

use super::owner::Owned;
use super::{keeping_errno, report, soft};

type List = *mut *mut ibv_device;

/// `soft0`, which is a static and outlives any list.
#[inline]
pub(super) fn soft0() -> *mut ibv_device {
    static DEVICE: AtomicPtr<ibv_device> = AtomicPtr::new(null_mut());
    if DEVICE.load(Relaxed).is_null() {
        // SAFETY: the list has one device, and is freed once.
        unsafe {
            let list = (soft().ibv_get_device_list)(null_mut());
            DEVICE.store(*list, Relaxed);
            (soft().ibv_free_device_list)(list);
        }
    }
    DEVICE.load(Relaxed)
}

/// Lists the cards, and then `soft0`. rdma-core's own list, which keeps its cards alive, lies in a
/// slot before the first.
pub(super) unsafe fn list(count: *mut c_int) -> List {
    // SAFETY: rdma-core's list has the length that it states, ours has room for three more, and
    // `count` is null or writable.
    unsafe {
        let mut length = 0;
        let list_cards = next!(ibv_get_device_list: fn(*mut c_int) -> List);
        let cards = keeping_errno(|| list_cards.map_or(null_mut(), |list| list(&mut length)));
        let length = if cards.is_null() { 0 } else { length as usize };
        let slots: List = libc::calloc(length + 3, size_of::<*mut ibv_device>()).cast();
        if slots.is_null() {
            free_cards(cards);
            set_errno(libc::ENOMEM);
            return null_mut();
        }
        slots.write(cards.cast());
        ptr::copy_nonoverlapping(cards, slots.add(1), length);
        slots.add(1 + length).write(soft0());
        if let Some(count) = count.as_mut() {
            *count = length as c_int + 1;
        }
        slots.add(1)
    }
}

pub(super) unsafe fn free_list(list: List) {
    if !list.is_null() {
        // SAFETY: the list came from `list`.
        unsafe {
            free_cards(list.sub(1).read().cast());
            libc::free(list.sub(1).cast());
        }
    }
}

unsafe fn free_cards(cards: List) {
    // SAFETY: the list is null or rdma-core's.
    unsafe {
        if !cards.is_null() {
            next!(ibv_free_device_list: fn(List)).inspect(|free| free(cards));
        }
    }
}

/// `ibv_query_gid_type`, whose answer is 1 for RoCEv2 and 0 for anything else.
pub(super) unsafe fn gid_type(
    context: *mut ibv_context,
    port: u8,
    index: c_uint,
    kind: *mut c_int,
) -> c_int {
    // SAFETY: `context` is null or open, `kind` is null or writable, and the symbol has this type.
    unsafe {
        if context.is_on_card() {
            let next =
                next!(ibv_query_gid_type: fn(*mut ibv_context, u8, c_uint, *mut c_int) -> c_int);
            return next.map_or(-1, |next| next(context, port, index, kind));
        }
        if kind.is_null() {
            report::failure(libc::EINVAL, "cannot query a GID's type: type is null");
            return -1;
        }
        let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
        let errno = (soft()._ibv_query_gid_ex)(context, port.into(), index, &mut entry, 0, size);
        // As in rdma-core, an empty entry has the type 0.
        if errno != 0 && errno != libc::ENODATA {
            return -1;
        }
        kind.write((entry.gid_type == IBV_GID_TYPE_ROCE_V2.0).into());
        0
    }
}

/// The whole process, for the verbs that prepare it for `fork`. Only cards need that.
pub(super) struct Process;

impl Owned for Process {
    unsafe fn is_on_card(&self) -> bool {
        // SAFETY: that is the function's type.
        unsafe { next!(ibv_fork_init: fn() -> c_int) }.is_some()
    }
}

/// A copy of a context's `cmd_fd`.
pub(super) struct Descriptor(pub(super) c_int);

impl Owned for Descriptor {
    unsafe fn is_on_card(&self) -> bool {
        // SAFETY: `stat` is plain numbers, and `fstat` takes any descriptor.
        let node = unsafe {
            let mut status: libc::stat = std::mem::zeroed();
            libc::fstat(self.0, &mut status);
            status.st_rdev
        };
        let (major, minor) = (libc::major(node), libc::minor(node));
        Path::new(&format!("/sys/dev/char/{major}:{minor}/ibdev")).exists()
    }
}
