//! Finding the engine of a ticket among its addresses.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::control::Wire;
use crate::control::message::greeting;
use crate::ticket::OwnerId;
use crate::{Error, ErrorKind};

/// For one attempt.
const TIMEOUT: Duration = Duration::from_secs(3);
/// The least time from one attempt to the next.
const PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Dialer<'a> {
    owner: &'a OwnerId,
    /// Where the engine has answered before.
    known: Option<SocketAddr>,
    not_before: Instant,
}

/// Why an address did not lead to the engine. The first is the most telling.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Miss {
    /// Something accepts there and says nothing, as a stopped process does.
    Silent,
    OtherIncarnation,
    OtherProtocol,
    Refused,
    NoRoute(String),
}

/// Why there is no connection, and whether the engine is gone for good.
pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) is_final: bool,
}

impl<'a> Dialer<'a> {
    pub(super) fn new(owner: &'a OwnerId) -> Self {
        Self { owner, known: None, not_before: Instant::now() }
    }

    /// Tries all addresses at once. Nothing is sent before the right incarnation has answered.
    pub(super) async fn dial(&mut self) -> Result<(Wire, SocketAddr), Failure> {
        if Instant::now() < self.not_before {
            sleep_until(self.not_before).await;
        }
        self.not_before = Instant::now() + PAUSE;
        let (expected, mut misses) = (greeting(self.owner.incarnation), Vec::new());
        let attempt = |&address| async move { (try_address(address, expected).await, address) };
        let mut attempts = JoinSet::from_iter(self.owner.addresses.iter().map(attempt));
        while let Some(Ok((result, address))) = attempts.join_next().await {
            match result {
                Ok(wire) => return Ok((wire, *self.known.insert(address))),
                // An address such as a container bridge's can be another host's too.
                Err(miss) if self.known.is_none_or(|known| known == address) => {
                    misses.push((miss, address))
                }
                Err(_) => {}
            }
        }
        let (miss, address) =
            misses.into_iter().min().unwrap_or((Miss::Silent, self.owner.addresses[0]));
        let (kind, reason) = match &miss {
            Miss::Silent => {
                (ErrorKind::TimedOut, format!("{address} accepts, but does not answer"))
            }
            Miss::OtherIncarnation => {
                (ErrorKind::Stale, "the ticket is stale, as the engine there has restarted".into())
            }
            Miss::OtherProtocol => (
                ErrorKind::Protocol,
                format!("what listens at {address} is not an engine of this release"),
            ),
            Miss::Refused => (
                ErrorKind::Unreachable,
                format!("nothing listens at {address}, so its engine has ended"),
            ),
            Miss::NoRoute(why) => {
                (ErrorKind::TimedOut, format!("{address} cannot be reached: {why}"))
            }
        };
        Err(Failure { error: Error::new(kind, reason), is_final: kind != ErrorKind::TimedOut })
    }
}

async fn try_address(address: SocketAddr, expected: [u8; 16]) -> Result<Wire, Miss> {
    let deadline = Instant::now() + TIMEOUT;
    let connected = timeout_at(deadline, TcpStream::connect(address)).await;
    let mut stream = connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Miss::Refused,
            _ => Miss::NoRoute(error.to_string()),
        }
    })?;
    let mut found = [0; 16];
    match timeout_at(deadline, stream.read_exact(&mut found)).await {
        Ok(Ok(_)) if found == expected => Wire::new(stream).map_err(|_| Miss::Silent),
        Ok(Ok(_)) if found[..8] == expected[..8] => Err(Miss::OtherIncarnation),
        Ok(Ok(_)) => Err(Miss::OtherProtocol),
        _ => Err(Miss::Silent),
    }
}
