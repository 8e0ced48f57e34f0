//! The GPUs, their attributes, and which one is current on a thread.

use std::cell::{Cell, RefCell};
use std::env;
use std::sync::LazyLock;

use crate::state::{Result, Runtime, Status, require, valid};

pub(crate) const SIZE: usize = 4 << 30;

/// The hardware behind each index.
static VISIBLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let list = env::var("DOUBLE_GPUS").unwrap_or("0,1".into());
    list.split_terminator(',').map(|gpu| gpu.parse().expect("a list of 0 and 1")).collect()
});

pub(crate) static HIP_VERSION: LazyLock<i32> =
    LazyLock::new(|| env::var("DOUBLE_HIP").map_or(60_342_134, |it| it.parse().expect("a number")));

static ARE_PEERS: LazyLock<bool> =
    LazyLock::new(|| env::var_os("DOUBLE_PEERS").is_none_or(|it| it != "0"));

/// A context is this plus its GPU's index.
const CONTEXTS: u64 = 0xc0_0000;

thread_local! {
    static HIP_DEVICE: Cell<i32> = const { Cell::new(0) };
    static CUDA_STACK: RefCell<Vec<i32>> = const { RefCell::new(Vec::new()) };
}

impl Runtime {
    pub(crate) fn init(&mut self, flags: u32) -> Result {
        valid(flags == 0)?;
        require(!VISIBLE.is_empty(), Status::NoDevice)?;
        self.initialized = true;
        Ok(())
    }

    pub(crate) fn count(&self) -> Result<i32> {
        require(self.initialized || self.is_hip(), Status::NotInitialized)?;
        require(!VISIBLE.is_empty(), Status::NoDevice)?;
        Ok(VISIBLE.len() as i32)
    }

    /// Which GPU has this index: 0 for the one that can do everything.
    pub(crate) fn hardware(&self, index: i32) -> Result<u8> {
        self.count()?;
        VISIBLE.get(index as usize).copied().ok_or(Status::InvalidDevice)
    }

    pub(crate) fn attribute(&self, attribute: u32, index: i32) -> Result<i32> {
        let best = self.hardware(index)? == 0;
        Ok(match (self.is_hip(), attribute) {
            // Virtual memory, its export, pools, and GPUDirect RDMA.
            (true, 88 | 89) | (false, 102 | 103 | 115 | 116) => 1,
            // Pools' handle types, the flag for RDMA, the flush and dma-bufs.
            (true, 91) | (false, 119 | 110 | 117 | 124) => best.into(),
            (false, 118) if best => 0,
            (false, 118) => 100,
            _ => return Err(Status::InvalidValue),
        })
    }

    /// No GPU is its own peer (ROCm/clr, hipamd/src/hip_peer.cpp, `canAccessPeer`).
    pub(crate) fn are_peers(&self, index: i32, other: i32) -> Result<bool> {
        Ok(self.hardware(index)? != self.hardware(other)? && *ARE_PEERS)
    }

    pub(crate) fn current(&self) -> Result<i32> {
        if self.is_hip() {
            return Ok(HIP_DEVICE.get());
        }
        CUDA_STACK.with_borrow(|stack| stack.last().copied()).ok_or(Status::InvalidContext)
    }

    /// Requires that the GPU with this index is the current one.
    pub(crate) fn on(&self, index: i32) -> Result {
        self.hardware(index)?;
        require(self.current()? == index, Status::InvalidContext)
    }

    pub(crate) fn set_device(&self, index: i32) -> Result {
        self.hardware(index).map(|_| HIP_DEVICE.set(index))
    }

    pub(crate) fn context(&self, index: i32) -> Result<u64> {
        self.hardware(index).map(|_| CONTEXTS + index as u64)
    }

    pub(crate) fn push_context(&self, context: u64) -> Result {
        let index = context.wrapping_sub(CONTEXTS) as i32;
        require(self.context(index) == Ok(context), Status::InvalidContext)?;
        CUDA_STACK.with_borrow_mut(|stack| stack.push(index));
        Ok(())
    }

    pub(crate) fn pop_context(&self) -> Result<u64> {
        self.context(CUDA_STACK.with_borrow_mut(Vec::pop).ok_or(Status::InvalidContext)?)
    }

    pub(crate) fn flush(&mut self, target: u32, scope: u32) -> Result {
        valid(target == 0 && [100, 200].contains(&scope))?;
        require(self.attribute(117, self.current()?)? != 0, Status::NotSupported)?;
        self.flushes += 1;
        Ok(())
    }
}
