//! Making connections and streams: their sizes, and their handshakes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyverbs_proto::limits::Checker;
use tokio::net::{ToSocketAddrs, lookup_host};

use super::connection::Messages;
use super::driver::{Driver, Parts};
use super::reactor::{MAKE, Reactor};
use super::reaper::Guarded;
use super::stream::{Offer, SPARE_RECEIVES, Transport, WINDOWS};
use super::{Connection, Listener, Stream};
use crate::cm::{Connect, Link, await_peer, resolved};
use crate::memory::allocate;
use crate::qp::Timeouts;
use crate::{Access, ConnectOptions, ConnectRequest, Error, ProtectionDomain, Result};

/// Makes [`Connection`]s and [`Stream`]s in one protection domain, with the sizes that it is given.
///
/// They share one completion channel, which a task of the runtime reads, and so do those of its
/// clones. They may outlive it, but fail when that runtime shuts down.
#[derive(Clone)]
#[must_use]
pub struct Connector {
    pd: ProtectionDomain,
    pub(super) reactor: Arc<Reactor>,
    max_send_wr: u32,
    max_send_sge: u32,
    max_inline_data: Option<u32>,
    max_recv_wr: u32,
    recv_size: usize,
    stream_window: usize,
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
            stream_window: 512 << 10,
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

    /// How many bytes are sent [inline](crate::Source), and so not through registered memory. The
    /// default is 64, or none on a card that refuses that many.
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

    /// How far a stream's writer can be ahead of its reader, from 16 KiB to 64 MiB. A stream has the
    /// smaller of its two ends' windows. While the peer's runtime runs, it takes at least a third of
    /// that without a read. The default is 512 KiB; a long path needs its round trip's worth of bytes.
    ///
    /// A card pins about 1.3 times the window for as long as the stream lives. `soft0` frees that
    /// memory after a second without use. Of the sizes above, only the inline one applies to streams.
    pub fn stream_window(self, bytes: usize) -> Self {
        Self { stream_window: bytes, ..self }
    }

    /// How often a silent peer is probed. Its program does not see that, and need not allow any
    /// [access](ConnectOptions::access). A host that vanishes, or a process that is killed on `soft0`
    /// over UDP, is noticed in no other way by a connection that only receives. The default is 10 s,
    /// and `None` never probes. A probe waits as long as any [request](Self::timeout).
    ///
    /// The probe is an empty WRITE, which a card refuses if its queue pair denies WRITEs. A peer on
    /// a card that denies them in its [`ConnectOptions`] says so in its private data, and its
    /// connection manager is probed instead. That needs at most 48 bytes of the program's in a
    /// request, or 188 in an acceptance. Turn the keepalive off for a peer on a card that denies
    /// WRITEs in any other way.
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

