//! What an engine knows of its ports, peers and rails, and what it has counted.

use std::fmt;
use std::net::SocketAddr;

/// The state of an engine, from [`Engine::explain`](crate::Engine::explain). Its `Display` is for
/// people.
///
/// A peer is listed while it is connected or has transfers, and its counts begin then.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The names of its ports, as in `mlx5_0:1`.
    pub ports: Vec<String>,
    /// Why each other card or port is not used.
    pub unused: Vec<String>,
    /// The engines whose tickets it uses.
    pub peers: Vec<PeerReport>,
    /// The engines that use its tickets.
    pub holders: Vec<HolderReport>,
    /// How many of its leases have yet to be revoked.
    pub leases: usize,
    /// How often it has cut a holder off that did not confirm a revocation in time.
    pub fences: u64,
}

/// An engine whose tickets this one uses.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerReport {
    /// Where it listens.
    pub address: SocketAddr,
    /// Why there is no control connection, if there is none.
    pub why_disconnected: Option<String>,
    /// How many control connections there have been.
    pub connections: u64,
    /// How many transfers and notices have succeeded.
    pub succeeded: u64,
    /// How many have failed or been cancelled.
    pub failed: u64,
    /// The bytes of the writes that have succeeded.
    pub bytes_written: u64,
    /// The bytes of the reads that have succeeded.
    pub bytes_read: u64,
    /// The bytes that went from GPU to GPU, and on no rail.
    pub bytes_between_gpus: u64,
    /// Why bytes between two GPUs last had to go on the rails, if any had to.
    pub why_not_between_gpus: Option<String>,
    /// Every pair of a port here and a port there.
    pub rails: Vec<RailReport>,
}

/// A pair of ports.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RailReport {
    /// Our port and the peer's, as in `mlx5_0:1 -> mlx5_2:1`.
    pub name: String,
    /// Why it carries nothing, unless it is up.
    pub why_down: Option<String>,
    /// The bytes that it has moved.
    pub bytes: u64,
    /// The WRITEs and READs that those took.
    pub requests: u64,
    /// How often it has failed, or has not come up.
    pub failures: u64,
}

/// An engine that uses this one's tickets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HolderReport {
    /// Where its control connection comes from.
    pub address: SocketAddr,
    /// How many leases it has open.
    pub leases: usize,
    /// How many rails it has linked.
    pub rails: usize,
    /// The bytes that it has reported as written. It reports none for a [shared](crate::Memory::share) lease.
    pub bytes_written: u64,
    /// Likewise as read.
    pub bytes_read: u64,
}

impl PeerReport {
    pub(crate) fn new(address: SocketAddr) -> Self {
        Self {
            address,
            why_disconnected: None,
            connections: 0,
            succeeded: 0,
            failed: 0,
            bytes_written: 0,
            bytes_read: 0,
            bytes_between_gpus: 0,
            why_not_between_gpus: None,
            rails: Vec::new(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "ports: {}", self.ports.join(", "))?;
        self.unused.iter().try_for_each(|why| writeln!(f, "not used: {why}"))?;
        write!(f, "leases: {}; holders cut off: {}", self.leases, self.fences)?;
        self.peers.iter().try_for_each(|peer| write!(f, "\n{peer}"))?;
        self.holders.iter().try_for_each(|holder| write!(f, "\n{holder}"))
    }
}

impl fmt::Display for PeerReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, succeeded, failed, bytes_written, bytes_read, .. } = self;
        write!(f, "peer {address}: {succeeded} succeeded, {failed} failed; ")?;
        write!(f, "{bytes_written} bytes written, {bytes_read} read")?;
        self.why_disconnected.iter().try_for_each(|why| write!(f, "\n  not connected: {why}"))?;
        if self.bytes_between_gpus > 0 {
            write!(f, "\n  GPU to GPU: {} bytes", self.bytes_between_gpus)?;
        }
        self.why_not_between_gpus
            .iter()
            .try_for_each(|why| write!(f, "\n  not GPU to GPU: {why}"))?;
        self.rails.iter().try_for_each(|rail| write!(f, "\n  {rail}"))
    }
}

impl fmt::Display for RailReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, why_down, bytes, requests, failures } = self;
        write!(f, "{name}: {bytes} bytes in {requests} requests, {failures} failures; ")?;
        match why_down {
            None => f.write_str("up"),
            Some(why) => write!(f, "down: {why}"),
        }
    }
}

impl fmt::Display for HolderReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, leases, rails, bytes_written, bytes_read } = self;
        write!(f, "holder {address}: {leases} leases, {rails} rails; ")?;
        write!(f, "{bytes_written} bytes written, {bytes_read} read")
    }
}
