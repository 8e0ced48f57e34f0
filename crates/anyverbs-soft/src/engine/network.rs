//! Who reads the sockets: a program that polls, or else the service thread.
//!
//! Waking the service thread costs as much as a packet does. So a socket that has traffic while the
//! program polls is *muted*, and the service thread only checks on it from time to time.
//!
//! A tick waits while the service thread has datagrams to read. Otherwise the retries of a thousand
//! QPs would come faster than their answers are read.

use std::ops::RangeInclusive;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyverbs_proto::packet::Operation;

use super::spin::SpinDetector;
use super::{Engine, Qp};
use crate::limits::TICK;
use crate::nic::MULTICAST_QP_NUM;
use crate::os::udp::{self, BATCH, LONGEST};
use crate::os::{self, Lock};
use crate::transport::{Occasion, Transport};
use crate::udp::{Packets, Parser, Sockets, UdpSocket};

/// How long sockets stay unmuted once the program has slept, or waited on something else. The time
/// grows while that keeps happening, so that one pause costs a polling program little.
const UNMUTED: RangeInclusive<Duration> = TICK..=Duration::from_millis(500);
/// It does not grow if polls had read this many datagrams, since the program probably lost its core.
const WORTH_MUTING: usize = 128;
/// How many reads the service thread makes before it sees to other things.
const ROUNDS: usize = 16;
/// How long it stays after a batch of packets, for the next.
const LINGER: Duration = Duration::from_micros(50);
/// How many it makes when it helps a poller only once a tick.
const CATCHING_UP: usize = 256;

pub(crate) struct Network {
    engine: Weak<Engine>,
    sockets: Arc<Sockets>,
    /// Held while packets are read and carried out, which keeps them in order.
    reader: Lock<Reader>,
    /// Whether the program has polled since the service thread last checked.
    is_polled: AtomicBool,
    /// Whether it goes on polling even when it has armed its CQ.
    is_spinning: AtomicBool,
    /// Whether any socket is left to the program's polling.
    is_muted: AtomicBool,
    /// Whether a poll has left datagrams in a socket.
    is_behind: AtomicBool,
    /// Whether the service thread has, in its latest turn.
    has_backlog: AtomicBool,
}

#[derive(Default)]
struct Reader {
    /// Empty until the first packet.
    buffer: Vec<u8>,
    parser: Parser,
    /// The QPs that have had packets in this read, and have yet to answer them.
    touched: Vec<Arc<Qp>>,
    /// Whether a datagram has held many bytes.
    has_seen_bulk: bool,
    /// Whether a packet has been anything but an ACK.
    has_seen_data: bool,
    was_empty: bool,
    spin: SpinDetector,
    /// The sockets that have had traffic, and so are read by pollers.
    busy: Vec<Weak<UdpSocket>>,
    /// How many of them are muted, counted from the first.
    muted: usize,
    /// How many datagrams polls have read from muted sockets, since the last time without.
    read_while_muted: usize,
    /// When the time without muting ends, and how long it is.
    unmuted: Option<(Instant, Duration)>,
    /// Whether the service thread is due to check that the program still polls.
    is_check_due: bool,
    /// The QPs that hold back an ACK for a reply to take along, or a credit.
    pending_acks: Vec<Arc<Qp>>,
}

/// Has a QP send what its packets have made due, and then the QPs for which that has made room in
/// the congestion window. Returns whether it holds an ACK or a credit back.
fn answer(qp: &Qp, occasion: Occasion) -> bool {
    let (holds_back, turns) = qp.with_lock(|locked| {
        let holds_back = locked.answer(occasion);
        let Transport::Roce(roce) = locked.transport else { return (holds_back, None) };
        // A reply is about to be posted, and the next poll comes here again.
        let is_deferred = holds_back && occasion == Occasion::PolledPackets;
        let has_next = !is_deferred && roce.congestion.next_in_turn().is_some();
        (holds_back, has_next.then(|| Arc::clone(&roce.congestion)))
    });
    let mut last = None;
    while let Some(next) = turns.as_ref().and_then(|congestion| congestion.next_in_turn())
        && last.replace(next) != Some(next)
    {
        qp.engine.qp(next).inspect(|next| next.with_lock(|locked| locked.conclude(Ok(()))));
    }
    holds_back
}

/// Gives packets to their QP, which is added to `touched`. Returns how many are not dropped.
fn dispatch(engine: &Engine, touched: &mut Vec<Arc<Qp>>, packets: &mut Packets) -> usize {
    let (host, qp_num) = (&engine.host, packets.header.dest_qp);
    if packets.socket.is_group() {
        let members =
            host.own_members(packets.socket.gid()).into_iter().filter_map(|it| engine.qp(it));
        // A sender on this host has sent it through shared memory as well.
        let (from, src_qp) = (packets.from, packets.header.src_qp);
        let is_double = |qp: &Qp| qp.config.nic.gids.is_local(from) && host.is_local_qp(src_qp);
        let is_taken = qp_num == MULTICAST_QP_NUM
            && members.filter(|qp| is_double(qp) || qp.receive(packets) > 0).count() > 0;
        return is_taken.into();
    } else if !host.owns(qp_num) {
        packets.socket.note_stray_packet();
        return 0;
    }
    let index = touched.iter().rposition(|qp| qp.config.qp_num == qp_num).or_else(|| {
        touched.push(engine.qp(qp_num)?);
        Some(touched.len() - 1)
    });
    index.map_or(0, |index| touched[index].receive(packets))
}

