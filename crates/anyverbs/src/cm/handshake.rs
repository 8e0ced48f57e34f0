//! The two sides of making a connection, and the link that a queue pair keeps of it.

use std::net::SocketAddr;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::id::{Id, IncomingRequest, Phase};
use super::private_data::{ACCEPTANCE, Capacity, REQUEST, take_no_writes_flag};
use super::source;
use crate::device::PathOptions;
use crate::marker::{Pending, Rc};
use crate::raw::ConnParams;
use crate::sys::*;
use crate::trace::event;
use crate::{ConnectOptions, Endpoint, Error, ErrorKind, Mtu, QueuePair, Result};

/// A queue pair's connection. Dropping it disconnects.
pub(crate) struct Link {
    id: Id,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    /// The number of the port that has our address.
    pub(crate) port: u8,
    pub(crate) private_data: Vec<u8>,
    /// Whether the peer has said that a keepalive's WRITE would end the connection.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    pub(crate) refuses_probes: bool,
}

impl Link {
    /// From now on, the connection's end moves `qp` to Error.
    fn attach(self, qp: &mut QueuePair<Rc, Pending>) -> Self {
        event!(DEBUG, local = self.local, peer = self.peer, qp_num = qp.qp_num(), "connected");
        self.id.set_error_on_end(qp.raw_mut().error_handle());
        self
    }

    pub(crate) fn disconnect(&self) {
        self.id.disconnect();
    }

    /// Is ready once the peer's queue pair can receive, or never will.
    pub(crate) fn poll_established(&self, action: &str, waker: &Waker) -> Poll<Result<()>> {
        self.id.poll_phase(action, waker, Phase::Answered).map_ok(drop)
    }

    /// Is ready once the connection has ended. Its queue pair is then in Error, unless it lingers.
    pub(crate) fn poll_end(&self, action: &str, waker: &Waker) -> Poll<Error> {
        self.id.poll_end(action, waker)
    }
}

#[cfg(feature = "tokio")]
impl Link {
    /// From now on the peer's DREQ leaves the queue pair working, until [`Self::disconnect`].
    pub(crate) fn linger(&self) {
        self.id.linger();
    }

    /// Sends the DREQ, and leaves the queue pair working. Returns whether an answer is to come.
    pub(crate) fn send_disconnect(&self) -> bool {
        self.id.send_disconnect()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.id.has_ended()
    }

    /// Whether the peer's DREQ or DREP has come.
    pub(crate) fn has_peer_left(&self) -> bool {
        self.id.has_peer_left()
    }

    /// Why `action` cannot be done, now that the connection has ended.
    pub(crate) fn error(&self, action: &str) -> Error {
        self.id.error(action)
    }
}

fn local_addr(id: &Id, action: &str) -> Result<SocketAddr> {
    let none = || Error::new(ErrorKind::NotFound, action, "this side has no IP address");
    id.call(action, |raw| raw.local_addr().ok_or_else(none))
}

/// Our side of a handshake.
struct Side<'a> {
    qp: &'a mut QueuePair<Rc, Pending>,
    action: &'a str,
    options: &'a ConnectOptions,
    /// What the options make of the attributes that are ours to choose.
    ours: ibv_qp_attr,
    path: PathOptions,
}

impl<'a> Side<'a> {
    fn new(
        qp: &'a mut QueuePair<Rc, Pending>,
        action: &'a str,
        options: &'a ConnectOptions,
    ) -> Result<Self> {
        if options.route.is_some() {
            return Err(Error::invalid(action, "a connection by address finds its own route"));
        }
        // The peer's limits are not known yet, so assume that they equal ours.
        let usual = qp.device().usual_responder_resources();
        let mut peer = Endpoint { mtu: Mtu::Bytes4096, ..qp.endpoint() };
        peer.max_dest_rd_atomic = peer.max_dest_rd_atomic.max(usual);
        let ours =
            qp.attributes(&peer, options).map_err(|reason| Error::invalid(action, reason))?;
        let path = options.path.or(qp.device().0.path);
        Ok(Self { qp, action, options, ours, path })
    }

    fn private_data(&self, capacity: Capacity) -> Result<Vec<u8>> {
        let refuses_probes = self.ours.qp_access_flags & IBV_ACCESS_REMOTE_WRITE == 0
            && !self.qp.device().0.context.provider.is_soft();
        self.options.private_data.encode(self.action, capacity, refuses_probes)
    }

