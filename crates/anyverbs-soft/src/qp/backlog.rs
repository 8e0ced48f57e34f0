//! The UC and UD messages that a sender keeps for a receiver which has stopped reading its ring.
//!
//! A card takes messages for a paused process, and never makes their sender wait. So once a
//! receiver has held up the send queue for a while, its messages are copied here and complete. They
//! go to its ring, in order, when it has room again.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyverbs_proto::Cause;
use rustix::io::Errno;

use super::link::Link;
use super::{Engine, Kind, Qp, State};
use crate::os::Span;
use crate::os::fork::PerProcess;
use crate::shm::{FRAGMENT, Header, Receipt, Record};

/// How many bytes are kept for one receiver, and in the whole process.
const MAX_BYTES: usize = 64 << 20;
const MAX_PROCESS_BYTES: usize = 256 << 20;
/// How many milliseconds in a row the destruction of a QP waits for its receivers to take more.
const LINGER_MS: u32 = 20;

static PROCESS_BYTES: PerProcess<AtomicUsize> = PerProcess::new();

/// What becomes of a new message that cannot go to the ring.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Overflow {
    /// It waits in the send queue, since the receiver is reading.
    #[default]
    Wait,
    /// It is kept, and waits only if the backlog is full.
    Keep,
    /// It is kept, and is dropped if the backlog is full.
    Drop,
}

struct Fragment {
    header: Header,
    record: Record,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Backlog {
    pub(super) overflow: Overflow,
    fragments: VecDeque<Fragment>,
    /// What they count towards the limits.
    cost: usize,
    /// The id of the inbox that they are for, once the receiver has answered the handshake.
    inbox: Option<u64>,
}

fn cost(len: u32) -> usize {
    len as usize + len.div_ceil(FRAGMENT).max(1) as usize * size_of::<Fragment>()
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.fragments.is_empty()
    }

    /// Keeps or drops the part of a message that `record` gives. `fill` copies the bytes at an
    /// offset in the message. Returns false if the message has to wait.
    pub(super) fn add(
        &mut self,
        header: Header,
        record: Record,
        mut fill: impl FnMut(u32, Span) -> Result<(), Cause>,
    ) -> Result<bool, Cause> {
        let more = cost(record.len);
        let fits = self.overflow != Overflow::Wait
            && self.cost + more <= MAX_BYTES
            && PROCESS_BYTES.get().load(Relaxed) + more <= MAX_PROCESS_BYTES;
        let Some(mut fragments) = fits.then(|| cut(header, record).ok()).flatten() else {
            return Ok(self.overflow == Overflow::Drop);
        };
        for Fragment { record, bytes, .. } in &mut fragments {
            fill(record.offset, Span::of_bytes(bytes))?;
        }
        self.fragments.extend(fragments);
        self.cost += more;
        PROCESS_BYTES.get().fetch_add(more, Relaxed);
        Ok(true)
    }

    /// Moves fragments to the ring as far as it has room, and drops the messages above `longest`.
    /// Returns whether any has left.
    fn flush(&mut self, link: &mut Link, longest: u32) -> bool {
        let (ring, before) = (&link.inbox.requests, self.cost);
        while let Some(Fragment { header, record, bytes }) = self.fragments.front_mut()
            && let Some((slot, at)) = link.requests.vacant_with_bulk(ring, record.len)
        {
            if let Some(room) = ring.bulk(at, record.len).filter(|_| record.total <= longest) {
                room.copy_from(Span::of_bytes(bytes));
                slot.set_record(&Record { operands: [at.into(), 0], ..*record });
                slot.set_header(*header);
                link.requests.publish(ring, record.len, 0);
            }
            self.cost -= cost(record.len);
            self.fragments.pop_front();
        }
        if self.cost == before {
            return false;
        }
        PROCESS_BYTES.get().fetch_sub(before - self.cost, Relaxed);
        link.announce_requests(true);
        if !self.is_empty() {
            self.overflow = Overflow::Wait;
        }
        true
    }
}

