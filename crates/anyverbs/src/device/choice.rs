//! Choosing a device, a port and a GID.

use std::env;
use std::sync::Arc;

use anyverbs_soft::DEVICE_NAME as SOFT;

use super::{Device, GidEntry, Limits, Opened, Port, PortState};
use crate::raw::{Context, Provider};
use crate::{Error, ErrorKind, Result};

/// The devices on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceList {
    /// The cards, and then `soft0`.
    pub names: Vec<String>,
    /// Why no card is listed, if none is.
    pub why_no_card: Option<String>,
}

impl DeviceList {
    pub(super) fn find() -> Self {
        let (mut names, why_no_card) =
            cards().map_or_else(|why| (Vec::new(), Some(why)), |names| (names, None));
        names.push(SOFT.to_owned());
        Self { names, why_no_card }
    }
}

/// The cards' names, or why there are none.
fn cards() -> Result<Vec<String>, String> {
    let provider =
        Provider::rdma_core().map_err(|error| format!("rdma-core cannot be loaded ({error})"))?;
    let mut names = provider.device_names().map_err(|error| match error.kind() {
        ErrorKind::Unsupported => {
            "the kernel has no RDMA support loaded (the ib_uverbs module)".to_owned()
        }
        _ => format!("rdma-core {error}"),
    })?;
    names.retain(|name| name != SOFT);
    if names.is_empty() { Err("rdma-core finds no card".to_owned()) } else { Ok(names) }
}

/// Which of libibverbs' two ways to post and poll is used. Both give the same results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Api {
    /// The extended verbs on a card that has them, else the classic ones, which `soft0` runs
    /// faster.
    #[default]
    Auto,
    /// `ibv_post_send` and `ibv_poll_cq`.
    Classic,
    /// `ibv_wr_*` and `ibv_start_poll`.
    Extended,
}

impl Api {
    /// Makes an object in the extended way or the classic way.
    pub(crate) fn choose<T>(self, make: impl Fn(bool) -> Result<T>) -> Result<T> {
        match self {
            // Drivers do not agree on an errno for what they lack.
            Self::Auto => make(true).or_else(|_| make(false)),
            Self::Classic => make(false),
            Self::Extended => make(true),
        }
    }
}

/// How to open a device. What is not set here comes from the [environment](crate#environment).
///
/// ```
/// let device = anyverbs::DeviceOptions::new().name("soft0").gid_index(0).open()?;
/// assert_eq!(device.to_string(), "soft0 port 1, GID 0 (::ffff:127.0.0.1)");
/// # Ok::<(), anyverbs::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceOptions {
    name: Option<String>,
    port: Option<u8>,
    gid_index: Option<u8>,
    api: Option<Api>,
    served: Option<bool>,
}

impl DeviceOptions {
    /// The best device, with the best port and GID.
    pub fn new() -> Self {
        Self::default()
    }

    /// Opens the device of this name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Uses this port, counted from 1, rather than the first active one.
    pub fn port(self, number: u8) -> Self {
        Self { port: Some(number), ..self }
    }

    /// Uses this entry of the port's GID table. The default prefers RoCEv2, and then IPv4.
    pub fn gid_index(self, index: u8) -> Self {
        Self { gid_index: Some(index), ..self }
    }

    /// Forces one way to post and poll.
    pub fn api(self, api: Api) -> Self {
        Self { api: Some(api), ..self }
    }

    /// Has `soft0` leave every copy to the memory's owner, as it does anyway where the kernel
    /// refuses `process_vm_writev`. Cards ignore this.
    pub fn served(self, served: bool) -> Self {
        Self { served: Some(served), ..self }
    }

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
        let mut faults = Vec::new();
        for name in cards().unwrap_or_else(|why| {
            faults.push(why);
            Vec::new()
        }) {
            match self.open_named(&name, Some("it is the first active card".to_owned())) {
                Ok(card) if card.port().state == PortState::Active => return Ok(card),
                Ok(_) => faults.push(format!("{name} has no active port")),
                // A card that lacks the port or the GID that was asked for is not passed over.
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                Err(error) => faults.push(error.to_string()),
            }
        }
        self.open_named(SOFT, Some(faults.join("; ")))
    }

    fn open_named(&self, name: &str, why: Option<String>) -> Result<Device> {
        let action = format!("open {name}");
        let provider = match name {
            SOFT => Some(Provider::soft()),
            _ => cards().ok().and(Provider::rdma_core().ok()),
        };
        let context = provider.map_or(Ok(None), |provider| Context::open(provider, name))?;
        let context = context.ok_or_else(|| {
            let list = DeviceList::find();
            let why = list.why_no_card.map(|why| format!(", as {why}")).unwrap_or_default();
            let reason =
                format!("there is no such device; this machine has {}{why}", list.names.join(", "));
            Error::new(ErrorKind::NotFound, &action, reason)
        })?;
        self.served.inspect(|&served| context.set_served(served));

        let attr = context.attributes()?;
        let port = self
            .choose_port(Port::query_all(&context, &attr)?)
            .map_err(|reason| Error::invalid(&action, reason))?;
        let gid = self.choose_gid(&port).map_err(|reason| Error::invalid(&action, reason))?;
        Ok(Device(Arc::new(Opened {
            limits: Limits::of(&context, &attr),
            context: Arc::new(context),
            name: name.to_owned(),
            why,
            api: self.api.unwrap_or_default(),
            attr,
            port,
            gid,
        })))
    }

    fn choose_port(&self, ports: Vec<Port>) -> Result<Port, String> {
        let count = ports.len();
        let wanted =
            ports.into_iter().filter(|port| self.port.is_none_or(|number| number == port.number));
        let best = wanted.min_by_key(|port| port.state != PortState::Active);
        best.ok_or_else(|| {
            format!("port is {}, but its ports are 1 to {count}", self.port.unwrap_or(1))
        })
    }

    fn choose_gid(&self, port: &Port) -> Result<GidEntry, String> {
        let Some(index) = self.gid_index else {
            // A port that is down may have no GID, and can still be opened and queried.
            return Ok(port
                .gids
                .iter()
                .min_by_key(|entry| entry.rank())
                .copied()
                .unwrap_or(GidEntry::VACANT));
        };
        port.gids.iter().find(|entry| entry.index == index).copied().ok_or_else(|| {
            let indices: Vec<_> = port.gids.iter().map(|entry| entry.index).collect();
            format!("gid_index is {index}, but port {} has GIDs only at {indices:?}", port.number)
        })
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
