//! A handle's bytes, and its way through a socket.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyverbs_memory::ErrorKind::{Disconnected, InvalidInput, OutOfResources, TimedOut};
use anyverbs_memory::{Handle, Location, Pool, Result};
use anyverbs_support::SocketExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::*;

fn handle() -> Handle {
    Pool::new(Location::Host, MIB, FD).unwrap().alloc(100).unwrap().export().unwrap()
}

fn decode(bytes: &[u8]) -> Result<Handle> {
    Handle::from_parts(File::open("/dev/null").unwrap().into(), bytes)
}

/// 5,000 bytes at 8,192 of a stream-ordered pool of 4 MiB on `cuda:3`, as `docs/formats.md` has it.
fn version_1() -> Vec<u8> {
    let numbers = [0x1122_3344_5566_7788, 5, 6, 4 << 20, 8192, 5000].map(u64::to_be_bytes);
    let start = b"avH\x01\x8a\x02\x01\0\0\0\x01\0\0\0\x03";
    [&start[..], b"sixteen-byte-id!", numbers.as_flattened(), &[9; 64]].concat()
}

#[test]
fn version_1_is_read_and_written() {
    let handle = decode(&version_1()).unwrap();
    assert_eq!((handle.location(), handle.len()), (Location::Cuda(3), 5000));
    assert_eq!(handle.into_parts().1, version_1());
}

#[test]
fn each_bad_field_is_named() {
    for (at, byte, words) in [
        (2, b'E', "begins with \"avE\""),
        (3, 2, "of version 2"),
        (4, 0, "the body 0 bytes"),
        (5, 3, "back end is 3"),
        (5, 0, "allocator is 1, which host does not have"),
        (10, 2, "handle type is 2"),
        (63, 0xff, "no part of a pool of 4194304"),
        (71, 0xff, "no part of a pool of 4194304"),
    ] {
        let mut bytes = version_1();
        bytes[at] = byte;
        refused(decode(&bytes), InvalidInput, words);
    }
    refused(decode(&version_1()[..142]), InvalidInput, "cut short");
    refused(decode(&[version_1(), vec![0]].concat()), InvalidInput, "1 bytes too many");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_host_handle_is_refused_or_stays_within_its_memory(at in 0..79_usize, byte: u8) {
        let (fd, mut bytes) = handle().into_parts();
        bytes[at] = byte;
        if let Ok(memory) = Handle::from_parts(fd, &bytes).and_then(Handle::import) {
            prop_assert!(memory.offset() + memory.len() <= MIB);
            prop_assert!(memory.to_vec().is_ok());
        }
    }
}

#[test]
fn handles_mix_with_other_bytes_on_a_socket() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    rustix::net::sockopt::set_socket_passcred(&theirs, true).unwrap();
    for number in 0..3 {
        ours.send(number as u64).unwrap();
        handle().send(&ours).unwrap();
    }
    for number in 0..3 {
        assert_eq!(theirs.recv().unwrap() as usize, number);
        assert_eq!(Handle::recv(&theirs).unwrap().import().unwrap().len(), 100);
    }
}

#[test]
fn socket_that_is_silent_closed_or_without_a_descriptor_gives_an_error() {
    // A child that another test is just starting would keep the socket open.
    alone(&[], || {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        theirs.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
        refused(Handle::recv(&theirs), TimedOut, "timed out");
        ours.write_all(&version_1()).unwrap();
        refused(Handle::recv(&theirs), InvalidInput, "without a descriptor");
        ours.write_all(b"GET /").unwrap();
        refused(Handle::recv(&theirs), InvalidInput, "begins with \"GET\"");
        ours.write_all(&version_1()[..20]).unwrap();
        drop(ours);
        refused(Handle::recv(&theirs), Disconnected, "closed");
        refused(handle().send(&theirs), Disconnected, "cannot send a handle");
    });
}

#[test]
fn receiver_without_a_free_descriptor_is_told_so() {
    alone(&[], || {
        let (ours, theirs) = UnixStream::pair().unwrap();
        handle().send(&ours).unwrap();
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
        refused(Handle::recv(&theirs), OutOfResources, "ulimit -n");
        refused(Pool::new(Location::Host, MIB, FD), OutOfResources, "open files");
    });
}
