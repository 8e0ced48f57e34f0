//! A process that is paused is waited for, and does not time out because of its own pause.

use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyverbs::marker::{Pending, Uc, Ud, XrcSend};
use anyverbs::*;
use anyverbs_support::{Child, Memory, SocketExt, wait_until};
use rustix::process::Signal;

use crate::roles::*;
use crate::side::*;

/// Several times what [`short_timeout`] allows, and more than an unreliable sender waits for room.
const PAUSE: Duration = Duration::from_millis(900);
/// More than a ring has slots.
const FLOOD: u32 = 700;
const LARGE: usize = 1 << 20;

/// The least timeout, and no retry.
fn short_timeout() -> ConnectOptions {
    ConnectOptions::new().timeout(Some(Duration::from_millis(1))).retry_count(0)
}

/// Runs the cases side by side, since each mostly sleeps.
fn at_once<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    let name = thread::current().name().unwrap().to_owned();
    thread::scope(|scope| {
        for case in cases {
            let builder = thread::Builder::new().name(name.clone());
            builder.spawn_scoped(scope, || test(case)).unwrap();
        }
    });
}

/// Connects to the parent's queue pair without waiting for it to do the same.
fn connect_first<T: marker::Connects>(
    qp: QueuePair<T, Pending>,
    socket: &UnixStream,
) -> QueuePair<T> {
    let ours = qp.endpoint();
    let qp = qp.connect_with(&Endpoint::read_from(socket).unwrap(), &long_timeouts()).unwrap();
    socket.send_bytes(&ours.to_bytes()).unwrap();
    qp
}

/// Stops the child once it has said that it is ready, and connects before or after that.
fn connect_and_stop<T: marker::Connects>(
    qp: QueuePair<T, Pending>,
    peer: &Child,
    is_first_contact: bool,
) -> QueuePair<T> {
    peer.socket.send_bytes(&qp.endpoint().to_bytes()).unwrap();
    let theirs = Endpoint::read_from(&peer.socket).unwrap();
    peer.socket.recv().unwrap();
    if is_first_contact {
        peer.stop().unwrap();
    }
    let qp = qp.connect_with(&theirs, &short_timeout()).unwrap();
    if !is_first_contact {
        peer.stop().unwrap();
    }
    qp
}

fn resume_later(peer: &Child) {
    thread::sleep(PAUSE);
    peer.signal(Signal::CONT).unwrap();
}

fn rc_receiver(memory: Memory, socket: &UnixStream) {
    let mut side = Side::open(memory);
    let exposed = side.buffer(8, 0).expose(Access::all()).unwrap();
    socket.send_bytes(&exposed.remote().to_bytes()).unwrap();
    let mut qp = connect_first(side.pd.qp_builder(&side.cq).build().unwrap(), socket);
    qp.post_recv(side.buffer(LARGE, 0)).unwrap();
    socket.send(0).unwrap();
    assert!(is_all(&side.next_buffer(), 1));
    socket.recv().unwrap();
}

#[test]
fn reliable_requests_wait_for_a_paused_peer() {
    role("receiver", rc_receiver);
    at_once(Memory::SHARED.into_iter().flat_map(|it| [(it, false), (it, true)]), |case| {
        let (memory, is_first_contact) = case;
        let (peer, mut side) = (spawn("receiver", memory), Side::open(memory));
        let (qp, remote) = (
            side.pd.qp_builder(&side.cq).build().unwrap(),
            RemoteMemory::read_from(&peer.socket).unwrap(),
        );
        let mut qp = connect_and_stop(qp, &peer, is_first_contact);
        qp.post_send(SendRequest::write(7_u64.to_ne_bytes(), remote)).unwrap();
        qp.post_send(SendRequest::fetch_add(side.buffer(8, 0), remote, 2)).unwrap();
        qp.post_send(SendRequest::send(side.buffer(LARGE, 1))).unwrap();
        qp.post_send(SendRequest::read(side.buffer(8, 0), remote)).unwrap();
        resume_later(&peer);
        side.succeed();
        assert_eq!(side.next_buffer()[..], 7_u64.to_ne_bytes());
        side.succeed();
        assert_eq!(side.next_buffer()[..], 9_u64.to_ne_bytes());
        peer.socket.send(0).unwrap();
        peer.join().unwrap();
    });
}

