//! What a program can choose about a connection.

use std::net::IpAddr;
use std::time::Duration;

use super::Timeouts;
use crate::cm::PrivateData;
use crate::device::PathOptions;
use crate::{Access, Mtu, Route};

/// A connection's timers, retries and limits. An unreliable one has only an MTU and access rights.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectOptions {
    pub(crate) mtu: Option<Mtu>,
    pub(crate) timeouts: Timeouts,
    pub(super) retry_count: u8,
    pub(super) rnr_retry: Option<u8>,
    pub(super) rnr_delay: Duration,
    pub(super) max_rd_atomic: Option<u8>,
    pub(super) access: Option<Access>,
    pub(crate) route: Option<Route>,
    pub(crate) path: PathOptions,
    pub(crate) private_data: PrivateData,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            mtu: None,
            timeouts: Timeouts::default(),
            retry_count: 7,
            rnr_retry: None,
            rnr_delay: Duration::from_micros(640),
            max_rd_atomic: None,
            access: None,
            route: None,
            path: PathOptions::default(),
            private_data: PrivateData::new(&[]),
        }
    }
}

impl ConnectOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The packet size, which both sides must agree on. The default is the largest that both carry.
    /// A connection by address has its route's, and refuses any other.
    #[doc(alias = "path_mtu")]
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// How long each try waits for an acknowledgement, rounded up to 4.096 µs times a power of
    /// two, from 8 µs to 2.4 hours. `None` waits for ever. The default is 2.1 s, so that eight
    /// tries last 17 s.
    ///
    /// A card also waits this long before it sends a lost last packet again. A connection request
    /// proposes this value to a listener in C.
    pub fn timeout(self, timeout: Option<Duration>) -> Self {
        Self { timeouts: Timeouts { ack: Some(timeout), ..self.timeouts }, ..self }
    }

    /// How often a request is tried again after a timeout, at most 7 times, which is the default.
    #[doc(alias = "retry_cnt")]
    pub fn retry_count(self, retry_count: u8) -> Self {
        Self { retry_count, ..self }
    }

    /// How often a message is tried again if the peer has no receive posted, at most 6 times.
    /// `None`, the default, tries for ever.
    pub fn rnr_retry(self, rnr_retry: Option<u8>) -> Self {
        Self { rnr_retry, ..self }
    }

    /// How long the *peer* pauses when we have no receive posted, rounded up to one of the
    /// specification's steps from 10 µs to 655 ms. The default is 640 µs.
    #[doc(alias = "min_rnr_timer")]
    pub fn rnr_delay(self, rnr_delay: Duration) -> Self {
        Self { rnr_delay, ..self }
    }

    /// How many reads and atomics we have in flight. The default is as many as the peer accepts.
    pub fn max_rd_atomic(self, count: u8) -> Self {
        Self { max_rd_atomic: Some(count), ..self }
    }

    /// The one-sided operations that the peer may use at all. The default leaves that to each
    /// exposed buffer.
    ///
    /// On a card, a connection by address without `WRITE` adds 8 bytes to the end of its
    /// [private data](Self::private_data), so that a keepalive sends it none. Leave room for them.
    #[doc(alias = "qp_access_flags")]
    pub fn access(self, access: Access) -> Self {
        Self { access: Some(access), ..self }
    }

    /// The way to the peer, from the queue pair's port. The default is the usual one to the
    /// endpoint's GID and LID. A connection by address finds its own, and refuses any other.
    #[doc(alias = "ah_attr")]
    pub fn route(self, route: Route) -> Self {
        Self { route: Some(route), ..self }
    }

    /// Sets the [traffic class](Route::traffic_class) of whichever route is taken. The default is
    /// the [device's](crate::DeviceOptions::traffic_class).
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { path: PathOptions { traffic_class: Some(traffic_class), ..self.path }, ..self }
    }

    /// Likewise sets the [service level](Route::service_level).
    #[doc(alias = "sl")]
    pub fn service_level(self, service_level: u8) -> Self {
        Self { path: PathOptions { service_level: Some(service_level), ..self.path }, ..self }
    }

    /// The device's own IP address that [connecting by address](crate::QueuePair::connect_to_with)
    /// starts from.
    ///
    /// By default the routing table chooses. If it chooses another device, a RoCE card takes its
    /// own address that is nearest to the peer's. An InfiniBand card then needs this option.
    #[doc(alias = "src_addr")]
    pub fn source(self, source: impl Into<IpAddr>) -> Self {
        Self { path: PathOptions { source: Some(source.into()), ..self.path }, ..self }
    }

    /// Bytes for the peer of a connection by address: up to 56 when
    /// [connecting](crate::QueuePair::connect_to_with), and 196 when
    /// [accepting](crate::ConnectRequest::accept_with). Their number does not travel, so the peer
    /// may find zeros after them.
    pub fn private_data(self, data: &[u8]) -> Self {
        Self { private_data: PrivateData::new(data), ..self }
    }

    /// How long connecting by address, or a blocking accept, waits for the peer. The default is
    /// 20 s. The connection manager may give up sooner, when its own retries are spent.
    pub fn handshake_timeout(self, handshake_timeout: Duration) -> Self {
        Self { timeouts: Timeouts { handshake: Some(handshake_timeout), ..self.timeouts }, ..self }
    }

    /// The same options, with `timeouts` for those that they do not set.
    pub(crate) fn or(&self, timeouts: Timeouts) -> Self {
        Self { timeouts: self.timeouts.or(timeouts), ..*self }
    }
}
