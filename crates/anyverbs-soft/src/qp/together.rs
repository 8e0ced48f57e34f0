//! Copying a long message of private memory from both ends at once.
//!
//! The receiver fetches the second half, and meanwhile offers the first to a sender that is polling
//! anyway. It does that half too if the sender does not, so it never depends on the help.
//!
//! If the kernel begins to refuse, the sender hands over what it has lent already, piece by piece.

use std::hint;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyverbs_proto::Cause;
use anyverbs_sys::IBV_ACCESS_LOCAL_WRITE;
use zerocopy::FromZeros;

use super::direct::Miss;
use super::link::Link;
use super::responder::Halt;
use super::{Engine, Qp, State};
use crate::limits::CHUNK;
use crate::memory::Sge;
use crate::os::Span;
use crate::shm::{Carrier, FRAGMENT, Header, Receipt, Record, Ticket};

/// From this length on, a piece of private memory is fetched rather than sent through the ring.
pub(super) const TOGETHER_FROM: u32 = 256 << 10;
/// How long the receiver waits for the sender's half, before it stops that copy.
const PATIENCE: Duration = Duration::from_millis(1);

impl Link {
    /// Fetches `source` into `target`, which is the memory that `place` names in a receive of `qp`.
    pub(super) fn fetch_together(
        &mut self,
        qp: &Qp,
        receipt: &mut Receipt,
        source: Sge,
        (place, target): (Sge, Span),
    ) -> Result<(), Miss> {
        let (half, last) = (source.len / 2, source.len - 1);
        let fetch = |link: &mut Self, start: u32, end: u32| {
            let part =
                Sge { addr: source.addr.wrapping_add(start.into()), len: end - start, ..source };
            link.copy(part, 0, target.get(start as usize, part.len as usize).ok_or(Miss::Served)?)
        };
        let ticket = self.inbox.offer.open(Sge { len: half, ..source }, Sge { len: half, ..place });
        receipt.pulse();
        self.inbox.publish_receipt(*receipt);
        let fetched = fetch(self, half, last);
        self.leave_lane();

        let start = Instant::now();
        let is_helped = !self.inbox.offer.withdraw(ticket)
            && loop {
                match self.inbox.offer.outcome(ticket) {
                    Some(is_done) => break is_done,
                    None if start.elapsed() < PATIENCE => hint::spin_loop(),
                    None => {
                        // The sender entered a lane before it took the offer.
                        qp.node.shut_out(|target| {
                            target.key == place.key && target.qp_num == qp.called_num()
                        });
                        break false;
                    }
                }
            };
        fetched?;
        if !is_helped {
            fetch(self, 0, half)?;
        }
        // Programs poll a message's last byte.
        fetch(self, last, source.len)
    }
}

impl Engine<'_> {
    /// Whether a fragment lies in memory that we can neither map nor have the kernel copy.
    pub(super) fn cannot_fetch(&mut self, record: &Record) -> bool {
        self.state.link.as_mut().is_some_and(|link| {
            self.state.responder.handed.1.is_some() || !link.can_read(record.operands[1] as u32)
        })
    }

    /// Places what the sender has put in its hatch of such a fragment, and asks for the next piece.
    #[cold]
    pub(super) fn take_by_hand(&mut self, header: Header, record: &Record) -> Result<u32, Halt> {
        // The fragment is placed by methods that may change any of the state.
        let link = self.state.link.take().ok_or(Halt::Wait)?;
        let taken = self.take_piece(&link, header, record);
        self.state.link = Some(link);
        taken
    }

    fn take_piece(&mut self, link: &Link, header: Header, record: &Record) -> Result<u32, Halt> {
        let ((mut done, ticket), offer) = (self.state.responder.handed, &link.inbox.offer);
        let len = |done: u32| record.len.saturating_sub(done).min(FRAGMENT);
        match ticket.map(|ticket| (offer.is_open(ticket), offer.outcome(ticket))) {
            Some((true, _) | (_, None)) => return Err(Halt::Wait),
            Some((_, Some(false))) => return Err(Halt::Refuse(Cause::LocalKey)),
            Some((_, Some(true))) => {
                let offset = record.offset.saturating_add(done);
                let piece = Record { offset, len: len(done), operands: [0; 2], ..*record };
                let header = Header { carrier: Carrier::Bulk, ..header };
                done += self.place(header, &piece, Span::of_words(&link.inbox.hatch))?;
            }
            None => link.inbox.claim.reaches.store(0, Relaxed),
        }
        if len(done) == 0 {
            self.state.responder.handed = (0, None);
            return Ok(record.len);
        }
        let [addr, key] = record.operands;
        let source = Sge { addr: addr.wrapping_add(done.into()), len: len(done), key: key as u32 };
        self.state.responder.handed = (done, Some(offer.open(source, Sge::new_zeroed())));
        self.state.responder.receipt.pulse();
        link.wake();
        Err(Halt::Wait)
    }

    #[cold]
    fn fill_hatch(&mut self, ticket: Ticket, source: Sge) {
        let (inbox, State { link, regions, .. }) = (&*self.qp.inbox, &mut *self.state);
        if inbox.offer.take(ticket) {
            let hatch = Span::of_words(&inbox.hatch).get(0, source.len as usize);
            let filled = hatch.map(|hatch| regions.gather(&[source], 0, hatch));
            inbox.offer.end(ticket, matches!(filled, Some(Ok(()))));
            link.iter().for_each(|link| link.wake());
            self.moved = true;
        }
    }

    /// Copies what the receiver asks for, if anything. Only a poller has time to spare for a half.
    #[inline]
    pub(super) fn help_receiver(&mut self) {
        let offer = &self.qp.inbox.offer;
        let Some((ticket, [source, target])) = offer.peek() else { return };
        if target.len == 0 {
            self.fill_hatch(ticket, source);
        } else if let (Some(_), State { link: Some(link), regions, .. }) =
            (&self.poll, &mut *self.state)
            && source.len == target.len
            && source.len <= CHUNK
            && let Ok(local) = regions.span(source, 0)
        {
            let mut is_taken = false;
            let copied = link.copy_once(target, IBV_ACCESS_LOCAL_WRITE, local, || {
                is_taken = offer.take(ticket);
                is_taken
            });
            link.leave_lane();
            if is_taken {
                offer.end(ticket, matches!(copied, Ok(true)));
                self.moved = true;
            }
        }
    }
}
