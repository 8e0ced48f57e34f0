//! The management datagram that carries a message, and whom it is for.

use super::field::Body;
use super::ip::{IpHeader, Service};
use super::message::*;

/// Base version 1, the communication management class in its version 2, and the method Send.
const PREFIX: [u8; 4] = [1, 7, 2, 3];
const HEADER_LEN: usize = Mad::LEN - size_of::<Body>();

macro_rules! attributes {
    ($($attribute:literal => $name:ident,)*) => {
        /// Any message of the connection manager.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Message {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)*
        }

        impl Message {
            fn decode(attribute: u16, body: &Body) -> Option<Self> {
                match attribute {
                    $($attribute => Some(Self::$name($name::decode(body))),)*
                    _ => None,
                }
            }

            fn encode(&self, body: &mut Body) -> u16 {
                match self {
                    $(Self::$name(message) => {
                        message.encode(body);
                        $attribute
                    })*
                }
            }
        }

        $(impl From<$name> for Message {
            fn from(message: $name) -> Self {
                Self::$name(message)
            }
        })*
    };
}

attributes! {
    0x10 => Request,
    0x11 => Mra,
    0x12 => Reject,
    0x13 => Reply,
    0x14 => Ready,
    0x15 => DisconnectRequest,
    0x16 => DisconnectReply,
    0x17 => Lookup,
    0x18 => LookupReply,
}

impl Message {
    /// The sender's ID and the receiver's. One that the message lacks is 0.
    pub(super) fn ids(&self) -> (u32, u32) {
        match *self {
            Self::Request(Request { local_id, .. }) | Self::Lookup(Lookup { local_id, .. }) => {
                (local_id, 0)
            }
            Self::Mra(Mra { local_id, remote_id, .. })
            | Self::Reject(Reject { local_id, remote_id, .. })
            | Self::Reply(Reply { local_id, remote_id, .. })
            | Self::Ready(Ready { local_id, remote_id })
            | Self::DisconnectRequest(DisconnectRequest { local_id, remote_id, .. })
            | Self::DisconnectReply(DisconnectReply { local_id, remote_id }) => {
                (local_id, remote_id)
            }
            Self::LookupReply(LookupReply { remote_id, .. }) => (0, remote_id),
        }
    }
}

/// Whom a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// Whoever listens to this service at the header's destination.
    Listener(Service, IpHeader),
    /// The exchange that has this ID.
    Exchange(u32),
    /// The message does not say: it withdraws a request, or asks for a service that is not IP's.
    Unknown,
}

/// A management datagram of the connection manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mad {
    /// Chosen by whoever asks, and repeated in the answer.
    pub transaction: u64,
    /// The options of enhanced connection establishment.
    pub modifier: u32,
    /// What it says.
    pub message: Message,
}

impl Mad {
    /// The length of every management datagram.
    pub const LEN: usize = 256;

    /// Gives nothing for bytes that are not one of the messages.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, body) = bytes.split_first_chunk::<HEADER_LEN>()?;
        let header = header.strip_prefix(&PREFIX)?;
        let (transaction, header) = header[4..].split_first_chunk()?;
        let attribute = u16::from_be_bytes(*header.first_chunk()?);
        Some(Self {
            transaction: u64::from_be_bytes(*transaction),
            modifier: u32::from_be_bytes(*header.last_chunk()?),
            message: Message::decode(attribute, body.try_into().ok()?)?,
        })
    }

    /// The bytes that follow a datagram's transport headers.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let (mut bytes, mut body) = ([0; Self::LEN], [0; _]);
        let attribute = self.message.encode(&mut body);
        bytes[..4].copy_from_slice(&PREFIX);
        bytes[8..16].copy_from_slice(&self.transaction.to_be_bytes());
        bytes[16..18].copy_from_slice(&attribute.to_be_bytes());
        bytes[20..HEADER_LEN].copy_from_slice(&self.modifier.to_be_bytes());
        bytes[HEADER_LEN..].copy_from_slice(&body);
        bytes
    }

    /// The ID that the sender has for the exchange, or 0.
    pub fn sender(&self) -> u32 {
        self.message.ids().0
    }

    /// Whom it is for.
    pub fn destination(&self) -> Destination {
        let listener = |service_id, data: &[u8]| {
            Some(Destination::Listener(Service::from_id(service_id)?, IpHeader::decode(data)?))
        };
        let destination = match &self.message {
            Message::Request(request) => listener(request.service_id, &request.private_data),
            Message::Lookup(lookup) => listener(lookup.service_id, &lookup.private_data),
            other => Some(other.ids().1).filter(|&id| id != 0).map(Destination::Exchange),
        };
        destination.unwrap_or(Destination::Unknown)
    }

    /// The reply to send if its destination does not exist.
    pub fn reply_if_unknown(&self) -> Option<Self> {
        let (remote_id, local_id) = self.message.ids();
        match self.message {
            Message::Request(_) | Message::Lookup(_) => Some(self.refusal(Reject::NO_LISTENER)),
            Message::Reply(_) => Some(self.refusal(Reject::INVALID_ID)),
            Message::DisconnectRequest(_) => {
                Some(self.answer(DisconnectReply { local_id, remote_id }))
            }
            _ => None,
        }
    }

    /// Turns down a request, a lookup or a reply that has no exchange here.
    pub(super) fn refusal(&self, reason: u16) -> Self {
        let (remote_id, local_id) = self.message.ids();
        if let Message::Lookup(Lookup { service_id, .. }) = self.message {
            let status = LookupReply::NO_LISTENER;
            return self.answer(LookupReply { remote_id, status, service_id, ..<_>::default() });
        }
        let subject = matches!(self.message, Message::Reply(_)).into();
        self.answer(Reject { local_id, remote_id, subject, reason, ..<_>::default() })
    }

    fn answer(&self, message: impl Into<Message>) -> Self {
        Self { transaction: self.transaction, modifier: 0, message: message.into() }
    }
}
