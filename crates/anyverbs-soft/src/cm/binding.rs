//! Giving an id its addresses: binding, listening and resolving.

use std::net::{IpAddr, SocketAddr};

use anyverbs_proto::cm::Service;
use anyverbs_sys::*;
use rustix::io::Errno;
use rustix::process::geteuid;

use super::address::{self, Path};
use super::id::{ListenState, Stage};
use super::reservation::PortRequest;
use super::source_ports::{EPHEMERAL, ephemeral};
use super::{Detail, Event, Id, Key, State, local};
use crate::error::{Error, Result, announce};
use crate::os;
use crate::udp::gid;

const DEFAULT_BACKLOG: usize = 1024;
const MAX_BACKLOG: usize = 4096;

fn taken(address: SocketAddr) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        Errno::ADDRINUSE | Errno::ADDRNOTAVAIL => {
            Error::new(errno, format_args!("another id has the port of {address}"))
        }
        _ => errno.into(),
    }
}

impl Id {
    fn port_request(&self, address: SocketAddr) -> PortRequest {
        let service = Service { space: self.space, port: address.port() };
        PortRequest { service, ip: address.ip(), is_family_only: self.options.is_family_only }
    }

    /// Moves to the device that has `ip`, unless that is the wildcard.
    fn choose_device(&mut self, ip: IpAddr) -> Result<()> {
        if ip.to_canonical().is_unspecified() {
            return Ok(());
        } else if !self.nic().gids.is_local(gid(ip)) {
            let reason = format!("{ip} is not an address of this host");
            return Err(Error::new(Errno::ADDRNOTAVAIL, reason));
        }
        self.device = address::device_with(&self.nics, gid(ip))?;
        Ok(())
    }

    pub(crate) fn bind(&mut self, mut address: SocketAddr) -> Result<()> {
        self.expect(&[Stage::New])?;
        self.choose_device(address.ip())?;
        let (asked, first) = (address.port(), os::random() as u16 / 2);
        let mut spare =
            (first..first + EPHEMERAL.len() as u16).map(ephemeral).filter(|_| asked == 0);
        let mut reservation = Err(Errno::ADDRINUSE);
        for port in Some(asked).filter(|&port| port != 0).into_iter().chain(&mut spare) {
            address.set_port(port);
            reservation = self.port_request(address).reserve(&self.nic().gids.current());
            if !matches!(reservation, Err(Errno::ADDRINUSE | Errno::ADDRNOTAVAIL)) {
                break;
            }
        }
        self.reservation = reservation.map_err(taken(address))?;
        // Those who reuse an address share it until one of them listens.
        if self.options.reuses_address && asked != 0 {
            self.reservation.clear();
        }
        (self.local, self.stage) = (Some(address), Stage::Bound);
        Ok(())
    }

    pub(crate) fn resolve_route(&mut self) -> Result<()> {
        self.expect(&[Stage::AddressResolved])?;
        self.stage = Stage::RouteResolved;
        self.events.push(Event::new(RDMA_CM_EVENT_ROUTE_RESOLVED, Detail::None));
        Ok(())
    }

    fn find_path(&mut self, local: SocketAddr, remote: SocketAddr) -> Result<(SocketAddr, Path)> {
        let mut local = local;
        if local.ip().to_canonical().is_unspecified() {
            local.set_ip(address::source_for(&self.nics, remote)?);
        }
        let (from, to) = (gid(local.ip()), gid(remote.ip()));
        if from.to_canonical().is_loopback()
            && !to.to_canonical().is_multicast()
            && !self.nic().gids.is_local(to)
        {
            let reason = format!("{} cannot be reached from {}", remote.ip(), local.ip());
            return Err(Error::new(Errno::NETUNREACH, reason));
        }
        self.device = address::device_with(&self.nics, from)?;
        Ok((local, Path::new(self.nic(), from, to)?))
    }
}

