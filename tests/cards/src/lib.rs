//! One shared library that is loaded as libibverbs, librdmacm and libmlx5, and plays real cards.
//!
//! Its own copy of `soft0` moves the data. Around that, each card has its driver's limits and
//! faults. A comment beside each gives the source: a file and line of rdma-core at commit 691953d,
//! or a function of Linux. What would be undefined on the card aborts the process.
//!
//! `DOUBLE_CARDS` lists the cards, as in `efa,mlx5+ib+grh`. Each is one of `mlx5`,
//! `bnxt_re`, `irdma`, `erdma`, `hns`, `efa` and `iwarp`, and any of these:
//!
//! | Suffix | The card |
//! |---|---|
//! | `+ib` | Is on InfiniBand |
//! | `+grh` | Requires a GRH there, as a virtual function does |
//! | `+down` | Has no active port |
//! | `+no_gid` | Has no address, as the other cards in a container with one interface |
//! | `+link_local` | Has only a link-local one |
//! | `+old` | Runs on rdma-core 27 and Linux 4.18 |
//! | `+peermem` | Takes a GPU's memory by its address |
//! | `+low_bar` | Has no room in the GPU's BAR for a dma-buf |
//! | `+small_mr` | Has a `max_mr_size` of 1 MiB |
//! | `+bad_cqe` | Fails one `ibv_next_poll` |
//! | `+cq_ex`, `+windows` | Has these, as a later release of its driver may |
//! | `+rebranded` | Has a vendor that nobody knows |
//!
//! The first card's address is 127.0.0.1, the second's 127.0.0.2, and so on. The routing table
//! always chooses the first that speaks InfiniBand or RoCE.
//!
//! Every entry point may assume what its man page requires of a program.
#![allow(unsafe_code)]

mod bnxt_re;
mod card;
mod cm;
mod cq;
mod device;
mod driver;
mod forwarded;
mod memory;
mod qp;
mod routes;

use std::env;
use std::ffi::{OsString, c_int};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

/// The shared library, which cargo builds beside the test program.
pub fn library() -> PathBuf {
    env::current_exe().expect("/proc is mounted").with_file_name("libanyverbs_card_doubles.so")
}

/// The environment in which a process finds these `cards`, and no real ones.
pub fn variables(cards: &str) -> impl Iterator<Item = (&'static str, OsString)> {
    let libraries = ["ANYVERBS_LIBIBVERBS", "ANYVERBS_LIBRDMACM", "ANYVERBS_LIBMLX5"];
    let libraries = libraries.map(|name| (name, library().into()));
    libraries.into_iter().chain([("DOUBLE_CARDS", cards.into())])
}

/// The access flags with which a region reached the kernel.
///
/// # Safety
/// `mr` is a live region of one of these cards.
pub unsafe fn access_of(mr: *mut anyverbs_sys::ibv_mr) -> u32 {
    // SAFETY: the region is live, so the library is loaded. It is this crate, which has the symbol.
    unsafe {
        let library = libloading::Library::new(library()).expect("cargo builds the doubles");
        library.get::<extern "C" fn(u32) -> u32>(b"anyverbs_double_access").unwrap()((*mr).lkey)
    }
}

/// A copy of one of `soft0`'s objects, which is kept for its function pointers.
struct Functions<T>(T);

// SAFETY: only its function pointers are read.
unsafe impl<T> Send for Functions<T> {}
// SAFETY: it is never changed.
unsafe impl<T> Sync for Functions<T> {}

fn refuse<T>(errno: c_int) -> *mut T {
    anyverbs_sys::set_errno(errno);
    std::ptr::null_mut()
}

fn undefined(what: &str) -> ! {
    eprintln!("undefined on this card: {what}");
    std::process::abort()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic in a verb aborts")
}
