//! Waiting for connections and streams.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use super::reactor::{MAKE, joined};
use super::{Connection, Connector, Stream};
use crate::cm::is_peers_failure;
use crate::{ConnectRequest, Result};

/// The blocking task that is accepting a request. A cancelled call leaves it to the next.
type Accepting<T> = Mutex<Option<JoinHandle<Result<T>>>>;

/// A [`Listener`](crate::Listener) whose connections and streams are its [`Connector`]'s.
#[derive(Debug)]
pub struct Listener {
    inner: crate::Listener,
    connector: Connector,
    connection: Accepting<Connection>,
    stream: Accepting<Stream>,
}

impl Listener {
    pub(super) fn new(inner: crate::Listener, connector: Connector) -> Self {
        Self { inner, connector, connection: Mutex::default(), stream: Mutex::default() }
    }

    /// The address that it listens on, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.inner.local_addr()
    }

    /// Sets the [timeout](crate::ConnectOptions::timeout) of its connections, unless their options do.
    #[must_use]
    pub fn timeout(self, timeout: Option<Duration>) -> Self {
        Self { inner: self.inner.timeout(timeout), ..self }
    }

    /// Waits for the next request, and [accepts](Connector::accept) it. A client that has given up
    /// is passed over. After an error the listener can go on.
    pub async fn accept(&self) -> Result<Connection> {
        self.accept_by(&self.connection, Connector::accept).await
    }

    /// Like [`accept`](Self::accept), for a [stream](Connector::connect_stream). A client that is
    /// none is rejected, and passed over too.
    pub async fn accept_stream(&self) -> Result<Stream> {
        self.accept_by(&self.stream, Connector::accept_stream).await
    }

    /// Waits for the next request, to be looked at and then [accepted](Connector::accept) or
    /// [rejected](ConnectRequest::reject).
    pub async fn next_request(&self) -> Result<ConnectRequest> {
        self.inner.request().await
    }

    async fn accept_by<T: Send + 'static>(
        &self,
        accepting: &Accepting<T>,
        accept: fn(&Connector, ConnectRequest) -> Result<T>,
    ) -> Result<T> {
        let mut accepting = accepting.lock().await;
        loop {
            let task = match &mut *accepting {
                Some(task) => task,
                none => {
                    let (request, connector) = (self.next_request().await?, self.connector.clone());
                    let runtime = &self.connector.reactor.runtime;
                    none.insert(runtime.spawn_blocking(move || accept(&connector, request)))
                }
            };
            let outcome = task.await;
            *accepting = None;
            match joined(MAKE, outcome) {
                Err(error) if is_peers_failure(&error) => {}
                outcome => return outcome,
            }
        }
    }
}
