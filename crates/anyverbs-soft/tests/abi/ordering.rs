//! When a request starts and when it completes, between two processes and on both transports.

use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{process, thread};

use anyverbs_soft::extensions::Options;
use anyverbs_support::{Child, SocketExt, connect_to_parent, role, udp};
use anyverbs_sys::*;
use rustix::process::Signal;

use crate::rig::*;

/// How long a test watches for something that must not happen.
const QUIET: Duration = Duration::from_millis(50);

/// One process's queue pair, which is not connected yet.
struct End<'a> {
    rig: Rig,
    qp: Qp,
    path: ibv_qp_attr,
    socket: &'a UnixStream,
}

impl<'a> End<'a> {
    fn new(forces_udp: bool, socket: &'a UnixStream) -> Self {
        let (forces_udp, udp_port) = (Some(forces_udp), Some(udp::port()));
        let rig = Rig::with(&Options { forces_udp, udp_port, ..Options::default() }, false);
        let qp = rig.qp();
        socket.send(qp.number().into()).unwrap();
        let dest_qp_num = socket.recv().unwrap() as u32;
        // A packet that comes too early is sent again after 0.3 s, and the retries last for 2 s.
        let path = ibv_qp_attr { dest_qp_num, timeout: 16, ..rig.path_to(qp) };
        Self { rig, qp, path, socket }
    }
}

/// Runs `here` in this process and `there` in a child, for each case on each transport.
fn in_two_processes<T: Copy + std::fmt::Debug>(
    cases: &[T],
    here: impl Fn(&End, &Child, T),
    there: impl Fn(&End, T),
) {
    for (forces_udp, &case) in cases.iter().flat_map(|case| [(false, case), (true, case)]) {
        let name = format!("{case:?}, UDP: {forces_udp}");
        match role() {
            None => {
                println!("{name}");
                let child = Child::rerun(&name, &[]).unwrap();
                let end = End::new(forces_udp, &child.socket);
                here(&end, &child, case);
                end.socket.barrier().unwrap();
                drop(end);
                child.join().unwrap();
            }
            Some(role) if role == name => {
                let socket = connect_to_parent().unwrap();
                let end = End::new(forces_udp, &socket);
                there(&end, case);
                socket.barrier().unwrap();
                process::exit(0);
            }
            Some(_) => {}
        }
    }
}

/// The length of the reply in each round. The MTU is 1,024.
fn reply_lengths() -> impl Iterator<Item = u32> {
    let rounds = [(0, 100), (8, 100), (64, 100), (5000, 50), (LONGEST_REPLY, 5)];
    rounds.into_iter().flat_map(|(length, rounds)| std::iter::repeat_n(length, rounds))
}

const LONGEST_REPLY: u32 = 300 << 10;

/// The opcodes of the next two completions, from polls of `entries` each.
fn next_two(cq: Cq, entries: usize) -> Vec<ibv_wc_opcode> {
    let (mut opcodes, mut room) = (Vec::new(), vec![ibv_wc::default(); entries]);
    eventually(|| {
        // SAFETY: the queue is live, and `room` holds `entries` completions.
        let count = unsafe { ibv_poll_cq(cq.0, entries as _, room.as_mut_ptr()) };
        for wc in &room[..usize::try_from(count).unwrap()] {
            assert_eq!(wc.status, IBV_WC_SUCCESS, "vendor_err is {}", wc.vendor_err);
            opcodes.push(wc.opcode);
        }
        (opcodes.len() >= 2).then_some(())
    });
    opcodes
}

#[test]
fn send_completes_before_the_reply_that_it_caused() {
    let connect = |end: &End| end.qp.connect(ibv_qp_attr { timeout: 19, ..end.path });
    let ask = |end: &End, _: &Child, entries| {
        let (question, reply) = (end.rig.mr(64, 1), end.rig.mr(LONGEST_REPLY as usize, 0));
        connect(end);
        end.socket.barrier().unwrap();
        for (round, length) in reply_lengths().enumerate() {
            end.qp.recv(0, &[reply.sge()]).unwrap();
            end.qp.post(request(1, IBV_WR_SEND), &[question.sge()]).unwrap();
            // The reply is there before the first poll in some rounds, and after it in the others.
            if round % 4 == 3 {
                thread::sleep(Duration::from_millis(1));
            }
            let opcodes = next_two(end.qp.cq(), entries);
            assert_eq!(opcodes, [IBV_WC_SEND, IBV_WC_RECV], "round {round}, {length} bytes");
        }
    };
    let answer = |end: &End, _| {
        let (question, reply) = (end.rig.mr(64, 0), end.rig.mr(LONGEST_REPLY as usize, 2));
        connect(end);
        (0..2).for_each(|_| end.qp.recv(0, &[question.sge()]).unwrap());
        end.socket.barrier().unwrap();
        for length in reply_lengths() {
            assert_eq!(end.qp.cq().wait().opcode, IBV_WC_RECV);
            end.qp.post(request(1, IBV_WR_SEND), &[ibv_sge { length, ..reply.sge() }]).unwrap();
            end.qp.recv(0, &[question.sge()]).unwrap();
            // The next question is a reply to this SEND.
            let wc = end.qp.cq().wait();
            assert_eq!((wc.status, wc.opcode), (IBV_WC_SUCCESS, IBV_WC_SEND), "{length} bytes");
        }
    };
    in_two_processes(&[1, 16], ask, answer);
}

