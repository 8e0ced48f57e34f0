//! Peers that are killed, stop, or exit.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use anyverbs::*;
use anyverbs_support::{Memory, SocketExt, open_descriptors, wait_until};
use rustix::process::Signal;

use crate::roles::*;
use crate::side::*;

const LARGE: usize = 4 << 20;
const BATCH: usize = 4;
const ACK_TIMEOUT: Duration = Duration::from_secs(2);
const RETRIES: u8 = 3;

fn bounded(memory: Memory) -> ConnectOptions {
    // Over UDP a death shows only when the retries run out, so there are many short ones.
    let (timeout, retries) =
        if let Memory::Udp = memory { (ACK_TIMEOUT / 8, 7) } else { (ACK_TIMEOUT, RETRIES) };
    ConnectOptions::new().timeout(Some(timeout)).retry_count(retries)
}

/// Offers memory and takes messages until it is killed.
fn sink(memory: Memory, socket: &UnixStream) {
    let mut side = Side::open(memory);
    let mut qp = side.connect(socket, long_timeouts());
    let exposed = side.buffer(LARGE, 0).expose(Access::all()).unwrap();
    qp.post_recv(side.buffer(LARGE, 0)).unwrap();
    socket.send_bytes(&exposed.remote().to_bytes()).unwrap();
    loop {
        qp.post_recv(side.next_buffer()).unwrap();
    }
}

/// Kills the peer in a stream of what `make` makes, and checks how the stream ends.
fn assert_stream_fails(make: fn(Buffer, RemoteMemory) -> SendRequest<'static>) {
    role("sink", sink);
    for (memory, delay) in Memory::ALL.into_iter().flat_map(|it| [0, 700, 3100].map(|us| (it, us)))
    {
        let (peer, mut side) = (spawn("sink", memory), Side::open(memory));
        let mut qp = side.connect(&peer.socket, bounded(memory));
        let remote = RemoteMemory::read_from(&peer.socket).unwrap();
        let mut buffers = side.buffer(BATCH * LARGE, 1).into_chunks(LARGE);
        let mut round = || {
            qp.post_sends(buffers.drain(..).map(|buffer| make(buffer, remote))).unwrap();
            [(); BATCH].map(|()| {
                let completion = side.next();
                let status = completion.status();
                buffers.extend(completion.into_buffers());
                status
            })
        };
        assert_eq!(round(), [Status::Success; BATCH]);

        let (mut statuses, start) = (Vec::new(), Instant::now());
        let killed = thread::scope(|scope| {
            let killer = scope.spawn(|| {
                thread::sleep(Duration::from_micros(delay));
                peer.signal(Signal::KILL).unwrap();
                Instant::now()
            });
            while statuses.last().is_none_or(|last| *last == Status::Success) {
                assert!(start.elapsed() < TIMEOUT, "requests to a dead peer go on succeeding");
                statuses.extend(round());
            }
            killer.join().unwrap()
        });
        assert!(killed.elapsed() <= ACK_TIMEOUT * (u32::from(RETRIES) + 1));

        statuses.extend(round());
        let mut failures = statuses.into_iter().skip_while(|status| *status == Status::Success);
        assert_eq!(failures.next(), Some(Status::RetryExceeded));
        assert!(failures.all(|status| status == Status::Flushed));
    }
}

#[test]
fn peer_killed_in_a_stream_of_writes_fails_one_and_flushes_the_rest() {
    assert_stream_fails(SendRequest::write);
}

#[test]
fn peer_killed_in_a_stream_of_reads_fails_one_and_flushes_the_rest() {
    assert_stream_fails(SendRequest::read);
}

#[test]
fn peer_killed_in_a_stream_of_sends_fails_one_and_flushes_the_rest() {
    assert_stream_fails(|buffer, _| SendRequest::send(buffer));
}

#[test]
fn sender_killed_mid_message_completes_no_partial_receive() {
    role("sender", |memory, socket| {
        let mut side = Side::open(memory);
        let (mut qp, source) =
            (side.connect(socket, long_timeouts()), side.buffer(LARGE, 1).share());
        loop {
            qp.post_send(SendRequest::send(source.clone())).unwrap();
            side.succeed();
        }
    });
    for memory in Memory::ALL {
        let (peer, mut side) = (spawn("sender", memory), Side::open(memory));
        let mut qp = side.connect(&peer.socket, bounded(memory));
        qp.post_recvs(side.buffer(8 * LARGE, 0).into_chunks(LARGE)).unwrap();
        let mut completions = vec![side.next()];
        assert_eq!(completions[0].status(), Status::Success);
        drop(peer);
        qp.post_send(SendRequest::send(b"anyone?")).unwrap();
        completions.extend((0..8).map(|_| side.next()));
        for completion in completions {
            match (completion.operation(), completion.status()) {
                (Operation::Send, status) => assert_eq!(status, Status::RetryExceeded),
                (_, Status::Success) => {
                    let message = completion.into_buffer().unwrap();
                    assert!(message.len() == LARGE && is_all(&message, 1));
                }
                (_, status) => assert_eq!(status, Status::Flushed),
            }
        }
    }
}

