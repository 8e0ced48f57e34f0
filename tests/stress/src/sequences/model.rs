//! The model's queues and states: which calls are refused, and what is flushed.
//!
//! It follows the InfiniBand specification, and shares no code with the device.

use std::collections::{BTreeSet, VecDeque};
use std::mem::take;
use std::ops::Range;

use anyverbs_sys::*;
use libc::{EINVAL, ENOMEM};

use super::situation::Situation;
use super::step::{ConnAttrs, ENDS, Receive, Region, Request, Setup, Step, total};
use crate::qp::{CONNECT_STATES, Refusal};

pub(super) struct Model<'a> {
    pub(super) setup: &'a Setup,
    /// What the device granted. With a shared receive queue, `max_recv_wr` is its depth.
    pub(super) cap: ibv_qp_cap,
    pub(super) port_mtu: usize,
    pub(super) sides: [Side; 2],
    pub(super) ends: [End; ENDS],
    /// What the latest step has met.
    pub(super) met: BTreeSet<Situation>,
}

pub(super) struct Side {
    pub(super) memory: Vec<u8>,
    /// Where the latest step may have left any bytes, as in the buffer of a failed READ.
    pub(super) undefined: Vec<Range<usize>>,
    pub(super) regions: [Region; 6],
}

pub(super) struct End {
    pub(super) state: ibv_qp_state,
    pub(super) attrs: ConnAttrs,
    /// Whether it has dropped a UC WRITE of several packets for want of a receive.
    pub(super) has_cut_message: bool,
    /// The id of the last request that was held in SQD.
    pub(super) last_held: Option<u64>,
    /// The id of the last request that was in the queue in RTS. Those up to it go on in SQD.
    pub(super) last_started: Option<u64>,
    /// The ids of those that have been fenced behind a read or an atomic.
    pub(super) fenced: BTreeSet<u64>,
    pub(super) sends: VecDeque<Request>,
    /// The first two ends hold their sides' shared receive queues.
    receives: VecDeque<Receive>,
    /// The completions that the device has yet to show: of sends, and of receives.
    pub(super) due: [VecDeque<Due>; 2],
}

impl Default for End {
    fn default() -> Self {
        let (attrs, last_held, sends, receives, due) = Default::default();
        Self {
            state: IBV_QPS_RESET,
            attrs,
            has_cut_message: false,
            last_held,
            last_started: None,
            fenced: BTreeSet::new(),
            sends,
            receives,
            due,
        }
    }
}

/// A completion. Whatever is `None` is not defined.
#[derive(Debug, Default)]
pub(super) struct Due {
    pub(super) id: u64,
    /// Any one of these, as a request with two errors may fail of either.
    pub(super) statuses: Vec<ibv_wc_status>,
    pub(super) opcode: Option<ibv_wc_opcode>,
    pub(super) len: Option<usize>,
    pub(super) immediate: Option<u32>,
    /// The end that sent a datagram.
    pub(super) from: Option<usize>,
}

impl Due {
    pub(super) fn new(id: u64, statuses: &[ibv_wc_status]) -> Self {
        Self { id, statuses: statuses.to_vec(), ..Self::default() }
    }
}

