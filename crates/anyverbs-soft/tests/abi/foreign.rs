//! A connection over UDP to a peer that the test plays, as a card or as another `soft0`.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyverbs_proto::Psn;
use anyverbs_proto::packet::{Envelope, Header, Operation, Syndrome};
use anyverbs_soft::EXTENSIONS;
use anyverbs_soft::extensions::Options;
use anyverbs_support::udp;
use anyverbs_sys::*;
use rustix::net::sockopt;

use crate::rig::*;

const MTU: u32 = 1024;
/// DSCP 26, and ECT(0).
const TRAFFIC_CLASS: u8 = 106;

struct Peer {
    rig: Rig,
    qp: Qp,
    socket: UdpSocket,
    /// A card answers from another port than it listens on.
    sender: UdpSocket,
    expected: Psn,
}

#[derive(Clone, Copy)]
struct Arrival {
    psn: Psn,
    /// The IPv4 identification that its ICRC assumes.
    id: u16,
    traffic_class: u8,
}

impl Peer {
    fn new(is_card: bool) -> Self {
        let (forces_udp, udp_port) = (Some(true), Some(udp::port()));
        let rig = Rig::with(&Options { forces_udp, udp_port, ..Options::default() }, false);
        // A child that another test is starting may still hold the socket of a test's last peer.
        let address = Ipv4Addr::new(127, 0, 0, 2 + u8::from(is_card));
        let socket = UdpSocket::bind((address, udp::port())).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        sockopt::set_ip_recvtos(&socket, true).unwrap();
        let sender = if is_card { UdpSocket::bind((address, 0)) } else { socket.try_clone() };
        let qp = rig.qp();
        let mut attr = rig.path_to(qp);
        attr.ah_attr.grh.dgid = address.to_ipv6_mapped().into();
        attr.ah_attr.grh.traffic_class = TRAFFIC_CLASS;
        qp.connect(attr);
        Self { rig, qp, socket, sender: sender.unwrap(), expected: Psn::new(attr.sq_psn) }
    }

    fn send(&self, header: Header) {
        let header = Header { dest_qp: self.qp.number(), ..header };
        let mut packet = vec![0; header.packet_len(0)];
        header.encode(0, &mut packet);
        let destination = device_address();
        Envelope { source: self.sender.local_addr().unwrap(), destination }.seal(&mut packet, 0);
        self.sender.send_to(&packet, destination).unwrap();
    }

    fn receive(&self) -> Arrival {
        let (mut packet, mut control) = ([0_u8; 2048], [0_u64; 4]);
        let mut data = libc::iovec { iov_base: packet.as_mut_ptr().cast(), iov_len: packet.len() };
        // SAFETY: the header points to room of the lengths that it gives, and the one option that
        // was asked for is a byte.
        let (len, traffic_class) = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
            message.msg_control = control.as_mut_ptr().cast();
            message.msg_controllen = size_of_val(&control) as _;
            let len = libc::recvmsg(self.socket.as_raw_fd(), &raw mut message, 0);
            (usize::try_from(len).unwrap(), *libc::CMSG_DATA(libc::CMSG_FIRSTHDR(&message)))
        };
        let destination = self.socket.local_addr().unwrap();
        let id = Envelope { source: device_address(), destination }.verify(&packet[..len], 0);
        Arrival {
            psn: Header::decode(&packet[..len]).unwrap().0.psn,
            id: id.unwrap(),
            traffic_class,
        }
    }

    /// Has the device send a message, and returns all that arrives of it. A packet that is not
    /// `is_taken` is asked for again.
    fn take_message(&mut self, packets: u32, is_taken: fn(&Arrival) -> bool) -> Vec<Arrival> {
        let source = self.rig.mr((packets * MTU) as usize, 1);
        self.qp.post(request(1, IBV_WR_SEND), &[source.sge()]).unwrap();
        let (start, mut arrivals) = (self.expected, Vec::new());
        while self.expected.since(start) < packets {
            let arrival = self.receive();
            arrivals.extend((arrival.psn.since(start) < packets).then_some(arrival));
            if is_taken(&arrival) {
                self.expected = self.expected.plus((arrival.psn == self.expected).into());
                let (psn, syndrome) = (self.expected.plus(Psn::MAX.into()), Syndrome::ACK);
                self.send(Header { psn, syndrome, ..header(Operation::Ack) });
            } else if arrival.psn == self.expected {
                let (psn, syndrome) = (self.expected, Syndrome::SEQUENCE);
                self.send(Header { psn, syndrome, ..header(Operation::Ack) });
            }
        }
        self.qp.cq().expect(&[(1, IBV_WC_SUCCESS)]);
        arrivals
    }
}

