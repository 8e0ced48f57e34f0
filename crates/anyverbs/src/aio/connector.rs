//! Making connections: their sizes, connecting and listening.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyverbs_proto::limits::Checker;
use tokio::net::{ToSocketAddrs, lookup_host};

use super::Connection;
use super::driver::{Driver, Parts};
use super::reactor::Reactor;
use crate::cm::{Connect, Link, await_peer, is_peers_failure, resolved};
use crate::marker::{Pending, Rc};
use crate::qp::Timeouts;
use crate::{ConnectOptions, ConnectRequest, Error, ProtectionDomain, QueuePair, Result};

/// The bytes of an atomic's target.
const WORD: usize = 8;

pub(super) const MAKE: &str = "make a connection";

/// Makes [`Connection`]s in one protection domain, with the sizes that it is given.
///
/// They share one completion channel, which a task of the runtime reads, and so do those of its
/// clones. They may outlive it, but fail when that runtime shuts down.
#[derive(Clone)]
#[must_use]
pub struct Connector {
    pd: ProtectionDomain,
    reactor: Arc<Reactor>,
    max_send_wr: u32,
    max_send_sge: u32,
    max_inline_data: Option<u32>,
    max_recv_wr: u32,
    recv_size: usize,
    keepalive: Option<Duration>,
    timeouts: Timeouts,
}

impl Connector {
    /// Fails outside a tokio runtime.
    ///
    /// # Panics
    /// If the runtime has no I/O driver. Its connections need its timers too.
    pub fn new(pd: &ProtectionDomain) -> Result<Self> {
        Ok(Self {
            pd: pd.clone(),
            reactor: Arc::new(Reactor::start(pd.device())?),
            max_send_wr: 16,
            max_send_sge: 1,
            max_inline_data: None,
            max_recv_wr: 16,
            recv_size: 4096,
            keepalive: Some(Duration::from_secs(10)),
            timeouts: Timeouts::default(),
        })
    }

    /// How many of a connection's sends, writes, reads and atomics are in flight before others
    /// wait. The default is 16.
    pub fn max_send_wr(self, max_send_wr: u32) -> Self {
        Self { max_send_wr, ..self }
    }

    /// How many buffers an operation can have. The default is 1.
    pub fn max_send_sge(self, max_send_sge: u32) -> Self {
        Self { max_send_sge, ..self }
    }

    /// How many bytes can be sent [inline](crate::Source). The default is 64, or none on a card
    /// that refuses that many.
    pub fn max_inline_data(self, bytes: u32) -> Self {
        Self { max_inline_data: Some(bytes), ..self }
    }

    /// How many receive buffers each connection has. The default is 16.
    pub fn max_recv_wr(self, max_recv_wr: u32) -> Self {
        Self { max_recv_wr, ..self }
    }

    /// The bytes in each of them. A longer message ends the connection. The default is 4,096.
    pub fn recv_size(self, recv_size: usize) -> Self {
        Self { recv_size, ..self }
    }

    /// How often a silent peer is probed. Its program does not see that, and need not allow any
    /// [access](ConnectOptions::access). A host that vanishes, or a process that is killed on `soft0`
    /// over UDP, is noticed in no other way by a connection that only receives. The default is 10 s,
    /// and `None` never probes. A probe waits as long as any [request](Self::timeout).
    pub fn keepalive(self, interval: Option<Duration>) -> Self {
        Self { keepalive: interval, ..self }
    }

    /// Sets the [timeout](ConnectOptions::timeout) of its connections, unless their options or their
    /// listener do. With the default, a connection survives 17 s without an answer.
    pub fn timeout(self, timeout: Option<Duration>) -> Self {
        Self { timeouts: Timeouts { ack: Some(timeout), ..self.timeouts }, ..self }
    }

    /// Sets how long [`connect`](Self::connect) [waits](ConnectOptions::handshake_timeout) for the
    /// peer, unless its options do.
    pub fn handshake_timeout(self, handshake_timeout: Duration) -> Self {
        Self { timeouts: Timeouts { handshake: Some(handshake_timeout), ..self.timeouts }, ..self }
    }

    /// Connects to a listener. The errors are those of [`QueuePair::connect_to`].
    #[doc(alias("rdma_connect", "dial"))]
    pub async fn connect(&self, address: impl ToSocketAddrs) -> Result<Connection> {
        self.connect_with(address, &ConnectOptions::new()).await
    }

    /// Like [`connect`](Self::connect), with options such as private data and a timeout.
    pub async fn connect_with(
        &self,
        address: impl ToSocketAddrs,
        options: &ConnectOptions,
    ) -> Result<Connection> {
        let addresses = resolved(lookup_host(address).await)?;
        let (mut qp, parts) = self.prepare()?;
        let options = options.or(self.timeouts);
        let mut connect = Connect::new(&mut qp, &options);
        let outcome = await_peer(options.timeouts.handshake(), connect.run(&addresses)).await;
        let link = outcome.unwrap_or_else(|| Err(connect.timed_out()))?;
        self.finish(link, qp, parts)
    }

