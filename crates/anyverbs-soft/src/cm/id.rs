//! An id's state, from its creation to its destruction.

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyverbs_sys::*;
use rustix::io::Errno;

use super::State;
use super::address::Path;
use super::event::{Detail, Events};
use super::liveness::Liveness;
use super::negotiation::Negotiated;
use super::sockets::Socket;
use super::source_ports::SourcePort;
use crate::error::{Error, Result};
use crate::nic::Nic;
use crate::os::CloseOnFork;
use crate::udp::gid;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key(u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    New,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// It has asked for a connection. From here on, its exchange has the state.
    Active,
    /// A request made it.
    Passive,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub(crate) tos: Option<u8>,
    pub(crate) ack_timeout: Option<u8>,
    pub(super) reuses_address: bool,
    pub(super) is_family_only: bool,
}

/// What a listener has besides its sockets.
#[derive(Default)]
pub(super) struct ListenState {
    pub(super) backlog: usize,
    /// Where it takes requests from the network.
    pub(super) ports: Vec<SocketAddrV6>,
}

pub(crate) struct Id {
    pub(super) key: Key,
    /// The devices that it may be on, and the index of the one that has its address.
    pub(super) nics: Arc<[Arc<Nic>]>,
    pub(crate) device: usize,
    pub(super) space: u16,
    pub(crate) qp_type: ibv_qp_type,
    pub(super) stage: Stage,
    pub(crate) options: Options,
    pub(crate) local: Option<SocketAddr>,
    pub(crate) remote: Option<SocketAddr>,
    pub(crate) path: Option<Path>,
    pub(super) reservation: Vec<CloseOnFork>,
    pub(super) source_port: Option<SourcePort>,
    /// A listener's. An unanswered request holds them too, since its duplicates come there.
    pub(super) mad_sockets: Vec<Arc<Socket>>,
    pub(super) listen_state: ListenState,
    pub(super) exchange: Option<u32>,
    pub(super) liveness: Liveness,
    pub(crate) negotiated: Negotiated,
    /// The groups that it has joined, and whether only to send.
    pub(super) groups: Vec<(Ipv6Addr, bool)>,
    pub(crate) events: Events,
}

impl Id {
    pub(super) fn nic(&self) -> &Nic {
        &self.nics[self.device]
    }

    pub(crate) fn is_datagram(&self) -> bool {
        self.qp_type == IBV_QPT_UD
    }

    /// Whether its address leads to the device. As on a card, binding to the wildcard does not, and
    /// nor does binding to loopback if the device is on another interface: programs that see no
    /// device there go on to look for an address that other hosts can reach.
    pub(crate) fn is_on_device(&self) -> bool {
        let is_elsewhere = self.nic().settings.netdev().is_some_and(|name| name != "lo");
        let ip = self.local.map(|local| local.ip().to_canonical());
        self.path.is_some()
            || ip.is_some_and(|ip| !(ip.is_unspecified() || (ip.is_loopback() && is_elsewhere)))
    }

    /// Its path, with the program's options.
    pub(crate) fn chosen_path(&self) -> Option<Path> {
        self.path.map(|path| Path {
            traffic_class: self.options.tos.unwrap_or(path.traffic_class),
            ack_timeout: self.options.ack_timeout.unwrap_or(path.ack_timeout),
            ..path
        })
    }

    /// For an id that is only bound: a path with its GID, to nowhere.
    pub(crate) fn stub_path(&self) -> Option<Path> {
        let own = gid(self.local.filter(|_| self.is_on_device())?.ip());
        Path::new(self.nic(), own, Ipv6Addr::UNSPECIFIED).ok()
    }

    pub(crate) fn check_on_device(&self) -> Result<()> {
        let reason = "the id has no device yet; resolve an address, or bind to one of the device's";
        if self.is_on_device() { Ok(()) } else { Err(Error::invalid(reason)) }
    }

