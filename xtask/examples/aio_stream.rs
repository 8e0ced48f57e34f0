//! Bytes through one `aio::Stream`, for `cargo xtask interop`.
//!
//! `aio_stream serve|dial ADDRESS BYTES`. The server checks every byte, and answers with their count.

use anyhow::{Result, bail, ensure};
use anyverbs::Device;
use anyverbs::aio::Connector;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const PIECE: u64 = 64 << 10;

/// Each word holds its own position.
fn piece(index: u64) -> Vec<u8> {
    (index * PIECE..).step_by(8).take(PIECE as usize / 8).flat_map(u64::to_le_bytes).collect()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [role, address, bytes] = &arguments[..] else {
        bail!("usage: aio_stream serve|dial ADDRESS BYTES");
    };
    let (pieces, connector) =
        (bytes.parse::<u64>()? / PIECE, Connector::new(&Device::open_best()?.alloc_pd()?)?);
    let (stream, count) = if role == "serve" {
        let mut stream = connector.listen(address).await?.accept_stream().await?;
        let mut found = vec![0; PIECE as usize];
        for index in 0..pieces {
            stream.read_exact(&mut found).await?;
            ensure!(found == piece(index), "piece {index} is wrong");
        }
        ensure!(stream.read(&mut found).await? == 0, "the stream is too long");
        stream.write_u64(pieces * PIECE).await?;
        (stream, pieces * PIECE)
    } else {
        let mut stream = connector.connect_stream(address).await?;
        for index in 0..pieces {
            stream.write_all(&piece(index)).await?;
        }
        stream.shutdown().await?;
        let count = stream.read_u64().await?;
        (stream, count)
    };
    ensure!(stream.counters().rnrs.unwrap_or(0) == 0, "a message found no receive");
    println!("{count} bytes are intact");
    Ok(())
}
