//! Registered regions, library memory, and the checks that guard every access.

mod cache;
mod grant;
mod library;
mod region;

pub(crate) use cache::{RegionCache, Sge};
pub(crate) use grant::{Denial, Grant};
pub(crate) use library::Allocation;
pub(crate) use region::{Memory, Region, key_index};
