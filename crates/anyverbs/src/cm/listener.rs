//! Listening on an address, and answering the requests that come.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use super::id::{BACKLOG, Id, IncomingRequest};
use super::private_data::{REJECTION, check_capacity};
use super::{CmDispatcher, block_on, resolve};
use crate::marker::{Pending, Rc};
use crate::qp::Timeouts;
use crate::trace::event;
use crate::{ConnectOptions, Device, Error, ErrorKind, QueuePair, Refused, Result, raw};

type Accepted = Result<QueuePair, Refused<QueuePair<Rc, Pending>>>;

/// An IP address and a port at which peers [connect](QueuePair::connect_to). The ports are the
/// connection manager's own, and apart from TCP's.
///
/// Up to 4,096 requests wait to be accepted. Dropping the listener rejects those, and leaves its
/// connections open.
///
/// ```
/// use anyverbs::{Device, SendRequest};
///
/// let device = Device::open("soft0")?;
/// let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(16)?);
/// let listener = device.listen("127.0.0.1:0")?;
/// let address = listener.local_addr();
/// let mut qp = pd.create_qp(&cq)?;
/// qp.post_recv(pd.alloc(4096)?)?;
///
/// let client = std::thread::spawn(move || {
///     let mut cq = device.create_cq(16)?;
///     let mut qp = pd.create_qp(&cq)?.connect_to(address)?;
///     qp.post_send(SendRequest::send(b"hello"))?;
///     cq.wait()?.result()
/// });
///
/// let _qp = listener.accept(qp)?;
/// assert_eq!(&cq.wait()?.into_buffer()?[..], b"hello");
/// # client.join().unwrap()?;
/// # Ok::<(), anyverbs::Error>(())
/// ```
#[doc(alias = "rdma_cm_id")]
pub struct Listener {
    id: Id,
    address: SocketAddr,
    device: Device,
    timeouts: Timeouts,
}

impl Device {
    /// Listens on one of the device's IP addresses, or with `0.0.0.0` or `[::]` on all. Port 0
    /// picks a free one. Of a name's addresses, the first that works is used.
    ///
    /// A card needs librdmacm for this. One thread and one event channel serve all the device's
    /// listeners and connections.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let addresses = resolve(address)?;
        let first = self.listen_on(addresses[0]);
        addresses[1..].iter().fold(first, |so_far, &next| {
            so_far.or_else(|error| self.listen_on(next).map_err(|_| error))
        })
    }

    fn listen_on(&self, wanted: SocketAddr) -> Result<Listener> {
        let (action, id) = (&format!("listen on {wanted}"), CmDispatcher::create_id(self)?);
        let address = id.call(action, |raw| {
            let address = bind(raw, action, wanted)?;
            if let Some(other) = raw.foreign_device() {
                let reason = format!("it is {other}'s, so open that and not {}", self.name());
                return Err(Error::new(ErrorKind::NotFound, action, reason));
            }
            raw.listen(action, BACKLOG).map(|()| address)
        })?;
        event!(DEBUG, local = address, device = self.name(), "listening");
        Ok(Listener { id, address, device: self.clone(), timeouts: Timeouts::default() })
    }
}

/// A clash of ports in which either address is the wildcard has the errno of a foreign address. A
/// second try, with any port, tells the two apart.
fn bind(id: &raw::CmId, action: &str, mut wanted: SocketAddr) -> Result<SocketAddr> {
    id.bind(action, wanted).map_err(|error| {
        wanted.set_port(0);
        if error.raw_os_error() == Some(libc::EADDRNOTAVAIL) && id.bind(action, wanted).is_ok() {
            return Error::new(ErrorKind::AddressInUse, action, "another id has the port");
        }
        error
    })
}

impl Listener {
    /// The address that it listens on, with the port that was picked.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Sets the [timeout](ConnectOptions::timeout) of its connections, unless their options do.
    #[must_use]
    pub fn timeout(self, timeout: Option<Duration>) -> Self {
        Self { timeouts: Timeouts { ack: Some(timeout), ..self.timeouts }, ..self }
    }

    /// Sets how long an accept [waits](ConnectOptions::handshake_timeout) for the peer to confirm,
    /// unless its options do.
    #[must_use]
    pub fn handshake_timeout(self, handshake_timeout: Duration) -> Self {
        Self { timeouts: Timeouts { handshake: Some(handshake_timeout), ..self.timeouts }, ..self }
    }

    /// Waits for the next request, and [accepts](ConnectRequest::accept) it with `qp`.
    ///
    /// A client that gives up, dies or does not confirm in [time](Self::handshake_timeout) is passed
    /// over, and the next one gets `qp` with its receives.
    pub fn accept(&self, mut qp: QueuePair<Rc, Pending>) -> Accepted {
        loop {
            match self.next_request(Duration::MAX) {
                Ok(Some(request)) => match request.accept(qp) {
                    Err(refused) if is_peers_failure(refused.error()) => {
                        qp = refused.into_parts().1;
                    }
                    outcome => return outcome,
                },
                Ok(None) => {}
                Err(error) => return Err(Refused::new(error, qp)),
            }
        }
    }

