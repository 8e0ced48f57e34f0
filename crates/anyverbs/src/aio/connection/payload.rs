//! What an operation can be given, and what it gives back of that.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::Message;
use crate::{Buffer, Completion, ExposedRange, Refused, SharedBuffer, Source};

// Rust 1.90 does not see that a public bound makes `Sealed` reachable.
#[allow(unreachable_pub)]
mod sealed {
    use super::*;

    pub enum Outgoing<B> {
        Registered(Source<'static>),
        Message(Message),
        /// Bytes that another thread can register and free.
        Owned(Bytes),
        Borrowed(B),
    }

    pub trait Sealed: Sized {
        type Borrowed: AsRef<[u8]> + Send + Sync;

        fn into_outgoing(self) -> Outgoing<Self::Borrowed>;
    }

    pub trait Returned: Sized {
        fn from_success(completion: Completion) -> Result<Self, Refused<Vec<Buffer>>>;
    }
}
pub(super) use sealed::{Outgoing, Returned};

impl Returned for () {
    fn from_success(_: Completion) -> Result<(), Refused<Vec<Buffer>>> {
        Ok(())
    }
}

impl Returned for Buffer {
    fn from_success(completion: Completion) -> Result<Self, Refused<Vec<Buffer>>> {
        completion.into_buffer()
    }
}

impl Returned for Vec<Buffer> {
    fn from_success(completion: Completion) -> Result<Self, Refused<Vec<Buffer>>> {
        Ok(completion.into_buffers())
    }
}

/// The bytes of an operation, and what comes back of them. Only this crate implements it.
///
/// | Given | Is | Comes back |
/// |---|---|---|
/// | [`Buffer`] or `Vec<Buffer>` | Used in place | The same |
/// | [`SharedBuffer`], `Vec<SharedBuffer>` or [`ExposedRange`] | Used in place | `()` |
/// | [`Message`] | Used in place if it is long and of the same protection domain | `()` |
/// | A reference to any bytes, such as `&[u8]` or `&str`; an array, `Vec<u8>`, `String`, `Bytes` and the like | Sent [inline](super::super::Connector::max_inline_data), or else copied to registered memory. Above 1 MiB, bytes that the operation owns are registered in place | `()` |
///
/// A [read](super::Connection::read) fills only those that are a [`Target`](crate::Target).
pub trait Payload: sealed::Sealed {
    /// The result of an operation that succeeded.
    type Returned: Returned + Send + 'static;
}

macro_rules! payloads {
    ($([$($generics:tt)*] $payload:ty => $returned:ty, $borrowed:ty, $outgoing:expr;)*) => {$(
        impl<$($generics)*> sealed::Sealed for $payload {
            type Borrowed = $borrowed;

            #[inline]
            fn into_outgoing(self) -> Outgoing<$borrowed> {
                $outgoing(self)
            }
        }

        impl<$($generics)*> Payload for $payload {
            type Returned = $returned;
        }
    )*};
}

/// For a payload that is never borrowed.
type Never = [u8; 0];

fn registered(memory: impl Into<Source<'static>>) -> Outgoing<Never> {
    Outgoing::Registered(memory.into())
}

fn owned(bytes: impl Into<Bytes>) -> Outgoing<Never> {
    Outgoing::Owned(bytes.into())
}

payloads! {
    [] Buffer => Buffer, Never, registered;
    [] Vec<Buffer> => Vec<Buffer>, Never, registered;
    [] SharedBuffer => (), Never, registered;
    [] Vec<SharedBuffer> => (), Never, registered;
    [] ExposedRange => (), Never, registered;
    [] Message => (), Never, Outgoing::Message;
    [] Vec<u8> => (), Never, owned;
    [] Box<[u8]> => (), Never, owned;
    [] String => (), Never, owned;
    [] Bytes => (), Never, owned;
    [] BytesMut => (), Never, owned;
    [] Arc<[u8]> => (), Self, Outgoing::Borrowed;
    [] Cow<'_, [u8]> => (), Self, Outgoing::Borrowed;
    [const N: usize] [u8; N] => (), Self, Outgoing::Borrowed;
    [T: AsRef<[u8]> + Sync + ?Sized] &T => (), Self, Outgoing::Borrowed;
    [T: AsRef<[u8]> + Send + Sync + ?Sized] &mut T => (), Self, Outgoing::Borrowed;
}