    /// Connects to a listener. The errors are those of
    /// [`QueuePair::connect_to`](crate::QueuePair::connect_to).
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
        let (link, parts) = self.dial(address, options).await?;
        self.start_connection(link, parts.into_inner())
    }

    /// Connects to a listener that [accepts streams](Listener::accept_stream). If the peer is
    /// anything else, or speaks another version, the error's kind is [`Protocol`](crate::ErrorKind::Protocol).
    pub async fn connect_stream(&self, address: impl ToSocketAddrs) -> Result<Stream> {
        let (connector, ours) = self.for_streams()?;
        let agree = |peer, data: &[u8]| {
            let agreed = ours.agree(&format!("connect to {peer}"), data);
            agreed.map_err(|error| error.with_peer(peer))
        };
        let (link, parts) =
            connector.dial(address, &stream_options(ours)).await.map_err(|error| {
                // A listener that cannot read our offer rejects it with its own.
                let theirs =
                    error.peer_addr().zip(error.private_data().filter(|it| Offer::begins(it)));
                theirs.and_then(|(peer, data)| agree(peer, data).err()).unwrap_or(error)
            })?;
        let agreed = agree(link.peer, &link.private_data)?;
        self.start_stream(link, parts.into_inner(), agreed)
    }

    /// Listens as [`Device::listen`](crate::Device::listen) does.
    #[doc(alias("rdma_listen", "bind"))]
    pub async fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        self.check()?;
        let addresses = resolved(lookup_host(address).await)?;
        Ok(Listener::new(self.pd.device().listen(&addresses[..])?, self.clone()))
    }

    /// Accepts a [request](Listener::next_request) that came to the same device.
    ///
    /// This does not wait for the peer to confirm. The connection's operations do, and fail if it
    /// never does. It creates the queue pair on this thread, which takes a card some milliseconds.
    /// [`Listener::accept`] has a blocking thread do that.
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
        let mut parts = self.prepare()?;
        let link = request.answer(&mut parts.qp, options, self.timeouts)?;
        self.start_connection(link, parts)
    }

    /// Like [`accept`](Self::accept), for a request from [`connect_stream`](Self::connect_stream).
    /// Any other is rejected, and the error's kind is then [`Protocol`](crate::ErrorKind::Protocol).
    pub fn accept_stream(&self, request: ConnectRequest) -> Result<Stream> {
        let ((connector, ours), peer) = (self.for_streams()?, request.peer_addr());
        let agreed = match ours
            .agree(&format!("accept a stream from {peer}"), request.private_data())
        {
            Ok(agreed) => agreed,
            Err(error) => return request.reject(&ours.to_bytes()).and(Err(error.with_peer(peer))),
        };
        let mut parts = connector.sized_for(agreed).prepare()?;
        let link = request.answer(&mut parts.qp, &stream_options(agreed), self.timeouts)?;
        self.start_stream(link, parts, agreed)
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
            .and_then(|()| Checker("a stream").within("stream_window", self.stream_window, WINDOWS))
            .and_then(|()| Checker("a receive").within("recv_size", self.recv_size, 1..=1 << 31))
            .map_err(|reason| Error::invalid(MAKE, reason))
    }

    /// A connector with the sizes of a stream, and the offer that it makes.
    fn for_streams(&self) -> Result<(Self, Offer)> {
        self.check()?;
        let offer = Offer::for_window(self.stream_window);
        Ok((self.clone().sized_for(offer), offer))
    }

    fn sized_for(self, Offer { message_size, credits }: Offer) -> Self {
        let (depth, recv_size) = (u32::from(credits) + SPARE_RECEIVES, message_size as usize);
        Self { max_send_wr: depth, max_send_sge: 1, max_recv_wr: depth, recv_size, ..self }
    }

    fn prepare(&self) -> Result<Parts> {
        self.check()?;
        let Self { ref pd, max_send_wr, max_recv_wr, recv_size, keepalive, .. } = *self;
        let cq = pd.device().cq_builder(max_send_wr + max_recv_wr);
        let cq = cq.channel(&self.reactor.channel).build()?;
        let builder = pd.qp_builder(&cq).max_send_wr(max_send_wr).max_recv_wr(max_recv_wr);
        let builder = builder.max_send_sge(self.max_send_sge);
        let mut qp = match self.max_inline_data {
            Some(bytes) => builder.max_inline_data(bytes).build()?,
            None => builder.build()?,
        };
        // One registration holds them all, since each is slow.
        let memory = allocate(pd, recv_size.saturating_mul(max_recv_wr as usize), true)?;
        qp.post_recvs(memory.into_chunks(recv_size))?;
        Ok(Parts { qp, cq, pd: pd.clone(), keepalive })
    }

    async fn dial(
        &self,
        address: impl ToSocketAddrs,
        options: &ConnectOptions,
    ) -> Result<(Link, Guarded<Parts>)> {
        let (addresses, this) = (resolved(lookup_host(address).await)?, self.clone());
        let mut parts = self.reactor.offload(MAKE, move || this.prepare()).await?;
        let options = options.or(self.timeouts);
        let mut connect = Connect::new(&mut parts.get_mut().qp, &options);
        let outcome = await_peer(options.timeouts.handshake(), connect.run(&addresses)).await;
        Ok((outcome.unwrap_or_else(|| Err(connect.timed_out()))?, parts))
    }

    fn start_connection(&self, link: Link, parts: Parts) -> Result<Connection> {
        let messages = Messages::new(self.max_recv_wr, self.recv_size);
        Ok(Connection(Arc::new(Driver::start(&self.reactor, link, parts, messages)?)))
    }

    fn start_stream(&self, link: Link, parts: Parts, agreed: Offer) -> Result<Stream> {
        Driver::start(&self.reactor, link, parts, Transport::new(agreed)).map(Stream::new)
    }
}

fn stream_options(offer: Offer) -> ConnectOptions {
    ConnectOptions::new().access(Access::empty()).private_data(&offer.to_bytes())
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector")
            .field("pd", &self.pd)
            .field("recv_size", &self.recv_size)
            .finish_non_exhaustive()
    }
}
