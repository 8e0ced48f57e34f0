//! The networks on which figures are taken.

use std::net::TcpStream;

use anyhow::Result;

use super::tcp;
use crate::net::{Family, Host, Impairment, LOOPBACK, Route, Router, Veth};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Link {
    Loopback,
    /// Two namespaces at MTU 1500. Unless batches are split, a whole one crosses or is lost as one.
    Veth {
        splits_batches: bool,
        loss_percent: u64,
    },
    /// Two namespaces at MTU 1500, with a router between them.
    Routed(Impairment),
}

impl Link {
    pub(super) const VETH: Self = Self::Veth { splits_batches: false, loss_percent: 0 };

    pub(super) fn build(self) -> Result<Network> {
        let (splits_batches, loss_percent) = match self {
            Self::Loopback => return Ok(Network::One(Host::new()?)),
            Self::Routed(impairment) => return Ok(Network::Routed(Router::new(impairment)?)),
            Self::Veth { splits_batches, loss_percent } => (splits_batches, loss_percent),
        };
        let veth = Veth::new(Family::V4)?;
        if splits_batches {
            veth.split_batches()?;
        }
        if loss_percent > 0 {
            veth.lose(loss_percent)?;
        }
        Ok(Network::Two(veth))
    }
}

pub(super) enum Network {
    One(Host),
    Two(Veth),
    Routed(Router),
}

impl Network {
    pub(super) fn route(&self) -> Route<'_> {
        match self {
            Self::One(host) => Route::within(host),
            Self::Two(veth) => Route::across(veth),
            Self::Routed(router) => Route::through(router),
        }
    }

    pub(super) fn connect(&self) -> Result<[TcpStream; 2]> {
        match self {
            Self::One(host) => tcp::connect([host, host], LOOPBACK),
            Self::Two(veth) => tcp::connect(veth.hosts.each_ref(), veth.family.address(0)),
            Self::Routed(router) => tcp::connect(router.hosts.each_ref(), Router::SERVER),
        }
    }
}
