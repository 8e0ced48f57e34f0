//! Path migration: a second way to the peer, which a connection takes when its first fails.

use std::time::Duration;

use anyverbs_proto::timer;

use super::{Inner, timers};
use crate::error::Flaw;
use crate::sys::*;
use crate::{Result, Route};

/// A connection's alternate path.
///
/// Once both sides have loaded one and are [armed](MigrationState), the connection moves to it when
/// a request has used up its retries, or when either side asks. No message is lost or doubled, and
/// each side gets a [`PathMigrated`](crate::EventKind::PathMigrated) event.
///
/// Retries start again on the new path. Both sides then have no alternate path, and can load
/// another. An armed peer whose own alternate path is a different one gets
/// [`PathMigrationFailed`](crate::EventKind::PathMigrationFailed). `soft0` also migrates from
/// [`Rearm`](MigrationState::Rearm), so that a first path which never worked is replaced.
///
/// ```
/// # use anyverbs::*;
/// let device = DeviceOptions::new().name("soft0").ports(2).open()?;
/// # let (pd, cq) = (device.alloc_pd()?, device.create_cq(16)?);
/// # let (ours, theirs) = (pd.create_qp(&cq)?, pd.create_qp(&cq)?);
/// # let (to_us, to_them) = (ours.endpoint(), theirs.endpoint());
/// # let (mut ours, mut theirs) = (ours.connect(&to_them)?, theirs.connect(&to_us)?);
/// # let their_port = &device.query_ports()?[1];
/// let route = device.route(2, their_port.gids[0].gid, their_port.lid)?;
/// let arm = QpChange::new().alt_path(AltPath::new(route)).migration(MigrationState::Rearm);
/// ours.modify(&arm)?;
/// theirs.modify(&arm)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias("IBV_QP_ALT_PATH", "APM"))]
pub struct AltPath {
    /// The way to the peer, and the port that it starts at.
    #[doc(alias("alt_ah_attr", "alt_port_num"))]
    pub route: Route,
    /// The partition, as an index into that port's keys.
    #[doc(alias = "alt_pkey_index")]
    pub pkey_index: u16,
    /// The [timeout](crate::ConnectOptions::timeout) along it.
    #[doc(alias = "alt_timeout")]
    pub timeout: Option<Duration>,
}

impl AltPath {
    /// A path along `route`, in the first partition, with a timeout of 2.1 s.
    pub fn new(route: Route) -> Self {
        Self { route, pkey_index: 0, timeout: Some(timers::DEFAULT_TIMEOUT) }
    }

    pub(super) fn from_raw(attr: &ibv_qp_attr) -> Option<Self> {
        Some(Self {
            route: Route { port: attr.alt_port_num, ..Route::from_raw(&attr.alt_ah_attr)? },
            pkey_index: attr.alt_pkey_index,
            timeout: timer::ack_timeout(attr.alt_timeout),
        })
    }

    pub(super) fn store(&self, qp: &Inner, attr: &mut ibv_qp_attr) -> Result<(), Flaw> {
        qp.device.check_port(self.route.port)?;
        qp.device.check_pkey_index("alt_pkey_index", self.pkey_index)?;
        (attr.alt_port_num, attr.alt_pkey_index) = (self.route.port, self.pkey_index);
        attr.alt_timeout = timers::timeout_code("alt_timeout", self.timeout)?;
        attr.alt_ah_attr = self.route.to_raw(&qp.device)?;
        Ok(())
    }
}

/// Whether a connection is ready to move to its [`AltPath`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias("ibv_mig_state", "path_mig_state"))]
pub enum MigrationState {
    /// It has one path, as at first and after a migration. Setting this while it is armed migrates.
    Migrated,
    /// It has an alternate path, and waits to hear that the peer has too. Setting this arms it.
    Rearm,
    /// Both sides are ready.
    Armed,
}

impl MigrationState {
    pub(super) fn from_raw(raw: ibv_mig_state) -> Self {
        match raw {
            IBV_MIG_REARM => Self::Rearm,
            IBV_MIG_ARMED => Self::Armed,
            _ => Self::Migrated,
        }
    }

    pub(super) fn to_raw(self) -> ibv_mig_state {
        match self {
            Self::Migrated => IBV_MIG_MIGRATED,
            Self::Rearm => IBV_MIG_REARM,
            Self::Armed => IBV_MIG_ARMED,
        }
    }
}
