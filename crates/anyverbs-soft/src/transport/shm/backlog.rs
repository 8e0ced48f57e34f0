//! The UC and UD messages that a sender keeps for a receiver which has stopped reading its ring.
//!
//! A card takes messages for a paused process, and never makes their sender wait. So once a
//! receiver has held up the send queue for a while, its messages are copied here and complete. They
//! go to its ring, in order, when it has room again.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyverbs_proto::Cause;
use rustix::io::Errno;

use super::Link;
use crate::os::Span;
use crate::os::fork::PerProcess;
use crate::qp::QpCore;
use crate::shm::{FRAGMENT, Header, Record};
use crate::transport::Stall;

/// How many bytes are kept for one receiver, and in the whole process.
const MAX_BYTES: usize = 64 << 20;
const MAX_PROCESS_BYTES: usize = 256 << 20;
/// How long a sender waits for room before it starts a backlog. It outlasts the time for which a
/// receiver keeps a message that has no receive.
const TIMEOUT: Duration = Duration::from_millis(500);
/// The same if the receiver is paused, and datagrams to others wait too.
const PAUSED_TIMEOUT: Duration = Duration::from_millis(20);
/// How long it waits with a full backlog before it drops messages.
const FULL_TIMEOUT: Duration = Duration::from_secs(12);

static PROCESS_BYTES: PerProcess<AtomicUsize> = PerProcess::new();

/// What becomes of a new message that cannot go to the ring.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Overflow {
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
pub(in crate::transport) struct Backlog {
    overflow: Overflow,
    fragments: VecDeque<Fragment>,
    /// What they count towards the limits.
    cost: usize,
    /// The name of the segment that they are for, once the receiver has answered the handshake.
    segment: Option<u64>,
}

fn cost(len: u32) -> usize {
    len as usize + len.div_ceil(FRAGMENT).max(1) as usize * size_of::<Fragment>()
}

impl Backlog {
    pub(in crate::transport) fn is_empty(&self) -> bool {
        self.fragments.is_empty()
    }

    /// Keeps or drops the part of a message that `record` gives. `fill` copies the bytes at an
    /// offset in the message. Returns false if the message has to wait.
    pub(in crate::transport) fn add(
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

    /// Moves fragments to the ring as far as it has room, and drops the messages that are too long
    /// for the path. Returns whether any has left.
    fn send(&mut self, link: &mut Link) -> bool {
        let (ring, before) = (&link.segment.requests, self.cost);
        while let Some(Fragment { header, record, bytes }) = self.fragments.front_mut() {
            let fill = |room: Span| {
                room.copy_from(Span::of_bytes(bytes));
                Ok::<_, Infallible>(())
            };
            if record.total <= link.longest
                && link.requests.push_bulk(ring, (*header, record, 0), fill) == Ok(false)
            {
                break;
            }
            self.cost -= cost(record.len);
            self.fragments.pop_front();
        }
        if self.cost == before {
            return false;
        }
        PROCESS_BYTES.get().fetch_sub(before - self.cost, Relaxed);
        link.notify_requests(true);
        if !self.is_empty() {
            self.overflow = Overflow::Wait;
        }
        true
    }

    /// Sends what is kept through `link`, or discards it if the receiver has died or was reset.
    pub(in crate::transport) fn flush(
        this: &mut Option<Self>,
        core: &mut QpCore,
        link: Result<Option<&mut Link>, Cause>,
    ) {
        let Some(backlog) = this else { return };
        match link {
            Err(Cause::PeerSilent) => {}
            Ok(Some(link)) if *backlog.segment.get_or_insert(link.name) == link.name => {
                if backlog.send(link) {
                    core.note_progress();
                }
            }
            _ => *this = None,
        }
    }

    /// Wakes a receiver that has stopped reading. One that has caught up is waited for again.
    pub(in crate::transport) fn kick(this: &mut Option<Self>, link: &mut Link) {
        if link.requests.is_empty() {
            this.take_if(|backlog| backlog.is_empty());
        } else {
            link.wake_if_stalled();
        }
    }

    /// How long the send queue waits for a receiver. `blocks_others` says that it is paused, and
    /// that messages to other receivers wait behind it.
    pub(in crate::transport) fn stall(this: Option<&Self>, blocks_others: bool) -> Stall {
        let timeout = match this {
            Some(backlog) if backlog.overflow != Overflow::Wait => FULL_TIMEOUT,
            _ if blocks_others => PAUSED_TIMEOUT,
            _ => TIMEOUT,
        };
        Stall { cause: Cause::PeerSilent, timeout: Some(timeout), sign_of_life: None }
    }

    /// From now on, keeps what the receiver has no room for. If that is so already, the backlog is
    /// full, and what does not fit it is dropped.
    pub(in crate::transport) fn stop_waiting(this: &mut Option<Self>, link: Option<&Link>) {
        let backlog = this.get_or_insert_default();
        backlog.segment =
            backlog.segment.or(link.filter(|link| link.is_up()).map(|link| link.name));
        backlog.overflow =
            if backlog.overflow == Overflow::Wait { Overflow::Keep } else { Overflow::Drop };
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
