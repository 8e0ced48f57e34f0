//! Many `aio` connections that all send at once, for `cargo xtask interop`.
//!
//! `aio_flow serve|dial ADDRESS CONNECTIONS`. The server checks every byte, and each side fails if
//! any connection does.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use anyverbs::aio::{Connection, Connector};
use anyverbs::{Buffer, Device};
use tokio::task::JoinSet;

const SIZE: usize = 64 << 10;
const MESSAGES: usize = 2;
/// Rounded up to `timeout` 14.
const TIMEOUT: Duration = Duration::from_millis(67);

/// Differs by connection, message and offset.
fn content(index: usize, message: usize) -> Vec<u8> {
    let first = (index * MESSAGES + message) * SIZE;
    (first as u64..).take(SIZE / 8).flat_map(u64::to_le_bytes).collect()
}

async fn receive(index: usize, connection: Connection) -> Result<Connection> {
    for message in 0..MESSAGES {
        let is_intact = connection.recv().await?[..] == content(index, message);
        ensure!(is_intact, "message {message} on connection {index} is wrong");
    }
    // The client may still need an ACK sent again. It disconnects once it has them all.
    ensure!(connection.recv().await.is_err(), "connection {index} got a message too many");
    Ok(connection)
}

async fn send(index: usize, connection: Connection, mut buffer: Buffer) -> Result<Connection> {
    for message in 0..MESSAGES {
        buffer.copy_from_slice(&content(index, message));
        buffer = connection.send(buffer).await?;
    }
    Ok(connection)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [role, address, count] = &arguments[..] else {
        bail!("usage: aio_flow serve|dial ADDRESS CONNECTIONS");
    };
    let (count, pd) = (count.parse()?, Device::open_best()?.alloc_pd()?);
    let connector = Connector::new(&pd)?.timeout(Some(TIMEOUT));
    let mut tasks = JoinSet::new();
    // The client connects one at a time, so both sides count the connections alike.
    if role == "serve" {
        let connector = connector.recv_size(SIZE).max_recv_wr(MESSAGES as u32);
        let listener = connector.listen(address).await?;
        for index in 0..count {
            tasks.spawn(receive(index, listener.accept().await?));
        }
    } else {
        let mut senders = Vec::new();
        for index in 0..count {
            senders.push(send(index, connector.connect(address).await?, pd.alloc(SIZE)?));
        }
        tasks.extend(senders);
    }
    let errors: Vec<_> = tasks.join_all().await.into_iter().filter_map(Result::err).collect();
    if let Some(first) = errors.first() {
        bail!("{} of {count} connections failed, the first with: {first:#}", errors.len());
    }
    println!("{count} connections are intact");
    Ok(())
}
