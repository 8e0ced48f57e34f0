//! The credits of a UD QP over UDP, for each QP that it sends to or receives from.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::sync::Arc;

use anyverbs_proto::Psn;
use anyverbs_proto::transport::{Credits, Receipts};

use crate::os::udp::IpFields;
use crate::qp::{QpCore, now};
use crate::transport::credit::{self, Occasion};
use crate::udp::{Packets, TxBatch, UdpSocket};

/// With more peers than this it starts afresh, which costs each a window at most.
const MAX_PEERS: usize = 1 << 14;

/// A GID and a QP's number.
type Peer = (Ipv6Addr, u32);

#[derive(Default)]
pub(super) struct Flows {
    receivers: BTreeMap<Peer, Credits>,
    senders: BTreeMap<Peer, Receipts>,
    /// The senders whose credit is due, and the sockets that they send to.
    due: Vec<(Peer, Arc<UdpSocket>)>,
    /// Whether a card has sent to it, or a receiver has given no credit at all. Other peers are
    /// probably cards too, so none is waited for before its first credit.
    has_met_card: bool,
    pub(super) is_waiting: bool,
}

impl Flows {
    pub(super) fn may_send(&mut self, to: Peer) -> bool {
        let credits = self.receivers.get_mut(&to);
        self.is_waiting = credits.is_some_and(|credits| {
            if self.has_met_card && !credits.are_flowing() {
                credits.turn_off();
            }
            let may_send = credits.may_send(now());
            self.has_met_card |= credits.are_unknown_to_receiver();
            !may_send
        });
        !self.is_waiting
    }

    pub(super) fn note_sent(&mut self, to: Peer, psn: Psn, mtu: u32, socket: &UdpSocket) {
        if self.receivers.len() > MAX_PEERS {
            self.receivers.clear();
        }
        self.receivers.entry(to).or_insert_with(|| Credits::new(mtu, socket.budget)).note_sent(psn);
    }

    pub(super) fn take_credit(&mut self, credit: &Packets) {
        if let Some(credits) = self.receivers.get_mut(&(credit.from, credit.header.src_qp)) {
            credits.take(credit.header);
        }
    }

    pub(super) fn note_received(&mut self, packet: &Packets) {
        self.has_met_card |= !packet.is_from_soft0;
        if !packet.is_from_soft0 || packet.socket.is_group() {
            return;
        } else if self.senders.len() > MAX_PEERS {
            self.senders.clear();
            self.due.clear();
        }
        let from = (packet.from, packet.header.src_qp);
        let receipts = self.senders.entry(from).or_default();
        let was_due = receipts.is_due();
        receipts.note(packet.header);
        if receipts.is_due() && !was_due {
            self.due.push((from, Arc::clone(packet.socket)));
        }
    }

    /// Sends the credits that are due. Returns whether it withholds them instead.
    pub(super) fn give_credits(&mut self, core: &QpCore, occasion: Occasion) -> bool {
        if self.due.is_empty() || !credit::is_allowed(core, occasion) {
            return !self.due.is_empty();
        }
        let pkey = core.config.nic.fabric.pkey(core.attr.pkey_index);
        for ((gid, qp_num), socket) in self.due.drain(..) {
            let Some(receipts) = self.senders.get_mut(&(gid, qp_num)) else { continue };
            TxBatch::new(&socket, socket.path(gid, IpFields::default()))
                .with_faults(core.tx_faults(core.attr.port_num))
                .push_bare(&receipts.take_credit(core.config.qp_num, qp_num, pkey));
        }
        false
    }
}
