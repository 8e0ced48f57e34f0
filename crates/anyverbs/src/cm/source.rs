//! Choosing the address that a connection leaves from, and so its card.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::CmDispatcher;
use super::id::{Id, Phase};
use crate::{Device, Error, ErrorKind, Port, Result};

/// Makes an id that has resolved `peer`. It is on another device if only that has a route.
///
/// Without a `source` the routing table chooses. Of several cards in one subnet it always takes the
/// same, so the others then name their `port`'s address.
pub(super) async fn resolve(
    (device, port): (&Device, &Port),
    source: Option<IpAddr>,
    action: &str,
    mut peer: SocketAddr,
    limit: Duration,
) -> Result<Id> {
    let own = (!device.is_soft()).then(|| device.address_towards(port, peer.ip())).flatten();
    // The kernel finds no RoCE route through the loopback interface.
    if let Some(own) = own.filter(|own| peer.ip().is_loopback() && !own.is_loopback()) {
        peer.set_ip(own);
    }
    let from = async |source| {
        let id = CmDispatcher::create_id(device)?;
        id.call(action, |raw| raw.resolve_addr(action, source, peer, limit))?;
        id.wait_for_phase(action, Phase::HasAddress).await.map(|_| id)
    };
    if let Some(source) = source {
        if source.is_ipv4() != peer.is_ipv4() {
            let reason = format!("the source address {source} is of the other version of IP");
            return Err(Error::new(ErrorKind::Unreachable, action, reason));
        }
        return from(Some(source)).await.map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                let reason = format!("{} does not have the source address {source}", device.name());
                Error::new(ErrorKind::NotFound, action, reason)
            }
            _ => error,
        });
    }
    let routed = from(None).await;
    let is_elsewhere = match &routed {
        Ok(id) => id.call(action, |raw| Ok(raw.foreign_device()))?.is_some(),
        Err(error) => matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::NotFound),
    };
    match own {
        Some(own) if is_elsewhere => from(Some(own)).await.or(routed),
        _ => routed,
    }
}
