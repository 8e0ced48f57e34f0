//! The C functions. Handles and device addresses are all 64-bit numbers here.
#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_void};
use std::slice;

use crate::Vendor::{self, Cuda, Hip};
use crate::bugs;
use crate::devices::{HIP_VERSION, SIZE};
use crate::state::{self, Result, Runtime, Status, acquire, valid};
use crate::virtual_memory::Properties;

/// Defines each function under its name in HIP and in CUDA, or `_` where one has none.
macro_rules! exports {
    ($rt:ident; $($hip:tt | $cuda:tt $args:tt $body:block)*) => {
        $(
            exports!(@one $rt Hip $hip $args $body);
            exports!(@one $rt Cuda $cuda $args $body);
        )*
    };
    (@one $rt:ident $vendor:ident _ $args:tt $body:block) => {};
    (@one $rt:ident $vendor:ident $name:ident ($($arg:ident: $type:ty),*) $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $type),*) -> u32 {
            #[allow(unused_unsafe, unused_variables)]
            // SAFETY: the caller passes the pointers that the vendor's header asks for.
            call($vendor, stringify!($name), |$rt| unsafe { $body })
        }
    };
}

fn call(vendor: Vendor, name: &str, body: impl FnOnce(&mut Runtime) -> Result) -> u32 {
    if bugs::ignores(name) {
        return 0;
    }
    body(&mut state::lock(vendor)).map_or_else(|status| status as u32, |()| 0)
}

/// # Safety
/// `out` is null or writable.
unsafe fn put<T>(out: *mut T, value: T) -> Result {
    // SAFETY: `out` is not null here, and so is writable.
    valid(!out.is_null()).map(|()| unsafe { out.write(value) })
}

fn name_of(vendor: Vendor, status: u32) -> Result<&'static CStr> {
    let names = match status {
        1 => [c"hipErrorInvalidValue", c"CUDA_ERROR_INVALID_VALUE"],
        2 => [c"hipErrorOutOfMemory", c"CUDA_ERROR_OUT_OF_MEMORY"],
        201 => [c"hipErrorInvalidContext", c"CUDA_ERROR_INVALID_CONTEXT"],
        801 => [c"hipErrorNotSupported", c"CUDA_ERROR_NOT_SUPPORTED"],
        _ => return Err(Status::InvalidValue),
    };
    Ok(names[vendor as usize])
}

