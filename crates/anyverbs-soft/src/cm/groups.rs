//! An id's multicast groups. On RoCE a group's GID is its IP address, so joining asks nobody.

use std::net::{IpAddr, Ipv6Addr};

use anyverbs_sys::*;
use rustix::io::Errno;

use super::address::Path;
use super::id::Stage;
use super::{Detail, Event, Id};
use crate::error::{Error, Result};
use crate::host::is_group;
use crate::udp::gid;

impl Id {
    /// `context` comes back in the event.
    pub(crate) fn join(&mut self, ip: IpAddr, only_sends: bool, context: usize) -> Result<()> {
        self.check_on_device()?;
        self.expect(&[Stage::Bound, Stage::AddressResolved, Stage::RouteResolved])?;
        let group = gid(ip);
        if !self.is_datagram() {
            return Err(Error::invalid("groups are for ids in RDMA_PS_UDP"));
        } else if !is_group(group) {
            return Err(Error::invalid(format_args!("{ip} is not a multicast address")));
        } else if self.groups.iter().any(|(other, _)| *other == group) {
            return Err(Error::new(Errno::ADDRINUSE, format_args!("the id is in {ip} already")));
        }
        let source = gid(self.local.ok_or(Errno::INVAL)?.ip());
        let traffic_class = self.options.tos.unwrap_or(0);
        let ah_attr = Path { traffic_class, ..Path::new(self.nic(), source, group)? }.ah_attr();
        self.groups.push((group, only_sends));
        let detail = Detail::Group { ah_attr, group, context };
        self.events.push(Event::new(RDMA_CM_EVENT_MULTICAST_JOIN, detail));
        Ok(())
    }

    /// Also cancels the event of a join, if the program has yet to take it.
    pub(crate) fn leave(&mut self, ip: IpAddr) -> Result<()> {
        let left = gid(ip);
        self.groups.extract_if(.., |(group, _)| *group == left).next().ok_or_else(|| {
            Error::new(Errno::ADDRNOTAVAIL, format_args!("the id has not joined {ip}"))
        })?;
        self.events.cancel(|it| matches!(it.detail, Detail::Group { group, .. } if group == left));
        Ok(())
    }

    /// Whether its queue pair is to receive from the group.
    pub(crate) fn receives_from(&self, group: Ipv6Addr) -> bool {
        self.groups.contains(&(group, false))
    }
}
