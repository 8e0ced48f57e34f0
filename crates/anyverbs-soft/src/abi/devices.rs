//! The list of devices.

use std::ffi::{c_char, c_int};
use std::ptr;

use anyverbs_proto::device::MAX_DEVICES;
use anyverbs_sys::*;

use super::boundary::output;
use crate::extensions::Options;
use crate::nic::attributes::{self, c_string};
use crate::nic::device_count;

/// Vendors' libraries read a pointer past the end of any device, to see whether it is theirs.
#[repr(C)]
struct Padded(ibv_device, [usize; 32]);

macro_rules! devices {
    ($($index:literal)*) => {
        [$(Padded(
            ibv_device {
                _ops: _ibv_device_ops { _dummy1: None, _dummy2: None },
                node_type: IBV_NODE_CA,
                transport_type: IBV_TRANSPORT_IB,
                name: c_string(concat!("soft", $index)),
                dev_name: c_string(concat!("soft", $index)),
                dev_path: c_string(concat!("/sys/class/infiniband_verbs/soft", $index)),
                ibdev_path: c_string(concat!("/sys/class/infiniband/soft", $index)),
            },
            [0; _],
        )),*]
    };
}

/// They are statics, and so outlive any list.
static DEVICES: [Padded; MAX_DEVICES as usize] = devices!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// An array for C that ends with a null pointer.
pub(super) type List<T> = [*mut T; MAX_DEVICES as usize + 1];

/// # Safety
/// `count` is null or writable.
pub(super) unsafe fn new_list<T>(
    items: impl ExactSizeIterator<Item = *mut T>,
    count: *mut c_int,
) -> *mut *mut T {
    // SAFETY: the caller passes a writable `count`, or null.
    let _ = unsafe { output("num_devices", count, items.len() as c_int) };
    let mut list: Box<List<T>> = Box::new([ptr::null_mut(); _]);
    list.iter_mut().zip(items).for_each(|(slot, item)| *slot = item);
    Box::into_raw(list).cast()
}

pub(super) unsafe extern "C" fn free_list<T>(list: *mut *mut T) {
    if !list.is_null() {
        // SAFETY: the list came from `new_list`.
        drop(unsafe { Box::from_raw(list.cast::<List<T>>()) });
    }
}

pub(super) fn device(index: u8) -> *mut ibv_device {
    (&raw const DEVICES[usize::from(index)]).cast_mut().cast()
}

#[inline]
pub(super) fn index_of(device: *const ibv_device) -> Option<u8> {
    let index = device.addr().wrapping_sub(DEVICES.as_ptr().addr()) / size_of::<Padded>();
    (index < DEVICES.len()).then_some(index as u8)
}

pub(super) fn count(options: &Options) -> u8 {
    device_count(options).unwrap_or(1)
}

pub(super) unsafe extern "C" fn get_device_list(num_devices: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: the count is optional.
    unsafe { new_list((0..count(&Options::default())).map(device), num_devices) }
}

/// As in rdma-core, any `ibv_device` will do. Tests of other libraries make their own.
pub(super) extern "C" fn get_device_name(device: *mut ibv_device) -> *const c_char {
    match device.is_null() {
        true => ptr::null(),
        false => device.wrapping_byte_add(std::mem::offset_of!(ibv_device, name)).cast(),
    }
}

pub(super) extern "C" fn get_device_guid(device: *mut ibv_device) -> __be64 {
    index_of(device).map_or(0, attributes::guid)
}
