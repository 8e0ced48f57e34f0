//! Contexts, completion queues and events.

pub(crate) mod attributes;
mod channel;
mod cq;
mod cqe;
mod events;
mod fabric;
mod gids;
mod moderation;
mod objects;
mod poller;
mod settings;
mod xrcd;

use std::net::Ipv6Addr;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyverbs_sys::{ibv_ah_attr, ibv_event_type};
pub(crate) use channel::Channel;
pub(crate) use cq::{Cq, CqOptions};
pub(crate) use cqe::Cqe;
pub(crate) use events::{EventQueue, Source};
pub(crate) use fabric::{Fabric, LMC};
pub(crate) use gids::{Gid, GidTable};
pub(crate) use objects::Listed;
use objects::Objects;
pub(crate) use poller::Poller;
use settings::Settings;
pub(crate) use xrcd::XrcDomain;

use crate::debug::{self, Dice, Faults, Ledger, Trace, Weather};
use crate::error::{Error, Result};
use crate::net::Port;
use crate::node::{Node, is_group};
use crate::os::{self, unpoisoned};
use crate::qp::Qp;

/// One opening of the device.
pub(crate) struct Context {
    pub(crate) node: Arc<Node>,
    pub(crate) id: u64,
    pub(crate) settings: Settings,
    pub(crate) gids: GidTable,
    pub(crate) fabric: Fabric,
    pub(crate) events: EventQueue<ibv_event_type>,
    pub(crate) faults: Faults,
    pub(crate) weather: Arc<Weather>,
    pub(crate) ledger: Ledger,
    pub(crate) objects: Arc<Objects>,
    /// How many queue pairs it has made.
    qp_count: AtomicU64,
    /// The sockets that it has used, which stay open so that connections can come and go.
    ports: Mutex<Vec<Arc<Port>>>,
}

impl Context {
    pub(crate) fn open(options: &crate::extensions::Options) -> Result<Arc<Self>> {
        let settings = Settings::new(options)?;
        let (gids, events) = (GidTable::read(&settings)?, EventQueue::new()?);
        settings.pcap.as_deref().map(Trace::start).transpose()?;
        let node = Node::acquire()?;
        let context = Arc::new(Self {
            id: os::random(),
            fabric: Fabric::new(&settings, &gids),
            gids,
            events,
            settings,
            faults: Faults::default(),
            weather: Weather::new(&node),
            ledger: Ledger::default(),
            objects: Arc::default(),
            qp_count: 0.into(),
            ports: Mutex::default(),
            node,
        });
        if context.settings.is_strict || context.settings.stats {
            debug::wind_up_at_exit(&context);
        }
        context.inject(&context.settings.faults).inspect_err(|_| context.close())?;
        Ok(context)
    }

    /// Whether its queue pairs use UDP even on one host, and have their peers follow them there.
    pub(crate) fn wants_packets(&self) -> bool {
        self.weather.is_bad() || self.settings.pcap.is_some()
    }

    /// Those that the program has made.
    pub(crate) fn qps(&self) -> Vec<Arc<Qp>> {
        self.node.qps.matching(|qp| qp.context.id == self.id && !qp.is_annex())
    }

    pub(crate) fn next_dice(&self) -> Dice {
        Dice::new(self.settings.seed, self.qp_count.fetch_add(1, Ordering::Relaxed))
    }

    /// The socket of one of this host's addresses, or of a multicast group on the chosen interface.
    pub(crate) fn port(&self, local: Ipv6Addr) -> Result<Arc<Port>> {
        let mut ports = unpoisoned(self.ports.lock());
        if let Some(port) = ports.iter().find(|port| port.gid() == local) {
            return Ok(Arc::clone(port));
        }
        let index = self.gids.index_for(local).ok_or_else(|| {
            Error::new(
                rustix::io::Errno::ADDRNOTAVAIL,
                format_args!("{local} is not an address of this host"),
            )
        })?;
        let gid = &self.gids.entries()[if is_group(local) { 0 } else { index.into() }];
        let port = Port::shared(&self.node, local, gid.interface, self.settings.udp_port)?;
        ports.push(Arc::clone(&port));
        Ok(port)
    }

    /// As [`Fabric::port_at`].
    pub(crate) fn port_at(&self, path: &ibv_ah_attr) -> u8 {
        self.fabric.port_at(&self.gids, path)
    }

    /// Stops listening to a multicast group.
    pub(crate) fn leave(&self, group: Ipv6Addr) {
        unpoisoned(self.ports.lock()).retain(|port| port.gid() != group);
    }

    /// Stops and frees what the program has left in it, as closing a card does.
    pub(crate) fn close(&self) {
        let let_go = || self.qps().iter().for_each(|qp| qp.let_go());
        let_go();
        self.wind_up("the device is closed");
        self.node.deregister_all(self.id);
        self.objects.clean_up();
        // An XRC receive QP ends with its last handle, which may have been among those objects.
        let_go();
        self.node.send_pending_acks();
        unpoisoned(self.ports.lock()).clear();
        self.events.close();
        self.node.release();
    }

    /// A number for a protection domain that no other in this process has.
    pub(crate) fn new_pd_id() -> u32 {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }
}
