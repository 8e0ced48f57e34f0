//! Processes that sleep on their completion queues are always woken.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyverbs::*;
use anyverbs_support::Memory;

use crate::roles::*;
use crate::side::*;

const ROUNDS: u32 = 2000;

/// Replies come at every moment around the one at which the waiter stops spinning and arms.
fn dawdle(round: u32) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_micros((round % 61).into()) {}
}

fn play(memory: Memory, socket: &UnixStream, serves: bool) {
    let mut side = Side::open(memory);
    let mut qp = side.connect(socket, long_timeouts());
    let send = |qp: &mut QueuePair, round| {
        dawdle(round);
        qp.post_send(SendRequest::send_with_imm([0; 0], round)).unwrap();
    };
    let (mut sent, mut received) = (0, 0);
    qp.post_recv(RecvRequest::empty()).unwrap();
    if serves {
        send(&mut qp, 0);
    }
    while sent < ROUNDS || received < ROUNDS {
        let Some(round) = side.succeed().imm else {
            sent += 1;
            continue;
        };
        assert_eq!(round, received);
        received += 1;
        qp.post_recv(RecvRequest::empty()).unwrap();
        let reply = round + u32::from(serves);
        if reply < ROUNDS {
            send(&mut qp, reply);
        }
    }
}

#[test]
fn two_sleepers_play_ping_pong_without_a_lost_wake_up() {
    role("player", |memory, socket| play(memory, socket, false));
    for memory in [Memory::Library, Memory::Served, Memory::Udp] {
        let peer = spawn("player", memory);
        play(memory, &peer.socket, true);
        peer.join().unwrap();
    }
}
