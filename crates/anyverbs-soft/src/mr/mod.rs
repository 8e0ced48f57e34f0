//! Registered regions, windows, library memory, and the checks that guard every access.

mod cache;
mod file;
mod indirect;
mod keys;
mod library;
mod memory;
pub(crate) mod monitor;
mod region;
mod staging;
mod window;

pub(crate) use cache::MrCache;
pub(crate) use file::MappedFile;
pub(crate) use library::Allocation;
pub(crate) use memory::Memory;
pub use monitor::{check_unmap_events, yield_to_userfaultfd};
pub(crate) use region::Region;
pub(crate) use window::{Binding, Invalidator};