impl State {
    pub(crate) fn listen(&mut self, key: Key, backlog: i32) -> Result<()> {
        let id = self.ids.find(key)?;
        if id.stage == Stage::New {
            id.bind(([0; 4], 0).into())?;
        }
        id.expect(&[Stage::Bound, Stage::Listening])?;
        let backlog = usize::try_from(backlog).ok().filter(|&backlog| backlog > 0);
        let backlog = backlog.unwrap_or(DEFAULT_BACKLOG).min(MAX_BACKLOG);
        let local = id.local.ok_or(Errno::INVAL)?;
        let (port_request, nic) = (id.port_request(local), &id.nics[id.device]);
        // The options may have changed since it was bound.
        if id.reservation.len() != port_request.names().len() {
            id.reservation.clear();
            id.reservation = port_request.reserve(&nic.gids.current()).map_err(taken(local))?;
        }
        let ports =
            self.ports.open_for_listener(&id.nics, port_request, nic.settings.wants_network())?;

        let names = port_request.names();
        let mad_sockets =
            names.iter().map(|name| self.sockets.listen(name)).collect::<Result<_, _>>();
        id.mad_sockets = mad_sockets.map_err(taken(local))?;
        (id.stage, id.listen_state) = (Stage::Listening, ListenState { backlog, ports });
        self.listeners.extend(names.into_iter().map(|name| (name, key)));
        Ok(())
    }

    /// Has the listeners of the context `nic` take requests on the addresses that it has now.
    pub(super) fn follow_addresses(&mut self, nic: u64) {
        let listens =
            |id: &&mut Id| id.stage == Stage::Listening && id.nics.iter().any(|it| it.id == nic);
        for id in self.ids.all.values_mut().filter(listens) {
            let open =
                |local| self.ports.open_for_listener(&id.nics, id.port_request(local), false);
            if let Some(Ok(ports)) = id.local.map(open) {
                id.listen_state.ports = ports;
            }
        }
    }

    /// After `setuid`, moves the process's socket and each id's port to the names of the new user,
    /// whose processes look only there.
    pub(super) fn follow_user(&mut self) {
        let report = |Error(error)| {
            let (user, reason) = (geteuid().as_raw(), error.reason);
            announce(format_args!("cannot take connections as user {user}: {reason}"));
        };
        let own = self.sockets.open_own(&local::process_name(self.range));
        own.map_err(Error::from).unwrap_or_else(report);
        for id in self.ids.all.values_mut().filter(|id| !id.reservation.is_empty()) {
            let Some(local) = id.local else { continue };
            let port_request = id.port_request(local);
            let mut rename = || {
                id.reservation = port_request.reserve(&id.nic().gids.current())?;
                if id.stage == Stage::Listening {
                    let names = port_request.names().into_iter();
                    id.mad_sockets =
                        names.map(|it| self.sockets.listen(&it)).collect::<Result<_, _>>()?;
                }
                Ok(())
            };
            rename().map_err(taken(local)).unwrap_or_else(report);
        }
    }

    /// An id that is bound already keeps its address, whatever `source` says.
    pub(crate) fn resolve_address(
        &mut self,
        key: Key,
        source: Option<SocketAddr>,
        mut remote: SocketAddr,
    ) -> Result<()> {
        let id = self.ids.find(key)?;
        id.expect(&[Stage::New, Stage::Bound])?;
        let any = if remote.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
        let mut local = id.local.or(source).unwrap_or((any, 0).into());
        let ip = Some(local.ip()).filter(|ip| !ip.to_canonical().is_unspecified());
        let is_ipv4 = |ip: IpAddr| ip.to_canonical().is_ipv4();
        if local.is_ipv4() != remote.is_ipv4()
            || ip.is_some_and(|ip| is_ipv4(ip) != is_ipv4(remote.ip()))
        {
            return Err(Error::invalid(format_args!(
                "{local} and {remote} are of different families"
            )));
        }
        if local.port() == 0 {
            id.choose_device(local.ip())?;
            let (request, gids) = (id.port_request(local), id.nic().gids.current());
            let is_bound = |service| PortRequest { service, ..request }.is_bound(&gids);
            let port;
            (port, id.source_port) = self.source_ports.choose(id.space, is_bound)?;
            local.set_port(port);
        } else if id.stage == Stage::New {
            id.bind(local)?;
        }
        remote.set_ip(address::or_loopback(remote.ip(), ip));
        match id.find_path(local, remote) {
            Ok((local, path)) => {
                (id.local, id.remote, id.path) = (Some(local), Some(remote), Some(path));
                id.stage = Stage::AddressResolved;
                id.events.push(Event::new(RDMA_CM_EVENT_ADDR_RESOLVED, Detail::None));
            }
            Err(Error(error)) => {
                let event = Event::new(RDMA_CM_EVENT_ADDR_ERROR, Detail::None);
                id.events.push(event.failed(-error.errno.raw_os_error(), error.reason));
            }
        }
        Ok(())
    }
}