impl Reader {
    /// Reads a socket once, and returns how many datagrams it had. It is inlined because each return
    /// that follows a system call is mispredicted.
    #[inline(always)]
    fn read(&mut self, network: &Network, socket: &Arc<UdpSocket>, is_poll: bool) -> usize {
        self.buffer.resize(BATCH * LONGEST, 0);
        let take = |arrival, datagram: &mut [u8]| {
            let Some(engine) = network.engine.upgrade() else { return };
            self.has_seen_bulk |= datagram.len() > LONGEST / 2;
            let deliver = |packets: &mut Packets| {
                self.has_seen_data |= packets.header.operation != Operation::Ack;
                dispatch(&engine, &mut self.touched, packets)
            };
            self.parser.parse((&network.sockets, socket), arrival, datagram, deliver);
        };
        // What comes to a socket that was empty a moment ago is probably alone, and is waited for.
        let count = match is_poll && self.was_empty {
            true => udp::receive::<1>(socket.fd(), &mut self.buffer, take),
            false => udp::receive::<BATCH>(socket.fd(), &mut self.buffer, take),
        };
        if count > 0 {
            self.spin.note_packets();
            self.answer_touched(if is_poll { Occasion::PolledPackets } else { Occasion::Other });
        }
        count
    }

    fn answer_touched(&mut self, occasion: Occasion) {
        for qp in self.touched.drain(..) {
            if answer(&qp, occasion) && !self.pending_acks.iter().any(|it| Arc::ptr_eq(it, &qp)) {
                self.pending_acks.push(qp);
            }
        }
    }

    #[inline(always)]
    fn read_busy(&mut self, network: &Network, is_poll: bool) -> usize {
        self.send_pending_acks(if is_poll { Occasion::Poll } else { Occasion::Other });
        let mut count = 0;
        for index in 0..self.busy.len() {
            if let Some(socket) = self.busy[index].upgrade() {
                count += self.read(network, &socket, is_poll);
            }
        }
        self.was_empty = count == 0;
        count
    }

    fn send_pending_acks(&mut self, occasion: Occasion) {
        self.pending_acks.retain(|qp| answer(qp, occasion));
    }

    /// Leaves the busy sockets to the program, if it is polling.
    fn mute(&mut self, network: &Network) {
        if self.muted == self.busy.len()
            || !network.is_polled.load(Relaxed)
            || self.unmuted.is_some_and(|(until, _)| Instant::now() < until)
        {
            return;
        }
        self.set_muted(network, true);
        if !std::mem::replace(&mut self.is_check_due, true) {
            network.check_later();
        }
    }

    fn set_muted(&mut self, network: &Network, is_muted: bool) {
        self.busy.retain(|socket| socket.strong_count() > 0);
        self.busy.iter().filter_map(Weak::upgrade).for_each(|socket| socket.set_muted(is_muted));
        self.muted = if is_muted { self.busy.len() } else { 0 };
        network.is_muted.store(is_muted, SeqCst);
    }

    fn unmute_for_a_while(&mut self, network: &Network) {
        let now = Instant::now();
        let has_paid = std::mem::take(&mut self.read_while_muted) >= WORTH_MUTING;
        let again = self.unmuted.filter(|(until, _)| !has_paid && now < *until + 8 * TICK);
        let time = again.map_or(*UNMUTED.start(), |(_, time)| (4 * time).min(*UNMUTED.end()));
        self.unmuted = Some((now + time, time));
        self.set_muted(network, false);
    }
}

impl Network {
    pub(super) fn new(engine: &Weak<Engine>, sockets: &Arc<Sockets>) -> Self {
        let owner = Weak::clone(engine);
        sockets.on_readable.get_or_init(|| {
            Box::new(move |socket| {
                _ = owner.upgrade().inspect(|engine| engine.network.serve(socket))
            })
        });
        Self {
            engine: Weak::clone(engine),
            sockets: Arc::clone(sockets),
            reader: Lock::default(),
            is_polled: false.into(),
            is_spinning: false.into(),
            is_muted: false.into(),
            is_behind: false.into(),
            has_backlog: false.into(),
        }
    }

    /// Whether the program reads the sockets itself.
    pub(super) fn has_poller(&self) -> bool {
        self.is_muted.load(Relaxed)
    }

    /// Whether the service thread has left datagrams unread since this was last asked.
    pub(super) fn take_backlog(&self) -> bool {
        self.has_backlog.swap(false, Relaxed)
    }

