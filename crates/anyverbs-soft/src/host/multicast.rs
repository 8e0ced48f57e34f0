//! Multicast groups on one host.
//!
//! Each process lists its own attachments in its directory, and a sender reads the lists of all who
//! have signed the multicast roll. A process tells the others when it signs, so a datagram reaches
//! every queue pair that was attached before it was posted. Flows are found in the same way.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::io::Errno;

use super::{Contact, Host, Peer, Roll};
use crate::error::{Error, Result};
use crate::limits::MAX_ATTACHMENTS;
use crate::os::unpoisoned;
use crate::shm::Directory;

const TOPIC: &str = "multicast";
/// How long a sender waits for a process that it has just heard of.
const HANDSHAKE_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Multicast(Mutex<State>);

#[derive(Default)]
struct State {
    /// The private copy of the directory's list.
    attachments: Vec<Option<(Ipv6Addr, u32)>>,
    roll: Option<Roll>,
    /// Whether the roll is to be called again.
    is_stale: bool,
    /// The other processes on the roll by range: those that have answered, and those yet to.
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
pub(super) fn enlist<T>(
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
    fn sign(&mut self, host: &Host) -> Result<&Roll, Errno> {
        Ok(match &mut self.roll {
            Some(roll) => roll,
            none => {
                let roll = Roll::sign(TOPIC, host.range..=host.range)?;
                Roll::tell(TOPIC)?;
                none.insert(roll)
            }
        })
    }

    fn take_answers(&mut self, host: &Host, patience: impl Fn(u32) -> Duration) {
        self.awaited.retain(|&range, contact| {
            let peer = host.peers.wait(host, contact, patience(range));
            let is_awaited = matches!(peer, Err(Errno::AGAIN)) && !contact.has_failed();
            self.others.extend(peer.map(|peer| (range, peer)));
            is_awaited
        });
    }

    fn meet_others(&mut self, host: &Host) -> Result<(), Errno> {
        self.others.retain(|_, peer| !peer.is_gone());
        self.take_answers(host, |_| Duration::ZERO);
        self.is_stale |= self.sign(host)?.take_news();
        if self.is_stale {
            let (lines, mut new) = (Roll::call(TOPIC)?, Vec::new());
            self.is_stale = false;
            for range in lines.into_iter().filter(|&range| range != host.range) {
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
            self.take_answers(host, |range| match new.contains(&range) {
                true => HANDSHAKE_PATIENCE,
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
        state.sign(self)?;
        if !state.attachments.contains(&Some((group, qp_num))) {
            let limit = ("multicast attachments", MAX_ATTACHMENTS);
            let index = enlist(&mut state.attachments, (group, qp_num), limit)?;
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
        self.visit_roll(|directory| {
            let is_member = |notice: &[u64; 3]| *notice == member(notice[0] as u32, group);
            directory.members.entries().filter(is_member).for_each(|notice| each(notice[0] as u32));
        });
    }

    /// Has senders read our lists from now on.
    pub(super) fn sign_roll(&self) -> Result<()> {
        Ok(unpoisoned(self.multicast.0.lock()).sign(self).map(drop)?)
    }

    /// Moves our signature to the roll of the user that the process has become.
    pub(super) fn sign_roll_again(&self) {
        let state = &mut *unpoisoned(self.multicast.0.lock());
        if state.roll.take().is_some() {
            state.is_stale = true;
            // If this fails, the next datagram or attachment tries again.
            let _ = state.sign(self);
        }
    }

    /// Calls `visit` with the directory of each process on the roll.
    pub(super) fn visit_roll(&self, visit: impl FnMut(&Directory)) {
        let mut state = unpoisoned(self.multicast.0.lock());
        // Datagrams may be lost, and the next one tries again.
        let _ = state.meet_others(self);
        let others = state.others.values().map(|peer| &*peer.directory);
        others.chain([&**self.directory]).for_each(visit);
    }
}
