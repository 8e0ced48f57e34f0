//! Who reads the sockets: a program that polls, or else the service thread.
//!
//! Waking the service thread costs as much as a packet does. So a socket that has traffic while the
//! program polls is *muted*, and the service thread only looks in on it from time to time.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Port;
use super::inbound::Sorter;
use crate::node::Node;
use crate::os;
use crate::os::udp::{self, BATCH, LONGEST};

use crate::qp::Qp;

/// How long sockets stay unmuted once the program has slept, or waited on something else. The time
/// grows while that keeps happening, so that one pause costs a polling program little.
const VIGILANCE: RangeInclusive<Duration> = Qp::TICK..=Duration::from_millis(500);
/// How many reads the service thread makes before it sees to other things.
const ROUNDS: usize = 16;
/// How long it stays after a batch of packets, for the next.
const LINGER: Duration = Duration::from_micros(50);
/// How many it makes when it helps a poller only once a tick.
const CATCHING_UP: usize = 256;

#[derive(Default)]
pub(super) struct Reader {
    /// Empty until the first packet.
    room: Vec<u8>,
    sorter: Sorter,
    was_empty: bool,
    /// The sockets that have had traffic, and so are read by pollers.
    busy: Vec<Weak<Port>>,
    /// How many of them are muted, counted from the first.
    muted: usize,
    /// When the latest vigilance ends, and how long it is.
    vigilance: Option<(Instant, Duration)>,
    /// Whether the service thread is due to look in.
    is_watched: bool,
    /// The queue pairs that hold an acknowledgement back, for a reply to carry.
    debtors: Vec<Arc<Qp>>,
}

impl Reader {
    /// Reads a socket once, and returns how many datagrams it had.
    fn read(&mut self, node: &Node, port: &Arc<Port>, is_poll: bool) -> usize {
        self.room.resize(BATCH * LONGEST, 0);
        let sort = |arrival, datagram: &mut [u8]| self.sorter.sort(node, port, arrival, datagram);
        // What comes to a socket that was empty a moment ago is probably alone, and is waited for.
        let count = match is_poll && self.was_empty {
            true => udp::receive::<1>(port.fd(), &mut self.room, sort),
            false => udp::receive::<BATCH>(port.fd(), &mut self.room, sort),
        };
        if count == 0 {
            return 0;
        }
        let owes = |qp: &Arc<Qp>| qp.follow_packets(is_poll);
        self.debtors.extend(self.sorter.touched.drain(..).filter(owes));
        count
    }

    fn read_busy(&mut self, node: &Node, is_poll: bool) -> usize {
        self.pay_debts();
        let counts = (0..self.busy.len()).map(|index| {
            self.busy[index].upgrade().map_or(0, |port| self.read(node, &port, is_poll))
        });
        let count = counts.sum();
        self.was_empty = count == 0;
        count
    }

    fn pay_debts(&mut self) {
        for qp in self.debtors.drain(..) {
            qp.follow_packets(false);
        }
    }

    /// Leaves the busy sockets to the program, if it is polling.
    fn mute(&mut self, node: &Arc<Node>) {
        if self.muted == self.busy.len()
            || !node.net.is_polled.load(Relaxed)
            || self.vigilance.is_some_and(|(until, _)| Instant::now() < until)
        {
            return;
        }
        self.set_muted(node, true);
        if !std::mem::replace(&mut self.is_watched, true) {
            node.look_in_later();
        }
    }

    fn set_muted(&mut self, node: &Node, is_muted: bool) {
        self.busy.retain(|port| port.strong_count() > 0);
        for port in self.busy.iter().filter_map(Weak::upgrade) {
            match port.listening.get() {
                Some((packets, _)) if is_muted => packets.mute(),
                // It fails for one that is not muted.
                Some((packets, _)) => _ = packets.unmute(),
                None => {}
            }
        }
        self.muted = if is_muted { self.busy.len() } else { 0 };
        node.net.is_muted.store(is_muted, SeqCst);
    }

    fn be_vigilant(&mut self, node: &Node) {
        let now = Instant::now();
        let again = self.vigilance.filter(|(until, _)| now < *until + 8 * Qp::TICK);
        let time = again.map_or(*VIGILANCE.start(), |(_, time)| (4 * time).min(*VIGILANCE.end()));
        self.vigilance = Some((now + time, time));
        self.set_muted(node, false);
    }
}

