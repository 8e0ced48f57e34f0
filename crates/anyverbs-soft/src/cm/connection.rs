//! The calls that make and end a connection, or ask for and give a datagram service's address.

use std::net::{SocketAddr, UdpSocket};
use std::time::Instant;

use anyverbs_proto::cm::*;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::id::Stage;
use super::negotiation::{PKEY, padded};
use super::route::Route;
use super::{Key, Parameters, State};
use crate::error::{Error, Result};

impl From<WrongState> for Error {
    fn from(state: WrongState) -> Self {
        Self::invalid(state)
    }
}

impl State {
    pub(crate) fn connect(&mut self, key: Key, params: &Parameters) -> Result<()> {
        let route = self.choose_route(key)?;
        let id = self.ids.find(key)?;
        let (local, remote) = id.local.zip(id.remote).ok_or(Errno::INVAL)?;
        let header =
            IpHeader { source: local.ip(), source_port: local.port(), destination: remote.ip() };
        let (header, now) = (header.encode(), Instant::now());
        let service_id = Service { space: id.space, port: remote.port() }.id();
        let exchange = if id.is_datagram() {
            let private_data = padded(&header, &params.private_data)?;
            let lookup = Lookup { local_id: 0, pkey: PKEY, service_id, private_data };
            self.manager.look_up(now, route, lookup)
        } else {
            let path = id.chosen_path().ok_or(Errno::INVAL)?;
            let request = id.negotiated.request((id.qp_type, path), service_id, &header, params)?;
            self.manager.connect(now, route, request, id.negotiated.local_ece.options)
        };
        self.ids.begin_exchange(key, exchange, Stage::Active).map(drop)
    }

    fn choose_route(&mut self, key: Key) -> Result<Route> {
        let id = &*self.ids.find(key)?;
        id.expect(&[Stage::RouteResolved])?;
        let (nic, (path, remote)) = (id.nic(), id.path.zip(id.remote).ok_or(Errno::INVAL)?);
        // Another user of this host has an address of their own, whose UDP port we cannot share.
        let is_other_user = || {
            let service = Service { space: id.space, port: remote.port() };
            let port = SocketAddr::new(path.dgid.to_canonical(), nic.settings.udp_port);
            path.sgid != path.dgid
                && !super::reservation::is_served(service, remote.ip())
                && UdpSocket::bind(port).is_err_and(|it| it.kind() == std::io::ErrorKind::AddrInUse)
        };
        if nic.settings.forces_udp || !nic.gids.is_local(path.dgid) || is_other_user() {
            return Ok(Route::Udp { local: self.ports.open(nic, path.sgid)?, remote: path.dgid });
        }
        Ok(Route::Local)
    }

    /// Fixes the connection's attributes, after which the queue pair can be made ready.
    pub(crate) fn prepare_accept(&mut self, key: Key, params: &Parameters) -> Result<()> {
        let id = self.ids.find(key)?;
        let exchange = id.exchange(&[Stage::Passive])?;
        if !id.is_datagram() {
            self.manager.check_request(exchange)?;
            id.negotiated.reply((id.qp_type, id.nic().guid()), params)?;
            if !id.liveness.retry(&id.nics[0].host) {
                self.orphaned.push(exchange);
            }
            if id.liveness.lacks_descriptors() {
                self.reject_for_descriptors(exchange);
                return Err(Errno::MFILE.into());
            }
        }
        Ok(())
    }

    /// Tells the peer why it cannot be served, if its request or reply still awaits an answer.
    pub(super) fn reject_for_descriptors(&mut self, exchange: u32) {
        let reject = Reject { reason: Reject::NO_RESOURCES, ..<_>::default() };
        let _ = self.manager.reject(Instant::now(), exchange, reject);
    }

    pub(crate) fn accept(&mut self, key: Key, params: &Parameters) -> Result<()> {
        let id = self.ids.find(key)?;
        let exchange = id.exchange(&[Stage::Passive])?;
        if id.is_datagram() {
            let reply = id.negotiated.lookup_reply(0, params.qp_num, &params.private_data)?;
            id.mad_sockets.clear();
            return Ok(self.manager.answer(Instant::now(), exchange, reply)?);
        }
        let reply = id.negotiated.reply((id.qp_type, id.nic().guid()), params)?;
        Ok(self.manager.accept(Instant::now(), exchange, reply, id.negotiated.local_ece.options)?)
    }

    pub(crate) fn reject(&mut self, key: Key, reason: u16, data: &[u8]) -> Result<()> {
        let id = self.ids.find(key)?;
        let exchange = id.exchange(&[Stage::Passive, Stage::Active])?;
        if id.is_datagram() {
            let reply = id.negotiated.lookup_reply(LookupReply::REJECTED, 0, data)?;
            self.manager.answer(Instant::now(), exchange, reply)?;
        } else if id.liveness.lacks_descriptors() && (reason, data.len()) == (Reject::CONSUMER, 0) {
            // A failed `accept` may have done this already.
            id.mad_sockets.clear();
            self.reject_for_descriptors(exchange);
            return Ok(());
        } else {
            let reject = Reject { reason, private_data: padded(&[], data)?, ..<_>::default() };
            self.manager.reject(Instant::now(), exchange, reject)?;
        }
        id.mad_sockets.clear();
        Ok(())
    }

    pub(crate) fn establish(&mut self, key: Key) -> Result<()> {
        let id = self.ids.find(key)?;
        let exchange = id.exchange(&[Stage::Active])?;
        if !id.liveness.retry(&id.nics[0].host) {
            self.orphaned.push(exchange);
        }
        Ok(self.manager.establish(Instant::now(), exchange)?)
    }

    pub(crate) fn notify(&mut self, key: Key) -> Result<()> {
        let exchange = self.id(key)?.exchange(&[Stage::Passive, Stage::Active])?;
        let is_new = self.manager.notify(Instant::now(), exchange)?;
        is_new.then_some(()).ok_or_else(|| Error::new(Errno::ISCONN, "it is connected").routine())
    }

    /// Returns whether the program has yet to take the event that says so.
    pub(crate) fn disconnect(&mut self, key: Key) -> Result<bool> {
        let id = &*self.ids.find(key)?;
        if id.is_datagram() {
            return Err(Error::invalid("a datagram id has no connection").routine());
        }
        // Programs call this to tidy up, whatever became of the connection.
        let exchange = id.exchange(&[Stage::Passive, Stage::Active]).map_err(Error::routine)?;
        self.manager
            .disconnect(Instant::now(), exchange)
            .map_err(|it| Error::from(it).routine())?;
        let is_pending =
            id.events.pending().iter().any(|event| event.kind == RDMA_CM_EVENT_DISCONNECTED);
        Ok(is_pending || self.manager.awaits_answer(exchange))
    }
}