#[test]
fn first_poll_after_a_reply_has_arrived_finds_its_completion() {
    let rig = Rig::new();
    let ((a, b), mr) = (rig.pair(), rig.mr(8, 0));
    let found_at_once = (0..200).filter(|_| {
        [a, b].into_iter().for_each(|qp| qp.recv(0, &[mr.sge()]).unwrap());
        a.post(unsignaled(request(1, IBV_WR_SEND)), &[mr.sge()]).unwrap();
        assert_eq!(b.cq().wait().opcode, IBV_WC_RECV);
        b.post(request(2, IBV_WR_SEND), &[mr.sge()]).unwrap();
        assert_eq!(a.cq().wait().opcode, IBV_WC_RECV);
        let first = b.cq().poll().unwrap();
        assert_eq!(first.unwrap_or_else(|| b.cq().wait()).wr_id, 2);
        first.is_some()
    });
    // A poll passes over a queue pair that the service thread is working on.
    assert!(found_at_once.count() > 150);
}

/// Why a peer cannot take a request yet.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Peer {
    NotConnected,
    NoReceive,
    Paused,
    /// It is paused before it can answer the handshake between the processes.
    PausedEarly,
}

#[test]
fn request_posted_in_rts_has_started_and_one_posted_in_sqd_has_not() {
    let send = |End { rig, qp, path, socket }: &End, child: &Child, peer| {
        let is_paused = matches!(peer, Peer::Paused | Peer::PausedEarly);
        socket.recv().unwrap();
        if peer == Peer::PausedEarly {
            child.stop().unwrap();
        }
        qp.connect(*path);
        if peer == Peer::Paused {
            child.stop().unwrap();
        }
        qp.post(request(1, IBV_WR_SEND), &[]).unwrap();
        let notify = ibv_qp_attr { en_sqd_async_notify: 1, ..Default::default() };
        qp.modify(IBV_QPS_SQD, notify, IBV_QP_EN_SQD_ASYNC_NOTIFY).unwrap();
        qp.post(request(2, IBV_WR_SEND), &[]).unwrap();
        thread::sleep(QUIET);
        qp.cq().expect(&[]);
        assert_eq!((qp.query().sq_draining, rig.has_event()), (1, false));

        if is_paused {
            child.signal(Signal::CONT).unwrap();
        }
        socket.barrier().unwrap();
        qp.cq().expect(&[(1, IBV_WC_SUCCESS)]);
        assert_eq!(rig.event(), (IBV_EVENT_SQ_DRAINED, qp.0.addr()));
        assert_eq!((qp.query().qp_state, qp.query().sq_draining), (IBV_QPS_SQD, 0));
        socket.barrier().unwrap();
        qp.cq().expect(&[]);
        qp.enter(IBV_QPS_RTS);
        qp.cq().expect(&[(2, IBV_WC_SUCCESS)]);
    };
    let receive = |End { qp, path, socket, .. }: &End, peer| {
        let connect = || qp.connect(*path);
        let post = || (1..=2).for_each(|id| qp.recv(id, &[]).unwrap());
        let steps: [&dyn Fn(); 2] = [&connect, &post];
        let (early, late) = steps.split_at(match peer {
            Peer::NotConnected => 0,
            Peer::NoReceive => 1,
            Peer::Paused | Peer::PausedEarly => 2,
        });
        early.iter().for_each(|step| step());
        socket.send(0).unwrap();
        socket.barrier().unwrap();
        late.iter().for_each(|step| step());
        assert_eq!(qp.cq().wait().wr_id, 1);
        thread::sleep(QUIET);
        qp.cq().expect(&[]);
        // The sender resumes after it has read this.
        socket.barrier().unwrap();
        qp.cq().expect(&[(2, IBV_WC_SUCCESS)]);
    };
    let peers = [Peer::NotConnected, Peer::NoReceive, Peer::Paused, Peer::PausedEarly];
    in_two_processes(&peers, send, receive);
}
