//! Automatic path migration: how a queue pair reacts to its peer's migration state.
//!
//! Each packet says whether its sender is in the Migrated state. That arms a queue pair whose peer
//! has an alternate path too, and makes an armed one follow its peer there.

use anyverbs_sys::*;

/// What is known of the peer, from a packet or otherwise.
#[derive(Clone, Copy, Debug)]
pub struct PeerPath {
    /// Whether it is in the Migrated state.
    pub is_migrated: bool,
    /// Whether it is at the other end of our primary path.
    pub on_primary: bool,
    /// Whether it is at the other end of our alternate path, which may be the same.
    pub on_alternate: bool,
}

/// What to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing.
    Stay,
    /// Move from Rearm to Armed.
    Arm,
    /// Make the alternate path the primary one.
    Follow,
    /// Report that the peer has moved to a path which is not our alternate one.
    Refuse,
}

/// The step for a queue pair in `state`.
pub fn step(state: ibv_mig_state, peer_path: PeerPath) -> Step {
    match (state, peer_path.is_migrated) {
        (IBV_MIG_REARM, false) if peer_path.on_primary => Step::Arm,
        // On the primary path, this is a peer that has yet to be rearmed.
        (IBV_MIG_REARM, true) if peer_path.on_alternate && !peer_path.on_primary => Step::Follow,
        (IBV_MIG_ARMED, true) if peer_path.on_alternate => Step::Follow,
        (IBV_MIG_ARMED, true) => Step::Refuse,
        _ => Step::Stay,
    }
}

/// `attr` once its alternate path has become the primary one, which leaves it none.
pub fn migrated(attr: &ibv_qp_attr) -> ibv_qp_attr {
    ibv_qp_attr {
        path_mig_state: IBV_MIG_MIGRATED,
        ah_attr: attr.alt_ah_attr,
        pkey_index: attr.alt_pkey_index,
        port_num: attr.alt_port_num,
        timeout: attr.alt_timeout,
        alt_ah_attr: ibv_ah_attr::default(),
        alt_pkey_index: 0,
        alt_port_num: 0,
        alt_timeout: 0,
        ..*attr
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer_path(is_migrated: bool, on_primary: bool, on_alternate: bool) -> PeerPath {
        PeerPath { is_migrated, on_primary, on_alternate }
    }

    #[test]
    fn rearmed_end_waits_for_its_peer_even_if_both_paths_are_the_same() {
        assert_eq!(step(IBV_MIG_REARM, peer_path(true, true, true)), Step::Stay);
        assert_eq!(step(IBV_MIG_REARM, peer_path(false, true, true)), Step::Arm);
        assert_eq!(step(IBV_MIG_ARMED, peer_path(true, true, true)), Step::Follow);
    }

    #[test]
    fn late_packet_on_the_old_path_does_not_lead_back_to_it() {
        for state in [IBV_MIG_MIGRATED, IBV_MIG_REARM, IBV_MIG_ARMED] {
            assert_eq!(step(state, peer_path(false, false, true)), Step::Stay);
        }
    }

    #[test]
    fn only_an_armed_end_reports_a_move_to_an_unknown_path() {
        assert_eq!(step(IBV_MIG_ARMED, peer_path(true, false, false)), Step::Refuse);
        assert_eq!(step(IBV_MIG_MIGRATED, peer_path(true, false, true)), Step::Stay);
    }
}
