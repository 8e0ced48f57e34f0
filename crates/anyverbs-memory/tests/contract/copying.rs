//! Copies to and from the host, raw pointers, and what a card needs.

use std::sync::Arc;
use std::thread;

use anyverbs_memory::internal::Stream;
use anyverbs_memory::{Allocation, Allocator, ErrorKind, HandleType, Location};

use crate::rig::*;

fn gpus() -> impl Iterator<Item = BackEnd> {
    back_ends(HandleType::None).filter(|it| it.location != Location::Host)
}

#[test]
fn write_changes_exactly_its_bytes() {
    for back_end in back_ends(HandleType::None) {
        let pool = back_end.pool(HandleType::None);
        let (_before, memory) = (pool.alloc(1), pool.alloc(MIB + 3).unwrap());
        let mut expected = pattern(0, memory.len());
        memory.write_at(0, &expected).unwrap();
        let writes = [(0, 1), (1, 7), (4095, 2), (70_001, 300_000), (MIB + 2, 1), (MIB + 3, 0)];
        for (seed, (offset, len)) in (1..).zip(writes) {
            let (bytes, mut back) = (pattern(seed, len), vec![0; len]);
            memory.write_at(offset, &bytes).unwrap();
            memory.read_at(offset, &mut back).unwrap();
            assert!(back == bytes);
            expected[offset..][..len].copy_from_slice(&bytes);
        }
        assert!(memory.to_vec().unwrap() == expected);
    }
}

#[test]
fn pieces_are_copied_within_a_device_and_none_if_one_is_out_of_range() {
    for back_end in back_ends(HandleType::None) {
        let pool = back_end.pool(HandleType::None);
        let [_before, source, target] = [1, MIB, 9000].map(|len| pool.alloc(len).unwrap());
        let (bytes, mut expected) = (pattern(1, MIB), vec![0; 9000]);
        source.write_at(0, &bytes).unwrap();
        target.write_at(0, &expected).unwrap();
        let pieces = [(MIB - 1, 0, 1), (70_001, 3, 5000), (9, 9000, 0), (0, 8000, 1000)];
        target.copy_from(&source, &pieces).unwrap();
        for (from, to, len) in pieces {
            expected[to..][..len].copy_from_slice(&bytes[from..][..len]);
        }
        let too_far = target.copy_from(&source, &[(5, 1, 1), (0, 8999, 2)]);
        refused(too_far, ErrorKind::InvalidInput, "has 9000 bytes");
        assert!(target.to_vec().unwrap() == expected);
        let is_on_host = back_end.location == Location::Host;
        assert!(source.numa_node().is_none() || is_on_host);
        assert_eq!(back_end.location.query().unwrap().pci_address.is_none(), is_on_host);
    }
}

#[test]
fn stream_moves_scattered_pages_from_any_thread() {
    for back_end in gpus() {
        let memory = back_end.pool(HandleType::None).alloc(16 * 4096).unwrap();
        let mut stream = Stream::new(back_end.location, memory.len()).unwrap();
        let bytes = pattern(2, memory.len());
        assert!(stream.staging().unwrap().iter().all(|&byte| byte == 0));
        stream.staging().unwrap().copy_from_slice(&bytes);
        for page in 0..16 {
            stream.upload(page * 4096..(page + 1) * 4096, &memory, (15 - page) * 4096).unwrap();
        }
        let reversed: Vec<_> = bytes.chunks(4096).rev().flatten().copied().collect();
        let elsewhere = thread::spawn(move || {
            while !stream.is_done().unwrap() {}
            assert!(memory.to_vec().unwrap() == reversed);
            stream.download(&memory, 0, 0..memory.len()).unwrap();
            // The stream keeps the memory until the copy is done.
            drop(memory);
            assert!(stream.staging().unwrap() == reversed);
        });
        elsewhere.join().unwrap();
    }
}

#[test]
fn stream_refuses_ranges_outside_either_side() {
    for back_end in gpus() {
        let memory = back_end.pool(HandleType::None).alloc(100).unwrap();
        let host = back_ends(HandleType::None).next().unwrap().pool(HandleType::None);
        let mut stream = Stream::new(back_end.location, 200).unwrap();
        let invalid = ErrorKind::InvalidInput;
        refused(stream.upload(150..201, &memory, 0), invalid, "no part of 200 staging bytes");
        refused(stream.download(&memory, 1, 0..100), invalid, "the allocation has 100 bytes");
        refused(stream.upload(0..1, &host.alloc(1).unwrap(), 0), invalid, "it lies on host");
        refused(Stream::new(back_end.location, 0), invalid, "0 bytes");
    }
}

#[test]
fn raw_pointer_reaches_the_same_bytes_and_keeps_its_owner() {
    for back_end in back_ends(HandleType::None) {
        let theirs = Arc::new(back_end.pool(HandleType::None).alloc(10_000).unwrap());
        let pointer = theirs.as_ptr().wrapping_add(100);
        // SAFETY: the range lies in the owner.
        let ours =
            unsafe { Allocation::from_raw(back_end.location, pointer, 5000, theirs.clone()) };
        let ours = ours.unwrap();
        assert_eq!(anyverbs_memory::Location::of(pointer), back_end.location);
        ours.write_at(0, &pattern(3, 5000)).unwrap();
        assert!(theirs.slice(100..5100).unwrap().to_vec().unwrap() == pattern(3, 5000));
        refused(ours.export(), ErrorKind::Unsupported, "raw pointer");
        assert_eq!(Arc::strong_count(&theirs), 2);
        drop(ours);
        assert_eq!(Arc::strong_count(&theirs), 1);
    }
}

#[test]
fn read_only_memory_and_its_slices_refuse_writes() {
    for back_end in back_ends(HandleType::None) {
        let writable = back_end.pool(HandleType::None).alloc(100).unwrap();
        writable.write_at(0, &pattern(3, 100)).unwrap();
        let part = writable.clone().into_read_only().clone().slice(..50).unwrap();
        refused(part.write_at(0, b"x"), ErrorKind::InvalidInput, "read-only");
        refused(part.copy_from(&writable, &[(60, 0, 9)]), ErrorKind::InvalidInput, "read-only");
        assert!(part.to_vec().unwrap() == pattern(3, 100)[..50]);
    }
}

#[test]
fn virtual_memory_has_a_dma_buf_if_its_device_says_so() {
    for back_end in
        back_ends(HandleType::None).filter(|it| it.allocator == Allocator::VirtualMemory)
    {
        let pool = back_end.pool(HandleType::None);
        let (_before, memory) = (pool.alloc(1), pool.alloc(MIB).unwrap());
        if back_end.location.query().unwrap().dma_buf {
            let (fd, offset) = memory.dma_buf().unwrap();
            let size = rustix::fs::seek(fd, rustix::fs::SeekFrom::End(0)).unwrap();
            let page = rustix::param::page_size() as u64;
            assert!(offset % page == 4096 % page && size >= offset + MIB as u64);
        } else {
            refused(memory.dma_buf(), ErrorKind::Unsupported, "none");
        }
        match memory.flush() {
            Ok(()) => {}
            failed => {
                assert!(memory.needs_flush());
                refused(failed, ErrorKind::Unsupported, "launch kernels after the completion");
            }
        }
    }
}
