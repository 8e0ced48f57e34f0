//! The control connection, which goes over TCP from a ticket's holder to the lease's owner.

pub(crate) mod handles;
pub(crate) mod message;
mod wire;

pub(crate) use wire::{Inbox, Wire};