fn header(operation: Operation) -> Header {
    Header { operation, is_first: true, is_last: true, pkey: 0xffff, ..Header::default() }
}

fn device_address() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, udp::port()).into()
}

#[test]
fn segmentation_ends_after_heavy_loss_only_towards_a_card() {
    for is_card in [true, false] {
        let mut peer = Peer::new(is_card);
        // The first packet of each batch is all that arrives intact.
        for _ in 0..120 {
            peer.take_message(2, |arrival| arrival.id == 0);
        }
        let is_segmented = peer.take_message(16, |_| true).iter().any(|arrival| arrival.id != 0);
        assert_eq!(is_segmented, !is_card);
    }
}

#[test]
fn requests_have_ecn_bits_only_towards_a_card() {
    for (is_card, later) in [(true, TRAFFIC_CLASS), (false, TRAFFIC_CLASS & !3)] {
        let mut peer = Peer::new(is_card);
        let classes = [(); 2].map(|()| peer.take_message(1, |_| true)[0].traffic_class);
        assert_eq!(classes, [TRAFFIC_CLASS & !3, later]);
    }
}

#[test]
fn a_cnp_is_dropped_only_if_it_is_of_another_partition() {
    let peer = Peer::new(true);
    for (count, pkey) in [0xffff, 0x8001].into_iter().enumerate() {
        peer.qp.recv(1, &[]).unwrap();
        peer.send(Header { pkey, ..header(Operation::Cnp) });
        peer.send(Header { psn: peer.expected.plus(count as u64), ..header(Operation::Send) });
        peer.qp.cq().expect(&[(1, IBV_WC_SUCCESS)]);
        // SAFETY: the queue pair is live.
        let counters = unsafe { (EXTENSIONS.query_counters)(peer.qp.0) };
        assert_eq!(counters.unwrap().drops, count as u64);
    }
}

#[test]
fn a_cards_long_read_is_answered_to_its_end_and_then_its_next_request() {
    const PACKETS: u32 = 2048;
    let peer = Peer::new(true);
    let (remote_addr, rkey) = peer.rig.mr((PACKETS * MTU) as usize, 1).remote();
    let (mut next, end) = (peer.expected, peer.expected.plus(PACKETS.into()));
    peer.qp.recv(1, &[]).unwrap();
    // As a card does, it asks again from the first response that this socket had no room for.
    peer.socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    let deadline = Instant::now() + 6 * TIMEOUT;
    while next != end.plus(1) {
        assert!(Instant::now() < deadline, "{} responses are missing", end.since(next));
        let (len, done) = (end.since(next) * MTU, next.since(peer.expected) * MTU);
        let remote_addr = remote_addr + u64::from(done);
        if len > 0 {
            peer.send(Header { psn: next, remote_addr, rkey, len, ..header(Operation::Read) });
        }
        peer.send(Header { psn: end, ack_request: true, ..header(Operation::Send) });
        let mut packet = [0; 2048];
        while let Ok(len) = peer.socket.recv(&mut packet) {
            let (response, _) = Header::decode(&packet[..len]).unwrap();
            assert_eq!(response.detail, 0);
            next = next.plus((response.psn == next).into());
        }
    }
    peer.qp.cq().expect(&[(1, IBV_WC_SUCCESS)]);
}
