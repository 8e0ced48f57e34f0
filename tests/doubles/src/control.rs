//! What tests call: having the doubles loaded, and looking into the loaded ones.

use std::env;
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;

use libloading::os::unix::Library;

use crate::Vendor;
use crate::kernels::{KERNEL_RUNS, Memset};
use crate::state::{self, FAILING_CALL};

/// Has this test program and its children load the doubles in place of both runtimes.
///
/// It sets variables before `main`, when there is still only one thread.
#[macro_export]
macro_rules! install {
    () => {
        #[allow(unsafe_code)]
        #[used]
        #[unsafe(link_section = ".init_array")]
        static INSTALL_DOUBLES: unsafe extern "C" fn() = $crate::set_variables;
    };
}

/// # Safety
/// No other thread runs.
#[doc(hidden)]
pub unsafe extern "C" fn set_variables() {
    // A child keeps what its parent chose for it.
    if env::var_os("ANYVERBS_DOUBLES").is_none() {
        for name in ["ANYVERBS_DOUBLES", "ANYVERBS_LIBAMDHIP64", "ANYVERBS_LIBCUDA"] {
            // SAFETY: no other thread reads the environment.
            unsafe { env::set_var(name, library()) };
        }
    }
}

/// The shared library, which cargo builds beside the test program.
pub fn library() -> PathBuf {
    env::current_exe().expect("/proc is mounted").with_file_name("libanyverbs_doubles.so")
}

/// For the cards' doubles: what a card reaches through the GPU's BAR at `address`. Returns a
/// descriptor that stays the GPU's, and sets the offset in it; or returns -1.
#[unsafe(no_mangle)]
extern "C" fn anyverbs_double_bar(address: u64, offset: &mut u64) -> RawFd {
    let memory_of = |vendor| state::lock(vendor).memory_at(address, 1).ok();
    let Some(memory) = memory_of(Vendor::Hip).or_else(|| memory_of(Vendor::Cuda)) else {
        return -1;
    };
    *offset = memory.offset;
    memory.file.as_raw_fd()
}

/// Declares functions that run in the shared library, whose state is not this copy's.
macro_rules! forwarded {
    ($(
        $(#[$doc:meta])* fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block
    )*) => {$(
        $(#[$doc])*
        pub fn $name($($arg: $type),*) -> $result {
            #[unsafe(export_name = concat!("anyverbs_double_", stringify!($name)))]
            extern "C" fn exported($($arg: $type),*) -> $result $body

            let symbol = concat!("anyverbs_double_", stringify!($name)).as_bytes();
            // SAFETY: the library is this crate, so the symbol is `exported`.
            unsafe {
                let library = Library::new(library()).expect("cargo builds the doubles");
                let function: extern "C" fn($($type),*) -> $result = *library.get(symbol).unwrap();
                library.into_raw();
                function($($arg),*)
            }
        }
    )*};
}

forwarded! {
    /// Allocates GPU memory for good, as another library would. It is not aligned to a page.
    fn malloc(vendor: Vendor, gpu: u32, len: usize) -> *mut u8 {
        std::ptr::without_provenance_mut(state::lock(vendor).malloc(gpu as i32, len) as usize)
    }

    /// Fills CUDA memory as the program's `cudaMemset` would, and returns `start`.
    fn cuda_memset(start: *mut u8, byte: u8, len: usize) -> *mut u8 {
        let memset = Memset { address: start.addr() as u64, bytes: vec![byte; len] };
        state::lock(Vendor::Cuda).memset(memset);
        start
    }

    /// Says whether a kernel spins, and returns whether one did before. While it does, a call on
    /// this thread that can wait for it aborts the process.
    fn run_kernel(runs: bool) -> bool {
        KERNEL_RUNS.replace(runs)
    }

    /// Counts this process's handles, pools, address ranges, streams and pinned allocations.
    fn live_objects(vendor: Vendor) -> usize {
        state::lock(vendor).live_objects()
    }

    /// Counts this process's calls of `cuFlushGPUDirectRDMAWrites`.
    fn flushes() -> usize {
        state::lock(Vendor::Cuda).flushes
    }

    /// Counts this process's copies between the host and the vendor's GPUs.
    fn copies(vendor: Vendor) -> usize {
        state::lock(vendor).copies
    }

    /// Says whether this process's waits for a stream fail, and returns whether they did before.
    fn fail_waits(vendor: Vendor, fail: bool) -> bool {
        std::mem::replace(&mut state::lock(vendor).fails_waits, fail)
    }

    /// The calling thread's current GPU, or -1 if it has no CUDA context.
    fn current_gpu(vendor: Vendor) -> i32 {
        state::lock(vendor).current().unwrap_or(-1)
    }

    /// Has this thread's `nth` next call that needs a resource run out of memory, or none for 0.
    /// Returns whether the failure that was asked for before is still to come.
    fn fail_call(nth: usize) -> bool {
        FAILING_CALL.replace(nth) != 0
    }
}
