//! The back ends that are present, and second processes.
#![allow(dead_code, reason = "three test programs share this")]

use std::fmt::Debug;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Once;

use anyverbs_memory::{Allocator, ErrorKind, HandleType, Location, Pool, Result};
use anyverbs_support::{Child, SocketExt, connect_to_parent, role};

pub(crate) const FD: HandleType = HandleType::PosixFileDescriptor;
pub(crate) const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct BackEnd {
    pub(crate) location: Location,
    pub(crate) allocator: Allocator,
}

impl BackEnd {
    pub(crate) fn try_pool(self, capacity: usize, handle_type: HandleType) -> Result<Pool> {
        Pool::builder(self.location, capacity, handle_type).allocator(self.allocator).build()
    }

    pub(crate) fn pool(self, handle_type: HandleType) -> Pool {
        self.try_pool(4 * MIB, handle_type).unwrap()
    }
}

/// Each allocator of each device that has this handle type.
pub(crate) fn back_ends(handle_type: HandleType) -> impl Iterator<Item = BackEnd> {
    static REPORT: Once = Once::new();
    REPORT.call_once(|| {
        for gpu in [Location::Hip(0), Location::Cuda(0)].into_iter().filter(|_| role().is_none()) {
            match gpu.query() {
                Ok(info) => say(format_args!("running on {gpu}, {}", info.name)),
                Err(why) => say(format_args!("skipped: {why}")),
            }
        }
    });
    let allocators = |location| {
        [Allocator::VirtualMemory, Allocator::StreamOrdered]
            .map(|allocator| BackEnd { location, allocator })
    };
    let has = move |it: &BackEnd| {
        it.location.query().unwrap().handle_types(it.allocator).contains(&handle_type)
    };
    // A failing test shows how far it came.
    Location::list().into_iter().flat_map(allocators).filter(has).inspect(|it| println!("{it:?}"))
}

/// Prints past the test harness's capture.
pub(crate) fn say(line: impl std::fmt::Display) {
    io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// Bytes that differ from those of other seeds, and from themselves when shifted.
pub(crate) fn pattern(seed: u32, len: usize) -> Vec<u8> {
    let byte = |at: usize| ((at as u32 ^ seed << 24).wrapping_mul(0x9e37_79b1) >> 24) as u8;
    (0..len).map(byte).collect()
}

#[track_caller]
pub(crate) fn refused<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
    assert_eq!(error.kind(), kind, "{error}");
}

/// In a process that [`spawn_peer`] has started, the socket to its parent.
pub(crate) fn parent() -> Option<UnixStream> {
    role().map(|_| connect_to_parent().unwrap())
}

/// Runs the current test again in a new process.
pub(crate) fn spawn_peer(variables: &[(&str, &str)]) -> Child {
    Child::rerun("peer", variables).unwrap()
}

/// Runs `test` in a process of its own, where nothing else loads runtimes or opens descriptors.
#[track_caller]
pub(crate) fn alone(variables: &[(&str, &str)], test: impl FnOnce()) {
    match parent() {
        Some(socket) => {
            test();
            socket.send(1).unwrap();
        }
        None => {
            let peer = spawn_peer(variables);
            assert_eq!(peer.socket.recv().unwrap(), 1);
            peer.join().unwrap();
        }
    }
}
