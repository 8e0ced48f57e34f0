//! The handles on an XRC receive QP, which other processes can hold too. It ends with the last.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use anyverbs_sys::*;

use super::{Engine, Qp};
use crate::error::{Error, Result};
use crate::host::{Host, Peer};
use crate::qp::QpConfig;
use crate::shm::XrcTarget;

/// How long opening one waits for the process that made it.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

fn entry(config: &QpConfig) -> &XrcTarget {
    config.nic.host.directory.target(config.qp_num)
}

pub(super) fn list_target(config: &QpConfig) {
    let entry = entry(config);
    entry.handles.store(XrcTarget::CREATOR, Relaxed);
    entry.qp_state.store(IBV_QPS_RESET.0, Relaxed);
    entry.domain.store(config.domain, Release);
}

pub(super) fn unlist_target(config: &QpConfig) {
    entry(config).domain.store(0, Relaxed);
}

pub(super) fn release_creator(config: &QpConfig) {
    entry(config).handles.fetch_and(!XrcTarget::CREATOR, SeqCst);
}

/// Returns whether the QP still has a handle.
pub(super) fn publish_state(config: &QpConfig, qp_state: ibv_qp_state) -> bool {
    entry(config).qp_state.store(qp_state.0, Release);
    entry(config).handles.load(Acquire) != 0
}

/// A handle from `ibv_open_qp`, in this process or another.
pub(crate) struct XrcHandle {
    peer: Arc<Peer>,
    qp_num: u32,
    domain: u64,
}

impl XrcHandle {
    pub(crate) fn open(host: &Host, domain: u64, qp_num: u32) -> Result<Self> {
        let is_held = |peer: &Arc<Peer>| {
            let entry = peer.directory.target(qp_num);
            let one_more = |handles: u32| handles.checked_add(1).filter(|_| handles > 0);
            entry.domain.load(Acquire) == domain
                && entry.handles.fetch_update(SeqCst, SeqCst, one_more).is_ok()
        };
        let peer = host.peers.find(host, qp_num, HANDSHAKE_TIMEOUT).ok().filter(is_held);
        let absent =
            || Error::invalid(format_args!("the XRC domain has no receive queue pair {qp_num:#x}"));
        Ok(Self { peer: peer.ok_or_else(absent)?, qp_num, domain })
    }

    /// Nothing, if the target is no more.
    fn entry(&self) -> Option<&XrcTarget> {
        let entry = self.peer.directory.target(self.qp_num);
        (entry.domain.load(Acquire) == self.domain).then_some(entry)
    }

    pub(crate) fn qp_state(&self) -> ibv_qp_state {
        self.entry().map_or(IBV_QPS_ERR, |entry| ibv_qp_state(entry.qp_state.load(Acquire)))
    }

    /// The target itself, if it is in this process.
    pub(crate) fn local(&self, engine: &Engine) -> Option<Arc<Qp>> {
        engine.qp(self.qp_num).filter(|_| engine.host.owns(self.qp_num) && self.entry().is_some())
    }
}

impl Drop for XrcHandle {
    fn drop(&mut self) {
        if self.entry().is_some_and(|entry| entry.handles.fetch_sub(1, SeqCst) == 1) {
            self.peer.wake(self.qp_num);
        }
    }
}
