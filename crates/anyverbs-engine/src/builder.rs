//! An engine's settings.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyverbs::{Device, DeviceOptions};

use crate::holder::Timeouts;
use crate::owner::Listener;
use crate::ports::{self, Found, MAX_PORTS};
use crate::ticket::MAX_ADDRESSES;
use crate::{Engine, Error, ErrorKind, Result};

const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(3600);
/// Room for all the peers of a large job to connect at once.
const BACKLOG: i32 = 4096;

/// Describes an [`Engine`]. [`Engine::builder`] makes one.
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineBuilder {
    listen: Option<String>,
    advertise: Option<String>,
    devices: Option<Vec<Device>>,
    device_names: Vec<String>,
    device_options: DeviceOptions,
    revoke_timeout: Duration,
    rail_timeout: Duration,
    peer_timeout: Duration,
}

impl EngineBuilder {
    pub(crate) fn new() -> Self {
        Self {
            listen: None,
            advertise: None,
            devices: None,
            device_names: Vec::new(),
            device_options: DeviceOptions::new(),
            revoke_timeout: Duration::from_millis(200),
            rail_timeout: Duration::from_secs(1),
            peer_timeout: Duration::from_secs(30),
        }
    }

    /// Listens for holders of its tickets at this TCP address, such as `10.0.0.1:7600`. Port 0 takes
    /// a free one. Without this the engine listens nowhere, and can only use others' tickets.
    ///
    /// With `0.0.0.0` or `[::]`, tickets name each of the host's addresses, and a holder takes the
    /// first that answers.
    pub fn listen(self, address: impl Display) -> Self {
        Self { listen: Some(address.to_string()), ..self }
    }

    /// Has tickets name this address instead, where holders reach the listener through address
    /// translation. Port 0 stands for the listener's.
    pub fn advertise(self, address: impl Display) -> Self {
        Self { advertise: Some(address.to_string()), ..self }
    }

    /// Uses these devices, each on [its port](Device::port).
    ///
    /// The default is every port of the device that `ANYVERBS_DEVICE` names, or else of every card.
    /// Without a card it is `soft0` on each interface that the engine listens on, or on all if it
    /// does not listen, unless `ANYVERBS_DEVICES` or `ANYVERBS_NETDEV` says otherwise.
    pub fn devices(self, devices: impl IntoIterator<Item = Device>) -> Self {
        Self { devices: Some(devices.into_iter().collect()), ..self }
    }

    /// Takes the default [devices](Self::devices) from these, whatever `ANYVERBS_DEVICE` says.
    pub fn device_names(self, names: impl IntoIterator<Item = impl Display>) -> Self {
        let device_names = names.into_iter().map(|name| name.to_string().trim().into()).collect();
        Self { device_names, ..self }
    }

    /// Lists and opens the default [devices](Self::devices) with these options, such as a traffic
    /// class or faults. Their name and port have no effect.
    pub fn device_options(self, device_options: DeviceOptions) -> Self {
        Self { device_options, ..self }
    }

    /// The longest that a [revocation](crate::Lease::revoke) or a
    /// [cancellation](crate::Transfer::cancel) takes, if the process gets a core. The default is 200 ms.
    ///
    /// The peer has half of it to answer, and is then cut off. That loses nothing, but it has to
    /// connect again, so keep this well above the round trip.
    pub fn revoke_timeout(self, revoke_timeout: Duration) -> Self {
        Self { revoke_timeout, ..self }
    }

    /// About how long a rail may be silent before its bytes go on another. The default is 1 s.
    pub fn rail_timeout(self, rail_timeout: Duration) -> Self {
        Self { rail_timeout, ..self }
    }

    /// How long a peer may make no progress before all transfers with it fail. The default is 30 s.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self { peer_timeout, ..self }
    }

    /// Opens the devices, and starts the engine's threads.
    pub fn build(self) -> Result<Engine> {
        let build = || {
            let (timeouts, listener) = (self.timeouts()?, self.listener()?);
            Engine::start(self.ports(listener.as_ref().map(|it| it.local))?, listener, timeouts)
        };
        build().map_err(|error| error.during("start an engine"))
    }

    fn timeouts(&self) -> Result<Timeouts> {
        let check = |name: &str, timeout: Duration| match TIMEOUTS.contains(&timeout) {
            true => Ok(timeout),
            false => Err(Error::invalid(format_args!(
                "{name} is {timeout:?}, but must be in {TIMEOUTS:?}"
            ))),
        };
        Ok(Timeouts {
            grace: check("revoke_timeout", self.revoke_timeout)? / 2,
            rail: check("rail_timeout", self.rail_timeout)?,
            peer: check("peer_timeout", self.peer_timeout)?,
        })
    }

    fn listener(&self) -> Result<Option<Listener>> {
        let Some(address) = &self.listen else { return Ok(None) };
        let refused =
            |why| Error::new(ErrorKind::System, format!("it cannot listen at {address}: {why}"));
        let socket = TcpListener::bind(&*resolve(address)?).map_err(refused)?;
        rustix::net::listen(&socket, BACKLOG).map_err(Error::system)?;
        let local = socket.local_addr().map_err(Error::system)?;
        let mut addresses = match &self.advertise {
            Some(advertised) => {
                let mut addresses = resolve(advertised)?;
                let open = addresses.iter_mut().filter(|it| it.port() == 0);
                open.for_each(|address| address.set_port(local.port()));
                addresses
            }
            None if local.ip().is_unspecified() => {
                let own = ports::local_addresses(local.ip())?.into_iter();
                own.map(|(_, ip)| SocketAddr::new(ip, local.port())).collect()
            }
            None => vec![local],
        };
        if addresses.is_empty() {
            let loopback: IpAddr = match local {
                SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            };
            addresses.push(SocketAddr::new(loopback, local.port()));
        }
        if let Some(address) = addresses.iter().find(|it| it.ip().is_unspecified()) {
            return Err(Error::invalid(format_args!("no holder can connect to {address}")));
        }
        if addresses.len() > MAX_ADDRESSES {
            let count = addresses.len();
            return Err(Error::invalid(format_args!(
                "the host has {count} addresses, but a ticket holds {MAX_ADDRESSES}; listen at one, or advertise one"
            )));
        }
        Ok(Some(Listener { socket, local, addresses }))
    }

    fn ports(&self, listens_at: Option<SocketAddr>) -> Result<Found> {
        let mut found = Found::default();
        match &self.devices {
            Some(devices) => devices.iter().for_each(|device| found.add(device.clone())),
            None => {
                found = ports::discover(
                    &self.device_options,
                    &self.device_names,
                    listens_at.map_or(Ipv6Addr::UNSPECIFIED.into(), |it| it.ip()),
                )?
            }
        }
        match found.devices.len() {
            1..=MAX_PORTS => Ok(found),
            count => Err(Error::invalid(format_args!(
                "it has {count} ports, but must have 1 to {MAX_PORTS}; choose its devices{}",
                String::from_iter(found.unused.iter().map(|why| format!("; {why}")))
            ))),
        }
    }
}

fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let flawed =
        |error| Error::invalid(format_args!("{address:?} is not a host and a port ({error})"));
    Ok(address.trim().to_socket_addrs().map_err(flawed)?.collect())
}
