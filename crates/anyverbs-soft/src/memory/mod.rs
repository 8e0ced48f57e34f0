//! Registered regions, windows, library memory, and the checks that guard every access.

mod cache;
mod file;
mod grant;
mod indirect;
mod keys;
mod library;
pub(crate) mod monitor;
mod region;
mod staging;
mod window;

pub(crate) use cache::{RegionCache, Sge};
pub(crate) use file::MappedFile;
pub(crate) use grant::{Denial, Grant};
pub(crate) use keys::{KEY_INDICES, key_index};
pub(crate) use library::Allocation;
pub use monitor::{check_unmap_events, yield_to_userfaultfd};
pub(crate) use region::{Memory, Region};
pub(crate) use window::{Binding, Invalidator};