#[test]
fn xrc_send_waits_for_a_paused_peer() {
    role("receiver", |memory, socket| {
        let mut side = Side::open(memory);
        let domain = side.pd.device().create_xrc_domain().unwrap();
        let mut srq = domain.srq_builder(&side.pd, &side.cq, 4).build().unwrap();
        srq.post_recv(side.buffer(8, 0)).unwrap();
        socket.send(srq.srq_num().into()).unwrap();
        let _qp = connect_first(domain.create_qp().unwrap(), socket);
        socket.send(0).unwrap();
        assert_eq!(&side.next_buffer()[..], b"resumed!");
        socket.recv().unwrap();
    });
    at_once([false, true], |is_first_contact| {
        let (peer, mut side) = (spawn("receiver", Memory::Private), Side::open(Memory::Private));
        let srq_num = peer.socket.recv().unwrap() as u32;
        let qp = side.pd.qp_builder_for::<XrcSend>(&side.cq).build().unwrap();
        let mut qp = connect_and_stop(qp, &peer, is_first_contact);
        qp.post_send(SendRequest::send(b"resumed!").via_srq(srq_num)).unwrap();
        resume_later(&peer);
        side.succeed();
        peer.socket.send(0).unwrap();
        peer.join().unwrap();
    });
}

#[test]
fn paused_peer_that_is_killed_fails_the_request_before_its_timeout() {
    role("receiver", rc_receiver);
    at_once([false, true], |is_first_contact| {
        let (peer, mut side) = (spawn("receiver", Memory::Private), Side::open(Memory::Private));
        let qp = side.pd.qp_builder(&side.cq).build().unwrap();
        RemoteMemory::read_from(&peer.socket).unwrap();
        peer.socket.send_bytes(&qp.endpoint().to_bytes()).unwrap();
        let theirs = Endpoint::read_from(&peer.socket).unwrap();
        if is_first_contact {
            peer.stop().unwrap();
        }
        let options = ConnectOptions::new().timeout(Some(2 * TIMEOUT));
        let mut qp = qp.connect_with(&theirs, &options).unwrap();
        if !is_first_contact {
            peer.stop().unwrap();
        }
        qp.post_send(SendRequest::send(b"anyone?")).unwrap();
        assert!(side.cq.wait_timeout(PAUSE).unwrap().is_none());
        drop(peer);
        assert_eq!(side.next().status(), Status::RetryExceeded);
    });
}

#[test]
fn paused_peer_that_could_not_answer_anyway_times_out() {
    role("stranger", |memory, socket| {
        let side = Side::open(memory);
        let [unready, failed, busy, other] =
            [(); 4].map(|()| side.pd.qp_builder(&side.cq).build().unwrap());
        [&unready, &failed, &busy]
            .iter()
            .for_each(|qp| socket.send_bytes(&qp.endpoint().to_bytes()).unwrap());
        let _busy = busy.connect(&other.endpoint()).unwrap();
        let mut failed = failed.connect(&Endpoint::read_from(socket).unwrap()).unwrap();
        failed.set_error().unwrap();
        socket.barrier().unwrap();
        socket.recv().unwrap();
    });
    let (peer, mut side) = (spawn("stranger", Memory::Private), Side::open(Memory::Private));
    let pending = [(); 3].map(|()| side.pd.qp_builder(&side.cq).build().unwrap());
    peer.socket.send_bytes(&pending[1].endpoint().to_bytes()).unwrap();
    let theirs = [(); 3].map(|()| Endpoint::read_from(&peer.socket).unwrap());
    peer.socket.barrier().unwrap();
    let connect =
        |(qp, to): (QueuePair<_, Pending>, _)| qp.connect_with(to, &short_timeout()).unwrap();
    let mut qps: Vec<_> = pending.into_iter().zip(&theirs).map(connect).collect();
    // This ends the handshake, however loaded the machine is.
    let mut probe = connect((side.pd.qp_builder(&side.cq).build().unwrap(), &theirs[0]));
    probe.post_send(SendRequest::send(b"")).unwrap();
    assert_eq!(side.next().status(), Status::RetryExceeded);
    peer.stop().unwrap();
    for qp in &mut qps {
        qp.post_send(SendRequest::send(b"anyone?")).unwrap();
        assert_eq!(side.next().status(), Status::RetryExceeded);
    }
}

