//! Who reads the sockets: a program that polls, or else the service thread.
//!
//! Waking the service thread costs as much as a packet does. So a socket that has traffic while the
//! program polls is *muted*, and the service thread only checks on it from time to time.

use std::ops::RangeInclusive;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{Engine, Qp};
use crate::limits::TICK;
use crate::nic::MULTICAST_QP_NUM;
use crate::os::udp::{self, BATCH, LONGEST};
use crate::os::{self, Lock};
use crate::transport::Transport;
use crate::udp::{Packet, Parser, Sockets, UdpSocket};

/// How long sockets stay unmuted once the program has slept, or waited on something else. The time
/// grows while that keeps happening, so that one pause costs a polling program little.
const UNMUTED: RangeInclusive<Duration> = TICK..=Duration::from_millis(500);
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
    was_empty: bool,
    /// The sockets that have had traffic, and so are read by pollers.
    busy: Vec<Weak<UdpSocket>>,
    /// How many of them are muted, counted from the first.
    muted: usize,
    /// When the time without muting ends, and how long it is.
    unmuted: Option<(Instant, Duration)>,
    /// Whether the service thread is due to check that the program still polls.
    is_check_due: bool,
    /// The QPs that hold an ACK back, for a reply to take along.
    pending_acks: Vec<Arc<Qp>>,
}

/// Has a QP send what its packets have made due. Returns whether it holds an ACK back.
fn answer(qp: &Qp, may_delay: bool) -> bool {
    qp.with_lock(|locked| {
        let Transport::Roce(roce) = locked.transport else { return false };
        let is_delayed = roce.answer(locked.core, may_delay).unwrap_or_else(|failure| {
            locked.fail(failure);
            false
        });
        locked.update_wait();
        is_delayed
    })
}

/// Gives a packet to its QP, which is added to `touched`. Returns false if it is dropped.
fn dispatch(engine: &Engine, touched: &mut Vec<Arc<Qp>>, packet: Packet) -> bool {
    let (host, qp_num) = (&engine.host, packet.header.dest_qp);
    if packet.socket.is_group() {
        let members =
            host.own_members(packet.socket.gid()).into_iter().filter_map(|it| engine.qp(it));
        // A sender on this host has sent it through shared memory as well.
        let is_double = |qp: &Qp| {
            qp.config.nic.gids.is_local(packet.from) && host.is_local_qp(packet.header.src_qp)
        };
        return qp_num == MULTICAST_QP_NUM
            && members.filter(|qp| is_double(qp) || qp.receive_packet(packet)).count() > 0;
    } else if !host.owns(qp_num) {
        packet.socket.note_stray_packet();
        return false;
    }
    let index = touched.iter().rposition(|qp| qp.config.qp_num == qp_num).or_else(|| {
        touched.push(engine.qp(qp_num)?);
        Some(touched.len() - 1)
    });
    index.is_some_and(|index| touched[index].receive_packet(packet))
}

impl Reader {
    /// Reads a socket once, and returns how many datagrams it had.
    fn read(&mut self, network: &Network, socket: &Arc<UdpSocket>, is_poll: bool) -> usize {
        self.buffer.resize(BATCH * LONGEST, 0);
        let take = |arrival, datagram: &mut [u8]| {
            let Some(engine) = network.engine.upgrade() else { return };
            self.has_seen_bulk |= datagram.len() > LONGEST / 2;
            let deliver = |packet: Packet| dispatch(&engine, &mut self.touched, packet);
            self.parser.parse((&network.sockets, socket), arrival, datagram, deliver);
        };
        // What comes to a socket that was empty a moment ago is probably alone, and is waited for.
        let count = match is_poll && self.was_empty {
            true => udp::receive::<1>(socket.fd(), &mut self.buffer, take),
            false => udp::receive::<BATCH>(socket.fd(), &mut self.buffer, take),
        };
        self.pending_acks.extend(self.touched.drain(..).filter(|qp| answer(qp, is_poll)));
        count
    }

    fn read_busy(&mut self, network: &Network, is_poll: bool) -> usize {
        self.send_pending_acks();
        let busy = self.busy.len();
        let read = |index: usize| {
            self.busy[index].upgrade().map_or(0, |socket| self.read(network, &socket, is_poll))
        };
        let count = (0..busy).map(read).sum();
        self.was_empty = count == 0;
        count
    }

    fn send_pending_acks(&mut self) {
        self.pending_acks.drain(..).for_each(|qp| _ = answer(&qp, false));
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
        let again = self.unmuted.filter(|(until, _)| now < *until + 8 * TICK);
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
    pub(super) fn poll(&self, may_sleep: bool) {
        if may_sleep {
            self.expect_sleep();
        } else if !self.is_polled.load(Relaxed) {
            self.is_polled.store(true, Relaxed);
        }
        if let Some(mut reader) = self.reader.try_lock()
            && let count @ 1.. = reader.read_busy(self, !may_sleep)
        {
            self.is_behind.store(count >= BATCH, Relaxed);
            reader.mute(self);
        }
    }

    /// The program has armed a CQ, and so is about to stop polling.
    pub(super) fn expect_sleep(&self) {
        self.is_polled.store(false, Relaxed);
        if self.is_muted.load(SeqCst) {
            let mut reader = self.reader.lock();
            reader.send_pending_acks();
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
        self.reader.lock().send_pending_acks();
    }

    /// The same as the process ends. A program may exit on seeing a completion.
    pub(crate) fn send_last_acks(&self) {
        // The holder may be waiting for a core. It may also be this thread, in a signal handler.
        if let Some(mut reader) = os::lock_within(&self.reader, Duration::from_secs(1)) {
            reader.send_pending_acks();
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
        if reader.read_busy(self, false) > 0 {
            reader.unmute_for_a_while(self);
        } else {
            reader.set_muted(self, false);
        }
    }
}
