//! What we use of HIP and of CUDA's driver API, which agree on nearly all of it.
//!
//! Each item ends in its names in HIP and in CUDA, or `_` where one has none.
//! `cargo xtask bindings` reads this file with macros of its own, and has a compiler compare every
//! item with the vendors' headers.

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};

types! {
    Status = c_uint => hipError_t | CUresult;
    Device = c_int => hipDevice_t | CUdevice;
    Address = u64 => hipDeviceptr_t | CUdeviceptr;
    RawContext = *mut c_void => _ | CUcontext;
    RawStream = *mut c_void => hipStream_t | CUstream;
    RawPool = *mut c_void => hipMemPool_t | CUmemoryPool;
    Physical = u64 => hipMemGenericAllocationHandle_t | CUmemGenericAllocationHandle;
    Uuid = [u8; 16] => hipUUID | CUuuid;
    PointerData = [u8; 64] => hipMemPoolPtrExportData | CUmemPoolPtrExportData;

    RawHandleType = c_uint => hipMemAllocationHandleType | CUmemAllocationHandleType;
    AllocationType = c_uint => hipMemAllocationType | CUmemAllocationType;
    LocationType = c_uint => hipMemLocationType | CUmemLocationType;
    AccessFlags = c_uint => hipMemAccessFlags | CUmemAccess_flags;
    Granularity = c_uint => hipMemAllocationGranularity_flags | CUmemAllocationGranularity_flags;
    DeviceAttribute = c_uint => hipDeviceAttribute_t | CUdevice_attribute;
    PointerAttribute = c_uint => hipPointer_attribute | CUpointer_attribute;
    RangeHandleType = c_uint => _ | CUmemRangeHandleType;
    FlushTarget = c_uint => _ | CUflushGPUDirectRDMAWritesTarget;
    FlushScope = c_uint => _ | CUflushGPUDirectRDMAWritesScope;
}

structs! {
    MemLocation => hipMemLocation | CUmemLocation {
        kind: LocationType => type | type,
        id: c_int => id | id,
    }
    AccessDesc => hipMemAccessDesc | CUmemAccessDesc {
        location: MemLocation => location | location,
        flags: AccessFlags => flags | flags,
    }
    AllocationProp => hipMemAllocationProp | CUmemAllocationProp {
        kind: AllocationType => type | type,
        handle_type: RawHandleType => requestedHandleType | requestedHandleTypes,
        location: MemLocation => location | location,
        win32: usize => win32HandleMetaData | win32HandleMetaData,
        compression: c_uchar => (allocFlags.compressionType) | (allocFlags.compressionType),
        rdma: c_uchar => (allocFlags.gpuDirectRDMACapable) | (allocFlags.gpuDirectRDMACapable),
        usage: c_ushort => (allocFlags.usage) | (allocFlags.usage),
        reserved: [u8; 4] => _ | (allocFlags.reserved),
    }
    PoolProps => hipMemPoolProps | CUmemPoolProps {
        kind: AllocationType => allocType | allocType,
        handle_type: RawHandleType => handleTypes | handleTypes,
        location: MemLocation => location | location,
        win32: usize => win32SecurityAttributes | win32SecurityAttributes,
        max_size: usize => maxSize | maxSize,
        reserved: [u64; 7] => reserved | _,
    }
}

