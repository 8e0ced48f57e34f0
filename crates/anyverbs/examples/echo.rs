//! An echo server with 1,000 clients, which are all connected at once and check every reply.
//!
//! Both sides run in this process, at the address that is given or else on `soft0`'s loopback.
#![forbid(unsafe_code)]

use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::time::Instant;

use anyverbs::aio::{Connection, Connector, Listener};
use anyverbs::{Device, ErrorKind};
use tokio::task::JoinSet;

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const CLIENTS: usize = 1000;
const ROUNDS: usize = 4;
const SIZE: usize = 1000;

async fn serve(listener: Listener) -> Result {
    let mut clients = JoinSet::new(); // they end with the server
    loop {
        let client = listener.accept().await?;
        while clients.try_join_next().is_some() {}
        clients.spawn(async move {
            let Err(error) = echo(&client).await;
            if error.kind() != ErrorKind::Disconnected {
                eprintln!("{error}");
            }
        });
    }
}

async fn echo(client: &Connection) -> anyverbs::Result<Infallible> {
    loop {
        client.send(client.recv().await?).await?;
    }
}

async fn ask(number: usize, server: Connection) -> Result {
    for round in 0..ROUNDS {
        let question = format!("client {number}, round {round}. ").repeat(1 + 10 * round);
        server.send(&question).await?;
        if server.recv().await?[..] != *question.as_bytes() {
            return Err(format!("client {number} got a wrong reply in round {round}").into());
        }
    }
    Ok(server.close().await?)
}

async fn run_clients(connector: &Connector, address: SocketAddr) -> Result {
    let mut clients = Vec::new();
    for number in 0..CLIENTS {
        clients.push(ask(number, connector.connect(address).await?));
    }
    JoinSet::from_iter(clients).join_all().await.into_iter().collect()
}

#[tokio::main]
async fn main() -> Result {
    let (device, address) = match std::env::args().nth(1) {
        Some(address) => (Device::open_best()?, address),
        None => (Device::open("soft0")?, "127.0.0.1:0".into()),
    };
    let connector =
        Connector::new(&device.alloc_pd()?)?.recv_size(SIZE).max_recv_wr(2).max_send_wr(2);
    let listener = connector.listen(address).await?;
    let (address, start) = (listener.local_addr(), Instant::now());
    tokio::select! {
        failure = serve(listener) => failure?,
        outcome = run_clients(&connector, address) => outcome?,
    }
    println!("{CLIENTS} clients checked {ROUNDS} echoes each in {:.1?}", start.elapsed());
    Ok(())
}
