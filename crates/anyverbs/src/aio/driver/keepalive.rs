//! Finding out that a silent peer is gone. A reliable connection learns that only from a request.
//!
//! The probe is an empty WRITE, which needs no key. `soft0` ACKs it whatever the access flags.
//! A card does not, so a side that denies WRITEs there says so in the handshake, and its host is
//! probed.

use std::sync::Weak;
use std::time::Duration;

use anyverbs_soft::extensions::PROBE_ADDRESS;

use super::queues::PROBE;
use super::{Driver, Protocol, State};
use crate::cm::probe_host;
use crate::trace::event;
use crate::{RemoteMemory, SendRequest};

/// Probes after each `interval` in which no message came, until the connection ends.
pub(super) async fn run<P: Protocol>(weak: Weak<Driver<P>>, interval: Duration) {
    let received = |driver: &Driver<P>| driver.lock().core.queues.received();
    let mut seen = 0;
    loop {
        tokio::time::sleep(interval).await;
        let Some(driver) = weak.upgrade().filter(|it| it.lock().core.life.is_sending()) else {
            return;
        };
        if std::mem::replace(&mut seen, received(&driver)) != seen {
            continue;
        }
        event!(TRACE, peer = driver.link.peer, "probing a silent peer");
        if !driver.link.refuses_probes {
            driver.with(probe);
        } else if let Some(timeout) = total_timeout(&driver) {
            let (device, peer) = (driver.lock().core.queues.qp.device().clone(), driver.link.peer);
            // The wait must not keep a connection open that the program has dropped.
            drop(driver);
            if let Err(error) = probe_host(&device, peer, timeout).await
                && let Some(driver) = weak.upgrade()
                && received(&driver) == seen
            {
                driver.with(|state| state.core.fail(error));
            }
        }
    }
}

/// A failure ends the connection. A request in flight does as well as a probe.
fn probe<P>(State { core, .. }: &mut State<P>) {
    if core.can_post() && !core.queues.is_in_flight() {
        let probe = SendRequest::write(b"", RemoteMemory::new(PROBE_ADDRESS, 0, 0));
        drop(core.queues.post(probe.user_data(PROBE)));
    }
}

/// How long a request would wait for a silent peer, unless that is for ever.
fn total_timeout<P: Protocol>(driver: &Driver<P>) -> Option<Duration> {
    let attributes = driver.lock().core.queues.qp.query().ok()?;
    Some(attributes.timeout? * (u32::from(attributes.retry_count) + 1))
}