/// The inodes of `soft0`'s named sockets, as descriptors' links show them.
fn named_sockets() -> Vec<String> {
    let table = fs::read("/proc/net/unix").unwrap();
    let table = String::from_utf8_lossy(&table);
    let ours = table.lines().filter(|row| row.contains(" @anyverbs/"));
    ours.map(|row| format!("socket:[{}]", row.split_whitespace().nth(6).unwrap())).collect()
}

#[test]
fn killed_peer_leaves_no_socket_and_costs_us_no_descriptor() {
    role("sink", sink);
    role("survivor", |memory, _| {
        let at_start = open_descriptors();
        let mut side = Side::open(memory);
        // The first region of private memory starts the memory monitor.
        drop(side.buffer(8, 0));
        let when_open = open_descriptors();
        let peer = spawn("sink", memory);
        let (mut qp, remote) = (
            side.connect(&peer.socket, bounded(memory)),
            RemoteMemory::read_from(&peer.socket).unwrap(),
        );
        qp.post_send(SendRequest::write(side.buffer(LARGE, 1), remote)).unwrap();
        side.succeed();
        let links = fs::read_dir(format!("/proc/{}/fd", peer.id())).unwrap();
        let theirs: Vec<_> = links.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok()).collect();
        let left = || named_sockets().iter().filter(|it| theirs.contains(&it.into())).count();
        wait_until(left, |count| *count > 0);

        drop(peer);
        qp.post_send(SendRequest::send(b"anyone?")).unwrap();
        assert_eq!(side.next().status(), Status::RetryExceeded);
        wait_until(left, |count| *count == 0);
        drop(qp);
        wait_until(open_descriptors, |count| *count == when_open);
        drop(side);
        wait_until(open_descriptors, |count| *count == at_start);
    });
    for memory in Memory::SHARED {
        spawn("survivor", memory).join().unwrap();
    }
}

#[test]
fn send_to_a_stopped_receiver_times_out_over_udp() {
    role("sink", sink);
    let (peer, mut side) = (spawn("sink", Memory::Udp), Side::open(Memory::Udp));
    let options = ConnectOptions::new().timeout(Some(ACK_TIMEOUT / 8)).retry_count(1);
    let mut qp = side.connect(&peer.socket, options);
    RemoteMemory::read_from(&peer.socket).unwrap();
    peer.stop().unwrap();
    qp.post_sends([SendRequest::send(b"one"), SendRequest::send(b"two")]).unwrap();
    assert_eq!(side.next().status(), Status::RetryExceeded);
    assert_eq!(side.next().status(), Status::Flushed);
}

#[test]
fn send_succeeds_though_the_receiver_exits_the_moment_it_has_the_message() {
    role("receiver", |memory, socket| {
        let mut side = Side::open(memory);
        let mut qp = side.connect(socket, long_timeouts());
        qp.post_recv(side.buffer(LARGE, 0)).unwrap();
        let tidies_up = socket.recv().unwrap() == 1;
        socket.send(0).unwrap();
        // Freeing the buffer would wait for the device.
        let _message = side.next_buffer();
        if !tidies_up {
            process::exit(0);
        }
    });
    for memory in Memory::ALL {
        for (len, trial) in [8, LARGE].into_iter().flat_map(|len| (0..4).map(move |it| (len, it))) {
            let (peer, mut side) = (spawn("receiver", memory), Side::open(memory));
            let mut qp = side.connect(&peer.socket, long_timeouts());
            let message = side.buffer(len, 1);
            peer.socket.send(trial % 2).unwrap();
            peer.socket.recv().unwrap();
            // Once it sleeps, its service thread wakes it, and it may exit before that is done.
            thread::sleep(Duration::from_millis(2));
            qp.post_send(SendRequest::send(message)).unwrap();
            // Half the time we look only when the receiver is long gone.
            let early = (trial < 2).then(|| side.next());
            peer.join().unwrap();
            assert_eq!(early.unwrap_or_else(|| side.next()).status(), Status::Success);
        }
    }
}

#[test]
fn send_succeeds_though_the_receiver_exits_while_the_next_one_is_being_placed() {
    role("receiver", |memory, socket| {
        let mut side = Side::open(memory);
        let mut qp = side.connect(socket, long_timeouts());
        qp.post_recvs([side.buffer(8, 0), side.buffer(LARGE, 0)]).unwrap();
        socket.barrier().unwrap();
        let _message = side.next_buffer();
        process::exit(0);
    });
    for memory in Memory::ALL.into_iter().flat_map(|memory| [memory; 10]) {
        let (peer, mut side) = (spawn("receiver", memory), Side::open(memory));
        let mut qp = side.connect(&peer.socket, long_timeouts());
        let messages = [8, LARGE].map(|len| SendRequest::send(side.buffer(len, 1)).signaled(true));
        peer.socket.barrier().unwrap();
        thread::sleep(Duration::from_millis(2));
        qp.post_sends(messages).unwrap();
        peer.join().unwrap();
        assert_eq!(side.next().status(), Status::Success);
    }
}