    /// What moves its QP to `state`, and the mask that selects it.
    pub(crate) fn qp_attr(&self, state: ibv_qp_state) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)> {
        self.check_on_device()?;
        self.negotiated.qp_attr((self.qp_type, self.port(), self.chosen_path()), state)
    }

    /// The number of the device's port that has its address.
    pub(crate) fn port(&self) -> u8 {
        self.path.or_else(|| self.stub_path()).map_or(1, |path| path.port)
    }

    pub(crate) fn has_route(&self) -> bool {
        matches!(self.stage, Stage::RouteResolved | Stage::Active | Stage::Passive)
    }

    pub(super) fn expect(&self, stages: &[Stage]) -> Result<()> {
        if stages.contains(&self.stage) {
            return Ok(());
        }
        Err(Error::invalid(match self.stage {
            Stage::New => "the id has no address yet",
            Stage::Bound => "the id is bound, and has no destination",
            Stage::Listening => "the id is listening",
            Stage::AddressResolved => "the id has resolved an address, and no route yet",
            Stage::RouteResolved => "the id has resolved a route, and is not connected",
            Stage::Active => "the id has asked for a connection already",
            Stage::Passive => "the id came with a connection request",
        }))
    }

    pub(super) fn exchange(&self, stages: &[Stage]) -> Result<u32> {
        self.expect(stages)?;
        Ok(self.exchange.ok_or(Errno::INVAL)?)
    }

    pub(crate) fn check_listening(&self) -> Result<()> {
        self.expect(&[Stage::Listening])
    }

    pub(crate) fn set_reuses_address(&mut self, is_on: bool) -> Result<()> {
        if !is_on || self.stage == Stage::Listening {
            self.expect(&[Stage::New])?;
        }
        self.options.reuses_address = is_on;
        Ok(())
    }

    pub(crate) fn set_family_only(&mut self, is_on: bool) -> Result<()> {
        self.expect(&[Stage::New, Stage::Bound])?;
        self.options.is_family_only = is_on;
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Ids {
    pub(super) all: HashMap<Key, Id>,
    /// By the communication ID of each id's exchange.
    by_exchange: HashMap<u32, Key>,
}

impl Ids {
    pub(super) fn find(&mut self, key: Key) -> Result<&mut Id> {
        self.all.get_mut(&key).ok_or_else(|| Error::invalid("the id's device has been closed"))
    }

    pub(super) fn of_exchange(&mut self, exchange: u32) -> Option<&mut Id> {
        self.all.get_mut(self.by_exchange.get(&exchange)?)
    }

    pub(super) fn exchanges(&self) -> impl Iterator<Item = u32> {
        self.by_exchange.keys().copied()
    }

    pub(super) fn begin_exchange(
        &mut self,
        key: Key,
        exchange: u32,
        stage: Stage,
    ) -> Result<&mut Id> {
        self.by_exchange.insert(exchange, key);
        let id = self.find(key)?;
        (id.stage, id.exchange) = (stage, Some(exchange));
        Ok(id)
    }
}

impl State {
    pub(crate) fn create(
        &mut self,
        nics: Arc<[Arc<Nic>]>,
        space: u16,
        qp_type: ibv_qp_type,
    ) -> Key {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let key = Key(NEXT.fetch_add(1, Ordering::Relaxed));
        let id = Id {
            key,
            nics,
            device: 0,
            space,
            qp_type,
            stage: Stage::New,
            options: Options::default(),
            local: None,
            remote: None,
            path: None,
            reservation: Vec::new(),
            source_port: None,
            mad_sockets: Vec::new(),
            listen_state: ListenState::default(),
            exchange: None,
            liveness: Liveness::default(),
            negotiated: Negotiated::new(),
            groups: Vec::new(),
            events: Events::new(key),
        };
        self.ids.all.insert(key, id);
        key
    }

    /// Also rejects the requests that the program has not taken.
    pub(crate) fn destroy(&mut self, key: Key) {
        let Some(id) = self.ids.all.remove(&key) else { return };
        let pending = id.events.close();
        if id.stage == Stage::Listening {
            self.listeners.retain(|_, listener| *listener != key);
        }
        if let Some(exchange) = id.exchange {
            self.ids.by_exchange.remove(&exchange);
            if id.liveness.lacks_descriptors() {
                self.reject_for_descriptors(exchange);
            }
            self.manager.close(Instant::now(), exchange);
        }
        for event in pending {
            if let Detail::Request(child, _) = event.detail {
                self.destroy(child);
            }
        }
    }
}
