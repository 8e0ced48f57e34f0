//! Asking a peer's connection manager whether its host is up. No queue pair takes part.
//!
//! That is enough for a peer on a card, whose kernel disconnects when the process dies.

use std::net::SocketAddr;
use std::time::Duration;

use super::line::Phase;
use super::{Switchboard, await_peer};
use crate::sys::rdma_conn_param;
use crate::{Device, Error, ErrorKind, Result};

const ACTION: &str = "probe the peer";
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Fails only if the host of `peer` has been silent or unreachable for all of `patience`.
pub(crate) async fn probe_host(
    device: &Device,
    peer: SocketAddr,
    patience: Duration,
) -> Result<()> {
    let answer = async {
        while request(device, peer, patience).await.is_err_and(|error| {
            matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable)
        }) {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    };
    await_peer(patience, answer).await.ok_or_else(|| {
        let reason = format!("{} has not answered in {patience:.1?}", peer.ip());
        Error::new(ErrorKind::TimedOut, ACTION, reason)
    })
}

/// Asks to connect to port 0, where nothing can listen. A host that is up refuses.
async fn request(device: &Device, mut peer: SocketAddr, limit: Duration) -> Result<()> {
    peer.set_port(0);
    let line = Switchboard::open_line(device)?;
    line.call(ACTION, |id| id.resolve_addr(ACTION, peer, limit))?;
    line.reach(ACTION, Phase::HasAddress).await?;
    line.call(ACTION, |id| id.resolve_route(ACTION, limit))?;
    line.reach(ACTION, Phase::HasRoute).await?;
    // The number of a connected queue pair would have the peer end that connection as stale.
    // Number 1 is never an RC queue pair's.
    line.call(ACTION, |id| {
        id.connect(ACTION, rdma_conn_param { qp_num: 1, ..Default::default() }, &[])
    })?;
    line.reach(ACTION, Phase::Answered).await.map(drop)
}
