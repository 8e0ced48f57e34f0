//! The libibverbs ABI under its C names. Building needs no C compiler and no rdma-core.
//!
//! - The types and constants are those of rdma-core 65's `<infiniband/verbs.h>`. A C enum is an
//!   integer newtype, because a card may return a value that is not listed here.
//! - What libibverbs exports is a field of [`Verbs`], which [`Verbs::load`] fills at run time.
//! - What the header defines inline, such as [`ibv_post_send`], is a function of this crate.
//!   The `ibv_wr_*` and `ibv_wc_read_*` calls are the fields of [`ibv_qp_ex`] and [`ibv_cq_ex`].
//!
//! ```
//! use anyverbs_sys::Verbs;
//!
//! match Verbs::load(Verbs::SONAME) {
//!     Ok(verbs) => {
//!         let mut count = 0;
//!         // SAFETY: `count` is writable, and the list is freed once.
//!         unsafe {
//!             let list = (verbs.ibv_get_device_list)(&mut count);
//!             if !list.is_null() {
//!                 (verbs.ibv_free_device_list)(list);
//!             }
//!         }
//!         println!("{count} devices");
//!     }
//!     Err(why) => println!("{why}"),
//! }
//! ```
#![allow(unsafe_code)]

#[allow(missing_docs, nonstandard_style, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod extensions;
mod inline;
mod table;

pub use bindings::*;
pub use extensions::Extensions;
pub use inline::*;
pub use table::{LoadError, Verbs};

/// Sets the calling thread's `errno`, as a verb that returns a null pointer must.
pub fn set_errno(errno: core::ffi::c_int) {
    // SAFETY: the location is this thread's own and always valid.
    unsafe { *libc::__errno_location() = errno }
}