/// The length of each message of a flood. A few of UC's are longer than a ring.
fn length(number: u32, longest: usize) -> usize {
    if number % 200 == 199 { longest } else { [0, 8, 1000][number as usize % 3] }
}

fn post_flood_receives<T>(side: &Side, longest: usize, post: impl FnMut(Buffer) -> T) {
    (0..FLOOD).map(|it| side.buffer(length(it, longest).max(1), 0)).map(post).for_each(drop);
}

fn assert_flood_arrives(side: &mut Side, longest: usize) {
    for number in 0..FLOOD {
        let completion = side.next();
        assert_eq!(completion.result().unwrap().imm, Some(number));
        assert_eq!(completion.into_buffer().unwrap()[..], vec![1; length(number, longest)]);
    }
}

fn open_for_flood(memory: Memory) -> Side {
    let mut side = Side::open(memory);
    side.cq = side.pd.device().create_cq(FLOOD).unwrap();
    side
}

#[test]
fn uc_messages_survive_a_pause_though_the_ring_is_full() {
    role("receiver", |memory, socket| {
        let mut side = open_for_flood(memory);
        let qp = side.pd.qp_builder_for::<Uc>(&side.cq).max_recv_wr(FLOOD).build().unwrap();
        let mut qp = connect_first(qp, socket);
        post_flood_receives(&side, LARGE, |buffer| qp.post_recv(buffer).unwrap());
        socket.send(0).unwrap();
        assert_flood_arrives(&mut side, LARGE);
    });
    at_once([false, true], |is_first_contact| {
        let (peer, mut side) = (spawn("receiver", Memory::Private), Side::open(Memory::Private));
        let qp = side.pd.qp_builder_for::<Uc>(&side.cq).build().unwrap();
        let mut qp = connect_and_stop(qp, &peer, is_first_contact);
        let source = side.buffer(LARGE, 1).share();
        for number in 0..FLOOD {
            let message = source.slice(..length(number, LARGE));
            qp.post_send(SendRequest::send_with_imm(message, number)).unwrap();
            side.succeed();
        }
        resume_later(&peer);
        peer.join().unwrap();
    });
}

#[test]
fn datagrams_survive_a_pause_and_others_get_theirs_meanwhile() {
    role("receiver", |memory, socket| {
        let mut side = open_for_flood(memory);
        let mut qp = side.pd.qp_builder_for::<Ud>(&side.cq).max_recv_wr(FLOOD + 1).build().unwrap();
        let is_greeted = socket.recv().unwrap() == 1;
        if is_greeted {
            qp.post_recv(side.buffer(8, 0)).unwrap();
        }
        post_flood_receives(&side, 1024, |buffer| qp.post_recv(buffer).unwrap());
        socket.send_bytes(&qp.address().to_bytes()).unwrap();
        if is_greeted {
            side.succeed();
        }
        socket.send(0).unwrap();
        assert_flood_arrives(&mut side, 1024);
    });
    at_once([false, true], |is_greeted| {
        let [(paused, mut side), (running, _)] =
            [(); 2].map(|()| (spawn("receiver", Memory::Private), Side::open(Memory::Private)));
        let mut qp = side.pd.qp_builder_for::<Ud>(&side.cq).build().unwrap();
        let ways = [&paused, &running].map(|peer| {
            peer.socket.send(is_greeted.into()).unwrap();
            let to = side.pd.create_ah(&Address::read_from(&peer.socket).unwrap()).unwrap();
            if is_greeted {
                qp.post_send(SendRequest::send_to(b"hello", &to)).unwrap();
                side.succeed();
            }
            peer.socket.recv().unwrap();
            to
        });
        paused.stop().unwrap();
        let source = side.buffer(1024, 1).share();
        for number in 0..FLOOD {
            for to in &ways {
                let message = source.slice(..length(number, 1024));
                qp.post_send(SendRequest::send_to_with_imm(message, to, number)).unwrap();
            }
            side.succeed();
            side.succeed();
        }
        running.join().unwrap();
        resume_later(&paused);
        paused.join().unwrap();
    });
}

