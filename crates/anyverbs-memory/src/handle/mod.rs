//! Handles, which pass exported memory to another process.

mod description;
mod imports;
mod socket;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

pub(crate) use description::{Description, FileId};

use crate::error::Context;
use crate::{Allocation, Allocator, Error, Location, Result};

/// An exported pool or allocation: an owned descriptor, and a description of what it holds.
///
/// The descriptor is closed on `exec`.
#[derive(Debug)]
pub struct Handle {
    fd: OwnedFd,
    description: Description,
    /// Whether the description may be passed to a runtime that does not check it.
    is_trusted: bool,
}

#[allow(clippy::len_without_is_empty, reason = "an allocation is never empty")]
impl Handle {
    pub(crate) fn new(fd: OwnedFd, description: Description) -> Self {
        Self { fd, description, is_trusted: true }
    }

    /// Where the memory lies, as the exporter numbers its GPUs.
    pub fn location(&self) -> Location {
        self.description.location
    }

    /// The size in bytes of what was exported.
    pub fn len(&self) -> usize {
        self.description.len
    }

    /// Sends it over a blocking socket. It can be sent any number of times.
    pub fn send(&self, socket: &UnixStream) -> Result<()> {
        self.check_trust().and_then(|()| socket::send(socket, self)).context("send a handle")
    }

    /// Receives one from a blocking socket, and no byte more. It honours the read timeout.
    ///
    /// The sender of a [stream-ordered](Allocator::StreamOrdered) handle is trusted as a debugger
    /// is: the GPU's runtime takes that handle's contents unchecked.
    pub fn recv(socket: &UnixStream) -> Result<Self> {
        socket::receive(socket).context("receive a handle")
    }

    /// Maps the memory into this process. A GPU is found by its UUID, whatever its index is here.
    ///
    /// The handles of one pool share one mapping and one descriptor. Host memory and
    /// [virtual memory](crate::Allocator::VirtualMemory) outlive their exporter. A descriptor of
    /// the wrong kind or size is refused and closed, as is a memfd that could shrink.
    #[doc(alias("hipMemImportFromShareableHandle", "cuMemImportFromShareableHandle"))]
    #[doc(alias("hipMemPoolImportFromShareableHandle", "cuMemPoolImportFromShareableHandle"))]
    #[doc(alias("hipMemPoolImportPointer", "cuMemPoolImportPointer"))]
    pub fn import(self) -> Result<Allocation> {
        let Description { location, offset, len, .. } = self.description;
        let backing = self.check_trust().and_then(|()| imports::open(self.fd, &self.description));
        let backing = backing.context(format_args!("import {len} bytes on {location}"))?;
        Allocation::whole(backing).slice(offset..offset + len)
    }

    /// The descriptor and the stable encoding of the rest, for a program that passes them itself.
    pub fn into_parts(self) -> (OwnedFd, Vec<u8>) {
        (self.fd, self.description.to_bytes())
    }

    /// Joins what [`into_parts`](Self::into_parts) gave, in this release or an earlier one.
    ///
    /// A runtime takes a [stream-ordered](Allocator::StreamOrdered) handle's bytes as the place and
    /// the size of its memory, and nothing can check them. To import or send such a handle, use
    /// [`from_parts_unchecked`](Self::from_parts_unchecked).
    pub fn from_parts(fd: OwnedFd, bytes: &[u8]) -> Result<Self> {
        let description = Description::from_bytes(bytes).context("decode a handle")?;
        Ok(Self { fd, description, is_trusted: description.allocator != Allocator::StreamOrdered })
    }

    /// Like [`from_parts`](Self::from_parts), for a handle of any allocator.
    ///
    /// # Safety
    /// `fd` and `bytes` are those of one call of [`into_parts`](Self::into_parts) on a handle that
    /// was exported, in any process, and are unchanged.
    #[allow(unsafe_code)]
    pub unsafe fn from_parts_unchecked(fd: OwnedFd, bytes: &[u8]) -> Result<Self> {
        Ok(Self { is_trusted: true, ..Self::from_parts(fd, bytes)? })
    }

    fn check_trust(&self) -> Result<()> {
        let reason = "the bytes of a StreamOrdered handle cannot be checked; join its parts with \
                      `from_parts_unchecked`, or use the allocator VirtualMemory";
        if self.is_trusted { Ok(()) } else { Err(Error::unsupported(reason)) }
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
