//! The standard connection manager: its messages, and the exchanges that they make up.
//!
//! A [`Manager`] is told of calls, of messages and of the time, and answers with messages to send
//! and with [`Event`]s. Names follow the message's sender: `local_id` is the sender's own ID.

mod exchange;
mod field;
mod ip;
mod mad;
mod manager;
mod message;
mod receive;
mod rejection;
mod steps;
mod table;

pub use exchange::{Event, RESPONSE_TIMEOUT, RETRIES};
pub use ip::{IpHeader, Service};
pub use mad::{Destination, Mad, Message};
pub use manager::{Manager, WrongState};
pub use message::{
    DisconnectReply, DisconnectRequest, Lookup, LookupReply, Mra, Ready, Reject, Reply, Request,
};
pub use receive::Admission;
pub use rejection::Rejection;
