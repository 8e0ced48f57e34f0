//! Asking a peer on this host to switch to UDP.
//!
//! Shared memory has no packets to lose or to trace. So a QP that wants packets leaves its number
//! in its peer's directory, and the peer switches before anything has been sent.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::error::Result;
use crate::host::Peer;
use crate::nic::Nic;
use crate::qp::QpConfig;

/// What a UD QP puts in the place of a request: it listens, or even wants every sender to use UDP.
const LISTENS: u32 = 1 << 30;
const UDP_REQUIRED: u32 = 1 << 31;

/// How a datagram goes to a QP on this host.
#[derive(PartialEq, Eq)]
pub(in crate::transport) enum Way {
    Ring,
    Packet,
    /// As a packet, once the receiver listens.
    Later,
}

/// It is withdrawn when dropped.
pub(super) struct UdpSwitchRequest {
    peer: Arc<Peer>,
    from: u32,
    to: u32,
}

impl UdpSwitchRequest {
    /// Gives nothing until the process of `to` has answered the handshake.
    pub(super) fn new(config: &QpConfig, to: u32) -> Option<Self> {
        let host = &config.nic.host;
        let peer = host.peers.find(host, to, Duration::ZERO).ok()?;
        peer.directory.udp_switch(to).store(config.qp_num, SeqCst);
        peer.wake(to);
        Some(Self { peer, from: config.qp_num, to })
    }
}

impl Drop for UdpSwitchRequest {
    fn drop(&mut self) {
        let _ =
            self.peer.directory.udp_switch(self.to).compare_exchange(self.from, 0, SeqCst, Relaxed);
    }
}

/// The QP that asks the one with `config` to use UDP.
pub(crate) fn requester(config: &QpConfig) -> Option<u32> {
    let word = config.nic.host.directory.udp_switch(config.qp_num).load(SeqCst);
    (![0, LISTENS, UDP_REQUIRED].contains(&word)).then_some(word)
}

#[inline(always)]
pub(in crate::transport) fn allows_ring(nic: &Nic, peer: &Peer, qp_num: u32) -> bool {
    peer.directory.udp_switch(qp_num).load(SeqCst) != UDP_REQUIRED && !nic.wants_packets()
}

pub(in crate::transport) fn way_to(sender: &QpConfig, peer: &Peer, qp_num: u32) -> Way {
    let word = peer.directory.udp_switch(qp_num);
    if allows_ring(&sender.nic, peer, qp_num) {
        return Way::Ring;
    } else if [LISTENS, UDP_REQUIRED].contains(&word.load(SeqCst)) {
        return Way::Packet;
    }
    let _ = word.compare_exchange(0, sender.qp_num, SeqCst, Relaxed);
    peer.wake(qp_num);
    Way::Later
}

/// Opens the sockets of a UD QP on `port` if anyone wants that, and says so to its senders.
/// `is_needed` says that some can reach it in no other way.
pub(crate) fn listen_if_wanted(config: &QpConfig, port: u8, is_needed: bool) -> Result<()> {
    let (nic, word) = (&config.nic, config.nic.host.directory.udp_switch(config.qp_num));
    let is_required = nic.wants_packets();
    let is_wanted = is_required || nic.settings.wants_network() || word.load(SeqCst) != 0;
    if is_wanted || (is_needed && !nic.fabric.is_infiniband) {
        // An IPv6 address cannot be bound while it is being checked, so only the first must work.
        let opened: Vec<_> = nic
            .gids
            .current()
            .port(port)
            .primary()
            .map(|gid| config.socket_towards(gid, gid.address).map(drop))
            .collect();
        opened.into_iter().next().unwrap_or(Ok(()))?;
        word.store(if is_required { UDP_REQUIRED } else { LISTENS }, SeqCst);
    }
    Ok(())
}
