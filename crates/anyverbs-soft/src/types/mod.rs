//! Small values that several layers share.

mod mtu;
mod permissions;
mod qp_type;
mod sge;

pub(crate) use mtu::mtu_bytes;
pub(crate) use permissions::{AccessError, MrPermissions, REMOTE_WRITES, remote_access};
pub(crate) use qp_type::QpType;
pub(crate) use sge::Sge;