/// The fragments of `record`, with room for their bytes.
fn cut(header: Header, record: Record) -> Result<Vec<Fragment>, Errno> {
    let starts = (0..record.len.max(1)).step_by(FRAGMENT as usize);
    let fragment = |start: u32| {
        let (len, mut bytes) = ((record.len - start).min(FRAGMENT), Vec::new());
        bytes.try_reserve_exact(len as usize).map_err(|_| Errno::NOMEM)?;
        bytes.resize(len as usize, 0);
        let record = Record { offset: record.offset + start, len, ..record };
        Ok(Fragment { header, record, bytes })
    };
    starts.map(fragment).collect()
}

impl Drop for Backlog {
    fn drop(&mut self) {
        PROCESS_BYTES.get().fetch_sub(self.cost, Relaxed);
    }
}

impl State {
    pub(super) fn has_backlog(&self) -> bool {
        self.routes.backlogs.values().any(|backlog| !backlog.is_empty())
    }

    /// A UC or UD QP's link to the receiver `qp_num`.
    pub(super) fn link_to(&mut self, qp_num: u32) -> Option<&mut Link> {
        let call = self.routes.calls.get_mut(&qp_num).map(|route| &mut route.link);
        self.link.as_mut().or(call).map(|link| &mut **link)
    }
}

impl Engine<'_> {
    /// The backlog for `qp_num`, which is made if need be.
    pub(super) fn backlog(&mut self, qp_num: u32) -> &mut Backlog {
        let inbox = self.state.link_to(qp_num).filter(|link| link.is_up()).map(|link| link.id);
        let backlog = self.state.routes.backlogs.entry(qp_num).or_default();
        backlog.inbox = backlog.inbox.or(inbox);
        backlog
    }

    /// Sends what is kept for `qp_num`, as far as there is room. Returns whether any is left.
    #[inline]
    pub(super) fn flush_backlog(&mut self, qp_num: u32) -> bool {
        self.state.routes.backlogs.contains_key(&qp_num) && self.flush_or_discard(qp_num)
    }

    /// The same for all receivers. Those that have caught up are waited for again.
    pub(super) fn flush_backlogs(&mut self) {
        for qp_num in Vec::from_iter(self.state.routes.backlogs.keys().copied()) {
            if !self.flush_or_discard(qp_num)
                && self.state.link_to(qp_num).is_some_and(|link| link.requests.is_empty())
            {
                self.state.routes.backlogs.remove(&qp_num);
            }
        }
    }

    #[cold]
    fn flush_or_discard(&mut self, qp_num: u32) -> bool {
        let reached = match self.qp.kind {
            Kind::Uc => self.ensure_link().and_then(|()| self.check_path()),
            _ => self.call_recipient(qp_num),
        };
        let Some(mut backlog) = self.state.routes.backlogs.remove(&qp_num) else { return false };
        let (longest, psn) = (self.state.longest, self.state.attr.sq_psn);
        match (reached, self.state.link_to(qp_num)) {
            (Err(Cause::PeerSilent), _) => {}
            (Ok(()), Some(link)) if *backlog.inbox.get_or_insert(link.id) == link.id => {
                if link.is_call {
                    link.requests.acknowledge(Receipt(link.inbox.receipt()).requests());
                } else {
                    link.inbox.psn.store(psn, Relaxed);
                }
                self.moved |= backlog.flush(link, longest);
            }
            // The receiver has died or has been reset.
            _ => return false,
        }
        let is_left = !backlog.is_empty();
        self.state.routes.backlogs.insert(qp_num, backlog);
        is_left
    }
}

impl Qp {
    /// Before destruction, lets the receivers that are running take their backlogs.
    pub(super) fn drain_backlogs(&self) {
        let flush = |engine: &mut Engine| {
            engine.state.has_backlog().then(|| {
                engine.chase_receivers();
                engine.moved
            })
        };
        let mut idle = 0;
        while let Some(has_moved) = self.drive(flush).filter(|_| idle < LINGER_MS) {
            idle = if has_moved { 0 } else { idle + 1 };
            thread::sleep(Duration::from_millis(1));
        }
    }
}