impl Node {
    /// Reads the sockets on behalf of a poll.
    #[inline(never)]
    pub(crate) fn poll_network(self: &Arc<Self>, may_sleep: bool) {
        if may_sleep {
            self.expect_sleep();
        } else if !self.net.is_polled.load(Relaxed) {
            self.net.is_polled.store(true, Relaxed);
        }
        if let Some(mut reader) = self.net.reader.try_lock()
            && let count @ 1.. = reader.read_busy(self, !may_sleep)
        {
            self.net.is_behind.store(count >= BATCH, Relaxed);
            reader.mute(self);
        }
    }

    /// The program has armed a completion queue, and so is about to stop polling.
    pub(crate) fn expect_sleep(&self) {
        self.net.is_polled.store(false, Relaxed);
        if self.net.is_muted.load(SeqCst) {
            let mut reader = self.net.reader.lock();
            reader.pay_debts();
            reader.be_vigilant(self);
        }
    }

    /// Carries out what has arrived, for a caller who holds no queue pair's lock.
    pub(crate) fn settle_network(&self) {
        let ports: Vec<_> =
            os::unpoisoned(self.net.ports.lock()).iter().filter_map(Weak::upgrade).collect();
        let mut reader = self.net.reader.lock();
        for port in &ports {
            let _ = (0..ROUNDS).all(|_| reader.read(self, port, false) == BATCH);
        }
    }

    /// Sends the ACKs that are held back, and lets go of their QPs.
    pub(crate) fn send_pending_acks(&self) {
        self.net.reader.lock().pay_debts();
    }

    /// Reads a socket that has woken the service thread.
    pub(super) fn serve_port(self: &Arc<Self>, port: &Arc<Port>) {
        let mut reader = self.net.reader.lock();
        if !reader.busy.iter().any(|busy| busy.as_ptr() == Arc::as_ptr(port)) {
            reader.busy.push(Arc::downgrade(port));
        }
        let mut last_bulk: Option<Instant> = None;
        let mut rounds = 0;
        while rounds < ROUNDS {
            let count = reader.read(self, port, false);
            rounds += count.min(1);
            if std::mem::take(&mut reader.sorter.has_seen_bulk) {
                last_bulk = Some(Instant::now());
            }
            // Staying awake through the gaps in a stream spares its sender a wake-up for each
            // batch.
            let is_streaming = last_bulk.is_some_and(|at| at.elapsed() < LINGER)
                && !self.net.is_polled.load(Relaxed);
            match count {
                BATCH => {}
                _ if !is_streaming => break,
                0 => std::thread::yield_now(),
                _ => {}
            }
        }
        self.net.has_backlog.fetch_or(rounds == ROUNDS, Relaxed);
        reader.mute(self);
    }

    fn look_in_later(self: &Arc<Self>) {
        let node = Arc::downgrade(self);
        self.service.set_alarm(Qp::TICK, move || {
            node.upgrade().inspect(Self::look_in);
        });
    }

    /// Takes the sockets back if the program has stopped polling.
    fn look_in(self: &Arc<Self>) {
        if self.net.is_polled.swap(false, Relaxed) {
            // A program that pauses between polls cannot keep up alone.
            if self.net.is_behind.swap(false, Relaxed)
                && let Some(mut reader) = self.net.reader.try_lock()
            {
                let _ = (0..CATCHING_UP).all(|_| reader.read_busy(self, false) >= BATCH);
            }
            return self.look_in_later();
        }
        let mut reader = self.net.reader.lock();
        reader.is_watched = false;
        if reader.read_busy(self, false) > 0 {
            reader.be_vigilant(self);
        } else {
            reader.set_muted(self, false);
        }
    }
}

/// A program may exit on seeing a completion, before the acknowledgement has left.
pub(super) extern "C" fn pay_debts() {
    // The holder may be waiting for a core. It may also be this thread, in a signal handler.
    const PATIENCE: Duration = Duration::from_secs(1);
    if let Some(node) = Node::current()
        && let Some(mut reader) = os::lock_within(&node.net.reader, PATIENCE)
    {
        reader.pay_debts();
    }
}
