//! The stand-in for libibverbs and librdmacm that `anyverbs run` preloads, with `soft0` inside.
//!
//! **This crate is a part of the `anyverbs` command, and has no stable API.** Its build script
//! compiles it a second time into shared libraries, which the command carries as bytes.
//!
//! | Folder | Job |
//! |---|---|
//! | `src/table` | Every exported symbol, with its version and where its calls go |
//! | `src/library` | What runs inside the user's program |
//! | `build` | Compiling and linking the libraries |

#[cfg(target_env = "gnu")]
mod library;

#[doc(hidden)]
pub use anyverbs_soft::{
    check_unmap_events, describe_devices, extensions::Options, find_card_on_udp_port, variables,
};

/// What the command installs. None of this is stable.
#[doc(hidden)]
pub mod files {
    /// Each library's name and contents, in the order of loading. rdma-core's own libibverbs goes
    /// before the last. There are none if they could not be built.
    pub static LIBRARIES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/libraries.rs"));

    /// Why there are none, or why they may differ from those that were tested. Otherwise empty.
    pub const FLAW: &str = include_str!(concat!(env!("OUT_DIR"), "/flaw.txt"));

    /// Sixteen hexadecimal digits that change with [`LIBRARIES`].
    pub const DIGEST: &str = env!("LIBRARIES_DIGEST");
}
