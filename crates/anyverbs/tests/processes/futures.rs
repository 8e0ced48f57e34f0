//! Connections for tokio whose peers sleep or die.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyverbs::aio::{Connection, Connector, Listener, Stream};
use anyverbs::{Access, ConnectOptions, ErrorKind, Status};
use anyverbs_support::{Child, Memory, SocketExt, page_size, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use crate::idle::{resident_kib, wait_until_still};
use crate::roles::*;
use crate::side::*;

fn run<T>(future: impl Future<Output = T>) -> T {
    Runtime::new().unwrap().block_on(async { timeout(TIMEOUT, future).await.expect("it hangs") })
}

fn connector(memory: Memory) -> Connector {
    Connector::new(&Side::open(memory).pd).unwrap().keepalive(None)
}

async fn listen(connector: &Connector, socket: &UnixStream) -> Listener {
    let listener = connector.listen("127.0.0.1:0").await.unwrap();
    socket.send_bytes(&listener.local_addr().port().to_be_bytes()).unwrap();
    listener
}

/// Answers one message with the same bytes, and allows no one-sided operation.
fn server(memory: Memory, socket: &UnixStream) {
    run(async {
        let connector = connector(memory);
        let listener = listen(&connector, socket).await;
        let request = listener.next_request().await.unwrap();
        let options = ConnectOptions::new().access(Access::empty());
        let client = connector.accept_with(request, &options).unwrap();
        socket.barrier().unwrap();
        let message = client.recv().await.unwrap();
        client.send(&message[..]).await.unwrap();
    });
}

fn address_of(peer: &Child) -> SocketAddr {
    let mut port = [0; 2];
    Read::read_exact(&mut &peer.socket, &mut port).unwrap();
    (Ipv4Addr::LOCALHOST, u16::from_be_bytes(port)).into()
}

async fn connect(connector: Connector, peer: &Child) -> Connection {
    let connection = connector.connect(address_of(peer)).await.unwrap();
    peer.socket.barrier().unwrap();
    connection
}

#[test]
fn process_that_awaits_a_message_never_runs_until_it_comes() {
    role("server", server);
    for memory in [Memory::Library, Memory::Udp] {
        let peer = spawn("server", memory);
        run(async {
            let server = connect(connector(memory), &peer).await;
            wait_until_still(&peer);
            server.send(b"wake up").await.unwrap();
            assert_eq!(server.recv().await.unwrap()[..], *b"wake up");
        });
        peer.join().unwrap();
    }
}

#[test]
fn killed_peer_wakes_tasks_that_only_receive() {
    role("server", server);
    // On one host the connection manager sees the death. Over UDP it takes a probe.
    for (memory, keepalive) in
        [(Memory::Library, None), (Memory::Udp, Some(Duration::from_millis(50)))]
    {
        let peer = spawn("server", memory);
        let errors = run(async {
            let connector = connector(memory).timeout(Some(Duration::from_millis(100)));
            let server = connect(connector.keepalive(keepalive), &peer).await;
            let (first, second, ()) =
                tokio::join!(server.recv(), server.recv(), async { drop(peer) });
            [first.unwrap_err(), second.unwrap_err()]
        });
        for error in errors {
            let kinds = [ErrorKind::Disconnected, ErrorKind::Completion(Status::RetryExceeded)];
            assert!(kinds.contains(&error.kind()), "{error}");
        }
    }
}

const LONG: usize = 1 << 20;

/// Sends [`LONG`] bytes for each byte that it reads, and exits after the one that is zero.
fn stream_server(memory: Memory, socket: &UnixStream) {
    run(async {
        let mut stream = listen(&connector(memory), socket).await.accept_stream().await.unwrap();
        loop {
            let byte = stream.read_u8().await.unwrap();
            stream.write_all(&vec![byte; LONG]).await.unwrap();
            if byte == 0 {
                return;
            }
        }
    });
}

async fn ask(stream: &mut Stream, byte: u8) {
    let mut answer = vec![!byte; LONG];
    stream.write_u8(byte).await.unwrap();
    stream.read_exact(&mut answer).await.unwrap();
    assert!(is_all(&answer, byte));
}

#[test]
fn idle_stream_never_runs_and_a_process_that_ends_gives_a_clean_end() {
    role("server", stream_server);
    for memory in [Memory::Library, Memory::Udp] {
        let peer = spawn("server", memory);
        run(async {
            let mut stream = connector(memory).connect_stream(address_of(&peer)).await.unwrap();
            ask(&mut stream, 1).await;
            wait_until_still(&peer);
            ask(&mut stream, 0).await;
            peer.join().unwrap();
            assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
        });
    }
}

#[test]
fn killed_peer_is_no_clean_end_of_a_stream() {
    use std::io::ErrorKind::{ConnectionReset, TimedOut};
    role("server", stream_server);
    for (memory, kind) in [(Memory::Library, ConnectionReset), (Memory::Udp, TimedOut)] {
        let peer = spawn("server", memory);
        run(async {
            let connector = connector(memory).timeout(Some(Duration::from_millis(200)));
            let connector = connector.keepalive(Some(Duration::from_millis(50)));
            let mut stream = connector.connect_stream(address_of(&peer)).await.unwrap();
            ask(&mut stream, 1).await;
            drop(peer);
            let error = stream.read(&mut [0]).await.unwrap_err();
            assert!([kind, ConnectionReset].contains(&error.kind()), "{error}");
        });
    }
}

#[test]
fn idle_stream_frees_its_buffers() {
    const STREAMS: usize = 32;
    role("crowd", |memory, _| {
        run(async {
            let connector = connector(memory);
            let listener = connector.listen("127.0.0.1:0").await.unwrap();
            let (mut streams, mut before, bytes) = (Vec::new(), 0, &mut vec![1; LONG]);
            for index in 0..=STREAMS / 2 {
                let connect = connector.connect_stream(listener.local_addr());
                let (mut a, mut b) = tokio::try_join!(connect, listener.accept_stream()).unwrap();
                let (sent, received) = bytes.split_at_mut(LONG / 2);
                tokio::try_join!(a.write_all(sent), b.read_exact(received)).unwrap();
                streams.push((a, b));
                before = if index == 0 { resident_kib() } else { before };
            }
            let most = 96 + 8 * (page_size() >> 10);
            wait_until(|| resident_kib().saturating_sub(before) / STREAMS, |kib| *kib <= most);
        });
    });
    for memory in [Memory::Library, Memory::Udp] {
        spawn("crowd", memory).join().unwrap();
    }
}
