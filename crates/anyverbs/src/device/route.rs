//! The way from a device to a peer's port.

use std::net::{IpAddr, Ipv6Addr};

use anyverbs_proto::limits::Checker;

use super::{Device, Gid, GidEntry, LinkLayer, Port};
use crate::error::Flaw;
use crate::sys::*;
use crate::{Error, Rate, Result};

/// The rates that `static_rate` has a code for, in Mbit/s.
const STATIC_RATES: [(u64, ibv_rate); 23] = [
    (2_500, IBV_RATE_2_5_GBPS),
    (5_000, IBV_RATE_5_GBPS),
    (10_000, IBV_RATE_10_GBPS),
    (14_000, IBV_RATE_14_GBPS),
    (20_000, IBV_RATE_20_GBPS),
    (25_000, IBV_RATE_25_GBPS),
    (28_000, IBV_RATE_28_GBPS),
    (30_000, IBV_RATE_30_GBPS),
    (40_000, IBV_RATE_40_GBPS),
    (50_000, IBV_RATE_50_GBPS),
    (56_000, IBV_RATE_56_GBPS),
    (60_000, IBV_RATE_60_GBPS),
    (80_000, IBV_RATE_80_GBPS),
    (100_000, IBV_RATE_100_GBPS),
    (112_000, IBV_RATE_112_GBPS),
    (120_000, IBV_RATE_120_GBPS),
    (168_000, IBV_RATE_168_GBPS),
    (200_000, IBV_RATE_200_GBPS),
    (300_000, IBV_RATE_300_GBPS),
    (400_000, IBV_RATE_400_GBPS),
    (600_000, IBV_RATE_600_GBPS),
    (800_000, IBV_RATE_800_GBPS),
    (1_200_000, IBV_RATE_1200_GBPS),
];

/// The way from one of our ports to a peer's, and what packets along it say in their headers.
///
/// [`Device::route`] gives the usual one, to be changed as needed. It is checked when it is used.
///
/// ```
/// # use anyverbs::{*, marker::Ud};
/// # let device = Device::open("soft0")?;
/// # let (pd, cq) = (device.alloc_pd()?, device.create_cq(16)?);
/// # let peer = pd.qp_builder_for::<Ud>(&cq).build()?.address();
/// let mut route = device.route(1, peer.gid, peer.lid)?;
/// route.traffic_class = 26 << 2;
/// let to_peer = pd.create_ah_along(&route, peer.qp_num, peer.qkey)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias("ibv_ah_attr", "ibv_global_route", "address vector"))]
pub struct Route {
    /// Our port, counted from 1.
    pub port: u8,
    /// The peer's LID on InfiniBand.
    #[doc(alias = "dlid")]
    pub lid: u16,
    /// Which of our port's [LIDs](Port::lmc) packets come from, counted from 0.
    #[doc(alias = "src_path_bits")]
    pub path_bits: u8,
    /// InfiniBand's service level, or Ethernet's priority: 0 to 15.
    #[doc(alias = "sl")]
    pub service_level: u8,
    /// The speed of the slowest link on the way, if that is slower than the port.
    pub static_rate: Option<Rate>,
    /// Whether packets have a global routing header, which holds the fields below. On Ethernet it
    /// is the IP header, so they must.
    pub is_global: bool,
    /// The peer's GID.
    #[doc(alias = "dgid")]
    pub gid: Gid,
    /// The entry of our port's GID table that packets come from.
    #[doc(alias = "sgid_index")]
    pub gid_index: u8,
    /// IP's DSCP, in the upper six bits, and ECN.
    #[doc(alias("tos", "dscp"))]
    pub traffic_class: u8,
    /// How many routers a packet may pass. For a RoCE card, Linux puts its own route's instead.
    #[doc(alias = "ttl")]
    pub hop_limit: u8,
    /// Twenty bits, by which routers keep a flow on one path.
    pub flow_label: u32,
}

/// What a program has chosen about its routes, for a device or for one connection.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PathOptions {
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: Option<u8>,
    pub(crate) source: Option<IpAddr>,
}

impl PathOptions {
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            traffic_class: self.traffic_class.or(other.traffic_class),
            service_level: self.service_level.or(other.service_level),
            source: self.source.or(other.source),
        }
    }
}

impl Route {
    pub(crate) fn new(port: &Port, from: &GidEntry, gid: Gid, lid: u16) -> Self {
        // An InfiniBand GID begins with its subnet's prefix.
        let leaves_subnet = gid != Gid::ZERO && gid.common_prefix(from.gid) < 64;
        Self {
            port: port.number,
            lid,
            path_bits: 0,
            service_level: 0,
            static_rate: None,
            is_global: port.requires_grh || leaves_subnet || lid == 0 || gid.is_multicast(),
            gid,
            gid_index: from.index,
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 0,
        }
    }

    pub(crate) fn with(self, options: PathOptions) -> Self {
        Self {
            traffic_class: options.traffic_class.unwrap_or(self.traffic_class),
            service_level: options.service_level.unwrap_or(self.service_level),
            ..self
        }
    }