impl Model<'_> {
    /// Takes a step and all that follows from it. Returns what the call must return.
    pub(super) fn take(&mut self, step: &Step) -> Result<(), Refusal> {
        self.met.clear();
        self.sides.iter_mut().for_each(|side| side.undefined.clear());
        let outcome = match *step {
            Step::Connect { pair, attrs, steps } => {
                for (end, steps) in (2 * pair..).zip(steps) {
                    self.enter(end, IBV_QPS_RESET);
                    (self.ends[end].state, self.ends[end].attrs) =
                        (CONNECT_STATES[steps - 1], attrs);
                }
                Ok(())
            }
            Step::Modify { end, to } => self.modify(end, to),
            Step::Send { end, ref chain } => self.post(chain, |it, wr| it.post_send(end, wr)),
            Step::Receive { end, ref chain } => self.post(chain, |it, wr| it.post_receive(end, wr)),
            Step::Deregister { side, region } => {
                self.sides[side].regions[region].is_registered = false;
                Ok(())
            }
        };
        (0..ENDS).for_each(|end| self.work(end));
        outcome
    }

    pub(super) fn meet(&mut self, situation: Situation) {
        self.met.insert(situation);
    }

    /// Whether the latest step gave up a request whose packets may still be on their way.
    pub(super) fn has_abandoned(&self) -> bool {
        self.met.contains(&Situation::Flushed) || self.met.contains(&Situation::RnrRetriesExceeded)
    }

    pub(super) fn receives(&mut self, end: usize) -> &mut VecDeque<Receive> {
        &mut self.ends[if self.setup.has_srq { end % 2 } else { end }].receives
    }

    fn post<W>(
        &mut self,
        chain: &[W],
        post: impl Fn(&mut Self, &W) -> Result<(), (Situation, i32)>,
    ) -> Result<(), Refusal> {
        chain.iter().enumerate().try_for_each(|(index, request)| {
            post(self, request).map_err(|(situation, errno)| {
                self.meet(situation);
                Refusal { errno, index }
            })
        })
    }

    /// Why `end` would refuse a request that comes after `ahead` more in its chain.
    pub(super) fn refusal_reason(
        &self,
        end: usize,
        request: &Request,
        ahead: usize,
    ) -> Option<(Situation, i32)> {
        let End { state, sends, .. } = &self.ends[end];
        let is_inline = request.flags & IBV_SEND_INLINE != 0;
        Some(if matches!(*state, IBV_QPS_RESET | IBV_QPS_INIT | IBV_QPS_RTR) {
            (Situation::SendBeforeReady, EINVAL)
        } else if !request.verb.suits(self.setup.qp_type) {
            (Situation::BadOpcode, EINVAL)
        } else if request.list.len() > self.cap.max_send_sge as usize {
            (Situation::TooManyEntries, EINVAL)
        } else if is_inline && total(&request.list) > self.cap.max_inline_data as usize {
            (Situation::InlineTooLong, EINVAL)
        } else if sends.len() + ahead == self.cap.max_send_wr as usize {
            (Situation::SendQueueFull, ENOMEM)
        } else {
            return None;
        })
    }

    fn post_send(&mut self, end: usize, request: &Request) -> Result<(), (Situation, i32)> {
        if request.verb.is_atomic() && !request.target.at.is_multiple_of(8) {
            self.meet(Situation::MisalignedPost);
        }
        self.refusal_reason(end, request, 0).map_or(Ok(()), Err)?;
        self.ends[end].sends.push_back(request.clone());
        if matches!(self.ends[end].state, IBV_QPS_SQE | IBV_QPS_ERR) {
            self.meet(Situation::SendAfterError);
            self.flush_sends(end);
        }
        Ok(())
    }

    fn post_receive(&mut self, end: usize, receive: &Receive) -> Result<(), (Situation, i32)> {
        let state = (!self.setup.has_srq).then_some(self.ends[end].state);
        if state == Some(IBV_QPS_RESET) {
            return Err((Situation::ReceiveInReset, EINVAL));
        } else if self.receives(end).len() == self.cap.max_recv_wr as usize {
            return Err((Situation::ReceiveQueueFull, ENOMEM));
        }
        self.receives(end).push_back(receive.clone());
        if state == Some(IBV_QPS_ERR) {
            self.meet(Situation::ReceiveAfterError);
            self.enter(end, IBV_QPS_ERR);
        }
        Ok(())
    }

    fn modify(&mut self, end: usize, to: ibv_qp_state) -> Result<(), Refusal> {
        match (self.ends[end].state, to) {
            (from, IBV_QPS_ERR) if from != IBV_QPS_RESET => {}
            (_, IBV_QPS_RESET) | (IBV_QPS_RESET | IBV_QPS_INIT, IBV_QPS_INIT) => {}
            (IBV_QPS_RTR | IBV_QPS_RTS, IBV_QPS_RTS) | (IBV_QPS_RTS | IBV_QPS_SQD, IBV_QPS_SQD) => {
            }
            (IBV_QPS_INIT, IBV_QPS_RTR) if self.ends[end ^ 1].sends.is_empty() => {}
            (IBV_QPS_INIT, IBV_QPS_RTR) => self.meet(Situation::PeerCameLate),
            (IBV_QPS_SQD, IBV_QPS_RTS) => {
                self.ends[end].last_held = self.ends[end].sends.back().map(|request| request.id);
            }
            (IBV_QPS_SQE, IBV_QPS_RTS) => self.meet(Situation::Recovered),
            _ => {
                self.meet(Situation::BadTransition);
                return Err(Refusal { errno: EINVAL, index: 0 });
            }
        }
        self.enter(end, to);
        Ok(())
    }

    pub(super) fn enter(&mut self, end: usize, state: ibv_qp_state) {
        let End { state: from, sends, last_started, .. } = &self.ends[end];
        let is_draining = sends.front().is_some_and(|oldest| Some(oldest.id) <= *last_started);
        if *from == IBV_QPS_SQD && is_draining && state != IBV_QPS_ERR {
            self.meet(Situation::Draining);
        }
        self.ends[end].state = state;
        if matches!(state, IBV_QPS_RESET | IBV_QPS_SQE | IBV_QPS_ERR) {
            self.flush_sends(end);
        }
        if matches!(state, IBV_QPS_RESET | IBV_QPS_ERR) && !self.setup.has_srq {
            let End { receives, due, .. } = &mut self.ends[end];
            due[1].extend(receives.drain(..).map(|it| Due::new(it.id, &[IBV_WC_WR_FLUSH_ERR])));
        }
        if state == IBV_QPS_RESET {
            self.ends[end] = End { receives: take(&mut self.ends[end].receives), ..End::default() };
        }
    }

    fn flush_sends(&mut self, end: usize) {
        if let Some(oldest) = self.ends[end].sends.front().cloned() {
            self.meet(Situation::Flushed);
            self.leave_unfinished(&oldest);
        }
        let End { sends, due, .. } = &mut self.ends[end];
        due[0].extend(sends.drain(..).map(|it| Due::new(it.id, &[IBV_WC_WR_FLUSH_ERR])));
    }
}
