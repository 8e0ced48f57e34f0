//! Choosing a device, a port and a GID.

use std::env;
use std::sync::Arc;

use anyverbs_soft::DEVICE_NAME as SOFT;
use anyverbs_soft::extensions::Options;

use super::list::cards;
use super::{
    Api, Device, DeviceList, DeviceOptions, EventQueue, GidEntry, Limits, LinkLayer, Opened, Port,
    PortState,
};
use crate::raw::{Context, Provider};
use crate::{Error, ErrorKind, Fault, Result};

impl DeviceOptions {
    /// Opens the device.
    pub fn open(mut self) -> Result<Device> {
        self.gid_index = or_variable(self.gid_index, "ANYVERBS_GID_INDEX", "0 to 255", |text| {
            text.parse().ok()
        })?;
        self.api = or_variable(self.api, "ANYVERBS_API", "auto, classic or extended", |text| {
            let apis =
                [("auto", Api::Auto), ("classic", Api::Classic), ("extended", Api::Extended)];
            apis.into_iter().find(|(name, _)| text.eq_ignore_ascii_case(name)).map(|(_, api)| api)
        })?;
        if let Some(name) = &self.name {
            return self.open_named(name, None);
        }
        if let Some(name) = variable("ANYVERBS_DEVICE") {
            return self.open_named(&name, Some("ANYVERBS_DEVICE names it".to_owned()));
        }
        if self.has_faults() {
            return self.open_named(SOFT, Some("only it has faults".to_owned()));
        }
        let mut reasons = Vec::new();
        for name in cards().unwrap_or_else(|why| {
            reasons.push(why);
            Vec::new()
        }) {
            match self.open_named(&name, Some("it is the first active card".to_owned())) {
                Ok(card) if card.port().state == PortState::Active => return Ok(card),
                Ok(_) => reasons.push(format!("{name} has no active port")),
                // A card that lacks the port or the GID that was asked for is not passed over.
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                Err(error) => reasons.push(error.to_string()),
            }
        }
        self.open_named(SOFT, Some(reasons.join("; ")))
    }

    fn has_faults(&self) -> bool {
        self.faults.as_ref().map_or(variable("ANYVERBS_FAULT").is_some(), |it| !it.is_empty())
    }

    fn open_named(&self, name: &str, why: Option<String>) -> Result<Device> {
        // A card would ignore the faults, and a test of error handling would pass untested.
        if name != SOFT && self.has_faults() {
            let action = format!("open {name}");
            return Err(Error::new(ErrorKind::Unsupported, action, "only soft0 has faults"));
        }
        let provider = match name {
            SOFT => Some(Provider::soft()),
            _ => cards().ok().and(Provider::rdma_core().ok()),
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
        let context = context.ok_or_else(|| {
            let list = DeviceList::find();
            let why = list.why_no_card.map(|why| format!(", as {why}")).unwrap_or_default();
            let reason =
                format!("there is no such device; this machine has {}{why}", list.names.join(", "));
            Error::new(ErrorKind::NotFound, &action, reason)
        })?;

        let attr = context.attributes()?;
        let ports = Port::query_all(&context, &attr)?;
        let port = self.choose_port(&ports).map_err(|reason| Error::invalid(&action, reason))?;
        let gid = self.choose_gid(&port).map_err(|reason| Error::invalid(&action, reason))?;
        let mut limits = Limits::of(&context, &attr);
        // Linux refuses an alternate path on RoCE, whatever the card states.
        limits.path_migration &= name == SOFT || port.link_layer == LinkLayer::InfiniBand;
        let context = Arc::new(context);
        Ok(Device(Arc::new(Opened {
            limits,
            events: EventQueue::new(&context)?,
            cm_dispatcher: Default::default(),
            windows: Default::default(),
            context,
            name: name.to_owned(),
            why,
            api: self.api.unwrap_or_default(),
            attr,
            ports,
            port,
            gid,
        })))
    }

    fn choose_port(&self, ports: &[Port]) -> Result<Port, String> {
        let count = ports.len();
        let wanted =
            ports.iter().filter(|port| self.port.is_none_or(|number| number == port.number));
        let best = wanted.min_by_key(|port| port.state != PortState::Active);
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

fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(value).filter(|value| !value.is_empty())
}

/// `set`, or else the value of an environment variable.
fn or_variable<T>(
    set: Option<T>,
    name: &str,
    forms: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let (None, Some(text)) = (&set, variable(name)) else { return Ok(set) };
    let invalid =
        || Error::invalid("open a device", format_args!("{name} is {text:?}, but must be {forms}"));
    parse(&text).map(Some).ok_or_else(invalid)
}
