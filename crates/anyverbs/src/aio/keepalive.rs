//! Finding out that a silent peer is gone. A reliable connection learns that only from a request.
//!
//! The probe is an empty WRITE, which needs no key. `soft0` ACKs it whatever the access flags.
//! A card does not, so a side that denies WRITEs there says so in the handshake, and its host is
//! probed.

use std::sync::Weak;
use std::time::Duration;

use anyverbs_soft::extensions::PROBE_ADDRESS;

use super::driver::Driver;
use crate::cm::probe_host;
use crate::{RemoteMemory, SendRequest};

/// Probes after each `interval` in which no message came, until the connection ends.
pub(super) async fn run(weak: Weak<Driver>, interval: Duration) {
    loop {
        tokio::time::sleep(interval).await;
        let Some(driver) = weak.upgrade().filter(|it| !it.send_permits.is_closed()) else { return };
        if std::mem::take(&mut driver.state().has_received) {
            continue;
        }
        if !driver.link.refuses_probes {
            // A failure ends the connection. A full send queue needs no probe.
            let probe = SendRequest::write(b"", RemoteMemory::new(PROBE_ADDRESS, 0, 0));
            drop(driver.post("probe the peer", &mut driver.send_permits.try_acquire().ok(), probe));
        } else if let Some(timeout) = total_timeout(&driver) {
            let (device, peer) = (driver.state().qp.device().clone(), driver.link.peer);
            // The wait must not keep a connection open that the program has dropped.
            drop(driver);
            if let Err(error) = probe_host(&device, peer, timeout).await
                && let Some(driver) = weak.upgrade()
                && !driver.state().has_received
            {
                driver.fail(error);
            }
        }
    }
}

/// How long a request would wait for a silent peer, unless that is for ever.
fn total_timeout(driver: &Driver) -> Option<Duration> {
    let attributes = driver.state().qp.query().ok()?;
    Some(attributes.timeout? * (u32::from(attributes.retry_count) + 1))
}
