//! A QP's end of its path, and migration to the alternate one.

use std::net::{IpAddr, Ipv6Addr};

use anyverbs_proto::Cause;
use anyverbs_proto::migration::{self, PeerPath, Step};
use anyverbs_sys::*;

use super::QpCore;
use crate::shm::{PathEnd, to_port};

impl QpCore {
    fn end_of(&self, attr: &ibv_qp_attr) -> PathEnd {
        let (nic, fabric) = (&self.config.nic, &self.config.nic.fabric);
        PathEnd {
            pkey: fabric.pkey(attr.pkey_index),
            port: fabric.port_map.wire_number(attr.port_num),
            ethernet_ports: if fabric.is_infiniband { 0 } else { fabric.port_map.host_ports() },
            to_port: match nic.faults.is_down(attr.port_num) {
                true => to_port::DOWN,
                false => nic.port_at(&attr.ah_attr),
            },
            mtu: attr.path_mtu.0 as u8,
            migration: attr.path_mig_state.0 as u8,
            migrations: self.migrations,
        }
    }

    pub(crate) fn path(&self) -> PathEnd {
        self.path
    }

    /// The address of its peer, if that is on another host or reached through UDP.
    pub(crate) fn remote_peer(&self) -> Option<IpAddr> {
        let (nic, dgid) = (&self.config.nic, Ipv6Addr::from(self.attr.ah_attr.grh.dgid));
        let is_connected = !nic.fabric.is_infiniband && !dgid.is_unspecified();
        let is_remote = is_connected && (self.counters.uses_udp || !nic.gids.is_local(dgid));
        is_remote.then(|| dgid.to_canonical())
    }

    /// If our own link is down, that is why the network has brought no answer.
    pub(super) fn blame_link(&self, cause: Cause) -> Cause {
        let is_silence = matches!(cause, Cause::NoAnswer | Cause::PeerFellSilent | Cause::NoRoute);
        let is_down = || self.config.nic.gids.current().port(self.attr.port_num).is_link_down;
        if is_silence && is_down() { Cause::PortDown } else { cause }
    }

    /// Works out the path again, after a change of attributes or faults.
    pub(crate) fn update_path(&mut self) -> PathEnd {
        self.path = self.end_of(&self.attr);
        self.path
    }

    /// Catches up with what a peer in shared memory has done about migration. Returns whether our
    /// end has changed, and so must be published again.
    pub(crate) fn follow_path(&mut self, theirs: PathEnd) -> bool {
        let (ours, state) = (self.path, self.attr.path_mig_state);
        if theirs.is_behind(ours) {
            return false;
        }
        let is_migrated = ours.is_behind(theirs);
        self.migrations = theirs.migrations;
        if state != IBV_MIG_MIGRATED && (is_migrated || theirs.migration != 0) {
            let on_alternate = self.end_of(&migration::migrated(&self.attr)).meets(theirs);
            let peer_path = PeerPath { is_migrated, on_primary: ours.meets(theirs), on_alternate };
            // The count leaves no doubt that the peer was armed, though we may not have seen it.
            self.take_step(migration::step(
                if is_migrated { IBV_MIG_ARMED } else { state },
                peer_path,
            ));
        }
        is_migrated || self.attr.path_mig_state != state
    }

    pub(crate) fn take_step(&mut self, step: Step) {
        match step {
            Step::Stay => {}
            Step::Arm => self.attr.path_mig_state = IBV_MIG_ARMED,
            Step::Follow => {
                self.attr = migration::migrated(&self.attr);
                self.raise(IBV_EVENT_PATH_MIG);
                // The retries begin anew.
                self.note_progress();
            }
            Step::Refuse => self.raise(IBV_EVENT_PATH_MIG_ERR),
        }
    }

    /// Whether the alternate path may cure a failure with `cause`.
    pub(crate) fn can_fail_over(&self, cause: Cause) -> bool {
        cause.status() == IBV_WC_RETRY_EXC_ERR
            && !matches!(cause, Cause::PeerGone | Cause::InjectedRetry)
            && self.attr.path_mig_state != IBV_MIG_MIGRATED
    }

    /// Migrates on our own initiative, which the peer then follows.
    pub(crate) fn migrate(&mut self) {
        self.migrations = self.migrations.wrapping_add(1);
        self.take_step(Step::Follow);
    }
}
