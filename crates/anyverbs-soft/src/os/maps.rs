//! The process's VMAs: the ranges that the kernel maps, each with one protection.
//!
//! Nothing here allocates, so the thread that reads unmap events can use it.

use std::ops::ControlFlow::{Break, Continue};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::str;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::ioctl::{self, Opcode, Updater, opcode};

use super::lines;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Vma {
    pub(crate) range: Range<usize>,
    pub(crate) is_readable: bool,
    pub(crate) is_writable: bool,
    /// False only for private anonymous memory.
    pub(crate) has_file: bool,
}

/// Linux's `procmap_query`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    protection: u64,
    _page_size_and_offset: [u64; 2],
    inode: u64,
    _device_and_names: [u64; 4],
}

/// Reading this many lines of the list takes about as long as a card takes to register a page.
pub(crate) const FEW_LINES: usize = 512;

const PROCMAP_QUERY: Opcode = opcode::read_write::<Query>(b'f', 17);
const COVERING_OR_NEXT: u64 = 0x10;

/// Calls `each` on the VMAs that overlap `range`, in order.
///
/// Before Linux 6.11 this reads the list from its start, and fails with `E2BIG` if it has to pass
/// more than `max_lines` other VMAs.
pub(crate) fn for_each(
    range: Range<usize>,
    max_lines: usize,
    mut each: impl FnMut(Vma),
) -> Result<(), Errno> {
    let maps = open()?;
    let mut next = range.start;
    while next < range.end {
        match query(&maps, next) {
            Ok(vma) if vma.range.start < range.end => {
                next = vma.range.end;
                each(vma);
            }
            Ok(_) | Err(Errno::NOENT) => break,
            Err(_) => return read_list(&maps, next..range.end, max_lines, each),
        }
    }
    Ok(())
}

fn open() -> Result<OwnedFd, Errno> {
    fs::open(c"/proc/thread-self/maps", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// The first VMA that ends after `address`.
fn query(maps: &OwnedFd, address: usize) -> Result<Vma, Errno> {
    let (size, address) = (size_of::<Query>() as u64, address as u64);
    let mut query = Query { size, flags: COVERING_OR_NEXT, address, ..Query::default() };
    // SAFETY: `Query` is this request's structure, and its two buffers are null and empty.
    unsafe { ioctl::ioctl(maps, Updater::<PROCMAP_QUERY, _>::new(&mut query))? };
    Ok(Vma {
        range: query.start as usize..query.end as usize,
        is_readable: query.protection & 1 != 0,
        is_writable: query.protection & 2 != 0,
        has_file: query.inode != 0,
    })
}

fn read_list(
    maps: &OwnedFd,
    range: Range<usize>,
    mut max_lines: usize,
    mut each: impl FnMut(Vma),
) -> Result<(), Errno> {
    let outcome = lines::for_each(maps, |line| {
        match parse(line) {
            None => return Break(Err(Errno::IO)),
            Some(vma) if vma.range.start >= range.end => return Break(Ok(())),
            Some(vma) if vma.range.end > range.start => each(vma),
            Some(_) if max_lines == 0 => return Break(Err(Errno::TOOBIG)),
            Some(_) => max_lines -= 1,
        }
        Continue(())
    });
    outcome?.unwrap_or(Ok(()))
}

/// Reads `START-END PROTECTION OFFSET DEVICE INODE`.
fn parse(line: &[u8]) -> Option<Vma> {
    let mut fields = line.split(u8::is_ascii_whitespace);
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let (protection, inode) = (fields.next()?, fields.nth(2)?);
    Some(Vma {
        range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        is_readable: protection.contains(&b'r'),
        is_writable: protection.contains(&b'w'),
        has_file: inode != b"0",
    })
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MprotectFlags, mprotect};
    use rustix::param::page_size;

    use super::*;
    use crate::os::Mapping;

    #[test]
    fn list_and_query_give_the_same_vmas() {
        let (page, count) = (page_size(), 300);
        let mapping = Mapping::blank((count + 2) * page).unwrap();
        let flags = |index: usize| MprotectFlags::from_bits_retain([0, 1, 3][index % 3]);
        for index in 0..count + 2 {
            let start = mapping.as_ptr().wrapping_add(index * page);
            // SAFETY: the page is in the mapping, which nothing touches.
            unsafe { mprotect(start.cast(), page, flags(index)).unwrap() };
        }
        let address = |index: usize| mapping.as_ptr().addr() + index * page;
        let vma = |index| Vma {
            range: address(index)..address(index + 1),
            is_readable: flags(index).contains(MprotectFlags::READ),
            is_writable: flags(index).contains(MprotectFlags::WRITE),
            has_file: false,
        };
        let (range, mut queried, mut listed) = (address(1) + 1..address(count) + 1, vec![], vec![]);
        for_each(range.clone(), usize::MAX, |vma| queried.push(vma)).unwrap();
        read_list(&open().unwrap(), range.clone(), usize::MAX, |vma| listed.push(vma)).unwrap();
        assert_eq!(queried, (1..=count).map(vma).collect::<Vec<_>>());
        assert_eq!(listed, queried);
        assert_eq!(read_list(&open().unwrap(), range, 1, drop), Err(Errno::TOOBIG));
    }
}
