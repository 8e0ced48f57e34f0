//! Once `revoke` has returned, no byte lands, whatever the writer was doing.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyverbs::*;
use rustix::process::Signal;

use crate::child::*;
use crate::side::*;

/// Large enough that the writer is nearly always inside a copy.
const LEN: usize = 8 << 20;
const STRIDE: usize = 4096;
const TRIALS: u64 = 6;

/// Writes until it is refused.
fn writer(memory: Memory, line: &Line) {
    let mut side = Side::open(memory);
    let (mut qp, remote) = (side.connect(line, patient()), line.accept());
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
    for (memory, trial) in Memory::ALL.into_iter().flat_map(|it| (0..TRIALS).map(move |n| (it, n)))
    {
        let (peer, side) = (Child::spawn("writer", memory), Side::open(memory));
        let _qp = side.connect(&peer.line, patient());
        let exposed = side.buffer(LEN, 0).expose(Access::WRITE).unwrap();
        peer.line.offer(exposed.remote());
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
    writer.signal(Signal::CONT);
    writer.join();
}

#[test]
fn no_byte_lands_from_a_running_writer() {
    assert_nothing_lands(|_| (), Child::join);
}

#[test]
fn no_byte_lands_from_a_writer_that_is_being_killed() {
    assert_nothing_lands(|writer| writer.signal(Signal::KILL), drop);
}

#[test]
fn no_byte_lands_from_a_stopped_writer_that_resumes() {
    assert_nothing_lands(Child::stop, resume);
}

#[test]
fn no_byte_lands_from_a_writer_that_is_being_stopped() {
    assert_nothing_lands(|writer| writer.signal(Signal::STOP), resume);
}

#[test]
fn shutting_out_a_stopped_writer_loses_no_write_to_the_rest_of_the_allocation() {
    role("writer", writer);
    for _ in 0..TRIALS {
        let (peer, side) = (Child::spawn("writer", Memory::Library), Side::open(Memory::Library));
        let _qp = side.connect(&peer.line, patient());
        let mut neighbour = side.buffer(2 * LEN, 0);
        let exposed = neighbour.split_off(LEN).expose(Access::WRITE).unwrap();
        peer.line.offer(exposed.remote());
        wait_until(|| exposed.atomic_u64(LEN - 8).load(Relaxed), |word| *word != 0);
        peer.stop();
        thread::scope(|scope| {
            let revoker = scope.spawn(|| exposed.revoke().unwrap());
            let (bytes, mut count) = (&mut neighbour[..], 0_u8);
            while !revoker.is_finished() {
                for at in (0..LEN).step_by(STRIDE) {
                    assert_eq!(bytes[at], count, "a write was lost");
                    bytes[at] = count.wrapping_add(1);
                }
                count = count.wrapping_add(1);
            }
        });
        resume(peer);
    }
}
