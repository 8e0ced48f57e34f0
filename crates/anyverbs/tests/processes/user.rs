//! A service that opens the device as root, and then becomes another user.
#![allow(unsafe_code)]

use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;

use anyverbs::marker::Ud;
use anyverbs::*;
use anyverbs_support::{Memory, SocketExt};
use rustix::process::geteuid;

use crate::roles::*;
use crate::side::*;

const LEN: usize = 1 << 20;

/// After this the process is not dumpable, so the kernel copies nothing to or from it.
fn drop_root() {
    // SAFETY: the call takes only a number.
    assert_eq!(unsafe { libc::setuid(65_534) }, 0);
}

/// Sends a message and writes, both ways. Both processes call it.
fn exchange(side: &mut Side, mut qp: QueuePair, socket: &UnixStream) {
    let exposed = side.buffer(LEN, 0).expose(Access::WRITE).unwrap();
    socket.send_bytes(&exposed.remote().to_bytes()).unwrap();
    qp.post_send(SendRequest::write(side.buffer(LEN, 1), RemoteMemory::read_from(socket).unwrap()))
        .unwrap();
    side.succeed();
    qp.post_recv(side.buffer(LEN, 0)).unwrap();
    qp.post_send(SendRequest::send(side.buffer(LEN, 2))).unwrap();
    assert!(is_all(&side.next_buffer(), 2) && is_all(&side.next_buffer(), 2));
    socket.barrier().unwrap();
    assert!(is_all(&exposed.revoke().unwrap(), 1));
}

fn group(service: u32) -> Address {
    Address::multicast(Ipv4Addr::from_bits(0xef80_0000 | service & 0x7f_ffff))
}

fn client(memory: Memory, socket: &UnixStream) {
    drop_root();
    let mut side = Side::open(memory);
    let qp = side.connect(socket, long_timeouts());
    exchange(&mut side, qp, socket);
    for _ in 0..2 {
        let address = ("127.0.0.1", socket.recv().unwrap() as u16);
        let qp = side.pd.create_qp(&side.cq).unwrap().connect_to_with(address, &long_timeouts());
        exchange(&mut side, qp.unwrap(), socket);
    }
    let mut qp = side.pd.qp_builder_for::<Ud>(&side.cq).build().unwrap();
    let to_group = side.pd.create_ah(&group(parent_id())).unwrap();
    qp.post_send(SendRequest::send_to(b"everyone", &to_group)).unwrap();
    side.succeed();
    socket.barrier().unwrap();
}

fn service(memory: Memory, _: &UnixStream) {
    let (client, mut early) = (spawn("client", memory), Side::open(memory));
    let early_listener = early.pd.device().listen("127.0.0.1:0").unwrap();
    let mut datagrams = early.pd.device().create_cq(1).unwrap();
    let mut member = early.pd.qp_builder_for::<Ud>(&datagrams).build().unwrap();
    member.attach_multicast(&group(std::process::id())).unwrap();
    member.post_recv(early.buffer(8, 0)).unwrap();
    drop_root();

    let (mut late, socket) = (Side::open(memory), &client.socket);
    let qp = late.connect(socket, long_timeouts());
    exchange(&mut late, qp, socket);
    let late_listener = late.pd.device().listen("127.0.0.1:0").unwrap();
    for (side, listener) in [(&mut late, late_listener), (&mut early, early_listener)] {
        socket.send(listener.local_addr().port().into()).unwrap();
        let request = listener.next_request(TIMEOUT).unwrap().unwrap();
        let qp = request.accept_with(side.pd.create_qp(&side.cq).unwrap(), &long_timeouts());
        exchange(side, qp.unwrap(), socket);
    }
    let datagram = datagrams.wait_timeout(TIMEOUT).unwrap().unwrap();
    assert_eq!(&datagram.into_buffer().unwrap()[..], b"everyone");
    socket.barrier().unwrap();
    client.join().unwrap();
}

#[test]
fn service_that_drops_root_reaches_its_users_processes_from_old_and_new_contexts() {
    role("client", client);
    role("service", service);
    if !geteuid().is_root() {
        return eprintln!("skipped: it needs root");
    }
    for memory in Memory::SHARED {
        spawn("service", memory).join().unwrap();
    }
}
