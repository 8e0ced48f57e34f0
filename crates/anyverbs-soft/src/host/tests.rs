//! Handshakes between nodes of one process, whose ranges a test can choose.

use std::sync::Barrier;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::SocketType;

use super::*;

const PATIENCE: Duration = Duration::from_secs(30);

/// A host that stops when it is dropped.
struct Started(Arc<Host>, Option<ServiceThread>);

/// These processes have no QPs.
impl Worker for () {
    fn serve_qps(&mut self) {}

    fn end_turn(&mut self, _: &News) -> Option<Duration> {
        None
    }
}

impl Started {
    fn new() -> Self {
        let (range, listener) = handshake::claim_range().unwrap();
        Self::at(range, listener)
    }

    fn at(range: u32, listener: CloseOnFork) -> Self {
        let host = Host::with_range(range, listener).unwrap();
        let thread = ServiceThread::start(&host, ()).unwrap();
        Self(host, Some(thread))
    }

    fn host(&self) -> &Host {
        &self.0
    }

    fn find(&self, range: u32, patience: Duration) -> Result<Arc<Peer>, Errno> {
        self.host().peers.find(self.host(), range * MAX_QP as u32, patience)
    }

    fn hosts(&self, guest: &Self) -> bool {
        self.host().inbound.nonces().contains(&guest.host().nonce)
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.1.take().unwrap().stop();
    }
}

#[track_caller]
fn wait_until(is_true: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < PATIENCE);
        thread::sleep(Duration::from_micros(100));
    }
}

#[test]
fn late_answer_of_a_dead_node_does_not_hide_its_successor() {
    let (caller, (range, listener)) = (Started::new(), handshake::claim_range().unwrap());
    assert_eq!(caller.find(range, Duration::ZERO).err(), Some(Errno::AGAIN));
    let slow = Started::at(range, listener);
    wait_until(|| slow.hosts(&caller));
    drop(slow);
    let (kind, open) = (SocketType::SEQPACKET, handshake::close_on_fork_socket);
    let name = handshake::range_name;
    let (_, listener) = names::bind_first(kind, open, range..=range, name).unwrap();
    handshake::listen(&listener).unwrap();
    let successor = Started::at(range, listener);
    let peer = caller.find(range, PATIENCE).unwrap();
    assert!(!peer.is_gone());
    assert!(successor.hosts(&caller));
}

#[test]
fn answer_that_nobody_comes_back_for_is_given_up() {
    let (caller, (range, listener)) = (Started::new(), handshake::claim_range().unwrap());
    assert_eq!(caller.find(range, Duration::ZERO).err(), Some(Errno::AGAIN));
    let _slow = Started::at(range, listener);
    wait_until(|| caller.host().peers.count() == 0);
}

#[test]
fn calls_that_cross_end_in_one_connection_which_closes_when_both_leave() {
    let (nodes, barrier) = ([Started::new(), Started::new()], Barrier::new(2));
    let run = |ours: &Started, theirs: &Started| {
        let mut faults = 0;
        for round in 0..200 {
            barrier.wait();
            let peer = ours.find(theirs.host().range, PATIENCE);
            faults +=
                usize::from(!peer.as_ref().is_ok_and(|it| !it.is_gone() && theirs.hosts(ours)));
            // In the other rounds a request races with the close of the last connection.
            if round % 4 == 0 {
                wait_until(|| ours.host().peers.count() == 1);
                barrier.wait();
                drop(peer);
                wait_until(|| ours.host().peers.count() == 0);
            }
        }
        faults
    };
    let faults = thread::scope(|scope| {
        let other = scope.spawn(|| run(&nodes[1], &nodes[0]));
        [run(&nodes[0], &nodes[1]), other.join().unwrap()]
    });
    assert_eq!(faults, [0, 0]);
}

#[test]
fn guest_that_reads_nothing_cannot_fill_its_hosts_socket() {
    let (guest, host) = (Started::new(), Started::new());
    let peer = guest.find(host.host().range, PATIENCE).unwrap();
    peer.memory.area.maps_memory.store(1, Ordering::SeqCst);
    // Holding this lock keeps the guest's service thread from reading.
    let flooded = guest.host().peers.with_listener(|_| {
        (0..2000).for_each(|_| host.host().inbound.announce_freed_memory());
        assert_eq!(host.find(guest.host().range, Duration::ZERO).err(), Some(Errno::AGAIN));
        assert!(!host.host().peers.contact(host.host(), guest.host().range)?.has_failed());
        Ok(())
    });
    flooded.unwrap();
    host.find(guest.host().range, PATIENCE).unwrap();
}