exports! {
    rt;

    hipInit | cuInit(flags: u32) { rt.init(flags) }
    hipRuntimeGetVersion | _(out: *mut i32) { put(out, *HIP_VERSION) }
    _ | cuDriverGetVersion(out: *mut i32) { put(out, 12_080) }
    hipDrvGetErrorName | cuGetErrorName(status: u32, out: *mut *const c_char) {
        put(out, name_of(rt.vendor, status)?.as_ptr())
    }

    hipGetDeviceCount | cuDeviceGetCount(out: *mut i32) { put(out, rt.count()?) }
    hipDeviceGet | cuDeviceGet(out: *mut i32, gpu: i32) {
        rt.hardware(gpu)?;
        put(out, gpu)
    }
    hipDeviceGetName | cuDeviceGetName(out: *mut [u8; 12], len: i32, gpu: i32) {
        valid(len >= 12 && rt.hardware(gpu).is_ok())?;
        put(out, *b"Test double\0")
    }
    hipDeviceGetUuid | cuDeviceGetUuid_v2(out: *mut [u8; 16], gpu: i32) {
        put(out, [b'a' + rt.hardware(gpu)?; 16])
    }
    hipDeviceTotalMem | cuDeviceTotalMem_v2(out: *mut usize, gpu: i32) {
        rt.hardware(gpu)?;
        put(out, SIZE)
    }
    hipDeviceGetAttribute | cuDeviceGetAttribute(out: *mut i32, which: u32, gpu: i32) {
        put(out, rt.attribute(which, gpu)?)
    }
    hipDeviceGetPCIBusId | cuDeviceGetPCIBusId(out: *mut [u8; 13], len: i32, gpu: i32) {
        valid(len >= 13)?;
        put(out, *[b"FFFF:1B:00.0\0", b"FFFF:9A:00.0\0"][usize::from(rt.hardware(gpu)?)])
    }
    hipDeviceCanAccessPeer | cuDeviceCanAccessPeer(out: *mut i32, gpu: i32, peer: i32) {
        put(out, rt.are_peers(gpu, peer)?.into())
    }

    hipGetDevice | _(out: *mut i32) { put(out, rt.current()?) }
    hipSetDevice | _(gpu: i32) { rt.set_device(gpu) }
    _ | cuDevicePrimaryCtxRetain(out: *mut u64, gpu: i32) {
        acquire()?;
        put(out, rt.context(gpu)?)
    }
    _ | cuCtxPushCurrent_v2(context: u64) { rt.push_context(context) }
    _ | cuCtxPopCurrent_v2(out: *mut u64) { put(out, rt.pop_context()?) }
    _ | cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) { rt.flush(target, scope) }

    hipStreamCreateWithFlags | cuStreamCreate(out: *mut u64, flags: u32) {
        put(out, rt.create_stream(flags)?)
    }
    hipStreamQuery | cuStreamQuery(stream: u64) { rt.query(stream) }
    hipStreamSynchronize | cuStreamSynchronize(stream: u64) { rt.wait(stream) }
    hipStreamDestroy | cuStreamDestroy_v2(stream: u64) { rt.destroy_stream(stream) }
    hipMemcpyHtoDAsync
    | cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: u64) {
        rt.upload(to, slice::from_raw_parts(from, len), stream)
    }
    hipMemcpyDtoHAsync
    | cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: u64) {
        rt.download(to.expose_provenance(), from, len, stream)
    }
    hipMemcpyDtoDAsync | cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: u64) {
        rt.copy(to, from, len, stream)
    }
    hipHostMalloc | cuMemHostAlloc(out: *mut usize, len: usize, flags: u32) {
        put(out, rt.alloc_pinned(len, flags)?)
    }
    hipHostFree | cuMemFreeHost(start: usize) { rt.free_pinned(start) }

    hipMemGetAllocationGranularity | cuMemGetAllocationGranularity(
        out: *mut usize, prop: *const Properties<[u8; 8]>, which: u32
    ) {
        put(out, rt.granularity(*prop, which)?)
    }
    hipMemCreate
    | cuMemCreate(out: *mut u64, len: usize, prop: *const Properties<[u8; 8]>, flags: u64) {
        valid(flags == 0)?;
        put(out, rt.create(len, *prop)?)
    }
    hipMemExportToShareableHandle
    | cuMemExportToShareableHandle(out: *mut i32, memory: u64, kind: u32, flags: u64) {
        valid(flags == 0)?;
        put(out, rt.export(memory, kind)?)
    }
    hipMemImportFromShareableHandle
    | cuMemImportFromShareableHandle(out: *mut u64, os_handle: *mut c_void, kind: u32) {
        put(out, rt.import(os_handle, kind)?)
    }
    hipMemRelease | cuMemRelease(memory: u64) {
        rt.release(memory);
        Ok(())
    }
    hipMemAddressReserve
    | cuMemAddressReserve(out: *mut u64, len: usize, alignment: usize, _hint: u64, flags: u64) {
        valid(flags == 0)?;
        put(out, rt.reserve(len, alignment)?)
    }
    hipMemAddressFree | cuMemAddressFree(start: u64, len: usize) {
        rt.unreserve(start, len)
    }
    hipMemMap | cuMemMap(start: u64, len: usize, offset: usize, memory: u64, flags: u64) {
        valid(offset == 0 && flags == 0)?;
        rt.map(start, len, memory)
    }
    hipMemSetAccess
    | cuMemSetAccess(start: u64, len: usize, access: *const [i32; 3], count: usize) {
        rt.set_access(start, len, slice::from_raw_parts(access, count))
    }
    hipMemUnmap | cuMemUnmap(start: u64, len: usize) { rt.unmap(start, len) }

    hipMemPoolCreate | cuMemPoolCreate(out: *mut u64, props: *const Properties<[u64; 8]>) {
        put(out, rt.create_pool(*props)?)
    }
    hipMemPoolSetAccess
    | cuMemPoolSetAccess(pool: u64, access: *const [i32; 3], count: usize) {
        rt.set_pool_access(pool, slice::from_raw_parts(access, count))
    }
    hipMemPoolDestroy | cuMemPoolDestroy(pool: u64) { rt.destroy_pool(pool) }
    hipMallocFromPoolAsync
    | cuMemAllocFromPoolAsync(out: *mut u64, len: usize, pool: u64, stream: u64) {
        put(out, rt.alloc_async(len, pool, stream)?)
    }
    hipFreeAsync | cuMemFreeAsync(start: u64, stream: u64) { rt.free_async(start, stream) }
    hipMemPoolExportToShareableHandle
    | cuMemPoolExportToShareableHandle(out: *mut i32, pool: u64, kind: u32, flags: u32) {
        valid(flags == 0)?;
        put(out, rt.export_pool(pool, kind)?)
    }
    hipMemPoolImportFromShareableHandle
    | cuMemPoolImportFromShareableHandle(out: *mut u64, fd: usize, kind: u32, flags: u32) {
        valid(flags == 0)?;
        put(out, rt.import_pool(fd as i32, kind)?)
    }
    hipMemPoolExportPointer | cuMemPoolExportPointer(out: *mut [u64; 8], start: u64) {
        put(out, rt.export_pointer(start)?)
    }
    hipMemPoolImportPointer
    | cuMemPoolImportPointer(out: *mut u64, pool: u64, data: *const [u64; 8]) {
        put(out, rt.import_pointer(pool, *data)?)
    }

    hipMemGetAddressRange
    | cuMemGetAddressRange_v2(start: *mut u64, len: *mut usize, address: u64) {
        rt.current()?;
        let range = rt.range_of(address)?;
        put(start, range.0).and(put(len, range.1))
    }
    hipPointerGetAttribute
    | cuPointerGetAttribute(out: *mut i32, attribute: u32, address: u64) {
        put(out, rt.pointer_attribute(attribute, address)?)
    }
    _ | cuPointerSetAttribute(value: *const u32, attribute: u32, address: u64) {
        rt.set_pointer_attribute(*value, attribute, address)
    }
    hsa_amd_portable_export_dmabuf | _(start: u64, len: usize, fd: *mut i32, offset: *mut u64) {
        let dma_buf = rt.hip_dma_buf(start, len)?;
        put(fd, dma_buf.0).and(put(offset, dma_buf.1))
    }
    _ | cuMemGetHandleForAddressRange(out: *mut i32, at: u64, len: usize, kind: u32, flags: u64) {
        put(out, rt.cuda_dma_buf(at, len, kind, flags)?)
    }
}
