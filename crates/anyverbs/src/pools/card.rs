//! A card's two routes to a GPU's memory, and what to say when the machine has neither.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use super::Location;
use crate::raw::{Mr, Pd};
use crate::sys::Verbs;
use crate::{Error, ErrorKind, Result};

pub(super) struct GpuMemory<'a> {
    pub(super) location: Location,
    pub(super) start: *mut u8,
    pub(super) len: usize,
    /// With the memory's offset in it.
    pub(super) dma_buf: super::Result<(BorrowedFd<'a>, u64)>,
}

/// # Safety
/// `verbs` are those of `pd`, and the memory is kept until the region has been deregistered.
pub(super) unsafe fn register(
    pd: &Arc<Pd>,
    verbs: &Verbs,
    action: &str,
    GpuMemory { location, start, len, dma_buf }: GpuMemory,
    access: c_int,
) -> Result<Mr> {
    let errno = |error: Error| error.raw_os_error().unwrap_or(libc::EIO);
    let first = match dma_buf {
        // SAFETY: `verbs` are those of `pd`, and the dma-buf's memory outlives the region.
        Ok((fd, offset)) => match unsafe {
            Mr::made_by(pd, action, |pd| {
                (verbs.ibv_reg_dmabuf_mr)(
                    pd,
                    offset,
                    len,
                    start.addr() as u64,
                    fd.as_raw_fd(),
                    access,
                )
            })
        } {
            Ok(mr) => return Ok(mr),
            Err(error) => Ok(errno(error)),
        },
        Err(absence) => Err(absence),
    };
    // SAFETY: `verbs` are those of `pd`, and the bytes at `start` outlive the region.
    let second =
        unsafe { Mr::made_by(pd, action, |pd| (verbs.ibv_reg_mr)(pd, start.cast(), len, access)) };
    second.map_err(|error| {
        let second = errno(error);
        let is_short = second == libc::ENOMEM || matches!(first, Ok(libc::ENOMEM));
        let kind = if is_short { ErrorKind::OutOfResources } else { ErrorKind::Unsupported };
        let first = first.map_or_else(|absence| absence.to_string(), why_no_dma_buf);
        let second = why_no_peer_memory(second, location);
        Error::new(kind, action, format_args!("as a dma-buf, {first}; as peer memory, {second}"))
    })
}

fn why_no_dma_buf(errno: i32) -> String {
    match errno {
        libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS => {
            "it needs Linux 5.12, rdma-core 34 and a card's driver that has ibv_reg_dmabuf_mr"
                .into()
        }
        _ => driver_says(errno),
    }
}

fn why_no_peer_memory(errno: i32, location: Location) -> String {
    match (errno, location) {
        (libc::EFAULT, Location::Cuda(_)) => "it needs the kernel module nvidia_peermem".into(),
        (libc::EFAULT, _) => "it needs an amdgpu module that was built with PeerDirect".into(),
        _ => driver_says(errno),
    }
}

fn driver_says(errno: i32) -> String {
    let advice =
        if errno == libc::ENOMEM { ", so check `ulimit -l` and the GPU's BAR size" } else { "" };
    format!("the driver says {}{advice}", io::Error::from_raw_os_error(errno))
}