/// Retries for 1.3 s in all.
fn few_rnr_retries() -> ConnectOptions {
    long_timeouts().rnr_retry(Some(2)).rnr_delay(Duration::from_millis(655))
}

#[test]
fn pause_of_the_receiver_uses_up_no_rnr_retries() {
    role("receiver", |memory, socket| {
        let mut side = Side::open(memory);
        let mut qp = side.connect(socket, few_rnr_retries());
        socket.recv().unwrap();
        assert!(side.cq.poll().unwrap().is_none());
        qp.post_recv(side.buffer(8, 0)).unwrap();
        assert_eq!(&side.next_buffer()[..], b"early");
    });
    let (peer, mut side) = (spawn("receiver", Memory::Private), Side::open(Memory::Private));
    let mut qp = side.connect(&peer.socket, few_rnr_retries());
    qp.post_send(SendRequest::send(b"early")).unwrap();
    wait_until(|| qp.counters().unwrap().rnrs, |rnrs| *rnrs > 0);
    peer.stop().unwrap();
    thread::sleep(PAUSE);
    resume_later(&peer);
    peer.socket.send(0).unwrap();
    side.succeed();
    peer.join().unwrap();
}

#[test]
fn pause_of_the_sender_uses_up_no_rnr_retries() {
    role("sender", |memory, socket| {
        let mut side = Side::open(memory);
        let mut qp = side.connect(socket, few_rnr_retries());
        qp.post_send(SendRequest::send(b"early")).unwrap();
        side.succeed();
    });
    let (peer, mut side) = (spawn("sender", Memory::Private), Side::open(Memory::Private));
    let mut qp = side.connect(&peer.socket, few_rnr_retries());
    wait_until(|| qp.counters().unwrap().rnrs, |rnrs| *rnrs > 0);
    peer.stop().unwrap();
    let start = Instant::now();
    let poll = || (assert!(side.cq.poll().unwrap().is_none()), start.elapsed()).1;
    wait_until(poll, |waited| *waited > 2 * PAUSE);
    qp.post_recv(side.buffer(8, 0)).unwrap();
    peer.signal(Signal::CONT).unwrap();
    assert_eq!(&side.next_buffer()[..], b"early");
    peer.join().unwrap();
}

#[test]
fn own_suspension_uses_up_no_retries() {
    role("sender", |memory, socket| {
        let mut side = Side::open(memory);
        let qp = side.pd.qp_builder(&side.cq).build().unwrap();
        socket.send_bytes(&qp.endpoint().to_bytes()).unwrap();
        let options = ConnectOptions::new().timeout(Some(Duration::from_secs(2))).retry_count(0);
        let mut qp = qp.connect_with(&Endpoint::read_from(socket).unwrap(), &options).unwrap();
        qp.post_send(SendRequest::send(b"at last")).unwrap();
        socket.send(0).unwrap();
        side.succeed();
    });
    at_once([Memory::Private, Memory::Udp], |memory| {
        let (peer, mut side) = (spawn("sender", memory), Side::open(memory));
        let mut qp = side.pd.qp_builder(&side.cq).build().unwrap();
        qp.post_recv(side.buffer(8, 0)).unwrap();
        peer.socket.send_bytes(&qp.endpoint().to_bytes()).unwrap();
        let theirs = Endpoint::read_from(&peer.socket).unwrap();
        peer.socket.recv().unwrap();
        // Over UDP the waits double, and each of them is to end during a pause.
        for milliseconds in [100, 100, 100, 200, 400, 700, 900] {
            thread::sleep(Duration::from_millis(10));
            peer.stop().unwrap();
            thread::sleep(Duration::from_millis(milliseconds));
            peer.signal(Signal::CONT).unwrap();
        }
        thread::sleep(Duration::from_millis(10));
        let _qp = qp.connect_with(&theirs, &long_timeouts()).unwrap();
        peer.join().unwrap();
        assert_eq!(&side.next_buffer()[..], b"at last");
    });
}
