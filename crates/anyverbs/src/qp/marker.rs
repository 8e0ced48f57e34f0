//! The type parameters of [`QueuePair`](crate::QueuePair).
//!
//! Only what the program decides is in the type. Error and the other states that a device can enter
//! by itself are a [`QpState`](crate::QpState).

/// The reliable connection transport: every message arrives once and in order, or fails.
#[derive(Debug)]
pub enum Rc {}

/// Not connected yet. Receives can be posted, and sends cannot.
#[derive(Debug)]
pub enum Pending {}

/// Connected to a peer.
#[derive(Debug)]
pub enum Connected {}