    /// Reads the sockets on behalf of a poll.
    #[inline(always)]
    pub(super) fn poll(&self, is_armed: bool) {
        let may_sleep = is_armed && !self.is_spinning.load(Relaxed);
        if may_sleep {
            self.expect_sleep();
        } else if !self.is_polled.load(Relaxed) {
            self.is_polled.store(true, Relaxed);
        }
        let Some(mut reader) = self.reader.try_lock() else { return };
        if let count @ 1.. = reader.read_busy(self, !may_sleep) {
            // ACKs cannot pile up beyond a window, and each covers those before it.
            let has_seen_data = std::mem::take(&mut reader.has_seen_data);
            self.is_behind.store(count >= BATCH && has_seen_data, Relaxed);
            reader.read_while_muted += if reader.muted > 0 { count } else { 0 };
            reader.mute(self);
        } else if is_armed && let Some(is_spinning) = reader.spin.note_armed_poll() {
            self.is_spinning.store(is_spinning, Relaxed);
        }
    }

    /// Reads the ACKs that a program would not see until it has stopped posting and polls again.
    pub(super) fn read_for_post(&self) {
        if self.is_muted.load(Relaxed)
            && let Some(mut reader) = self.reader.try_lock()
        {
            self.is_polled.store(true, Relaxed);
            reader.read_busy(self, false);
        }
    }

    /// The program has armed a CQ, and so is probably about to stop polling.
    pub(super) fn expect_sleep(&self) {
        if self.is_spinning.load(Relaxed) {
            return;
        }
        self.is_polled.store(false, Relaxed);
        if self.is_muted.load(SeqCst) {
            let mut reader = self.reader.lock();
            reader.send_pending_acks(Occasion::Other);
            reader.unmute_for_a_while(self);
        }
    }

    /// Carries out what has arrived, for a caller who holds no QP's lock.
    pub(super) fn read_all(&self) {
        let (sockets, mut reader) = (self.sockets.all(), self.reader.lock());
        for socket in &sockets {
            let _ = (0..ROUNDS).all(|_| reader.read(self, socket, false) == BATCH);
        }
    }

    /// Sends the ACKs that are held back, and releases their QPs.
    pub(crate) fn send_pending_acks(&self) {
        self.reader.lock().send_pending_acks(Occasion::Other);
    }

    /// The same as the process ends. A program may exit on seeing a completion, or a WRITE.
    pub(crate) fn send_last_acks(&self) {
        // The holder may be waiting for a core. It may also be this thread, in a signal handler.
        if let Some(mut reader) = os::lock_within(&self.reader, Duration::from_secs(1)) {
            reader.send_pending_acks(Occasion::Other);
            let is_networked = |qp: &Qp| qp.config.recv_cq.is_networked.load(Relaxed);
            let engine = self.engine.upgrade().filter(|_| !reader.buffer.is_empty());
            let qps = engine.map(|engine| engine.qps(is_networked));
            qps.iter().flatten().for_each(|qp| qp.send_last_ack());
        }
    }

    /// Reads a socket that has woken the service thread.
    fn serve(&self, socket: &Arc<UdpSocket>) {
        let mut reader = self.reader.lock();
        if !reader.busy.iter().any(|busy| busy.as_ptr() == Arc::as_ptr(socket)) {
            reader.busy.push(Arc::downgrade(socket));
        }
        let mut last_bulk: Option<Instant> = None;
        let mut rounds = 0;
        while rounds < ROUNDS {
            let count = reader.read(self, socket, false);
            rounds += count.min(1);
            if std::mem::take(&mut reader.has_seen_bulk) {
                last_bulk = Some(Instant::now());
            }
            // Staying awake through the gaps in a stream spares its sender a wake-up for each
            // batch.
            let is_streaming =
                last_bulk.is_some_and(|at| at.elapsed() < LINGER) && !self.is_polled.load(Relaxed);
            match count {
                BATCH => {}
                _ if !is_streaming => break,
                0 => std::thread::yield_now(),
                _ => {}
            }
        }
        self.has_backlog.fetch_or(rounds == ROUNDS, Relaxed);
        reader.mute(self);
    }

    fn check_later(&self) {
        let Some(engine) = self.engine.upgrade() else { return };
        let owner = Weak::clone(&self.engine);
        engine
            .host
            .service
            .set_alarm(TICK, move || _ = owner.upgrade().inspect(|it| it.network.check_polling()));
    }

    /// Takes the sockets back if the program has stopped polling.
    fn check_polling(&self) {
        if self.is_polled.swap(false, Relaxed) {
            // A program that pauses between polls cannot keep up alone.
            if self.is_behind.swap(false, Relaxed)
                && let Some(mut reader) = self.reader.try_lock()
            {
                let _ = (0..CATCHING_UP).all(|_| reader.read_busy(self, false) >= BATCH);
            }
            return self.check_later();
        }
        let mut reader = self.reader.lock();
        reader.is_check_due = false;
        self.is_spinning.store(false, Relaxed);
        if reader.read_busy(self, false) > 0 {
            reader.unmute_for_a_while(self);
        } else {
            reader.set_muted(self, false);
        }
    }
}
