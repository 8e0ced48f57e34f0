//! A queue pair's methods for connecting to an address, and for the connection's end.

use std::future::poll_fn;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::{Connect, Link, block_on, block_on_peer, resolve};
use crate::marker::{Connected, Pending, Rc};
use crate::{ConnectOptions, Error, QueuePair, Refused, Result};

impl QueuePair<Rc, Pending> {
    /// Connects to a [`Listener`](crate::Listener), or to any program that listens through
    /// librdmacm. A name's addresses are tried in turn.
    ///
    /// When either side [disconnects](QueuePair::disconnect), or drops or drains its queue pair,
    /// both move to Error and flush their requests. So wait for the last send to complete first.
    ///
    /// | Error | Means |
    /// |---|---|
    /// | [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) | Nothing listens there |
    /// | [`Rejected`](crate::ErrorKind::Rejected) | The listener said no, perhaps with [data](Error::private_data) |
    /// | [`Unreachable`](crate::ErrorKind::Unreachable) | The device has no route there |
    /// | [`TimedOut`](crate::ErrorKind::TimedOut) | No answer came in [time](ConnectOptions::handshake_timeout) |
    ///
    /// After any of these the queue pair is as it was, and can try again.
    #[doc(alias("rdma_connect", "rdma_resolve_addr", "rdma_resolve_route", "dial"))]
    pub fn connect_to(self, address: impl ToSocketAddrs) -> Result<QueuePair, Refused<Self>> {
        self.connect_to_with(address, &ConnectOptions::new())
    }

    /// Like [`connect_to`](Self::connect_to), with options.
    pub fn connect_to_with(
        mut self,
        address: impl ToSocketAddrs,
        options: &ConnectOptions,
    ) -> Result<QueuePair, Refused<Self>> {
        let link = resolve(address).and_then(|addresses| {
            let mut connect = Connect::new(&mut self, options);
            let outcome = block_on_peer(options.timeouts.handshake(), connect.run(&addresses));
            outcome.unwrap_or_else(|| Err(connect.timed_out()))
        });
        self.linked(link)
    }
}

impl QueuePair<Rc, Connected> {
    /// The peer's IP address and port, if the connection was made by address.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.link().map(|link| link.peer)
    }

    /// Our own IP address and port, if the connection was made by address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.link().map(|link| link.local)
    }

    /// The peer's [private data](ConnectOptions::private_data), which zeros may follow. It is empty
    /// unless the connection was made by address.
    pub fn private_data(&self) -> &[u8] {
        self.link().map_or(&[], |link| &link.private_data)
    }

    /// Ends a connection that was made by address: moves to Error, and tells the peer, whose queue
    /// pair does the same. Doing it again does nothing.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&mut self) -> Result<()> {
        self.link_for("disconnect")?.disconnect();
        // The link does not say whether the device has refused the move.
        self.set_error()
    }

    /// Waits up to `timeout` for a connection that was made by address to end, and says whether it
    /// has. A host that vanishes says nothing: only a request to it fails.
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    pub fn wait_disconnected(&self, timeout: Duration) -> Result<bool> {
        const ACTION: &str = "wait for the disconnection";
        let link = self.link_for(ACTION)?;
        Ok(block_on(timeout, poll_fn(|context| link.poll_end(ACTION, context.waker()))).is_some())
    }

    fn link_for(&self, action: &str) -> Result<&Link> {
        let reason = "the queue pair was connected to an endpoint, and not by address";
        self.link().ok_or_else(|| Error::invalid(action, reason))
    }
}
