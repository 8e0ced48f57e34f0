//! What a server's clients cost it in descriptors, and what happens when it has no more.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};

use anyverbs::*;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::child::*;
use crate::side::*;

/// The clients that must fit: two descriptors each, besides a constant few.
const ROOM: usize = 24;
/// Up to eight peers' eventfds, and a few for calls that cross.
const CONSTANT: usize = 12;
/// Too many, even if none of those is taken.
const CLIENTS: usize = ROOM + CONSTANT / 2 + 2;

pub(crate) fn tell(line: &Line, port: u16) {
    (&line.0).write_all(&port.to_be_bytes()).unwrap();
}

pub(crate) fn learn(line: &Line) -> u16 {
    let mut bytes = [0; 2];
    (&line.0).read_exact(&mut bytes).unwrap();
    u16::from_be_bytes(bytes)
}

/// Leaves this process without a free descriptor, until the files are dropped.
pub(crate) fn take_all_descriptors() -> Vec<File> {
    let limit = Rlimit { current: Some(128), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

fn options() -> ConnectOptions {
    patient().handshake_timeout(PATIENCE)
}

/// Says whether it was admitted, and if so answers one message.
fn client(line: &Line, connect: impl FnOnce(&Side, u16) -> Result<QueuePair>) {
    let mut side = Side::open(Memory::Private);
    let connected = connect(&side, learn(line));
    line.say(connected.is_ok().into());
    if let Ok(mut qp) = connected {
        qp.post_recv(side.buffer(8, 0)).unwrap();
        qp.post_send(SendRequest::send(side.next_buffer())).unwrap();
        side.succeed();
    }
    line.hear();
}

/// Leaves room for [`ROOM`] clients, calls `invite`, and has `accept` take each client by its index.
fn serve(
    mut side: Side,
    line: &Line,
    invite: impl FnOnce(),
    accept: impl Fn(&Side, usize) -> Result<QueuePair>,
) {
    // Counting takes a descriptor.
    let (before, usual) = (descriptors(), getrlimit(Resource::Nofile));
    let limit = before - 1 + 2 * ROOM + CONSTANT;
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit as u64), ..usual }).unwrap();
    invite();
    let names_limit = |error: &Error| assert!(error.to_string().contains("ulimit -n"), "{error}");
    let mut qps: Vec<_> = (0..CLIENTS)
        .filter_map(|index| accept(&side, index).inspect_err(names_limit).ok())
        .collect();
    line.say(qps.len() as u8);
    line.hear();
    for qp in &mut qps {
        qp.post_recv(side.buffer(8, 0)).unwrap();
        qp.post_send(SendRequest::send(b"8 bytes!")).unwrap();
        side.succeed();
        side.succeed();
    }
    line.meet();
    drop(qps);
    setrlimit(Resource::Nofile, usual).unwrap();
    wait_until(descriptors, |count| *count == before);
}

/// All clients come at once.
fn assert_served_or_refused() {
    let server = Child::spawn("server", Memory::Private);
    let clients = [(); CLIENTS].map(|()| Child::spawn("client", Memory::Private));
    let port = learn(&server.line);
    clients.iter().for_each(|client| tell(&client.line, port));
    let admitted = clients.iter().filter(|client| client.line.hear() == 1).count();
    assert!((ROOM..CLIENTS).contains(&admitted), "{admitted} clients were admitted");
    assert_eq!(usize::from(server.line.hear()), admitted);
    server.line.say(0);
    server.line.meet();
    for client in clients {
        client.line.say(0);
        client.join();
    }
    server.join();
}

#[test]
fn listener_takes_two_descriptors_a_client_and_refuses_the_rest_at_once() {
    role("client", |_, line| {
        client(line, |side, port| {
            let qp = side.pd.create_qp(&side.cq)?;
            let connected =
                qp.connect_to_with(("127.0.0.1", port), &options()).map_err(Error::from);
            connected.inspect_err(|it| assert_eq!(it.kind(), ErrorKind::ConnectionRefused, "{it}"))
        });
    });
    role("server", |memory, line| {
        let side = Side::open(memory);
        let listener = side.pd.device().listen("127.0.0.1:0").unwrap();
        let invite = || tell(line, listener.local_addr().port());
        serve(side, line, invite, |side, _| {
            let request = listener.next_request(PATIENCE)?.unwrap();
            Ok(request.accept_with(side.pd.create_qp(&side.cq)?, &options())?)
        });
    });
    assert_served_or_refused();
}

#[test]
fn connecting_by_hand_takes_two_descriptors_a_client_and_refuses_the_rest_at_once() {
    role("client", |_, line| {
        client(line, |side, port| {
            let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
            Ok(side.pd.create_qp(&side.cq)?.connect_via_with(stream, &options())?)
        });
    });
    role("server", |memory, line| {
        let (side, listener) = (Side::open(memory), TcpListener::bind("127.0.0.1:0").unwrap());
        tell(line, listener.local_addr().unwrap().port());
        // They are taken first, since at the limit `accept` would fail too.
        let streams = [(); CLIENTS].map(|()| listener.accept().unwrap().0);
        let accept = |side: &Side, index: usize| {
            let qp = side.pd.create_qp(&side.cq)?.connect_via_with(&streams[index], &options());
            let _ = streams[index].shutdown(Shutdown::Write);
            Ok(qp?)
        };
        serve(side, line, || (), accept);
    });
    assert_served_or_refused();
}

#[test]
fn abandoned_handshake_leaves_no_descriptor() {
    role("slow", |memory, line| {
        let side = Side::open(memory);
        let qp = side.pd.create_qp(&side.cq).unwrap();
        (&line.0).write_all(&qp.endpoint().to_bytes()).unwrap();
        line.hear();
    });
    role("server", |memory, _| {
        let (side, slow) = (Side::open(memory), Child::spawn("slow", memory));
        let (endpoint, before) = (Endpoint::read_from(&slow.line.0).unwrap(), descriptors());
        slow.stop();
        let connect = || side.pd.create_qp(&side.cq).unwrap().connect(&endpoint).unwrap();
        drop(connect());
        wait_until(descriptors, |count| *count == before);

        let qp = connect();
        slow.signal(Signal::CONT);
        // The answer brings the peer's eventfd too.
        wait_until(descriptors, |count| *count == before + 3);
        slow.signal(Signal::KILL);
        drop(qp);
        wait_until(descriptors, |count| *count == before);
    });
    Child::spawn("server", Memory::Private).join();
}

#[test]
fn completion_channel_closes_its_descriptor_at_once_after_traffic() {
    role("alone", |memory, _| {
        let side = Side::open(memory);
        let channel = side.pd.device().create_channel().unwrap();
        let cq = side.pd.device().cq_builder(4).channel(&channel).build().unwrap();
        let [sender, receiver] = [&cq, &side.cq].map(|cq| side.pd.create_qp(cq).unwrap());
        let (to_sender, to_receiver) = (sender.endpoint(), receiver.endpoint());
        let mut sender = sender.connect(&to_receiver).unwrap();
        let _receiver = receiver.connect(&to_sender).unwrap();
        // It finds no receive, so the service thread keeps time for it.
        sender.post_send(SendRequest::send(b"waits")).unwrap();
        let path = format!("/proc/self/fd/{}", channel.as_fd().as_raw_fd());
        drop((sender, cq, channel));
        assert!(std::fs::read_link(path).is_err());
    });
    Child::spawn("alone", Memory::Private).join();
}
