//! The program's hold on a driver, and what becomes of the connection without it.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Core, Driver, Protocol};

/// How long a dropped stream waits for a peer that is alive and does not acknowledge.
const LINGER: Duration = Duration::from_secs(30);

/// It is empty only while it is dropped.
pub(in crate::aio) struct Handle<P: Protocol>(pub(super) Option<Arc<Driver<P>>>);

impl<P: Protocol> Deref for Handle<P> {
    type Target = Arc<Driver<P>>;

    fn deref(&self) -> &Self::Target {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<P: Protocol> Drop for Handle<P> {
    fn drop(&mut self) {
        let Some(driver) = self.0.take() else { return };
        if P::LINGERS {
            driver.with(|state| state.core.life.close());
        } else {
            driver.disconnect();
        }
        let (reaper, start) = (driver.reactor.reaper.clone(), Instant::now());
        reaper.run(move || is_done(&driver, start.elapsed()));
    }
}

/// Advances a connection without the runtime's help, and says whether it can be destroyed.
fn is_done<P: Protocol>(driver: &Arc<Driver<P>>, elapsed: Duration) -> bool {
    if elapsed > LINGER {
        driver.disconnect();
    }
    driver.with(|state| {
        state.drain();
        let Core { queues, life, .. } = &mut state.core;
        // In Error, `soft0` still repeats its last ACK for a peer that has not got it.
        let mut may_owe_ack = || {
            life.cause.is_none()
                && queues.qp.counters().is_some()
                && !driver.link.has_peer_left()
                && elapsed < queues.grace()
        };
        life.has_ended() && !may_owe_ack()
    })
}
