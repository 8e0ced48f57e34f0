//! One queue pair reaches several processes: by datagrams, by multicast, and through an XRC domain.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::process;

use anyverbs::marker::{Ud, XrcSend};
use anyverbs::*;
use anyverbs_support::{Memory, SocketExt};

use crate::roles::*;
use crate::side::*;

/// Groups are the host's, so each run takes its own.
fn group(run: u32) -> Address {
    Address::multicast(Ipv4Addr::from_bits(0xef80_0000 | run & 0x7f_ffff))
}

/// Answers one datagram to the group with the same bytes.
fn member(memory: Memory, socket: &UnixStream) {
    let mut side = Side::open(memory);
    let mut qp = side.pd.qp_builder_for::<Ud>(&side.cq).build().unwrap();
    qp.attach_multicast(&group(parent_id())).unwrap();
    qp.post_recv(side.buffer(4096, 0)).unwrap();
    socket.send(qp.qp_num().into()).unwrap();
    let question = side.next();
    let back = side.pd.create_ah(&question.result().unwrap().sender.unwrap()).unwrap();
    qp.post_send(SendRequest::send_to(question.into_buffer().unwrap(), &back)).unwrap();
    side.succeed();
    socket.barrier().unwrap();
}

#[test]
fn members_in_other_processes_answer_a_multicast() {
    role("member", member);
    for memory in Memory::ALL {
        let (members, mut side) = ([(); 2].map(|()| spawn("member", memory)), Side::open(memory));
        let mut silent =
            members.each_ref().map(|member| member.socket.recv().unwrap() as u32).to_vec();
        let mut sent = side.pd.device().create_cq(1).unwrap();
        let mut qp = side.pd.qp_builder_for::<Ud>(&sent).recv_cq(&side.cq).build().unwrap();
        qp.post_recvs([(); 2].map(|()| side.buffer(4096, 0))).unwrap();
        let to_group = side.pd.create_ah(&group(process::id())).unwrap();
        qp.post_send(SendRequest::send_to(side.buffer(4096, 7), &to_group)).unwrap();
        sent.wait_timeout(TIMEOUT).unwrap().unwrap().result().unwrap();
        for answer in [side.next(), side.next()] {
            let sender = answer.result().unwrap().sender.unwrap();
            silent.retain(|&qp_num| qp_num != sender.qp_num);
            assert_eq!(answer.into_buffer().unwrap()[..], [7; 4096]);
        }
        assert_eq!(silent, []);
        for member in members {
            member.socket.barrier().unwrap();
            member.join().unwrap();
        }
    }
}

fn domain_file(run: u32) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("xrc-domain-{run}"))
}

fn open_domain(side: &Side) -> XrcDomain {
    side.pd.device().open_xrc_domain(File::open(domain_file(parent_id())).unwrap()).unwrap()
}

/// Offers a shared receive queue and some memory, and checks what arrives in each.
fn serve(mut side: Side, domain: &XrcDomain, socket: &UnixStream) {
    let mut srq = domain.srq_builder(&side.pd, &side.cq, 1).build().unwrap();
    srq.post_recv(side.buffer(100_000, 0)).unwrap();
    let exposed = side.buffer(8, 0).expose(Access::WRITE).unwrap();
    socket.send(srq.srq_num().into()).unwrap();
    socket.send_bytes(&exposed.remote().to_bytes()).unwrap();
    assert_eq!(side.next_buffer()[..], [5; 100_000]);
    assert_eq!(exposed.revoke().unwrap()[..], [6; 8]);
    socket.barrier().unwrap();
}

/// Has the receiving end of the connection.
fn host(memory: Memory, socket: &UnixStream) {
    let side = Side::open(memory);
    let domain = open_domain(&side);
    let qp = domain.create_qp().unwrap().connect_via_with(socket, &long_timeouts()).unwrap();
    socket.send(qp.qp_num().into()).unwrap();
    serve(side, &domain, socket);
}

/// Has only a handle to that end.
fn guest(memory: Memory, socket: &UnixStream) {
    let side = Side::open(memory);
    let domain = open_domain(&side);
    let _qp = domain.open_qp(socket.recv().unwrap() as u32).unwrap();
    serve(side, &domain, socket);
}

#[test]
fn one_connection_reaches_every_process_that_opened_the_domains_file() {
    role("host", host);
    role("guest", guest);
    let file = domain_file(process::id());
    fs::write(&file, "").unwrap();
    for memory in Memory::ALL {
        let (servers, mut side) =
            (["host", "guest"].map(|role| spawn(role, memory)), Side::open(memory));
        let [to_host, to_guest] = servers.each_ref().map(|server| &server.socket);
        let qp = side.pd.qp_builder_for::<XrcSend>(&side.cq).build().unwrap();
        let mut qp = qp.connect_via_with(to_host, &long_timeouts()).unwrap();
        to_guest.send(to_host.recv().unwrap()).unwrap();
        for server in &servers {
            let (number, remote) = (
                server.socket.recv().unwrap() as u32,
                RemoteMemory::read_from(&server.socket).unwrap(),
            );
            let requests =
                [SendRequest::write([6; 8], remote), SendRequest::send(side.buffer(100_000, 5))];
            qp.post_sends(requests.map(|request| request.via_srq(number))).unwrap();
            assert_eq!([side.succeed().len, side.succeed().len], [8, 100_000]);
        }
        for server in servers.into_iter().rev() {
            server.socket.barrier().unwrap();
            server.join().unwrap();
        }
    }
    fs::remove_file(file).unwrap();
}
