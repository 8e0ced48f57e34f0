//! Once a revocation, Error, Reset or destruction has returned, no byte lands, whatever the writer
//! was doing.

use std::cell::RefCell;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyverbs::pools::{HandleType, Location, Pool};
use anyverbs::*;
use anyverbs_support::{Child, Memory, SocketExt, wait_until};
use rustix::process::Signal;

use crate::clients::take_all_descriptors;
use crate::confined::{drop_glibcs_rseq, refuse_rseq};
use crate::roles::*;
use crate::side::*;

/// Large enough that the writer is nearly always inside a copy.
const LEN: usize = 8 << 20;
const STRIDE: usize = 4096;
const TRIALS: u64 = 6;

/// Writes until it is refused.
fn writer(memory: Memory, socket: &UnixStream) {
    let mut side = Side::open(memory);
    let (mut qp, remote) =
        (side.connect(socket, long_timeouts()), RemoteMemory::read_from(socket).unwrap());
    let source = side.buffer(LEN, 1).share();
    loop {
        qp.post_send(SendRequest::write(source.clone(), remote)).unwrap();
        match side.next().status() {
            Status::Success => {}
            status => return assert_eq!(status, Status::RemoteAccess),
        }
    }
}

/// Revokes between `before` and `after`, which returns once the writer has ended.
fn assert_nothing_lands(before: impl Fn(&Child), after: impl Fn(Child)) {
    role("writer", writer);
    assert_nothing_lands_in(&Memory::ALL, before, after);
}

fn assert_nothing_lands_in(kinds: &[Memory], before: impl Fn(&Child), after: impl Fn(Child)) {
    for (memory, trial) in kinds.iter().flat_map(|&it| (0..TRIALS).map(move |n| (it, n))) {
        let (peer, side) = (spawn("writer", memory), Side::open(memory));
        let _qp = side.connect(&peer.socket, long_timeouts());
        let exposed = side.buffer(LEN, 0).expose(Access::WRITE).unwrap();
        peer.socket.send_bytes(&exposed.remote().to_bytes()).unwrap();
        wait_until(|| exposed.atomic_u64(LEN - 8).load(Relaxed), |word| *word != 0);
        thread::sleep(Duration::from_micros(170 * trial));

        before(&peer);
        let mut buffer = exposed.revoke().unwrap();
        // A byte a page and backwards, so as to get ahead of a copy that is still running.
        let bytes = &mut buffer[..];
        (0..LEN).step_by(STRIDE).rev().for_each(|at| bytes[at] = 2);
        after(peer);
        let page = [&[2][..], &[1; STRIDE - 1]].concat();
        assert_eq!(buffer.chunks(STRIDE).filter(|it| *it != page).count(), 0, "pages changed");
    }
}

fn resume(writer: Child) {
    writer.signal(Signal::CONT).unwrap();
    writer.join().unwrap();
}

#[test]
fn no_byte_lands_from_a_running_writer() {
    assert_nothing_lands(|_| (), |writer| writer.join().unwrap());
}

#[test]
fn no_byte_lands_from_a_writer_that_is_being_killed() {
    assert_nothing_lands(|writer| writer.signal(Signal::KILL).unwrap(), drop);
}

#[test]
fn no_byte_lands_from_a_stopped_writer_that_resumes() {
    assert_nothing_lands(|writer| writer.stop().unwrap(), resume);
}

#[test]
fn an_owner_without_free_descriptors_does_not_wait_for_a_stopped_writer() {
    role("writer", writer);
    role("owner", |memory, socket| {
        let taken = RefCell::new(Vec::new());
        let stop = |writer: &Child| {
            writer.stop().unwrap();
            taken.replace(take_all_descriptors());
        };
        assert_nothing_lands_in(&[memory], stop, |writer| {
            taken.take();
            resume(writer);
        });
        socket.send(0).unwrap();
    });
    let owner = spawn("owner", Memory::Library);
    owner.socket.recv().unwrap();
    owner.join().unwrap();
}

#[test]
fn no_byte_lands_from_a_writer_that_is_being_stopped() {
    assert_nothing_lands(|writer| writer.signal(Signal::STOP).unwrap(), resume);
}

