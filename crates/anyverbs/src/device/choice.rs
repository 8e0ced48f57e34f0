//! Choosing a device, a port and a GID.

use std::sync::Arc;

use anyverbs_proto::device::is_soft;
use anyverbs_proto::limits::Checker;
use anyverbs_proto::parse_switch;
use anyverbs_soft::DEVICE_NAME as SOFT;
use anyverbs_soft::extensions::Options;

use super::list::HIDE_CARDS;
use super::port::Reach;
use super::variables::{byte, fill, variable};
use super::{
    Api, Device, DeviceOptions, Driver, EventQueue, GidEntry, Limits, LinkLayer, Opened,
    PathOptions, Port,
};
use crate::raw::{Context, Provider};
use crate::sys::{IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP, ibv_transport_type};
use crate::{Error, ErrorKind, Fault, Result};

impl DeviceOptions {
    /// Opens the device.
    pub fn open(mut self) -> Result<Device> {
        anyverbs_soft::variables::report_unknown_variables();
        self.read_variables()?;
        if let Some(name) = &self.name {
            return self.open_named(name, None);
        }
        if let Some(name) = variable("ANYVERBS_DEVICE") {
            return self.open_named(&name, Some("ANYVERBS_DEVICE names it".to_owned()));
        }
        if self.has_faults() {
            return self.open_named(SOFT, Some("only it has faults".to_owned()));
        }
        self.open_best()
    }

    fn read_variables(&mut self) -> Result<()> {
        fill(&mut self.gid_index, "ANYVERBS_GID_INDEX", "0 to 255", byte)?;
        fill(&mut self.api, "ANYVERBS_API", "auto, classic or extended", |text| match text {
            "auto" => Some(Api::Auto),
            "classic" => Some(Api::Classic),
            "extended" => Some(Api::Extended),
            _ => None,
        })?;
        fill(&mut self.relaxed_ordering, "ANYVERBS_RELAXED_ORDERING", "0 or 1", parse_switch)?;
        fill(&mut self.hides_cards, HIDE_CARDS, "0 or 1", parse_switch)?;
        let PathOptions { traffic_class, service_level, source } = &mut self.path;
        fill(traffic_class, "ANYVERBS_TRAFFIC_CLASS", "0 to 255", byte)?;
        fill(service_level, "ANYVERBS_SERVICE_LEVEL", "0 to 15", |text| {
            byte(text).filter(|level| *level <= 15)
        })?;
        fill(source, "ANYVERBS_SOURCE", "an IP address", |text| text.parse().ok())?;
        let checked =
            Checker("a packet").at_most("service_level", service_level.unwrap_or(0), 15_u8);
        checked.map_err(|reason| Error::invalid("open a device", reason))
    }

    fn open_best(&self) -> Result<Device> {
        let (mut reasons, mut link_local) = (Vec::new(), None);
        for name in self.cards().unwrap_or_else(|why| {
            reasons.push(why);
            Vec::new()
        }) {
            let why = [&["it is the first usable card".to_owned()], &*reasons].concat().join("; ");
            let card = match self.open_named(&name, Some(why)) {
                Ok(card) => card,
                // A card that lacks the port or the GID that was asked for is not passed over.
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                Err(error) => {
                    reasons.push(error.to_string());
                    continue;
                }
            };
            let lack = match card.port().reach() {
                Reach::Routable => return Ok(card),
                Reach::LinkLocal => {
                    link_local.get_or_insert(card);
                    "only a link-local address"
                }
                Reach::NoAddress => "no GID on an active port",
                Reach::Inactive => "no active port",
            };
            reasons.push(format!("{name} has {lack}"));
        }
        link_local.map_or_else(|| self.open_named(SOFT, Some(reasons.join("; "))), Ok)
    }

    fn has_faults(&self) -> bool {
        self.faults.as_ref().map_or(variable("ANYVERBS_FAULT").is_some(), |it| !it.is_empty())
    }

    fn open_named(&self, name: &str, why: Option<String>) -> Result<Device> {
        // A card would ignore the faults, and a test of error handling would pass untested.
        if !is_soft(name) && self.has_faults() {
            let action = format!("open {name}");
            return Err(Error::new(ErrorKind::Unsupported, action, "only soft0 has faults"));
        }
        let provider = match is_soft(name) {
            true => Some(Provider::soft()),
            false => self.cards().ok().and(Provider::rdma_core().ok()),
        };
        self.open_on(provider, name, why)
    }

    pub(crate) fn open_on(
        &self,
        provider: Option<Provider>,
        name: &str,
        why: Option<String>,
    ) -> Result<Device> {
        let action = format!("open {name}");
        let faults = self.faults.as_ref().map(|faults| faults.iter().map(Fault::checked).collect());
        let options = Options { faults: faults.transpose()?, ..self.soft.clone() };
        let context = provider.map_or(Ok(None), |it| Context::open(it, name, &options))?;
        let mut context = context.ok_or_else(|| {
            let list = self.list();
            let why = list.why_no_card.map(|why| format!(", as {why}")).unwrap_or_default();
            let reason =
                format!("there is no such device; this machine has {}{why}", list.names.join(", "));
            Error::new(ErrorKind::NotFound, &action, reason)
        })?;

        check_transport(context.transport())
            .map_err(|reason| Error::new(ErrorKind::Unsupported, &action, reason))?;
        context.prepare_for_fork();
        context.relaxed_ordering = self.relaxed_ordering;
        let (attr, context) = (context.attributes()?, Arc::new(context));
        let driver = Driver::of(&attr.orig_attr);
        let ports = Port::query_all(&context, &attr)?;
        let port = self.choose_port(&ports).map_err(|reason| Error::invalid(&action, reason))?;
        let gid = self.choose_gid(&port).map_err(|reason| Error::invalid(&action, reason))?;
        let mut limits = Limits::of(&context, &attr);
        // Linux refuses an alternate path on RoCE, whatever the card states.
        limits.path_migration &= is_soft(name) || port.link_layer == LinkLayer::InfiniBand;
        Ok(Device(Arc::new(Opened {
            limits,
            events: EventQueue::new(&context)?,
            cm_dispatcher: Default::default(),
            windows: Default::default(),
            context,
            name: name.to_owned(),
            why,
            api: self.api.unwrap_or_default(),
            driver,
            short_receives: driver.short_receives(),
            path: self.path,
            attr,
            ports,
            port,
            gid,
            is_gid_index_fixed: self.gid_index.is_some(),
        })))
    }

    fn choose_port(&self, ports: &[Port]) -> Result<Port, String> {
        let count = ports.len();
        let wanted =
            ports.iter().filter(|port| self.port.is_none_or(|number| number == port.number));
        let best = wanted.min_by_key(|port| port.reach());
        best.cloned().ok_or_else(|| {
            format!("port is {}, but its ports are 1 to {count}", self.port.unwrap_or(1))
        })
    }

    fn choose_gid(&self, port: &Port) -> Result<GidEntry, String> {
        let Some(index) = self.gid_index else { return Ok(*port.best_gid()) };
        let entry = port.gids.iter().find(|entry| entry.index == index);
        entry.copied().ok_or_else(|| port.lacks_gid(index))
    }
}

/// Says why the library cannot use a card with this transport.
fn check_transport(transport: ibv_transport_type) -> Result<(), &'static str> {
    match transport {
        IBV_TRANSPORT_IB => Ok(()),
        IBV_TRANSPORT_IWARP => {
            Err("it is an iWARP card, and only InfiniBand and RoCE are supported")
        }
        _ => Err("it has its vendor's own transport, as EFA does, and no reliable connections"),
    }
}