    /// Waits up to `timeout` for a request, which can be looked at before it is answered.
    #[doc(alias("rdma_get_request", "rdma_get_cm_event"))]
    pub fn next_request(&self, timeout: Duration) -> Result<Option<ConnectRequest>> {
        block_on(timeout, self.request()).transpose()
    }

    pub(crate) async fn request(&self) -> Result<ConnectRequest> {
        loop {
            let request = self.id.next_request("wait for a connection").await?;
            let (device, timeouts) = (self.device.clone(), self.timeouts);
            let request = ConnectRequest { request, device, timeouts };
            if self.admits(request.peer_addr().ip())? {
                return Ok(request);
            }
        }
    }

    /// The kernel treats a listener on a loopback address as one on every address. A client on this
    /// host comes from a loopback address, or from the card's own.
    fn admits(&self, peer: IpAddr) -> Result<bool> {
        if self.device.is_soft() || !self.address.ip().is_loopback() || peer.is_loopback() {
            return Ok(true);
        }
        Ok(self.device.query_ports()?.iter().any(|port| port.address_towards(peer) == Some(peer)))
    }
}

fn not_accepted(error: Error, peer: SocketAddr) -> Error {
    event!(DEBUG, error = error, "could not accept");
    error.with_peer(peer)
}

/// Whether an accept has failed because of this one peer, so that the next may succeed.
pub(crate) fn is_peers_failure(error: &Error) -> bool {
    use ErrorKind::{ConnectionRefused, Disconnected, Protocol, Rejected, TimedOut, Unreachable};
    matches!(
        error.kind(),
        ConnectionRefused | Disconnected | Protocol | Rejected | TimedOut | Unreachable
    )
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A peer's request to connect. Dropping it rejects it.
#[must_use = "dropping a request rejects it"]
#[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
pub struct ConnectRequest {
    request: IncomingRequest,
    device: Device,
    timeouts: Timeouts,
}

impl ConnectRequest {
    /// Where the peer says that it is. Nothing authenticates this.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.request.peer
    }

    /// The peer's [private data](ConnectOptions::private_data), which zeros may follow.
    pub fn private_data(&self) -> &[u8] {
        &self.request.params.private_data
    }

    /// Connects `qp`, which is of the listener's device, and returns once the peer has confirmed.
    /// Post receives first: the peer may send at once.
    ///
    /// If this fails the request is rejected, and `qp` can try again with its receives. Only if the
    /// device refuses to reset it, or to take them again, must it be [drained](QueuePair::drain).
    #[doc(alias = "rdma_accept")]
    pub fn accept(self, qp: QueuePair<Rc, Pending>) -> Accepted {
        self.accept_with(qp, &ConnectOptions::new())
    }

    /// Like [`accept`](Self::accept), with options.
    pub fn accept_with(self, mut qp: QueuePair<Rc, Pending>, options: &ConnectOptions) -> Accepted {
        let options = options.or(self.timeouts);
        let peer = self.peer_addr();
        let link =
            self.check_device(&qp).and_then(|()| self.request.accept_and_wait(&mut qp, &options));
        qp.linked(link.map_err(|error| not_accepted(error, peer)))
    }

    /// Accepts without waiting for the peer to confirm. `timeouts` rank below the listener's.
    #[cfg(feature = "tokio")]
    pub(crate) fn answer(
        self,
        qp: &mut QueuePair<Rc, Pending>,
        options: &ConnectOptions,
        timeouts: Timeouts,
    ) -> Result<super::Link> {
        let (peer, options) = (self.peer_addr(), options.or(self.timeouts.or(timeouts)));
        let link = self.check_device(qp).and_then(|()| self.request.accept(qp, &options));
        link.map_err(|error| not_accepted(error, peer))
    }

    fn check_device(&self, qp: &QueuePair<Rc, Pending>) -> Result<()> {
        if !Arc::ptr_eq(&qp.device().0, &self.device.0) {
            let reason = "the queue pair and the listener are from different `Device`s";
            return Err(Error::invalid(self.request.action("accept"), reason));
        }
        Ok(())
    }

    /// Rejects it, with up to 148 bytes that the peer finds in its [error](Error::private_data).
    /// If this fails, it is rejected without them.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        let action = &self.request.action("reject");
        event!(DEBUG, peer = self.peer_addr(), "rejecting");
        check_capacity(action, private_data.len(), REJECTION)?;
        match self.request.id.answer(action, |raw| raw.reject(action, private_data)) {
            // The peer gave up first.
            Err(error) if is_peers_failure(&error) || self.request.id.has_ended() => Ok(()),
            result => result,
        }
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnectRequest").field(&self.request.peer).finish()
    }
}
