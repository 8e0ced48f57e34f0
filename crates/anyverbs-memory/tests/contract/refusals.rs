//! Bad input.

use std::fs::File;
use std::ops::Bound::{Excluded, Included};
use std::ptr;

use anyverbs_memory::ErrorKind::{InvalidInput, NotFound, Unsupported};
use anyverbs_memory::{Allocation, Allocator, Handle, HandleType, Location, Pool};
use anyverbs_support::{SocketExt, open_descriptors};

use crate::rig::*;

#[test]
fn pool_of_handle_type_none_refuses_export() {
    for back_end in back_ends(HandleType::None) {
        let pool = back_end.pool(HandleType::None);
        refused(pool.export(), Unsupported, "handle type is None");
        refused(pool.alloc(1).unwrap().export(), Unsupported, "handle type is None");
    }
}

#[test]
fn windows_handle_types_are_refused_by_name() {
    for back_end in back_ends(HandleType::None) {
        refused(back_end.try_pool(MIB, HandleType::Win32), Unsupported, "Win32 exists only");
        refused(back_end.try_pool(MIB, HandleType::Win32Kmt), Unsupported, "Win32Kmt exists only");
    }
}

#[test]
fn size_of_zero_or_beyond_the_device_is_refused_with_the_limit() {
    for back_end in back_ends(HandleType::None) {
        let size = back_end.location.query().unwrap().size;
        for capacity in [0, size + 1, usize::MAX] {
            let words = format!("is {capacity}, but must be from 1 to the device's {size} bytes");
            refused(back_end.try_pool(capacity, HandleType::None), InvalidInput, &words);
        }
        let pool = back_end.pool(HandleType::None);
        for len in [0, pool.capacity() + 1, usize::MAX] {
            refused(pool.alloc(len), InvalidInput, &format!("capacity of {}", pool.capacity()));
        }
        assert_eq!(pool.available(), pool.capacity());
    }
}

#[test]
fn range_beyond_an_allocation_is_refused_before_anything_moves() {
    for back_end in back_ends(HandleType::None) {
        let memory = back_end.pool(HandleType::None).alloc(100).unwrap();
        memory.write_at(0, &[7; 100]).unwrap();
        for (offset, len) in [(99, 2), (100, 1), (101, 0), (usize::MAX, 2)] {
            refused(memory.write_at(offset, &vec![0; len]), InvalidInput, "has 100 bytes");
            refused(memory.read_at(offset, &mut vec![0; len]), InvalidInput, "has 100 bytes");
        }
        assert_eq!(memory.to_vec().unwrap(), [7; 100]);
        refused(memory.slice(..=usize::MAX), InvalidInput, "has 100 bytes");
        refused(memory.slice(100..), InvalidInput, "empty");
        refused(memory.slice((Included(9), Excluded(3))), InvalidInput, "empty");
    }
}

#[test]
fn gpu_index_beyond_the_last_is_refused() {
    for vendor in [Location::Hip, Location::Cuda] {
        let Err(absent) = vendor(0).query() else {
            refused(Pool::new(vendor(u32::MAX), MIB, FD), NotFound, "the index is 4294967295");
            continue;
        };
        let error = Pool::new(vendor(0), MIB, FD).unwrap_err();
        assert_eq!(error.kind(), absent.kind());
        assert!(!Location::list().contains(&vendor(0)));
    }
}

#[test]
fn pointer_that_is_not_the_gpus_is_refused() {
    let mut on_host = [0; 8];
    for BackEnd { location, .. } in back_ends(HandleType::None) {
        // SAFETY: each call is refused.
        let wrap = |pointer, len| unsafe { Allocation::from_raw(location, pointer, len, ()) };
        refused(wrap(ptr::null_mut(), 8), InvalidInput, "null");
        refused(wrap(on_host.as_mut_ptr(), 0), InvalidInput, "at least 1");
        refused(wrap(on_host.as_mut_ptr(), usize::MAX), InvalidInput, "address space");
        if location != Location::Host {
            refused(wrap(on_host.as_mut_ptr(), 8), InvalidInput, "not GPU memory");
        }
    }
}

#[test]
fn descriptor_of_the_wrong_kind_or_size_is_refused_and_closed() {
    if let Some(socket) = parent() {
        let (fd, bytes) = Handle::recv(&socket).unwrap().into_parts();
        // SAFETY: the runtime's own bytes are unchanged, and a wrong descriptor or size is refused.
        let import =
            |fd, bytes: &[u8]| unsafe { Handle::from_parts_unchecked(fd, bytes) }.unwrap().import();
        // The runtime opens descriptors of its own when it is first used.
        import(fd.try_clone().unwrap(), &bytes).unwrap();
        let descriptors = open_descriptors();

        let pipe = std::io::pipe().unwrap().0;
        let file = tempfile::tempfile().unwrap();
        for wrong in [pipe.into(), file.into(), File::open("/dev/null").unwrap().into()] {
            refused(import(wrong, &bytes), InvalidInput, "the descriptor");
        }
        let mut larger = bytes.clone();
        larger[55..63].copy_from_slice(&(1_u64 << 30).to_be_bytes());
        import(fd.try_clone().unwrap(), &larger).unwrap_err();

        assert_eq!(open_descriptors(), descriptors);
        return assert_eq!(import(fd, &bytes).unwrap().to_vec().unwrap(), b"good");
    }
    for back_end in back_ends(FD) {
        let (memory, peer) = (back_end.pool(FD).alloc(4).unwrap(), spawn_peer(&[]));
        memory.write_at(0, b"good").unwrap();
        memory.export().unwrap().send(&peer.socket).unwrap();
        peer.join().unwrap();
    }
}

#[test]
fn bytes_that_a_runtime_would_take_unchecked_never_reach_it() {
    if let Some(socket) = parent() {
        let is_opaque = socket.recv().unwrap() == 1;
        let (fd, mut bytes) = Handle::recv(&socket).unwrap().into_parts();
        // The last 64 bytes are the runtime's, and only a stream-ordered pool has them.
        *bytes.last_mut().unwrap() ^= 1;
        let handle = Handle::from_parts(fd, &bytes).unwrap();
        if !is_opaque {
            return assert_eq!(handle.import().unwrap().len(), 4);
        }
        refused(handle.send(&socket), Unsupported, "from_parts_unchecked");
        return refused(handle.import(), Unsupported, "from_parts_unchecked");
    }
    for back_end in back_ends(FD) {
        let (memory, peer) = (back_end.pool(FD).alloc(4).unwrap(), spawn_peer(&[]));
        peer.socket.send((back_end.allocator == Allocator::StreamOrdered).into()).unwrap();
        memory.export().unwrap().send(&peer.socket).unwrap();
        peer.join().unwrap();
    }
}
