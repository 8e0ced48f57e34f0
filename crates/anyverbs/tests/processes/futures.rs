//! Connections for tokio whose peers sleep or die.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyverbs::aio::{Connection, Connector};
use anyverbs::{Access, ConnectOptions, ErrorKind, Status};
use anyverbs_support::{Child, Memory, SocketExt};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use crate::idle::wait_until_still;
use crate::roles::*;
use crate::side::*;

fn run<T>(future: impl Future<Output = T>) -> T {
    Runtime::new().unwrap().block_on(async { timeout(TIMEOUT, future).await.expect("it hangs") })
}

fn connector(memory: Memory) -> Connector {
    Connector::new(&Side::open(memory).pd).unwrap().keepalive(None)
}

/// Answers one message with the same bytes, and allows no one-sided operation.
fn server(memory: Memory, socket: &UnixStream) {
    run(async {
        let connector = connector(memory);
        let listener = connector.listen("127.0.0.1:0").await.unwrap();
        socket.send_bytes(&listener.local_addr().port().to_be_bytes()).unwrap();
        let request = listener.next_request().await.unwrap();
        let options = ConnectOptions::new().access(Access::empty());
        let client = connector.accept_with(request, &options).unwrap();
        socket.barrier().unwrap();
        let message = client.recv().await.unwrap();
        client.send(&message[..]).await.unwrap();
    });
}

async fn connect(connector: Connector, peer: &Child) -> Connection {
    let mut port = [0; 2];
    (&peer.socket).read_exact(&mut port).unwrap();
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, u16::from_be_bytes(port)));
    let connection = connector.connect(address).await.unwrap();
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
