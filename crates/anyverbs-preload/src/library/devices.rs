//! The list of devices, and the verbs that concern no one object.

use std::ffi::{c_char, c_int, c_uint};
use std::path::Path;
use std::ptr::{self, null_mut};

use anyverbs_sys::*;

use super::owner::Owned;
use super::{hides_cards, keeping_errno, report, soft, sysfs};

type List = *mut *mut ibv_device;

/// Lists the cards, and then the software devices. rdma-core's own list, which keeps its cards
/// alive, lies in a slot before the first.
pub(super) unsafe fn list(count: *mut c_int) -> List {
    // SAFETY: each list has the length that it states, ours has room for both and two more, and
    // `count` is null or writable. The software devices outlive their list.
    unsafe {
        let ((cards, card_count), mut soft_count) = (cards(), 0);
        let softs = (soft().ibv_get_device_list)(&mut soft_count);
        let length = card_count + soft_count as usize;
        let slots: List = libc::calloc(length + 2, size_of::<*mut ibv_device>()).cast();
        if !slots.is_null() {
            slots.write(cards.cast());
            ptr::copy_nonoverlapping(cards, slots.add(1), card_count);
            ptr::copy_nonoverlapping(softs, slots.add(1 + card_count), soft_count as usize);
        }
        (soft().ibv_free_device_list)(softs);
        if slots.is_null() {
            free_cards(cards);
            set_errno(libc::ENOMEM);
            return null_mut();
        }
        if let Some(count) = count.as_mut() {
            *count = length as c_int;
        }
        slots.add(1)
    }
}

/// rdma-core's list, which may be null, and its length.
fn cards() -> (List, usize) {
    let mut length = 0;
    // SAFETY: that is the function's type, and the length is writable.
    let cards = keeping_errno(|| unsafe {
        let list = next!(ibv_get_device_list: fn(*mut c_int) -> List).filter(|_| !hides_cards());
        // rdma-core would look for a driver for each of our devices.
        list.map_or(null_mut(), |list| sysfs::without_redirection(|| list(&mut length)))
    });
    (cards, if cards.is_null() { 0 } else { length as usize })
}

pub(super) fn has_card() -> bool {
    let (cards, length) = cards();
    // SAFETY: the list is null or rdma-core's, and is freed once.
    unsafe { free_cards(cards) };
    length > 0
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

/// It is a field of any device, so rdma-core is not needed.
pub(super) unsafe fn name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the verb takes any device, or null.
    unsafe { (soft().ibv_get_device_name)(device) }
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