constants! {
    SUCCESS: Status = 0 => hipSuccess | CUDA_SUCCESS;
    INVALID_VALUE: Status = 1 => hipErrorInvalidValue | CUDA_ERROR_INVALID_VALUE;
    OUT_OF_MEMORY: Status = 2 => hipErrorOutOfMemory | CUDA_ERROR_OUT_OF_MEMORY;
    NO_DEVICE: Status = 100 => hipErrorNoDevice | CUDA_ERROR_NO_DEVICE;
    NOT_READY: Status = 600 => hipErrorNotReady | CUDA_ERROR_NOT_READY;
    NOT_SUPPORTED: Status = 801 => hipErrorNotSupported | CUDA_ERROR_NOT_SUPPORTED;

    FD: RawHandleType = 1
        => hipMemHandleTypePosixFileDescriptor | CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    PINNED: AllocationType = 1 => hipMemAllocationTypePinned | CU_MEM_ALLOCATION_TYPE_PINNED;
    ON_DEVICE: LocationType = 1 => hipMemLocationTypeDevice | CU_MEM_LOCATION_TYPE_DEVICE;
    READ_WRITE: AccessFlags = 3
        => hipMemAccessFlagsProtReadWrite | CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    RECOMMENDED: Granularity = 1
        => hipMemAllocationGranularityRecommended | CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
    NON_BLOCKING: c_uint = 1 => hipStreamNonBlocking | CU_STREAM_NON_BLOCKING;
    PORTABLE: c_uint = 1 => hipHostMallocPortable | CU_MEMHOSTALLOC_PORTABLE;
    DMA_BUF_FD: RangeHandleType = 1 => _ | CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    THROUGH_PCIE: c_uint = 1 => _ | CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE;

    MEMORY_TYPE: PointerAttribute = 2
        => HIP_POINTER_ATTRIBUTE_MEMORY_TYPE | CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    SYNC_MEMOPS: PointerAttribute = 6 => _ | CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
    DEVICE_ORDINAL: PointerAttribute = 9
        => HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL | CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    DEVICE_MEMORY: c_uint = 2 => hipMemoryTypeDevice | CU_MEMORYTYPE_DEVICE;

    HIP_POOLS: DeviceAttribute = 88 => hipDeviceAttributeMemoryPoolsSupported | _;
    HIP_VIRTUAL_MEMORY: DeviceAttribute = 89
        => hipDeviceAttributeVirtualMemoryManagementSupported | _;
    HIP_POOL_HANDLE_TYPES: DeviceAttribute = 91
        => hipDeviceAttributeMemoryPoolSupportedHandleTypes | _;

    CUDA_VIRTUAL_MEMORY: DeviceAttribute = 102
        => _ | CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    CUDA_VIRTUAL_MEMORY_FD: DeviceAttribute = 103
        => _ | CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
    CUDA_VIRTUAL_MEMORY_RDMA: DeviceAttribute = 110
        => _ | CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    CUDA_POOLS: DeviceAttribute = 115 => _ | CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    CUDA_RDMA: DeviceAttribute = 116 => _ | CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED;
    CUDA_FLUSH_OPTIONS: DeviceAttribute = 117
        => _ | CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS;
    CUDA_ORDERING: DeviceAttribute = 118 => _ | CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING;
    CUDA_POOL_HANDLE_TYPES: DeviceAttribute = 119
        => _ | CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES;
    CUDA_DMA_BUF: DeviceAttribute = 124 => _ | CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;

    FLUSH_FROM_HOST: c_uint = 1 => _ | CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
    CURRENT_CONTEXT: FlushTarget = 0 => _ | CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
    TO_OWNER: FlushScope = 100 => _ | CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
    ORDERED_FOR_OWNER: c_uint = 100 => _ | CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
}

