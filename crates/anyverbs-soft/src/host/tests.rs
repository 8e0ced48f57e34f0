//! Handshakes between `Host`s in one process, whose ranges a test can choose.

use std::sync::Barrier;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::SocketType;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(30);

/// A host that stops when it is dropped.
struct Started(Arc<Host>, Option<ServiceThread>);

/// These processes have no QPs.
impl Worker for () {
    fn serve_qps(&mut self) {}

    fn end_round(&mut self, _: &ServiceEvents) -> Option<Duration> {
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

    fn find(&self, range: u32, timeout: Duration) -> Result<Arc<Peer>, Errno> {
        self.host().peers.find(self.host(), range * MAX_QP as u32, timeout)
    }

    fn has_admitted(&self, client: &Self) -> bool {
        self.host().inbound.nonces().contains(&client.host().nonce)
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
        assert!(start.elapsed() < TIMEOUT);
        thread::sleep(Duration::from_micros(100));
    }
}

#[test]
fn late_answer_of_a_dead_process_does_not_hide_its_successor() {
    let (client, (range, listener)) = (Started::new(), handshake::claim_range().unwrap());
    assert_eq!(client.find(range, Duration::ZERO).err(), Some(Errno::AGAIN));
    let slow = Started::at(range, listener);
    wait_until(|| slow.has_admitted(&client));
    drop(slow);
    let (kind, open) = (SocketType::SEQPACKET, handshake::close_on_fork_socket);
    let name = handshake::range_name;
    let (_, listener) = names::bind_first(kind, open, range..=range, name).unwrap();
    handshake::listen(&listener).unwrap();
    let successor = Started::at(range, listener);
    let peer = client.find(range, TIMEOUT).unwrap();
    assert!(!peer.is_gone());
    assert!(successor.has_admitted(&client));
}

#[test]
fn answer_that_nobody_comes_back_for_is_given_up() {
    let (client, (range, listener)) = (Started::new(), handshake::claim_range().unwrap());
    assert_eq!(client.find(range, Duration::ZERO).err(), Some(Errno::AGAIN));
    let _slow = Started::at(range, listener);
    wait_until(|| client.host().peers.count() == 0);
}

#[test]
fn simultaneous_connects_end_in_one_connection_which_closes_when_both_leave() {
    let (hosts, barrier) = ([Started::new(), Started::new()], Barrier::new(2));
    let run = |ours: &Started, theirs: &Started| {
        let mut faults = 0;
        for round in 0..200 {
            barrier.wait();
            let peer = ours.find(theirs.host().range, TIMEOUT);
            faults += usize::from(
                !peer.as_ref().is_ok_and(|it| !it.is_gone() && theirs.has_admitted(ours)),
            );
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
        let other = scope.spawn(|| run(&hosts[1], &hosts[0]));
        [run(&hosts[0], &hosts[1]), other.join().unwrap()]
    });
    assert_eq!(faults, [0, 0]);
}

#[test]
fn inbound_peer_that_reads_nothing_cannot_fill_the_socket() {
    let (client, host) = (Started::new(), Started::new());
    let peer = client.find(host.host().range, TIMEOUT).unwrap();
    peer.memory.area.maps_memory.store(1, Ordering::SeqCst);
    // Holding this lock keeps the client's service thread from reading.
    let flooded = client.host().peers.with_listener(|_| {
        (0..2000).for_each(|_| host.host().inbound.announce_freed_memory());
        assert_eq!(host.find(client.host().range, Duration::ZERO).err(), Some(Errno::AGAIN));
        assert!(!host.host().peers.contact(host.host(), client.host().range)?.has_failed());
        Ok(())
    });
    flooded.unwrap();
    host.find(client.host().range, TIMEOUT).unwrap();
}