    fn param(&self) -> rdma_conn_param {
        rdma_conn_param {
            responder_resources: self.ours.max_dest_rd_atomic,
            initiator_depth: self.ours.max_rd_atomic,
            flow_control: 1,
            retry_count: self.ours.retry_cnt,
            rnr_retry_count: self.ours.rnr_retry,
            srq: self.qp.has_srq().into(),
            qp_num: self.qp.qp_num(),
            ..Default::default()
        }
    }

    /// Moves the queue pair to ReadyToSend, along the path that the connection manager found.
    /// Returns the PSN of the peer's first packet, and the path's port.
    fn make_ready(&mut self, id: &Id, params: &ConnParams) -> Result<(u32, u8)> {
        let (action, ours) = (self.action, &mut self.ours);
        ours.max_dest_rd_atomic = ours.max_dest_rd_atomic.min(params.incoming);
        ours.max_rd_atomic = ours.max_rd_atomic.min(params.outgoing);
        let step = |state| id.answer(action, |raw| raw.qp_attr(action, state));
        let steps = [step(IBV_QPS_INIT)?, step(IBV_QPS_RTR)?, step(IBV_QPS_RTS)?];
        let path_mtu = Mtu::from_raw(steps[1].0.path_mtu);
        if let Some((wanted, path)) = self.options.mtu.zip(path_mtu).filter(|(a, b)| a != b) {
            let (wanted, path) = (wanted.bytes(), path.bytes());
            let reason = format!("mtu is {wanted}, but both sides must use the route's {path}");
            return Err(Error::invalid(action, reason));
        }
        for (mut path, mask) in steps {
            let (route, chosen) = (&mut path.ah_attr, self.path);
            route.grh.traffic_class = chosen.traffic_class.unwrap_or(route.grh.traffic_class);
            route.sl = chosen.service_level.unwrap_or(route.sl);
            let attr = ibv_qp_attr {
                qp_access_flags: ours.qp_access_flags,
                max_rd_atomic: ours.max_rd_atomic,
                max_dest_rd_atomic: ours.max_dest_rd_atomic,
                min_rnr_timer: ours.min_rnr_timer,
                timeout: ours.timeout,
                retry_cnt: ours.retry_cnt,
                rnr_retry: ours.rnr_retry,
                ..path
            };
            self.qp.raw_mut().modify(attr, mask)?;
        }
        Ok((steps[1].0.rq_psn, steps[0].0.port_num))
    }
}

fn timed_out(action: &str, limit: Duration) -> Error {
    let advice = "check that it is running, and that no firewall is in the way";
    Error::new(
        ErrorKind::TimedOut,
        action,
        format!("the peer has not answered in {limit:?}; {advice}"),
    )
    .like_socket(libc::ETIMEDOUT)
}

/// The active side of a handshake. It tries a name's addresses until one has a listener.
pub(crate) struct Connect<'a> {
    qp: &'a mut QueuePair<Rc, Pending>,
    options: &'a ConnectOptions,
    /// For errors. It names the address that is being tried.
    action: String,
    peer: Option<SocketAddr>,
}

impl<'a> Connect<'a> {
    pub(crate) fn new(qp: &'a mut QueuePair<Rc, Pending>, options: &'a ConnectOptions) -> Self {
        Self { qp, options, action: "connect".into(), peer: None }
    }

    /// The error for a [`run`](Self::run) that was cut short.
    pub(crate) fn timed_out(&self) -> Error {
        self.report(timed_out(&self.action, self.options.timeouts.handshake()))
    }

    fn report(&self, error: Error) -> Error {
        event!(DEBUG, error = error, "could not connect");
        self.peer.into_iter().fold(error, Error::with_peer)
    }

    pub(crate) async fn run(&mut self, addresses: &[SocketAddr]) -> Result<Link> {
        use ErrorKind::{ConnectionRefused, NotFound, Unreachable};
        let mut failure = None;
        for &peer in addresses {
            match self.try_address(peer).await.map_err(|error| self.report(error)) {
                Err(error)
                    if matches!(error.kind(), ConnectionRefused | NotFound | Unreachable) =>
                {
                    failure.get_or_insert(error);
                }
                outcome => return outcome,
            }
        }
        Err(failure.unwrap_or_else(|| self.timed_out()))
    }

