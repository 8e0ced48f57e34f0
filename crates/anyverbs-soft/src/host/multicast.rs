//! Multicast groups on one host.
//!
//! Each process lists its own attachments in its directory, and a sender reads the lists of all
//! members of the multicast topic. A process notifies the others when it joins, so a datagram
//! reaches every queue pair that was attached before it was posted. Flows are found in the same
//! way.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::io::Errno;

use super::{Contact, Host, Membership, Peer};
use crate::error::{Error, Result};
use crate::limits::MAX_ATTACHMENTS;
use crate::os::unpoisoned;
use crate::shm::Directory;

const TOPIC: &str = "multicast";
/// How long a sender waits for a process that has just joined.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Multicast(Mutex<State>);

#[derive(Default)]
struct State {
    /// The private copy of the directory's list.
    attachments: Vec<Option<(Ipv6Addr, u32)>>,
    membership: Option<Membership>,
    /// Whether the members must be listed again.
    is_stale: bool,
    /// The other members by range: those that have answered the handshake, and those that have not.
    others: BTreeMap<u32, Arc<Peer>>,
    awaited: BTreeMap<u32, Arc<Contact>>,
}

/// Whether `gid` names a group, in IPv6's way or in IPv4's.
pub(crate) fn is_group(gid: Ipv6Addr) -> bool {
    gid.to_canonical().is_multicast()
}

fn member(qp_num: u32, group: Ipv6Addr) -> [u64; 3] {
    [qp_num.into(), (group.to_bits() >> 64) as u64, group.to_bits() as u64]
}

/// Puts `entry` in the first free place of a list that may grow to `limit` of such `things`.
pub(super) fn insert_first_free<T>(
    list: &mut Vec<Option<T>>,
    entry: T,
    (things, limit): (&str, usize),
) -> Result<usize> {
    let index = list.iter().position(Option::is_none).unwrap_or(list.len());
    match list.get_mut(index) {
        Some(place) => *place = Some(entry),
        None if index == limit => return Err(Error::exhausted(things, limit)),
        None => list.push(Some(entry)),
    }
    Ok(index)
}

impl State {
    fn join(&mut self, host: &Host) -> Result<&Membership, Errno> {
        Ok(match &mut self.membership {
            Some(membership) => membership,
            none => {
                let membership = Membership::join(TOPIC, host.range..=host.range)?;
                Membership::notify_members(TOPIC)?;
                none.insert(membership)
            }
        })
    }

    fn collect_handshakes(&mut self, host: &Host, timeout: impl Fn(u32) -> Duration) {
        self.awaited.retain(|&range, contact| {
            let peer = host.peers.wait(host, contact, timeout(range));
            let is_awaited = matches!(peer, Err(Errno::AGAIN)) && !contact.has_failed();
            self.others.extend(peer.map(|peer| (range, peer)));
            is_awaited
        });
    }

    fn refresh_members(&mut self, host: &Host) -> Result<(), Errno> {
        self.others.retain(|_, peer| !peer.is_gone());
        self.collect_handshakes(host, |_| Duration::ZERO);
        self.is_stale |= self.join(host)?.take_notifications();
        if self.is_stale {
            let (slots, mut new) = (Membership::list(TOPIC)?, Vec::new());
            self.is_stale = false;
            for range in slots.into_iter().filter(|&range| range != host.range) {
                if self.others.contains_key(&range) || self.awaited.contains_key(&range) {
                    continue;
                }
                match host.peers.contact(host, range) {
                    Ok(contact) => {
                        self.awaited.insert(range, contact);
                        new.push(range);
                    }
                    Err(errno) => self.is_stale |= errno == Errno::AGAIN,
                }
            }
            self.collect_handshakes(host, |range| match new.contains(&range) {
                true => HANDSHAKE_TIMEOUT,
                false => Duration::ZERO,
            });
        }
        Ok(())
    }
}

impl Host {
    /// Attaching twice is the same as once.
    pub(crate) fn attach(&self, group: Ipv6Addr, qp_num: u32) -> Result<()> {
        if !is_group(group) {
            return Err(Error::invalid(format_args!("{group} is not a multicast GID")));
        }
        let state = &mut *unpoisoned(self.multicast.0.lock());
        state.join(self)?;
        if !state.attachments.contains(&Some((group, qp_num))) {
            let limit = ("multicast attachments", MAX_ATTACHMENTS);
            let index = insert_first_free(&mut state.attachments, (group, qp_num), limit)?;
            self.directory.members.publish(index, member(qp_num, group));
        }
        Ok(())
    }

    pub(crate) fn detach(&self, group: Ipv6Addr, qp_num: u32) -> Result<()> {
        let attachments = &mut unpoisoned(self.multicast.0.lock()).attachments;
        let index = attachments.iter().position(|it| *it == Some((group, qp_num)));
        let index =
            index.ok_or_else(|| Error::invalid(format_args!("it is not attached to {group}")))?;
        attachments[index] = None;
        self.directory.members.withdraw(index);
        Ok(())
    }

    /// This process's members of `group`.
    pub(crate) fn own_members(&self, group: Ipv6Addr) -> Vec<u32> {
        let attachments = &unpoisoned(self.multicast.0.lock()).attachments;
        attachments
            .iter()
            .flatten()
            .filter(|(its, _)| *its == group)
            .map(|(_, member)| *member)
            .collect()
    }

    /// A group that the queue pair is attached to.
    pub(crate) fn any_group_of(&self, qp_num: u32) -> Option<Ipv6Addr> {
        let attachments = &unpoisoned(self.multicast.0.lock()).attachments;
        attachments.iter().flatten().find(|(_, member)| *member == qp_num).map(|(group, _)| *group)
    }

    /// Gives `each` the members of `group` on this host.
    pub(crate) fn find_members(&self, group: Ipv6Addr, mut each: impl FnMut(u32)) {
        self.visit_members(|directory| {
            let is_member = |entry: &[u64; 3]| *entry == member(entry[0] as u32, group);
            directory.members.entries().filter(is_member).for_each(|entry| each(entry[0] as u32));
        });
    }

    /// Joins the topic, so that senders read our lists.
    pub(super) fn join_topic(&self) -> Result<()> {
        Ok(unpoisoned(self.multicast.0.lock()).join(self).map(drop)?)
    }

    /// Joins the topic again, under the user that the process has become.
    pub(super) fn rejoin_topic(&self) {
        let state = &mut *unpoisoned(self.multicast.0.lock());
        if state.membership.take().is_some() {
            state.is_stale = true;
            // If this fails, the next datagram or attachment tries again.
            let _ = state.join(self);
        }
    }

    /// Calls `visit` with the directory of each member of the topic.
    pub(super) fn visit_members(&self, visit: impl FnMut(&Directory)) {
        let mut state = unpoisoned(self.multicast.0.lock());
        // Datagrams may be lost, and the next one tries again.
        let _ = state.refresh_members(self);
        let others = state.others.values().map(|peer| &*peer.directory);
        others.chain([&**self.directory]).for_each(visit);
    }
}