    /// Gives nothing for attributes that lead nowhere, as those that were never set do.
    pub(crate) fn from_raw(raw: &ibv_ah_attr) -> Option<Self> {
        let rate = STATIC_RATES.iter().find(|(_, code)| code.0 == raw.static_rate.into());
        let route = Self {
            port: raw.port_num,
            lid: raw.dlid,
            path_bits: raw.src_path_bits,
            service_level: raw.sl,
            static_rate: rate.map(|&(mbps, _)| Rate::from_mbps(mbps)),
            is_global: raw.is_global != 0,
            gid: Ipv6Addr::from(raw.grh.dgid).into(),
            gid_index: raw.grh.sgid_index,
            traffic_class: raw.grh.traffic_class,
            hop_limit: raw.grh.hop_limit,
            flow_label: raw.grh.flow_label,
        };
        (route.lid != 0 || route.gid != Gid::ZERO).then_some(route)
    }

    /// Checks that it starts at a queue pair's port.
    pub(crate) fn leaving(self, port: u8) -> Result<Self, Flaw> {
        if self.port == port {
            return Ok(self);
        }
        Err(format!("the route's port is {}, but the queue pair's is {port}", self.port).into())
    }

    pub(crate) fn to_raw(self, device: &Device) -> Result<ibv_ah_attr, Flaw> {
        let Self { gid_index, traffic_class, hop_limit, flow_label, .. } = self;
        let (port, header) = (device.port_at(self.port)?, Checker("a packet"));
        header.at_most("service_level", self.service_level, 15_u8)?;
        header.at_most("flow_label", flow_label, 0xf_ffff_u32)?;
        Checker("the port's LMC").at_most("path_bits", self.path_bits, (1_u8 << port.lmc) - 1)?;
        if !self.is_global && port.link_layer == LinkLayer::Ethernet {
            return Err("is_global is false, but every route on Ethernet is global".into());
        }
        if !self.is_global && port.requires_grh {
            let number = port.number;
            return Err(format!("is_global is false, but port {number} requires a GRH").into());
        }
        // The table may have grown since the device was opened.
        let has_gid = || {
            port.gids.iter().any(|entry| entry.index == gid_index)
                || device.0.context.gid(port.number, gid_index).is_some()
        };
        if self.is_global && !has_gid() {
            return Err(port.lacks_gid(gid_index).into());
        }
        let dgid = ibv_gid { raw: self.gid.octets() };
        let sgid_index = gid_index;
        Ok(ibv_ah_attr {
            grh: ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class },
            dlid: self.lid,
            sl: self.service_level,
            src_path_bits: self.path_bits,
            static_rate: self.static_rate.map_or(Ok(IBV_RATE_MAX), static_code)?.0 as u8,
            is_global: self.is_global.into(),
            port_num: port.number,
        })
    }
}

fn static_code(rate: Rate) -> Result<ibv_rate, String> {
    let found = STATIC_RATES.iter().find(|&&(mbps, _)| Rate::from_mbps(mbps) == rate);
    found.map(|&(_, code)| code).ok_or_else(|| {
        let speeds = STATIC_RATES.map(|(mbps, _)| mbps as f64 / 1e3).map(|it| it.to_string());
        format!("static_rate is {rate}, but must be a link's speed: {} Gbit/s", speeds.join(", "))
    })
}

impl Device {
    /// The usual route from our port of this number to the port with `gid` and `lid`. On Ethernet
    /// the LID is 0, and within an InfiniBand subnet the GID may be.
    pub fn route(&self, port: u8, gid: Gid, lid: u16) -> Result<Route> {
        let port = self.port_at(port).map_err(|reason| Error::invalid("find a route", reason))?;
        // A datagram can come over either version of IP, and its answer must go back over the same.
        let fits = |entry: &GidEntry| entry.gid.is_ipv4() == gid.is_ipv4();
        let best = |port: &Port| port.gids.iter().copied().filter(fits).min_by_key(|it| it.rank());
        let other = || self.choose_present_gid(port, best);
        let usual = self.gid_on(port);
        let from = Some(usual).filter(fits).or_else(other).unwrap_or(usual);
        Ok(Route::new(port, &from, gid, lid).with(self.0.path))
    }

    /// Checks that a queue pair can be on this port. Completions are read for one link layer.
    pub(crate) fn check_port(&self, number: u8) -> Result<(), Flaw> {
        let (link, ours) = (self.port_at(number)?.link_layer, self.port().link_layer);
        if link == ours {
            return Ok(());
        }
        Err(format!("port {number} is on {link:?}, but the device was opened on {ours:?}").into())
    }

    pub(crate) fn check_pkey_index(&self, field: &'static str, index: u16) -> Result<(), Flaw> {
        Ok(self.checker().at_most(field, index, self.qp_limits().pkeys.saturating_sub(1))?)
    }
}
