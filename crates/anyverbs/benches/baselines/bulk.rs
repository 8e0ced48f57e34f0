//! One way through a byte stream between two tokio runtimes.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::Runtime;

use crate::pair::{Pair, Round};
use crate::{Result, sockets};

/// Of each write and read.
const SIZE: usize = 256 << 10;

struct Bulk<'a, S> {
    stream: S,
    runtime: &'a Runtime,
    is_leader: bool,
    bytes: Vec<u8>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Round for Bulk<'_, S> {
    const STEP: u64 = 1;

    fn prepare(&mut self, word: u64) -> Result<()> {
        self.bytes.as_chunks_mut().0.fill(if self.is_leader { word } else { 0 }.to_ne_bytes());
        Ok(())
    }

    /// The time ends when the reader says that it has everything.
    fn run(&mut self, count: u64) -> Result<()> {
        let Self { stream, bytes, .. } = self;
        self.runtime.block_on(async {
            for _ in 0..count {
                match self.is_leader {
                    true => stream.write_all(bytes).await?,
                    false => _ = stream.read_exact(bytes).await?,
                }
            }
            if self.is_leader { stream.read_u8().await.map(drop) } else { stream.write_u8(0).await }
        })?;
        Ok(())
    }

    fn has_received(&self, word: u64) -> bool {
        self.bytes.as_chunks().0.iter().all(|it| *it == word.to_ne_bytes())
    }
}

pub(crate) fn bandwidth<S: AsyncRead + AsyncWrite + Unpin>(
    pair: &Pair,
    connect: impl Future<Output = Result<S>>,
) -> Result<f64> {
    let runtime = &sockets::runtime()?;
    let (stream, is_leader) = (runtime.block_on(connect)?, pair.is_leader());
    Ok(pair.pace(&mut Bulk { stream, runtime, is_leader, bytes: vec![0; SIZE] })? * SIZE as f64
        / 1e9)
}
