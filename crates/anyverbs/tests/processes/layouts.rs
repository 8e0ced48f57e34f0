//! Processes whose `soft0` has different shared-memory layouts.
//!
//! The other build is a copy of this executable, in which the layout version is changed.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fs, process};

use anyverbs::marker::{Pending, Rc, Uc, Ud, XrcSend};
use anyverbs::*;
use anyverbs_support::{Child, Memory, SocketExt, rerun};
use rustix::process::Signal;

use crate::roles::role;
use crate::side::*;

/// The first version that falls back to UDP is 7.
const TOO_OLD: u32 = 6;
const LONG: usize = 100_000;

/// Where this executable has its layout version, and that version.
fn own_layout() -> (usize, u32) {
    static FOUND: OnceLock<(usize, u32)> = OnceLock::new();
    *FOUND.get_or_init(|| {
        // The label is made here, so that the file has it only once.
        let label = "SOFT0 SHM LAYOUT".to_lowercase();
        let file = fs::read(env::current_exe().unwrap()).unwrap();
        let places: Vec<_> = memchr::memmem::find_iter(&file, &label).collect();
        let [start] = places[..] else { panic!("the label is at {places:?}") };
        let at = start + label.len();
        (at, u32::from_ne_bytes(*file[at..].first_chunk().unwrap()))
    })
}

