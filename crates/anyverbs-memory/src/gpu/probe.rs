//! Asks a runtime what one of its GPUs can do, which creates no context on it.

use std::ffi::{CStr, c_int, c_uint};
use std::sync::OnceLock;

use super::abi::*;
use super::{Gpu, Vendor, out};
use crate::{DeviceInfo, HandleType, Location, Result};

impl Gpu {
    pub(super) fn probe(api: &'static Api, version: (u32, u32), index: u32) -> Result<Self> {
        let mut name = [0_u8; 256];
        // SAFETY: each pointer is writable, and the name's last byte stays zero.
        let (device, uuid, size) = unsafe {
            let device = out(|device| api.device(device, index as c_int))?;
            api.device_name(name.as_mut_ptr().cast(), name.len() as c_int - 1, device)?;
            let uuid = out(|uuid| api.device_uuid(uuid, device))?;
            (device, uuid, out(|size| api.device_size(size, device))?)
        };
        let mut pci = [0_u8; 32];
        // SAFETY: the pointer is writable, and the last byte stays zero.
        let has_pci = unsafe { api.pci_address(pci.as_mut_ptr().cast(), 31, device) }.is_ok();
        // A runtime refuses attributes that are newer than it is.
        let value = |attribute| {
            // SAFETY: the pointer is writable.
            out(|value| unsafe { api.device_attribute(value, attribute, device) }).unwrap_or(0)
                as c_uint
        };
        let has = |attribute| value(attribute) != 0;

        let mut info = DeviceInfo {
            name: text(&name),
            pci_address: has_pci.then(|| text(&pci).to_lowercase()),
            runtime_version: Some(version),
            size,
            dma_buf: false,
            needs_flush: false,
            virtual_memory: &[],
            stream_ordered: &[],
        };
        let (mut can_flush, mut rdma_flag) = (false, false);
        match api.vendor {
            Vendor::Hip => {
                let exports_pools = value(HIP_POOL_HANDLE_TYPES) & FD != 0;
                info.virtual_memory = handle_types(has(HIP_VIRTUAL_MEMORY), true);
                info.stream_ordered = handle_types(has(HIP_POOLS), exports_pools);
                info.dma_buf = has(HIP_VIRTUAL_MEMORY) || api.hip_dma_buf.is_some();
                // A pool's memory is coarse-grained, so a running kernel may keep it in its caches.
                info.needs_flush = true;
            }
            Vendor::Cuda => {
                let exports = has(CUDA_VIRTUAL_MEMORY_FD);
                let exports_pools = value(CUDA_POOL_HANDLE_TYPES) & FD != 0;
                info.virtual_memory = handle_types(has(CUDA_VIRTUAL_MEMORY), exports);
                info.stream_ordered = handle_types(has(CUDA_POOLS), exports_pools);
                info.dma_buf = has(CUDA_DMA_BUF);
                info.needs_flush =
                    (info.dma_buf || has(CUDA_RDMA)) && value(CUDA_ORDERING) < ORDERED_FOR_OWNER;
                can_flush = value(CUDA_FLUSH_OPTIONS) & FLUSH_FROM_HOST != 0;
                rdma_flag = has(CUDA_VIRTUAL_MEMORY_RDMA);
            }
        }
        Ok(Self {
            location: api.vendor.pick(Location::Hip(index), Location::Cuda(index)),
            info,
            api,
            index: index as c_int,
            device,
            uuid,
            can_flush,
            rdma_flag,
            context: OnceLock::new(),
            queue: OnceLock::new(),
        })
    }
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into()
}

fn handle_types(has_allocator: bool, exports: bool) -> &'static [HandleType] {
    match (has_allocator, exports) {
        (false, _) => &[],
        (true, false) => &[HandleType::None],
        (true, true) => &[HandleType::None, HandleType::PosixFileDescriptor],
    }
}
