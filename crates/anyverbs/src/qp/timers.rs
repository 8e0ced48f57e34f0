//! The codes of a queue pair's timers and retries.

use std::time::Duration;

use anyverbs_proto::limits::Checker;
use anyverbs_proto::timer;

use crate::error::Flaw;

/// Rounds up to 2.1 s, the shortest timeout whose eight tries last more than 10 s.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than the connection manager waits for a silent peer, so that a client which is queued
/// behind one is still there afterwards.
const DEFAULT_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

/// The timeouts that have been chosen at one level: for a connection, a listener or a connector.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timeouts {
    pub(crate) ack: Option<Option<Duration>>,
    pub(crate) handshake: Option<Duration>,
}

impl Timeouts {
    /// Takes those that have not been chosen from `wider`.
    pub(crate) fn or(self, wider: Self) -> Self {
        Self { ack: self.ack.or(wider.ack), handshake: self.handshake.or(wider.handshake) }
    }

    pub(crate) fn ack_code(self) -> Result<u8, Flaw> {
        timeout_code("timeout", self.ack.unwrap_or(Some(DEFAULT_TIMEOUT)))
    }

    pub(crate) fn handshake(self) -> Duration {
        self.handshake.unwrap_or(DEFAULT_HANDSHAKE_TIMEOUT)
    }
}

fn too_long(field: &str, wait: Duration, limit: Duration) -> Flaw {
    format!("{field} is {wait:?}, but can be at most {limit:?}").into()
}

pub(super) fn timeout_code(field: &str, timeout: Option<Duration>) -> Result<u8, Flaw> {
    let Some(wait) = timeout else { return Ok(0) };
    let limit = timer::ack_timeout(timer::MAX_CODE).unwrap_or_default();
    timer::ack_timeout_code(wait).ok_or_else(|| too_long(field, wait, limit))
}

pub(super) fn rnr_delay_code(wait: Duration) -> Result<u8, Flaw> {
    timer::rnr_delay_code(wait).ok_or_else(|| too_long("rnr_delay", wait, timer::rnr_delay(0)))
}

pub(super) fn rnr_retry_code(check: Checker, retries: Option<u8>) -> Result<u8, Flaw> {
    check.at_most("rnr_retry", retries.unwrap_or(0), timer::RNR_RETRY_FOREVER - 1)?;
    Ok(retries.unwrap_or(timer::RNR_RETRY_FOREVER))
}