    /// Listens as [`Device::listen`](crate::Device::listen) does.
    #[doc(alias("rdma_listen", "bind"))]
    pub async fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        self.check()?;
        let addresses = resolved(lookup_host(address).await)?;
        Ok(Listener { inner: self.pd.device().listen(&addresses[..])?, connector: self.clone() })
    }

    /// Accepts a [request](Listener::next_request) that came to the same device.
    ///
    /// This does not wait for the peer to confirm. The connection's operations do, and fail if it
    /// never does.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, request: ConnectRequest) -> Result<Connection> {
        self.accept_with(request, &ConnectOptions::new())
    }

    /// Like [`accept`](Self::accept), with options.
    pub fn accept_with(
        &self,
        request: ConnectRequest,
        options: &ConnectOptions,
    ) -> Result<Connection> {
        let (mut qp, parts) = self.prepare()?;
        let link = request.answer(&mut qp, options, self.timeouts)?;
        self.finish(link, qp, parts)
    }

    fn check(&self) -> Result<()> {
        let (device, most) = (self.pd.device(), self.pd.device().limits().max_qp_wr.into());
        if self.keepalive == Some(Duration::ZERO) {
            return Err(Error::invalid(MAKE, "keepalive is 0 s, but must be longer, or `None`"));
        }
        self.timeouts.ack_code().map_err(|reason| Error::invalid(MAKE, reason))?;
        let check = device.checker();
        check
            .within("max_send_wr", self.max_send_wr, 1..=most)
            .and_then(|()| check.within("max_recv_wr", self.max_recv_wr, 1..=most))
            .and_then(|()| {
                check.within("max_send_sge", self.max_send_sge, 1..=device.limits().max_sge.into())
            })
            .and_then(|()| Checker("a receive").within("recv_size", self.recv_size, 1..=1 << 31))
            .map_err(|reason| Error::invalid(MAKE, reason))
    }

    fn prepare(&self) -> Result<(QueuePair<Rc, Pending>, Parts)> {
        self.check()?;
        let Self { ref pd, max_send_wr, max_recv_wr, recv_size, .. } = *self;
        let cq = pd.device().cq_builder(max_send_wr + max_recv_wr);
        let cq = cq.channel(&self.reactor.channel).build()?;
        let builder = pd.qp_builder(&cq).max_send_wr(max_send_wr).max_recv_wr(max_recv_wr);
        let builder = builder.max_send_sge(self.max_send_sge);
        let mut qp = match self.max_inline_data {
            Some(bytes) => builder.max_inline_data(bytes).build()?,
            None => builder.build()?,
        };
        // One registration holds it all, since each is slow.
        let received = recv_size.saturating_mul(max_recv_wr as usize);
        let words_at = received.checked_next_multiple_of(WORD).unwrap_or(usize::MAX);
        let mut memory = pd.alloc(words_at.saturating_add(WORD * max_send_wr as usize))?;
        let words = memory.split_off(words_at).into_chunks(WORD);
        qp.post_recvs(memory.into_chunks(recv_size).into_iter().take(max_recv_wr as usize))?;
        Ok((qp, Parts { cq, words, recv_size, keepalive: self.keepalive }))
    }

    fn finish(&self, link: Link, qp: QueuePair<Rc, Pending>, parts: Parts) -> Result<Connection> {
        Driver::start(&self.reactor, link, qp.into_stage(), parts).map(Connection)
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector")
            .field("pd", &self.pd)
            .field("recv_size", &self.recv_size)
            .finish_non_exhaustive()
    }
}

/// A [`Listener`](crate::Listener) whose connections are its [`Connector`]'s.
#[derive(Debug)]
pub struct Listener {
    inner: crate::Listener,
    connector: Connector,
}

impl Listener {
    /// The address that it listens on, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.inner.local_addr()
    }

    /// Sets the [timeout](ConnectOptions::timeout) of its connections, unless their options do.
    #[must_use]
    pub fn timeout(self, timeout: Option<Duration>) -> Self {
        Self { inner: self.inner.timeout(timeout), ..self }
    }

    /// Waits for the next request, and [accepts](Connector::accept) it. A client that has given up
    /// is passed over. After an error the listener can go on.
    pub async fn accept(&self) -> Result<Connection> {
        loop {
            let request = self.next_request().await?;
            match self.connector.accept(request) {
                Err(error) if is_peers_failure(&error) => {}
                outcome => return outcome,
            }
        }
    }

    /// Waits for the next request, to be looked at and then [accepted](Connector::accept) or
    /// [rejected](ConnectRequest::reject).
    pub async fn next_request(&self) -> Result<ConnectRequest> {
        self.inner.request().await
    }
}