    async fn try_address(&mut self, peer: SocketAddr) -> Result<Link> {
        (self.action, self.peer) = (format!("connect to {peer}"), Some(peer));
        let (action, limit) = (&*self.action, self.options.timeouts.handshake());
        let mut side = Side::new(self.qp, action, self.options)?;
        let data = &side.private_data(REQUEST)?;
        let start = (side.qp.device(), side.qp.port());
        let id = source::resolve(start, side.path.source, action, peer, limit).await?;
        if let Some(other) = id.call(action, |raw| Ok(raw.foreign_device()))? {
            let ours = side.qp.device().name();
            let reason = format!(
                "the route goes through {other}; open that, or give one of {ours}'s addresses as the source"
            );
            return Err(Error::new(ErrorKind::Unreachable, action, reason));
        }
        // A listener in C takes its timeout from the request. Linux before 5.1 lacks the option.
        let _ = id.call(action, |raw| raw.set_ack_timeout(side.ours.timeout));
        if let Some(class) = side.path.traffic_class {
            id.call(action, |raw| raw.set_traffic_class(class))?;
        }
        id.call(action, |raw| raw.resolve_route(action, limit))?;
        id.wait_for_phase(action, Phase::HasRoute).await?;
        let local = local_addr(&id, action)?;
        id.call(action, |raw| raw.connect(action, side.param(), data))?;
        let mut params = id.wait_for_phase(action, Phase::Answered).await?;
        let refuses_probes = take_no_writes_flag(&mut params.private_data, ACCEPTANCE);
        let ready = side.make_ready(&id, &params);
        let establish = |(_, port)| id.answer(action, |raw| raw.establish(action)).map(|()| port);
        let port = match ready.and_then(establish) {
            Ok(port) => port,
            Err(error) => return side.qp.rewind().and(Err(error)),
        };
        Ok(Link { id, local, peer, port, private_data: params.private_data, refuses_probes }
            .attach(side.qp))
    }
}

impl IncomingRequest {
    pub(super) fn action(&self, verb: &str) -> String {
        format!("{verb} the connection from {}", self.peer)
    }

    /// Sends the acceptance, and returns the PSN of the peer's first packet too.
    fn reply(
        self,
        qp: &mut QueuePair<Rc, Pending>,
        options: &ConnectOptions,
    ) -> Result<(Link, u32)> {
        let action = &self.action("accept");
        let Self { id, peer, params, refuses_probes } = self;
        let mut side = Side::new(qp, action, options)?;
        let data = &side.private_data(ACCEPTANCE)?;
        let local = local_addr(&id, action)?;
        let sent = side.make_ready(&id, &params).and_then(|ready| {
            id.answer(action, |raw| raw.accept(action, side.param(), data)).map(|()| ready)
        });
        match sent {
            Ok((psn, port)) => Ok((
                Link { id, local, peer, port, private_data: params.private_data, refuses_probes },
                psn,
            )),
            Err(error) => qp.rewind().and(Err(error)),
        }
    }

    /// Accepts without waiting for the peer to confirm. The queue pair can receive from now on.
    #[cfg(feature = "tokio")]
    pub(super) fn accept(
        self,
        qp: &mut QueuePair<Rc, Pending>,
        options: &ConnectOptions,
    ) -> Result<Link> {
        Ok(self.reply(qp, options)?.0.attach(qp))
    }

    /// Accepts, and blocks until the peer has confirmed. If it never does, `qp` is as it was.
    pub(super) fn accept_and_wait(
        self,
        qp: &mut QueuePair<Rc, Pending>,
        options: &ConnectOptions,
    ) -> Result<Link> {
        let (action, limit) = (&self.action("accept"), options.timeouts.handshake());
        let (link, psn) = self.reply(qp, options)?;
        let wait = std::future::poll_fn(|context| link.poll_established(action, context.waker()));
        let outcome = super::block_on_peer(limit, wait);
        match outcome.unwrap_or_else(|| Err(timed_out(action, limit))) {
            // If the peer has disconnected or sent, it was connected: keep the QP, whose
            // completions must be polled.
            Err(error)
                if error.kind() != ErrorKind::Disconnected
                    && qp.raw_mut().query(IBV_QP_RQ_PSN)?.rq_psn == psn
                    && qp.rewind()? =>
            {
                Err(error)
            }
            _ => Ok(link.attach(qp)),
        }
    }
}
