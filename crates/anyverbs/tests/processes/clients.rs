//! What a server's clients cost it in descriptors, and what happens when it has no more.

use std::fs::File;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use anyverbs::*;
use anyverbs_support::{Memory, SocketExt, open_descriptors, wait_until};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::roles::*;
use crate::side::*;

/// The clients that must fit: two descriptors each, besides a constant few.
const ROOM: usize = 24;
/// Up to eight peers' eventfds, and a few for calls that cross.
const CONSTANT: usize = 12;
/// Too many, even if none of those is taken.
const CLIENTS: usize = ROOM + CONSTANT / 2 + 2;

/// Leaves this process without a free descriptor, until the files are dropped.
pub(crate) fn take_all_descriptors() -> Vec<File> {
    let limit = Rlimit { current: Some(128), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

fn options() -> ConnectOptions {
    long_timeouts().handshake_timeout(TIMEOUT)
}

/// Says whether it was admitted, and if so answers one message.
fn client(socket: &UnixStream, connect: impl FnOnce(&Side, u16) -> Result<QueuePair>) {
    let mut side = Side::open(Memory::Private);
    let connected = connect(&side, socket.recv().unwrap() as u16);
    socket.send(connected.is_ok().into()).unwrap();
    if let Ok(mut qp) = connected {
        qp.post_recv(side.buffer(8, 0)).unwrap();
        qp.post_send(SendRequest::send(side.next_buffer())).unwrap();
        side.succeed();
    }
    socket.recv().unwrap();
}

/// Leaves room for [`ROOM`] clients, calls `invite`, and has `accept` take each client by its index.
fn serve(
    mut side: Side,
    socket: &UnixStream,
    invite: impl FnOnce(),
    accept: impl Fn(&Side, usize) -> Result<QueuePair>,
) {
    // Counting takes a descriptor.
    let (before, usual) = (open_descriptors(), getrlimit(Resource::Nofile));
    let limit = before - 1 + 2 * ROOM + CONSTANT;
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit as u64), ..usual }).unwrap();
    invite();
    let names_limit = |error: &Error| assert!(error.to_string().contains("ulimit -n"), "{error}");
    let mut qps: Vec<_> = (0..CLIENTS)
        .filter_map(|index| accept(&side, index).inspect_err(names_limit).ok())
        .collect();
    socket.send(qps.len() as u64).unwrap();
    socket.recv().unwrap();
    for qp in &mut qps {
        qp.post_recv(side.buffer(8, 0)).unwrap();
        qp.post_send(SendRequest::send(b"8 bytes!")).unwrap();
        side.succeed();
        side.succeed();
    }
    socket.barrier().unwrap();
    drop(qps);
    setrlimit(Resource::Nofile, usual).unwrap();
    wait_until(open_descriptors, |count| *count == before);
}

/// All clients come at once.
fn assert_served_or_refused() {
    let server = spawn("server", Memory::Private);
    let clients = [(); CLIENTS].map(|()| spawn("client", Memory::Private));
    let port = server.socket.recv().unwrap() as u16;
    clients.iter().for_each(|client| client.socket.send(port.into()).unwrap());
    let admitted = clients.iter().filter(|client| client.socket.recv().unwrap() == 1).count();
    assert!((ROOM..CLIENTS).contains(&admitted), "{admitted} clients were admitted");
    assert_eq!(server.socket.recv().unwrap() as usize, admitted);
    server.socket.send(0).unwrap();
    server.socket.barrier().unwrap();
    for client in clients {
        client.socket.send(0).unwrap();
        client.join().unwrap();
    }
    server.join().unwrap();
}

#[test]
fn listener_takes_two_descriptors_a_client_and_refuses_the_rest_at_once() {
    role("client", |_, socket| {
        client(socket, |side, port| {
            let qp = side.pd.create_qp(&side.cq)?;
            let connected =
                qp.connect_to_with(("127.0.0.1", port), &options()).map_err(Error::from);
            connected.inspect_err(|it| assert_eq!(it.kind(), ErrorKind::ConnectionRefused, "{it}"))
        });
    });
    role("server", |memory, socket| {
        let side = Side::open(memory);
        let listener = side.pd.device().listen("127.0.0.1:0").unwrap();
        let invite = || socket.send(listener.local_addr().port().into()).unwrap();
        serve(side, socket, invite, |side, _| {
            let request = listener.next_request(TIMEOUT)?.unwrap();
            Ok(request.accept_with(side.pd.create_qp(&side.cq)?, &options())?)
        });
    });
    assert_served_or_refused();
}

#[test]
fn connecting_by_hand_takes_two_descriptors_a_client_and_refuses_the_rest_at_once() {
    role("client", |_, socket| {
        client(socket, |side, port| {
            let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
            Ok(side.pd.create_qp(&side.cq)?.connect_via_with(stream, &options())?)
        });
    });
    role("server", |memory, socket| {
        let (side, listener) = (Side::open(memory), TcpListener::bind("127.0.0.1:0").unwrap());
        socket.send(listener.local_addr().unwrap().port().into()).unwrap();
        // They are taken first, since at the limit `accept` would fail too.
        let streams = [(); CLIENTS].map(|()| listener.accept().unwrap().0);
        let accept = |side: &Side, index: usize| {
            let qp = side.pd.create_qp(&side.cq)?.connect_via_with(&streams[index], &options());
            let _ = streams[index].shutdown(Shutdown::Write);
            Ok(qp?)
        };
        serve(side, socket, || (), accept);
    });
    assert_served_or_refused();
}

#[test]
fn abandoned_handshake_leaves_no_descriptor() {
    role("slow", |memory, socket| {
        let side = Side::open(memory);
        let qp = side.pd.create_qp(&side.cq).unwrap();
        socket.send_bytes(&qp.endpoint().to_bytes()).unwrap();
        socket.recv().unwrap();
    });
    role("server", |memory, _| {
        let (side, slow) = (Side::open(memory), spawn("slow", memory));
        let (endpoint, before) = (Endpoint::read_from(&slow.socket).unwrap(), open_descriptors());
        slow.stop().unwrap();
        let connect = || side.pd.create_qp(&side.cq).unwrap().connect(&endpoint).unwrap();
        drop(connect());
        wait_until(open_descriptors, |count| *count == before);

        let qp = connect();
        slow.signal(Signal::CONT).unwrap();
        // The answer brings the peer's eventfd too.
        wait_until(open_descriptors, |count| *count == before + 3);
        slow.signal(Signal::KILL).unwrap();
        drop(qp);
        wait_until(open_descriptors, |count| *count == before);
    });
    spawn("server", Memory::Private).join().unwrap();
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
        // It finds no receive, so the service thread runs its RNR timer.
        sender.post_send(SendRequest::send(b"waits")).unwrap();
        let path = format!("/proc/self/fd/{}", channel.as_fd().as_raw_fd());
        drop((sender, cq, channel));
        assert!(std::fs::read_link(path).is_err());
    });
    spawn("alone", Memory::Private).join().unwrap();
}
