//! Exporting to another process.

use std::os::unix::net::UnixStream;

use anyverbs_memory::{Allocation, Allocator, ErrorKind, Handle};
use anyverbs_support::{SocketExt, open_descriptors};
use rustix::io::{FdFlags, fcntl_getfd};

use crate::rig::*;

fn import(socket: &UnixStream) -> Allocation {
    Handle::recv(socket).unwrap().import().unwrap()
}

#[test]
fn importer_and_exporter_see_each_others_writes() {
    if let Some(socket) = parent() {
        let memory = import(&socket);
        assert!(memory.to_vec().unwrap() == pattern(1, 10_000));
        memory.write_at(0, &pattern(2, 10_000)).unwrap();
        refused(memory.write_at(10_000, &[0]), ErrorKind::InvalidInput, "has 10000 bytes");
        return refused(memory.export(), ErrorKind::Unsupported, "it was imported");
    }
    for back_end in back_ends(FD) {
        let pool = back_end.pool(FD);
        let (_before, memory) = (pool.alloc(1), pool.alloc(10_000).unwrap());
        // The second handle is made after the first is closed.
        for _ in 0..2 {
            memory.write_at(0, &pattern(1, 10_000)).unwrap();
            let (handle, peer) = (memory.export().unwrap(), spawn_peer(&[]));
            assert_eq!((handle.location(), handle.len()), (back_end.location, 10_000));
            assert_eq!(fcntl_getfd(&handle), Ok(FdFlags::CLOEXEC));
            handle.send(&peer.socket).unwrap();
            drop(handle);
            peer.join().unwrap();
            assert!(memory.to_vec().unwrap() == pattern(2, 10_000));
        }
    }
}

#[test]
fn imported_pool_reaches_allocations_that_are_made_later() {
    if let Some(socket) = parent() {
        let pool = import(&socket);
        socket.send(pool.len() as u64).unwrap();
        let memory = pool.slice(socket.recv().unwrap() as usize..).unwrap();
        return memory.write_at(0, b"found").unwrap();
    }
    for back_end in back_ends(FD) {
        let (pool, peer) = (back_end.pool(FD), spawn_peer(&[]));
        pool.export().unwrap().send(&peer.socket).unwrap();
        assert_eq!(peer.socket.recv().unwrap() as usize, pool.capacity());
        let (_before, memory) = (pool.alloc(MIB), pool.alloc(5).unwrap());
        peer.socket.send(memory.offset() as u64).unwrap();
        peer.join().unwrap();
        assert_eq!(memory.to_vec().unwrap(), b"found");
    }
}

#[test]
fn many_handles_of_one_pool_take_one_mapping() {
    if let Some(socket) = parent() {
        let first = import(&socket);
        let descriptors = open_descriptors();
        let others: Vec<_> = (1..200).map(|_| import(&socket)).collect();
        assert_eq!(open_descriptors(), descriptors);
        for (number, memory) in (1..).zip(others) {
            assert_eq!(memory.as_ptr(), first.as_ptr().wrapping_add(memory.offset()));
            assert_eq!(memory.to_vec().unwrap(), [number]);
        }
        return;
    }
    for back_end in back_ends(FD) {
        let (pool, peer) = (back_end.pool(FD), spawn_peer(&[]));
        let held: Vec<_> = (0..200).map(|_| pool.alloc(1).unwrap()).collect();
        for (number, memory) in (0..).zip(&held) {
            memory.write_at(0, &[number]).unwrap();
            memory.export().unwrap().send(&peer.socket).unwrap();
        }
        peer.join().unwrap();
    }
}

#[test]
fn import_outlives_the_exporters_pool() {
    if let Some(socket) = parent() {
        let memory = import(&socket);
        socket.send(0).unwrap();
        socket.recv().unwrap();
        return assert!(memory.to_vec().unwrap() == pattern(4, MIB));
    }
    for back_end in back_ends(FD) {
        let (memory, peer) = (back_end.pool(FD).alloc(MIB).unwrap(), spawn_peer(&[]));
        memory.write_at(0, &pattern(4, MIB)).unwrap();
        memory.export().unwrap().send(&peer.socket).unwrap();
        peer.socket.recv().unwrap();
        drop(memory);
        peer.socket.send(0).unwrap();
        peer.join().unwrap();
    }
}

#[test]
fn virtual_memory_outlives_its_killed_exporter() {
    let virtual_memory = || back_ends(FD).filter(|it| it.allocator == Allocator::VirtualMemory);
    if let Some(socket) = parent() {
        let memory = virtual_memory()
            .nth(socket.recv().unwrap() as usize)
            .unwrap()
            .pool(FD)
            .alloc(MIB)
            .unwrap();
        memory.write_at(0, &pattern(5, MIB)).unwrap();
        memory.export().unwrap().send(&socket).unwrap();
        socket.recv().unwrap();
        unreachable!("it is killed");
    }
    for (number, _) in virtual_memory().enumerate() {
        let mut peer = spawn_peer(&[]);
        peer.socket.send(number as u64).unwrap();
        let memory = import(&peer.socket);
        peer.kill().unwrap();
        assert!(memory.to_vec().unwrap() == pattern(5, MIB));
        memory.write_at(MIB - 1, &[1]).unwrap();
    }
}
