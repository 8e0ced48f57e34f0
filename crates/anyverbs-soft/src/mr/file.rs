//! Memory that is registered by its descriptor.
//!
//! | The file | Becomes |
//! |---|---|
//! | A memfd that is sealed against shrinking | Library memory, or private memory if it is read-only |
//! | A dma-buf | Memory that its owner serves |
//! | Any other, which may shrink | Memory that only the kernel touches |
//!
//! The program may close the descriptor afterwards. All regions in one sealed memfd take one
//! descriptor, and each peer that maps any takes one more. A dma-buf gets no `DMA_BUF_IOCTL_SYNC`.
//! If any other file shrinks, requests to the lost part fail with a protection error, and atomics
//! on such a file are not atomic with the program's own.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::{self, FileType, SealFlags, SeekFrom, Stat};
use rustix::io::Errno;
use rustix::param::page_size;

use super::{Allocation, Memory};
use crate::error::{Error, Result};
use crate::os::process::Direction;
use crate::os::{Mapping, UnsealedMapping, unpoisoned};
use crate::shm::{Extent, FdRecord};

const DMA_BUF_MAGIC: u64 = 0x444d_4142;

/// A file's device and inode.
type Identity = (u64, u64);

/// A registered part of a file. It must outlive its region.
pub(crate) enum MappedFile {
    /// With the offset of the part in the mapping, as for the next two.
    Shared(Arc<SharedFile>, usize),
    ReadOnly(Mapping, usize),
    DmaBuf(Mapping, usize),
    Unsealed(Arc<UnsealedMapping>),
}

/// A part of a sealed file that peers can map, and that any number of regions lie in.
pub(crate) struct SharedFile {
    memory: Arc<Memory>,
    /// Peers open it through `/proc`. All of a file's parts share it.
    fd: Arc<OwnedFd>,
    identity: Identity,
    range: Range<u64>,
    /// Where its [`FdRecord`] is. It is dropped first, so that no peer maps the file after that.
    _record: Extent,
    allocation: Arc<Allocation>,
}

/// The shared parts of each file.
#[derive(Default)]
pub(super) struct Files(Mutex<HashMap<Identity, Vec<Weak<SharedFile>>>>);

impl SharedFile {
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.allocation.as_ptr()
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        self.memory.free(&self.allocation);
        let mut files = unpoisoned(self.memory.files.0.lock());
        let parts = files.entry(self.identity).or_default();
        parts.retain(|part| part.strong_count() > 0);
        if parts.is_empty() {
            files.remove(&self.identity);
        }
    }
}

impl Memory {
    /// Maps the `len` bytes at `offset` in a file.
    pub(crate) fn map_file(
        self: &Arc<Self>,
        fd: BorrowedFd,
        (offset, len): (u64, usize),
        writable: bool,
    ) -> Result<MappedFile> {
        let stat = fs::fstat(fd).map_err(|errno| unmappable(errno, writable))?;
        let is_dma_buf = fs::fstatfs(fd).is_ok_and(|it| it.f_type as u64 == DMA_BUF_MAGIC);
        // The seal comes first: only a size that is read after it is there for good.
        let is_sealed = fs::fcntl_get_seals(fd).is_ok_and(|it| it.contains(SealFlags::SHRINK));
        let size = match FileType::from_raw_mode(stat.st_mode) {
            _ if is_dma_buf => fs::seek(fd, SeekFrom::End(0))?,
            FileType::RegularFile => fs::fstat(fd)?.st_size.cast_unsigned(),
            FileType::Fifo => return Err(unmappable(Errno::NODEV, writable)),
            _ => i64::MAX.cast_unsigned(),
        };
        let end = offset.checked_add(len as u64).filter(|&end| len > 0 && end <= size);
        let end = end.ok_or_else(|| match len {
            0 => Error::invalid("length is 0, but must be at least 1"),
            _ => Error::invalid(format_args!(
                "the {len} bytes at offset {offset} do not lie within the file's {size}"
            )),
        })?;
        // Huge pages are mapped whole.
        let page = (stat.st_blksize as u64).next_power_of_two().max(page_size() as u64);
        let range = offset / page * page..end.next_multiple_of(page).min(size);
        let (start, span) = ((offset - range.start) as usize, (range.end - range.start) as usize);
        let map = |writable| {
            Mapping::of_file(fd, range.start, span, writable).map(Mapping::unmapped_in_background)
        };

        match map(writable || is_sealed) {
            Ok(mapping) if is_sealed => {
                let file = self.share_file(fd, &stat, range, mapping)?;
                let start = (offset - file.range.start) as usize;
                Ok(MappedFile::Shared(file, start))
            }
            Err(_) if is_sealed && !writable => {
                Ok(MappedFile::ReadOnly(map(false).map_err(|it| unmappable(it, false))?, start))
            }
            Ok(mapping) if is_dma_buf => Ok(MappedFile::DmaBuf(mapping, start)),
            Ok(mapping) => unsealed(UnsealedMapping { mapping, start }),
            Err(errno) if is_dma_buf && errno != Errno::ACCESS => Err(Error::new(
                Errno::OPNOTSUPP,
                format_args!("the dma-buf's driver does not let the processor map it: {errno}"),
            )),
            Err(errno) => Err(unmappable(errno, writable)),
        }
    }

    /// A part that covers `range` already is used instead of `mapping`, since peers have it mapped.
    fn share_file(
        self: &Arc<Self>,
        fd: BorrowedFd,
        stat: &Stat,
        range: Range<u64>,
        mapping: Mapping,
    ) -> Result<Arc<SharedFile>> {
        let (identity, files) = ((stat.st_dev, stat.st_ino), &self.files.0);
        // The last reference to a part must not be dropped under the lock.
        let parts = unpoisoned(files.lock()).get(&identity).cloned().unwrap_or_default();
        let parts: Vec<_> = parts.iter().filter_map(Weak::upgrade).collect();
        let covers =
            |it: &&Arc<SharedFile>| it.range.start <= range.start && range.end <= it.range.end;
        if let Some(part) = parts.iter().find(covers) {
            return Ok(Arc::clone(part));
        }
        let fd = match parts.first() {
            Some(part) => Arc::clone(&part.fd),
            None => fd.try_clone_to_owned()?.into(),
        };
        let record = self.host.arena.allocate(size_of::<FdRecord>())?;
        let name = FdRecord::new(&fd, stat, range.start).publish(&record)?;
        let (memory, allocation) =
            (Arc::clone(self), self.adopt(Allocation::in_file(&self.host, mapping, name)));
        let file =
            Arc::new(SharedFile { memory, fd, identity, range, allocation, _record: record });
        unpoisoned(files.lock()).entry(identity).or_default().push(Arc::downgrade(&file));
        Ok(file)
    }
}

fn unsealed(file: UnsealedMapping) -> Result<MappedFile> {
    match file.copy(Direction::Read, 0, &mut [0]) {
        Ok(()) => Ok(MappedFile::Unsealed(file.into())),
        Err(_) => Err(Error::new(
            Errno::OPNOTSUPP,
            "the file could shrink, and process_vm_readv cannot read it; \
             use a memfd that has F_SEAL_SHRINK",
        )),
    }
}

fn unmappable(errno: Errno, writable: bool) -> Error {
    match errno {
        Errno::BADF => Error::new(errno, "fd is not an open descriptor"),
        Errno::ACCESS | Errno::PERM if writable => {
            Error::new(errno, "fd cannot be mapped for reading and writing")
        }
        Errno::NOMEM => errno.into(),
        _ => Error::invalid("fd is not a dma-buf, a memfd or another file that can be mapped"),
    }
}