#[test]
fn no_byte_lands_from_a_stopped_writer_without_rseq() {
    role("writer", |memory, socket| {
        refuse_rseq();
        writer(memory, socket);
    });
    assert_nothing_lands_in(&[Memory::Library], |writer| writer.stop().unwrap(), resume);
}

#[test]
fn no_byte_lands_from_a_stopped_writer_whose_glibc_has_no_rseq() {
    role("writer", |memory, socket| {
        drop_glibcs_rseq();
        writer(memory, socket);
    });
    assert_nothing_lands_in(&[Memory::Library], |writer| writer.stop().unwrap(), resume);
}

#[test]
fn no_byte_lands_in_a_pool_however_a_stopped_writer_loses_access() {
    role("writer", |memory, socket| {
        let mut side = Side::open(memory);
        let short_timeout = ConnectOptions::new().timeout(Some(Duration::from_millis(5)));
        let (mut qp, remote) =
            (side.connect(socket, short_timeout), RemoteMemory::read_from(socket).unwrap());
        let source = side.buffer(LEN, 1).share();
        while qp.post_send(SendRequest::write(source.clone(), remote)).is_ok()
            && side.next().result().is_ok()
        {}
    });
    let pool = Pool::new(Location::Host, LEN, HandleType::None).unwrap();
    for way in ["deregister", "error", "reset", "destroy"].repeat(2) {
        let (peer, mut side) = (spawn("writer", Memory::Library), Side::open(Memory::Library));
        let (mut qp, memory) =
            (side.connect(&peer.socket, long_timeouts()), pool.alloc(LEN).unwrap());
        let registration = side.pd.register_allocation(&memory, Access::WRITE).unwrap();
        peer.socket.send_bytes(&registration.remote().to_bytes()).unwrap();
        let last_byte = || {
            let mut byte = [0];
            memory.read_at(LEN - 1, &mut byte).map(|()| byte[0]).unwrap()
        };
        wait_until(last_byte, |byte| *byte == 1);
        peer.stop().unwrap();
        let _kept: Box<dyn std::any::Any> = match way {
            "deregister" => Box::new(registration.deregister().map(|_| qp).unwrap()),
            "error" => Box::new(qp.set_error().map(|()| (qp, registration)).unwrap()),
            "reset" => Box::new((qp.drain([&mut side.cq]).unwrap(), registration)),
            _ => {
                drop(qp);
                Box::new(registration)
            }
        };
        memory.write_at(0, &vec![2; LEN]).unwrap();
        resume(peer);
        assert!(is_all(&memory.to_vec().unwrap(), 2), "bytes landed after {way}");
    }
    assert_eq!(pool.available(), pool.capacity());
}

#[test]
fn each_atomic_of_a_stopped_peer_counts_before_the_revocation_or_fails() {
    role("adder", |memory, socket| {
        let mut side = Side::open(memory);
        let (mut qp, remote) =
            (side.connect(socket, long_timeouts()), RemoteMemory::read_from(socket).unwrap());
        let result = side.buffer(8, 0).expose(Access::WRITE).unwrap();
        let add = |_: &u64| {
            qp.post_send(SendRequest::fetch_add(result.range(..), remote, 1)).unwrap();
            side.next().result().is_ok()
        };
        socket.send((0..).take_while(add).count() as u64).unwrap();
    });
    for _ in 0..4 * TRIALS {
        let (peer, side) = (spawn("adder", Memory::Library), Side::open(Memory::Library));
        let _qp = side.connect(&peer.socket, long_timeouts());
        let exposed = side.buffer(8, 0).expose(Access::ATOMIC).unwrap();
        peer.socket.send_bytes(&exposed.remote().to_bytes()).unwrap();
        wait_until(|| exposed.atomic_u64(0).load(Relaxed), |word| *word != 0);
        peer.stop().unwrap();
        let buffer = exposed.revoke().unwrap();
        let count = u64::from_ne_bytes(buffer[..].try_into().unwrap());
        peer.signal(Signal::CONT).unwrap();
        assert_eq!(peer.socket.recv().unwrap(), count);
        peer.join().unwrap();
        assert_eq!(buffer[..], count.to_ne_bytes());
    }
}
