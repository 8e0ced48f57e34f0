//! Where each kind of datagram goes, among members that share this process.

use std::net::{Ipv6Addr, UdpSocket};
use std::os::fd::AsFd;

use rustix::time::timerfd_gettime;

use super::super::membership::Membership;
use super::super::{probe, program};
use super::*;
use crate::os::udp;

const RANGES: [u32; 3] = [512, 513, 1022];

struct Group {
    members: Vec<Steering>,
    sender: UdpSocket,
}

impl Group {
    fn at(local: SocketAddr) -> Self {
        Self {
            members: RANGES.map(|range| join(local, range).unwrap()).into(),
            sender: sender(local),
        }
    }

    /// Which member gets `datagram`.
    fn receiver(&self, datagram: &[u8]) -> usize {
        self.sender.send(datagram).unwrap();
        let mut receiver = None;
        eventually("the datagram arrives", || {
            let has_it = |member| serve(member).iter().any(|packet| packet == datagram);
            receiver = self.members.iter().position(has_it);
            receiver.is_some()
        });
        receiver.unwrap()
    }

    fn settle(&self) {
        let is_idle = |member: &Steering| {
            !has_events(member)
                && timerfd_gettime(&member.timer).unwrap().it_value == Timespec::default()
        };
        eventually("no member has news or a timer", || {
            self.members.iter().for_each(|member| drop(serve(member)));
            self.members.iter().all(is_idle)
        });
    }

    fn assert_steers_by_range(&self) {
        for (member, range) in RANGES.into_iter().enumerate() {
            for tag in [0, 1, 0x3fff] {
                assert_eq!(self.receiver(&packet(range, tag)), member, "range {range}");
            }
        }
    }
}

/// A CM message whose first two IDs begin with these ranges.
fn management(attribute: u16, [first, second]: [u32; 2]) -> Vec<u8> {
    let mut message = packet(0, 1);
    message.resize(280, 0);
    message[36..38].copy_from_slice(&attribute.to_be_bytes());
    message[44..48].copy_from_slice(&(first << 22 | 0x3f_ffff).to_be_bytes());
    message[48..52].copy_from_slice(&(second << 22 | 0x3f_ffff).to_be_bytes());
    message
}

#[test]
fn a_packet_reaches_the_owner_of_its_range_as_soon_as_it_is_bound() {
    Group::at(free_port()).assert_steers_by_range();
}

#[test]
fn ipv6_is_steered_too() {
    Group::at(free_port_of(Ipv6Addr::LOCALHOST.into())).assert_steers_by_range();
}

#[test]
fn a_cm_reply_goes_by_the_id_that_its_receiver_chose() {
    let group = Group::at(free_port());
    for (member, range) in RANGES.into_iter().enumerate() {
        let other = RANGES[(member + 1) % 3];
        assert_eq!(group.receiver(&management(0x18, [range, other])), member);
        for attribute in 0x11..=0x16 {
            assert_eq!(group.receiver(&management(attribute, [other, range])), member);
        }
    }
}

#[test]
fn a_repeated_cm_request_reaches_every_member() {
    let group = Group::at(free_port());
    for attribute in [0x10, 0x17] {
        let mut was_reached = [false; 3];
        eventually("all are reached", || {
            was_reached[group.receiver(&management(attribute, [1, 1]))] = true;
            was_reached == [true; 3]
        });
    }
}

#[test]
fn the_last_member_takes_the_place_of_one_that_leaves_and_all_fall_silent() {
    let mut group = Group::at(free_port());
    group.settle();
    group.members.remove(0);
    eventually("the last member claims the first place", || {
        serve(&group.members[1]);
        group.members[1].prober.bound() == Some(0)
    });
    group.settle();
    assert_eq!([1, 2].map(|at| group.receiver(&packet(RANGES[at], 0))), [0, 1]);
}

#[test]
fn a_stray_packet_replaces_a_wrong_program() {
    let group = Group::at(free_port());
    group.settle();
    let wrong = program::build(RANGES.into_iter().map(|range| (range, 0)), 1);
    os::filter::steer(group.members[0].socket(), &wrong).unwrap();
    assert_eq!(group.receiver(&packet(RANGES[2], 0)), 0);
    group.members[0].note_stray_packet();
    group.settle();
    group.assert_steers_by_range();
}

#[test]
fn a_newcomer_outlasts_a_member_that_attaches_an_old_program_and_stops() {
    let local = free_port();
    let slow = join(local, 7).unwrap();
    let membership = Membership::publish(&format!("udp/{local}"), 8, 8).unwrap();
    membership.set_busy(true).unwrap();
    let group = Group::at(local);
    let old = program::build(RANGES.into_iter().map(|range| (range, 0)), 1);
    os::filter::steer(slow.socket(), &old).unwrap();
    membership.set_busy(false).unwrap();
    group.settle();
    group.assert_steers_by_range();
}

#[test]
fn a_forged_probe_moves_nobody() {
    let group = Group::at(free_port());
    let forgery = [probe::MAGIC, 0, 0, 0].map(u32::to_be_bytes).concat();
    assert!(group.members[2].take_probe(&forgery));
    assert!(
        !group.members[2].take_probe(&forgery[..15]) && !group.members[2].take_probe(&packet(1, 0))
    );
    group.settle();
    group.assert_steers_by_range();
}

#[test]
fn a_socket_of_another_program_in_the_group_shifts_nobody() {
    let local = free_port();
    let stranger =
        net::socket_with(AddressFamily::INET, SocketType::DGRAM, SOCKET_FLAGS, None).unwrap();
    net::sockopt::set_socket_reuseport(&stranger, true).unwrap();
    net::bind(&stranger, &local).unwrap();
    let group = Group::at(local);
    group.settle();
    group.assert_steers_by_range();
}

#[test]
fn a_taken_port_is_refused() {
    let owner = UdpSocket::bind(free_port()).unwrap();
    assert_eq!(join(owner.local_addr().unwrap(), 1).err(), Some(Errno::ADDRINUSE));
}

#[test]
fn a_range_can_return_while_a_forked_child_keeps_its_old_socket() {
    let local = free_port();
    let old = join(local, RANGES[0]).unwrap();
    let member = old.member.lock().unwrap();
    let inherited = member.names().chain([old.socket()]).map(|fd| fd.try_clone_to_owned());
    let _child: Vec<_> = inherited.collect();
    drop(member);
    drop(old);
    // The first to join takes the id of the second.
    Group::at(local).assert_steers_by_range();
}

#[test]
fn the_kernel_takes_a_program_for_every_range() {
    let member = join(free_port(), 1).unwrap();
    let program = program::build((1..=1022).map(|range| (range, range - 1)), 1022);
    // On older kernels, the default `net.core.optmem_max` is too small for it.
    assert!(matches!(os::filter::steer(member.socket(), &program), Ok(()) | Err(Errno::NOMEM)));
}

#[test]
fn a_batch_of_segments_is_steered_whole() {
    for local in [free_port(), free_port_of(Ipv6Addr::LOCALHOST.into())] {
        let group = Group::at(local);
        for (member, range) in group.members.iter().zip(RANGES) {
            udp::configure(member.socket(), local.is_ipv6()).unwrap();
            let batch: Vec<_> = (0..8).flat_map(|tag| packet(range, tag)).collect();
            udp::send(group.sender.as_fd(), local, Default::default(), &batch, 16).unwrap();
            let mut received = Vec::new();
            eventually("the batch arrives", || {
                received.extend(serve(member).concat());
                received == batch
            });
        }
    }
}