/// Runs the current test again in `role`, with the layout `version`.
fn spawn(role: &str, version: u32) -> Child {
    let name = format!("{}-{}", std::thread::current().name().unwrap(), process::id());
    let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    patch(&copy, version);
    let original = rerun(&format!("{role} {:?}", Memory::Private));
    let mut command = Command::new(&copy);
    command.args(original.get_args()).stdout(Stdio::null());
    command.envs(original.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let child = Child::spawn(role, command);
    fs::remove_file(copy).unwrap();
    child.unwrap()
}

/// Other programs write the copy. If this process did, a child that another test starts meanwhile
/// would hold it open for writing, and then it could not be run.
fn patch(copy: &Path, version: u32) {
    let copied = Command::new("cp").arg(env::current_exe().unwrap()).arg(copy).status();
    assert!(copied.unwrap().success());
    let mut dd = Command::new("dd");
    dd.args([format!("of={}", copy.display()), format!("seek={}", own_layout().0)]);
    let dd = dd.args(["bs=1", "conv=notrunc", "status=none"]).stdin(Stdio::piped());
    let mut dd = dd.spawn().unwrap();
    dd.stdin.take().unwrap().write_all(&version.to_ne_bytes()).unwrap();
    assert!(dd.wait().unwrap().success());
}

/// Runs `here` in this process, and `there` in one of the next layout version.
fn with_newer_peer(here: impl Fn(&mut Side, &Child), there: impl Fn(&mut Side, &UnixStream)) {
    role("newer", |memory, socket| {
        let mut side = Side::open(memory);
        there(&mut side, socket);
        socket.barrier().unwrap();
    });
    // This process may have met another layout in another test, which would hide a fault.
    role("current", |memory, _| {
        let (peer, mut side) = (spawn("newer", own_layout().1 + 1), Side::open(memory));
        here(&mut side, &peer);
        peer.socket.barrier().unwrap();
        peer.join().unwrap();
    });
    crate::roles::spawn("current", Memory::Private).join().unwrap();
}

#[track_caller]
fn assert_uses_udp<T: marker::Transport>(qp: &QueuePair<T>) {
    assert!(qp.counters().unwrap().uses_udp);
}

fn send_write_and_read(side: &mut Side, mut qp: QueuePair, socket: &UnixStream) {
    let remote = RemoteMemory::read_from(socket).unwrap();
    qp.post_send(SendRequest::write(side.buffer(LONG, 1), remote)).unwrap();
    qp.post_send(SendRequest::read(side.buffer(LONG, 0), remote)).unwrap();
    qp.post_send(SendRequest::send(side.buffer(LONG, 2))).unwrap();
    side.succeed();
    assert!(is_all(&side.next_buffer(), 1));
    side.succeed();
    qp.post_recv(side.buffer(8, 0)).unwrap();
    assert_eq!(&side.next_buffer()[..], b"received");
    assert_uses_udp(&qp);
    socket.barrier().unwrap();
}

fn serve_requests(side: &mut Side, mut qp: QueuePair, socket: &UnixStream) {
    let exposed = side.buffer(LONG, 0).expose(Access::all()).unwrap();
    qp.post_recv(side.buffer(LONG, 0)).unwrap();
    socket.send_bytes(&exposed.remote().to_bytes()).unwrap();
    assert!(is_all(&side.next_buffer(), 2));
    qp.post_send(SendRequest::send(b"received")).unwrap();
    side.succeed();
    assert_uses_udp(&qp);
    socket.barrier().unwrap();
}

fn connect<T: marker::Connects>(qp: QueuePair<T, Pending>, socket: &UnixStream) -> QueuePair<T> {
    qp.connect_via_with(socket, &long_timeouts()).unwrap()
}

fn pending<T: marker::PointToPoint>(side: &Side) -> QueuePair<T, Pending> {
    side.pd.qp_builder_for(&side.cq).build().unwrap()
}

#[test]
fn rc_falls_back_to_udp() {
    with_newer_peer(
        |side, peer| send_write_and_read(side, connect(pending(side), &peer.socket), &peer.socket),
        |side, socket| serve_requests(side, connect(pending(side), socket), socket),
    );
}

#[test]
fn connection_by_address_falls_back_to_udp() {
    let dial = |side: &mut Side, socket: &UnixStream| {
        let address = ("127.0.0.1", socket.recv().unwrap() as u16);
        let qp = pending::<Rc>(side).connect_to_with(address, &long_timeouts()).unwrap();
        send_write_and_read(side, qp, socket);
    };
    let listen = |side: &mut Side, socket: &UnixStream| {
        let listener = side.pd.device().listen("127.0.0.1:0").unwrap();
        socket.send(listener.local_addr().port().into()).unwrap();
        let request = listener.next_request(TIMEOUT).unwrap().unwrap();
        let qp = request.accept_with(pending(side), &long_timeouts()).unwrap();
        serve_requests(side, qp, socket);
    };
    with_newer_peer(|side, peer| dial(side, &peer.socket), listen);
}

#[test]
fn request_to_a_paused_peer_follows_it_to_udp() {
    let send = |side: &mut Side, peer: &Child| {
        let (qp, theirs) = (pending::<Rc>(side), Endpoint::read_from(&peer.socket).unwrap());
        peer.stop().unwrap();
        peer.socket.send_bytes(&qp.endpoint().to_bytes()).unwrap();
        let mut qp = qp.connect(&theirs).unwrap();
        qp.post_send(SendRequest::send(b"too soon")).unwrap();
        peer.signal(Signal::CONT).unwrap();
        side.succeed();
        assert_uses_udp(&qp);
    };
    with_newer_peer(send, |side, socket| {
        let mut qp = pending::<Rc>(side);
        qp.post_recv(side.buffer(8, 0)).unwrap();
        socket.send_bytes(&qp.endpoint().to_bytes()).unwrap();
        let _qp = qp.connect(&Endpoint::read_from(socket).unwrap()).unwrap();
        assert_eq!(&side.next_buffer()[..], b"too soon");
    });
}

#[test]
fn uc_falls_back_to_udp() {
    let exchange = |side: &mut Side, socket: &UnixStream| {
        let mut qp = connect(pending::<Uc>(side), socket);
        qp.post_recv(side.buffer(5000, 0)).unwrap();
        socket.barrier().unwrap();
        qp.post_send(SendRequest::send(side.buffer(5000, 3))).unwrap();
        (0..2).for_each(|_| assert!(is_all(&side.next_buffer(), 3)));
        assert_uses_udp(&qp);
    };
    with_newer_peer(|side, peer| exchange(side, &peer.socket), exchange);
}

#[test]
fn first_datagram_and_its_answer_arrive_over_udp() {
    let open = |side: &Side| {
        let mut qp = side.pd.qp_builder_for::<Ud>(&side.cq).build().unwrap();
        qp.post_recv(side.buffer(8, 0)).unwrap();
        qp
    };
    let ask = |side: &mut Side, peer: &Child| {
        let (mut qp, theirs) = (open(side), Address::read_from(&peer.socket).unwrap());
        let to = side.pd.create_ah(&theirs).unwrap();
        qp.post_send(SendRequest::send_to(b"question", &to)).unwrap();
        side.succeed();
        assert_eq!(&side.next_buffer()[..], b"answered");
        assert_uses_udp(&qp);
    };
    with_newer_peer(ask, |side, socket| {
        let mut qp = open(side);
        socket.send_bytes(&qp.address().to_bytes()).unwrap();
        let question = side.next();
        let back = side.pd.create_ah(&question.result().unwrap().sender.unwrap()).unwrap();
        assert_eq!(&question.into_buffer().unwrap()[..], b"question");
        qp.post_send(SendRequest::send_to(b"answered", &back)).unwrap();
        side.succeed();
        assert_uses_udp(&qp);
    });
}

#[test]
fn xrc_falls_back_to_udp() {
    let send = |side: &mut Side, peer: &Child| {
        let srq_num = peer.socket.recv().unwrap() as u32;
        let qp = side.pd.qp_builder_for::<XrcSend>(&side.cq).build().unwrap();
        let mut qp = connect(qp, &peer.socket);
        qp.post_send(SendRequest::send(side.buffer(LONG, 4)).via_srq(srq_num)).unwrap();
        side.succeed();
        assert_uses_udp(&qp);
        peer.socket.barrier().unwrap();
    };
    with_newer_peer(send, |side, socket| {
        let domain = side.pd.device().create_xrc_domain().unwrap();
        let mut srq = domain.srq_builder(&side.pd, &side.cq, 4).build().unwrap();
        srq.post_recv(side.buffer(LONG, 0)).unwrap();
        socket.send(srq.srq_num().into()).unwrap();
        let _qp = connect(domain.create_qp().unwrap(), socket);
        assert!(is_all(&side.next_buffer(), 4));
        socket.barrier().unwrap();
    });
}

/// Checks that `connect` fails at once, with an error that names both versions.
#[track_caller]
fn assert_names_versions<E: Into<Error>>(connect: impl FnOnce() -> Result<QueuePair, E>) {
    let (ours, start) = (own_layout().1, Instant::now());
    let error = connect().map_err(Into::into).unwrap_err().to_string();
    assert!(error.contains(&format!("layout {TOO_OLD} and this one has {ours}")), "{error}");
    assert!(error.ends_with("build both with the same release"), "{error}");
    assert!(start.elapsed() < Duration::from_secs(5), "it took {:?}", start.elapsed());
}

#[test]
fn connecting_to_a_build_that_cannot_fall_back_names_both_versions() {
    role("old", |memory, socket| {
        let side = Side::open(memory);
        let qp = pending::<Rc>(&side);
        socket.send_bytes(&qp.endpoint().to_bytes()).unwrap();

        let listener = side.pd.device().listen("127.0.0.1:0").unwrap();
        socket.send(listener.local_addr().port().into()).unwrap();
        let request = listener.next_request(TIMEOUT).unwrap().unwrap();
        assert!(request.accept(qp).is_err());

        let address = ("127.0.0.1", socket.recv().unwrap() as u16);
        assert!(pending::<Rc>(&side).connect_to(address).is_err());
        socket.barrier().unwrap();
    });
    let (peer, side) = (spawn("old", TOO_OLD), Side::open(Memory::Private));
    let theirs = Endpoint::read_from(&peer.socket).unwrap();
    assert_names_versions(|| pending::<Rc>(&side).connect(&theirs));

    let address = ("127.0.0.1", peer.socket.recv().unwrap() as u16);
    assert_names_versions(|| pending::<Rc>(&side).connect_to(address));

    let listener = side.pd.device().listen("127.0.0.1:0").unwrap();
    peer.socket.send(listener.local_addr().port().into()).unwrap();
    let request = listener.next_request(TIMEOUT).unwrap().unwrap();
    assert_names_versions(|| request.accept(pending(&side)));
    peer.socket.barrier().unwrap();
    peer.join().unwrap();
}
