//! UD and raw-packet QPs, which have no one peer.
//!
//! In shared memory a datagram travels as one fragment: its GRH, and then its payload. A short
//! one that differs from the last only in its payload is eager instead, and takes just a slot.

mod channel;
mod flows;
mod frames;
mod outbound;
mod packets;
mod route;

use std::sync::Arc;

use channel::DatagramChannel;
use outbound::Outbound;

use super::shm::Senders;
use super::{Occasion, RxProbe, Wait};
use crate::cq::Sink;
use crate::error::Result;
use crate::qp::{Failure, QpCore};
use crate::shm::NotifyMode;
use crate::types::QpType;
use crate::udp::Packets;
use crate::wq::SendList;

pub(crate) struct Datagram {
    pub(super) senders: Senders<DatagramChannel>,
    pub(super) outbound: Outbound,
}

impl Datagram {
    pub(super) fn open(core: &mut QpCore, probe: &Arc<RxProbe>) -> Result<Self> {
        Ok(Self { senders: Senders::open(core, probe)?, outbound: Outbound::default() })
    }

    /// Sends the leading datagrams of `list` that need not wait in the send queue. Returns what
    /// that queue waits for, if it has sent all.
    #[inline(never)]
    pub(crate) fn post(&mut self, core: &mut QpCore, list: &mut impl SendList) -> Wait {
        if core.sq.len() == 0 && core.sq.room() > 0 && list.may_begin(&core.sq) {
            while matches!(list.front(), Some(request) if self.outbound.post(core, &request).is_some())
            {
                list.advance();
            }
            // The ticks wake receivers that are not polling.
            core.request_ticks();
        }
        if core.sq.len() == 0 { Wait::Nothing } else { Wait::Poll }
    }

    pub(super) fn start(&mut self, core: &mut QpCore) -> Result<(), Failure> {
        core.request_ticks();
        core.start_sends(|core| match core.config.qp_type {
            QpType::Raw => frames::send(&mut self.outbound, core),
            _ => self.outbound.send_datagram(core),
        })
    }

    #[inline(never)]
    pub(super) fn progress(
        &mut self,
        core: &mut QpCore,
        sink: &mut Sink,
        mode: Option<NotifyMode>,
    ) -> Result<bool, Failure> {
        self.senders.progress(core, sink, (mode, false), || self.outbound.expect_reply())
    }

    /// Takes a packet from the network. Returns false if it is dropped.
    pub(crate) fn receive_packet(
        &mut self,
        core: &mut QpCore,
        packet: &mut Packets,
    ) -> Result<bool, Failure> {
        packets::receive(core, &mut self.outbound.flows, packet)
    }

    /// Sends the credits that are due. Returns whether it withholds them instead.
    pub(crate) fn answer(&mut self, core: &QpCore, occasion: Occasion) -> bool {
        self.outbound.flows.give_credits(core, occasion)
    }

    pub(super) fn awaits_receive(&mut self) -> bool {
        self.senders.active_channels().any(|channel| channel.awaits_receive())
    }

    pub(super) fn publish(&mut self, core: &mut QpCore) {
        self.senders.rx.publish(core);
        self.outbound.forget_routes();
    }

    pub(super) fn close(&mut self, core: &mut QpCore) {
        self.outbound = Outbound::default();
        self.senders.close(core);
    }
}
