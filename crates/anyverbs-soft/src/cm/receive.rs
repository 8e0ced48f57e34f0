//! Receiving a message, and creating the id for a new request.

use std::sync::Arc;
use std::time::Instant;

use anyverbs_proto::cm::*;
use anyverbs_sys::*;

use super::address::{Path, device_with};
use super::id::Stage;
use super::negotiation::TRANSPORTS;
use super::route::Route;
use super::{Detail, Event, Key, Parameters, RANGE_SHIFT, State, reservation};
use crate::error::Result;
use crate::udp::gid;

/// What is known of a request that a listener can take.
struct IncomingRequest {
    listener: Key,
    service: Service,
    header: IpHeader,
    device: usize,
    path: Path,
    qp_type: ibv_qp_type,
}

impl State {
    pub(super) fn receive(&mut self, route: Route, mad: &Mad) {
        let incoming = self.check_incoming(route, mad);
        let admit = || incoming.as_ref().map_or_else(|refusal| *refusal, |_| Admission::Admit);
        let opened = self.manager.receive(Instant::now(), route, mad, admit);
        if let Some((exchange, incoming)) = opened.zip(incoming.ok()) {
            // The listener was found a moment ago, under the same lock.
            let _ = self.create_passive(exchange, &incoming, mad);
        }
        let exchange = match (mad.message, mad.destination()) {
            (Message::Request(_), _) => opened,
            (Message::Reply(_), Destination::Exchange(id)) => Some(id),
            _ => None,
        };
        let range = mad.sender() >> RANGE_SHIFT;
        if let Some(exchange) = exchange.filter(|_| route.is_near() && range != self.range)
            && let Some(id) = self.ids.of_exchange(exchange)
            && !id.liveness.watch(&id.nics[0].host, range)
        {
            self.orphaned.push(exchange);
        }
    }

    fn check_incoming(&self, route: Route, mad: &Mad) -> Result<IncomingRequest, Admission> {
        let refuse = Admission::Refuse;
        let no_listener = refuse(Reject::NO_LISTENER);
        let Destination::Listener(service, header) = mad.destination() else {
            return Err(no_listener);
        };
        let names = reservation::serving(service, header.destination);
        let key = names.iter().find_map(|name| self.listeners.get(name));
        let listener = key.and_then(|key| self.ids.all.get(key)).ok_or(no_listener)?;
        let (own, peer) = match route {
            Route::Local => (gid(header.destination), gid(header.source)),
            Route::Udp { local, remote } if listener.listen_state.ports.contains(&local) => {
                (*local.ip(), remote)
            }
            Route::Udp { .. } => return Err(no_listener),
        };
        if !listener.nic().gids.is_local(gid(header.destination)) {
            return Err(no_listener);
        }
        let device = device_with(&listener.nics, own).map_err(|_| no_listener)?;
        let mut path = Path::new(&listener.nics[device], own, peer).map_err(|_| no_listener)?;
        let qp_type = match &mad.message {
            Message::Request(request) => {
                // A queue pair must not be aimed at a third host.
                if route != Route::Local && (request.remote_gid, request.local_gid) != (own, peer) {
                    return Err(refuse(Reject::INVALID_GID));
                }
                if !(IBV_MTU_256.0..=path.mtu.0).contains(&request.mtu.into()) {
                    return Err(refuse(Reject::INVALID_MTU));
                }
                let Request { flow_label, traffic_class, ack_timeout, .. } = *request;
                let mtu = ibv_mtu(request.mtu.into());
                path = Path { mtu, flow_label, traffic_class, ack_timeout, ..path };
                let kind = (request.transport, request.extended_transport);
                TRANSPORTS.iter().find(|(code, ..)| *code == kind).map(|(.., passive)| *passive)
            }
            _ => Some(IBV_QPT_UD),
        };
        // Only InfiniBand's own port space has ids of several types.
        let is_mixed = u32::from(service.space) == RDMA_PS_IB.0;
        let qp_type =
            qp_type.filter(|&it| is_mixed || (it == IBV_QPT_UD) == listener.is_datagram());
        let qp_type = qp_type.ok_or(refuse(Reject::INVALID_TRANSPORT))?;
        if listener.events.pending().len() >= listener.listen_state.backlog {
            return Err(Admission::Defer);
        }
        Ok(IncomingRequest { listener: listener.key, service, header, device, path, qp_type })
    }

    fn create_passive(
        &mut self,
        exchange: u32,
        incoming: &IncomingRequest,
        mad: &Mad,
    ) -> Result<()> {
        let IncomingRequest { service, header, .. } = *incoming;
        let listener = self.id(incoming.listener)?;
        let (nics, options, mad_sockets) =
            (Arc::clone(&listener.nics), listener.options, listener.mad_sockets.clone());
        let key = self.create(nics, service.space, incoming.qp_type);
        let id = self.ids.begin_exchange(key, exchange, Stage::Passive)?;
        (id.device, id.path) = (incoming.device, Some(incoming.path));
        (id.options, id.mad_sockets, id.negotiated.service_id) =
            (options, mad_sockets, service.id());
        id.local = Some((header.destination, service.port).into());
        id.remote = Some((header.source, header.source_port).into());
        let parameters = match &mad.message {
            Message::Request(request) => id.negotiated.on_request(request, mad.modifier),
            Message::Lookup(lookup) => Parameters::of_data(&lookup.private_data[IpHeader::LEN..]),
            _ => Parameters::default(),
        };
        let event = Event::new(RDMA_CM_EVENT_CONNECT_REQUEST, Detail::Request(key, parameters));
        self.id(incoming.listener)?.events.push(event);
        Ok(())
    }
}
