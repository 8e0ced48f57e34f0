//! The header by which a message takes part in tag matching.

use anyverbs_proto::limits::Checker;

use crate::sys::*;
use crate::{Error, RemoteMemory, Result};

/// What a SEND to a [tag-matching](crate::SrqBuilder::tag_matching) queue begins with. The sender
/// needs no support from its own device.
///
/// | Header | If a tagged receive matches | Otherwise |
/// |---|---|---|
/// | `Eager` | The payload fills it | An ordinary receive gets header and payload, as [`ReceiveUnexpected`](crate::Operation::ReceiveUnexpected) |
/// | `Rendezvous` | The device READs the payload into it, and sends `Finished` back. If it cannot, the receive holds the request and fails with [`RendezvousIncomplete`](crate::Status::RendezvousIncomplete) | The same. The program READs and answers |
/// | `NoTag`, `Finished` | | An ordinary receive gets the message |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias("ibv_tmh", "ibv_rvh", "ibv_tmh_op"))]
pub enum TagHeader {
    /// One byte, which sends the message to an ordinary receive.
    NoTag,
    /// 16 bytes, which the payload follows.
    Eager {
        /// What receives are matched against.
        tag: u64,
        /// A number of the sender's own.
        context: u32,
    },
    /// 32 bytes, which ask the receiver to READ the payload. Bytes of the program's may follow, up
    /// to [`max_rendezvous_request`](crate::Limits::max_rendezvous_request) in all.
    Rendezvous {
        /// What receives are matched against.
        tag: u64,
        /// A number by which the sender will know the answer.
        context: u32,
        /// The payload, which must stay readable until the answer has come.
        source: RemoteMemory,
    },
    /// 16 bytes, which answer a rendezvous request once its payload has been read.
    Finished {
        /// The request's.
        tag: u64,
        /// The request's.
        context: u32,
    },
}

const BASE: usize = size_of::<ibv_tmh>();
const LONG: usize = BASE + size_of::<ibv_rvh>();

impl TagHeader {
    /// The most bytes that a header takes.
    pub const MAX_LEN: usize = LONG;

    /// Writes the header to the start of `message`, and returns its length.
    pub fn write(&self, message: &mut [u8]) -> Result<usize> {
        let invalid = |reason| Error::invalid("write a tag header", reason);
        let mut bytes = [0; LONG];
        let (op, tag, context, len) = match *self {
            Self::NoTag => (IBV_TMH_NO_TAG, 0, 0, 1),
            Self::Eager { tag, context } => (IBV_TMH_EAGER, tag, context, BASE),
            Self::Finished { tag, context } => (IBV_TMH_FIN, tag, context, BASE),
            Self::Rendezvous { tag, context, source } => {
                let checked = Checker("a message").at_most("its length", source.len(), 1_u32 << 31);
                checked.map_err(invalid)?;
                bytes[16..24].copy_from_slice(&source.addr().to_be_bytes());
                bytes[24..28].copy_from_slice(&source.rkey().to_be_bytes());
                bytes[28..].copy_from_slice(&(source.len() as u32).to_be_bytes());
                (IBV_TMH_RNDV, tag, context, LONG)
            }
        };
        bytes[0] = op.0 as u8;
        bytes[4..8].copy_from_slice(&context.to_be_bytes());
        bytes[8..16].copy_from_slice(&tag.to_be_bytes());
        Checker("the message").at_most("its length", len, message.len() as u64).map_err(invalid)?;
        message[..len].copy_from_slice(&bytes[..len]);
        Ok(len)
    }

    /// Reads the header at the start of `message`, and returns it with the bytes that follow.
    pub fn parse(message: &[u8]) -> Result<(Self, &[u8])> {
        let invalid = |reason| Error::invalid("parse a tag header", reason);
        let op = message.first().map_or(IBV_TMH_NO_TAG, |&op| ibv_tmh_op(op.into()));
        let len = match op {
            IBV_TMH_NO_TAG => 1,
            IBV_TMH_EAGER | IBV_TMH_FIN => BASE,
            IBV_TMH_RNDV => LONG,
            _ => return Err(invalid(format!("its operation is {}, but must be 0 to 3", op.0))),
        };
        let (bytes, rest) = message.split_at_checked(len).ok_or_else(|| {
            invalid(format!("it takes {len} bytes, but the message has {}", message.len()))
        })?;
        let number = |at: usize, len: usize| {
            bytes[at..][..len].iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
        };
        if op == IBV_TMH_NO_TAG {
            return Ok((Self::NoTag, rest));
        }
        let (context, tag) = (number(4, 4) as u32, number(8, 8));
        let header = match op {
            IBV_TMH_EAGER => Self::Eager { tag, context },
            IBV_TMH_FIN => Self::Finished { tag, context },
            _ => {
                let source = RemoteMemory::new(number(16, 8), number(28, 4), number(24, 4) as u32);
                Self::Rendezvous { tag, context, source }
            }
        };
        Ok((header, rest))
    }
}
