//! The memfd behind host memory.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};

use anyverbs_memory::ErrorKind::{InvalidInput, OutOfResources, Unsupported};
use anyverbs_memory::{Allocator, Handle, Location, Pool};
use anyverbs_support::open_descriptors;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::fs::{fallocate, fcntl_add_seals, ftruncate, memfd_create};
use rustix::io::Errno;

use crate::rig::*;

#[test]
fn exporter_cannot_take_pages_from_under_an_importer() {
    let pool = Pool::new(Location::Host, MIB, FD).unwrap();
    let (handle, imported) = (pool.export().unwrap(), pool.export().unwrap().import().unwrap());
    imported.write_at(MIB - 1, &[1]).unwrap();
    assert_eq!(ftruncate(&handle, 0), Err(Errno::PERM));
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    fallocate(&handle, punch, 0, MIB as u64).unwrap();
    assert!(imported.to_vec().unwrap() == vec![0; MIB]);
}

#[test]
fn memfd_that_could_shrink_is_short_or_is_read_only_is_refused() {
    let (good, bytes) = Pool::new(Location::Host, MIB, FD).unwrap().export().unwrap().into_parts();
    let import = |fd: OwnedFd| Handle::from_parts(fd, &bytes).unwrap().import();
    let memfd = |len: usize, seals| {
        let fd = memfd_create("test", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&fd, len as u64).unwrap();
        fcntl_add_seals(&fd, seals).map(|()| fd).unwrap()
    };
    refused(import(memfd(MIB, SealFlags::GROW)), InvalidInput, "not sealed against shrinking");
    let words = "the descriptor has 4096 bytes, but the handle says 1048576";
    refused(import(memfd(4096, SealFlags::SHRINK)), InvalidInput, words);
    refused(import(memfd(MIB, SealFlags::SHRINK | SealFlags::WRITE)), InvalidInput, "not writable");
    let read_only = File::open(format!("/proc/self/fd/{}", good.as_raw_fd())).unwrap();
    refused(import(read_only.into()), InvalidInput, "not writable");
}

#[test]
fn memfd_holds_an_allocation_at_its_offset() {
    let pool = Pool::new(Location::Host, MIB, FD).unwrap();
    let (_before, memory) = (pool.alloc(1), pool.alloc(100).unwrap().slice(7..).unwrap());
    memory.write_at(0, b"here").unwrap();
    let ((fd, offset), mut bytes) = (anyverbs_memory::internal::memfd(&memory).unwrap(), [0; 4]);
    rustix::io::pread(fd, &mut bytes, offset).unwrap();
    assert_eq!(&bytes, b"here");
}

#[test]
fn huge_pages_are_given_or_the_way_to_get_them() {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let number = |key| -> Option<usize> {
        meminfo.split_once(key)?.1.split_whitespace().next()?.parse().ok()
    };
    let (Some(free), Some(kib)) = (number("HugePages_Free:"), number("Hugepagesize:")) else {
        return say("skipped: the kernel has no huge pages");
    };
    let build = |capacity| Pool::builder(Location::Host, capacity, FD).huge_pages(true).build();
    refused(build((free + 1) * kib * 1024), OutOfResources, "raise vm.nr_hugepages");
    if Some(free) <= number("HugePages_Rsvd:") {
        return say("skipped: no huge page is free");
    }
    let pool = build(1).unwrap();
    assert_eq!(pool.capacity(), kib * 1024);
    let (_before, memory) = (pool.alloc(1), pool.alloc(4).unwrap());
    memory.export().unwrap().import().unwrap().write_at(0, b"huge").unwrap();
    assert_eq!(memory.to_vec().unwrap(), b"huge");
}

#[test]
fn host_has_no_stream_ordered_allocator() {
    let pool = Pool::builder(Location::Host, MIB, FD).allocator(Allocator::StreamOrdered).build();
    refused(pool, Unsupported, "lacks the allocator StreamOrdered");
}

#[test]
fn dropped_pool_leaves_no_descriptor_or_mapping() {
    alone(&[], || {
        let before = open_descriptors();
        let pool = Pool::new(Location::Host, MIB, FD).unwrap();
        pool.alloc(1).unwrap().export().unwrap().import().unwrap();
        drop(pool);
        assert_eq!(open_descriptors(), before);
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("anyverbs-pool"));
    });
}