functions! {
    init(flags: c_uint) => hipInit | cuInit;
    version(version: *mut c_int) => hipRuntimeGetVersion | cuDriverGetVersion;
    error_name(status: Status, name: *mut *const c_char) => hipDrvGetErrorName | cuGetErrorName;
    take_last_error() => hipGetLastError | _;

    device_count(count: *mut c_int) => hipGetDeviceCount | cuDeviceGetCount;
    device(device: *mut Device, index: c_int) => hipDeviceGet | cuDeviceGet;
    device_name(name: *mut c_char, len: c_int, device: Device)
        => hipDeviceGetName | cuDeviceGetName;
    device_uuid(uuid: *mut Uuid, device: Device) => hipDeviceGetUuid | cuDeviceGetUuid_v2;
    device_size(size: *mut usize, device: Device) => hipDeviceTotalMem | cuDeviceTotalMem_v2;
    device_attribute(value: *mut c_int, attribute: DeviceAttribute, device: Device)
        => hipDeviceGetAttribute | cuDeviceGetAttribute;
    pci_address(address: *mut c_char, len: c_int, device: Device)
        => hipDeviceGetPCIBusId | cuDeviceGetPCIBusId;
    can_access_peer(can: *mut c_int, device: Device, peer: Device)
        => hipDeviceCanAccessPeer | cuDeviceCanAccessPeer;

    get_device(index: *mut c_int) => hipGetDevice | _;
    set_device(index: c_int) => hipSetDevice | _;
    retain_context(context: *mut RawContext, device: Device) => _ | cuDevicePrimaryCtxRetain;
    push_context(context: RawContext) => _ | cuCtxPushCurrent_v2;
    pop_context(context: *mut RawContext) => _ | cuCtxPopCurrent_v2;

    create_stream(stream: *mut RawStream, flags: c_uint)
        => hipStreamCreateWithFlags | cuStreamCreate;
    query_stream(stream: RawStream) => hipStreamQuery | cuStreamQuery;
    synchronize(stream: RawStream) => hipStreamSynchronize | cuStreamSynchronize;
    destroy_stream(stream: RawStream) => hipStreamDestroy | cuStreamDestroy_v2;
    upload(to: Address, from: *const c_void, len: usize, stream: RawStream)
        => hipMemcpyHtoDAsync | cuMemcpyHtoDAsync_v2;
    download(to: *mut c_void, from: Address, len: usize, stream: RawStream)
        => hipMemcpyDtoHAsync | cuMemcpyDtoHAsync_v2;
    copy(to: Address, from: Address, len: usize, stream: RawStream)
        => hipMemcpyDtoDAsync | cuMemcpyDtoDAsync_v2;
    alloc_pinned(start: *mut *mut c_void, len: usize, flags: c_uint)
        => hipHostMalloc | cuMemHostAlloc;
    free_pinned(start: *mut c_void) => hipHostFree | cuMemFreeHost;

    granularity(granularity: *mut usize, prop: *const AllocationProp, which: Granularity)
        => hipMemGetAllocationGranularity | cuMemGetAllocationGranularity;
    create(memory: *mut Physical, len: usize, prop: *const AllocationProp, flags: c_ulonglong)
        => hipMemCreate | cuMemCreate;
    export(fd: *mut c_void, memory: Physical, kind: RawHandleType, flags: c_ulonglong)
        => hipMemExportToShareableHandle | cuMemExportToShareableHandle;
    import(memory: *mut Physical, fd: *mut c_void, kind: RawHandleType)
        => hipMemImportFromShareableHandle | cuMemImportFromShareableHandle;
    release(memory: Physical) => hipMemRelease | cuMemRelease;
    reserve(start: *mut Address, len: usize, alignment: usize, hint: Address, flags: c_ulonglong)
        => hipMemAddressReserve | cuMemAddressReserve;
    unreserve(start: Address, len: usize) => hipMemAddressFree | cuMemAddressFree;
    map(start: Address, len: usize, offset: usize, memory: Physical, flags: c_ulonglong)
        => hipMemMap | cuMemMap;
    set_access(start: Address, len: usize, access: *const AccessDesc, count: usize)
        => hipMemSetAccess | cuMemSetAccess;
    unmap(start: Address, len: usize) => hipMemUnmap | cuMemUnmap;

    create_pool(pool: *mut RawPool, props: *const PoolProps) => hipMemPoolCreate | cuMemPoolCreate;
    set_pool_access(pool: RawPool, access: *const AccessDesc, count: usize)
        => hipMemPoolSetAccess | cuMemPoolSetAccess;
    destroy_pool(pool: RawPool) => hipMemPoolDestroy | cuMemPoolDestroy;
    alloc_async(start: *mut Address, len: usize, pool: RawPool, stream: RawStream)
        => hipMallocFromPoolAsync | cuMemAllocFromPoolAsync;
    free_async(start: Address, stream: RawStream) => hipFreeAsync | cuMemFreeAsync;
    hip_export_pool(fd: *mut c_void, pool: RawPool, kind: RawHandleType, flags: c_uint)
        => hipMemPoolExportToShareableHandle | _;
    cuda_export_pool(fd: *mut c_void, pool: RawPool, kind: RawHandleType, flags: c_ulonglong)
        => _ | cuMemPoolExportToShareableHandle;
    hip_import_pool(pool: *mut RawPool, fd: *mut c_void, kind: RawHandleType, flags: c_uint)
        => hipMemPoolImportFromShareableHandle | _;
    cuda_import_pool(pool: *mut RawPool, fd: *mut c_void, kind: RawHandleType, flags: c_ulonglong)
        => _ | cuMemPoolImportFromShareableHandle;
    export_pointer(data: *mut PointerData, start: Address)
        => hipMemPoolExportPointer | cuMemPoolExportPointer;
    import_pointer(start: *mut Address, pool: RawPool, data: *mut PointerData)
        => hipMemPoolImportPointer | cuMemPoolImportPointer;

    address_range(start: *mut Address, len: *mut usize, address: Address)
        => hipMemGetAddressRange | cuMemGetAddressRange_v2;
    pointer_attribute(value: *mut c_void, attribute: PointerAttribute, address: Address)
        => hipPointerGetAttribute | cuPointerGetAttribute;
    set_pointer_attribute(value: *const c_void, attribute: PointerAttribute, address: Address)
        => _ | cuPointerSetAttribute;
    hip_dma_buf(start: Address, len: usize, fd: *mut c_int, offset: *mut u64)
        => hsa_amd_portable_export_dmabuf | _;
    cuda_dma_buf(fd: *mut c_void, at: Address, n: usize, kind: RangeHandleType, flags: c_ulonglong)
        => _ | cuMemGetHandleForAddressRange;
    flush(target: FlushTarget, scope: FlushScope) => _ | cuFlushGPUDirectRDMAWrites;
}
