//! Round trips between two tokio runtimes: by a connection's messages, or by any byte stream.

use anyverbs::Buffer;
use anyverbs::aio::Connection;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::Runtime;

use crate::pair::{Pair, Round};
use crate::{Result, sockets};

/// One end of a connection, with a message that it sends on and replaces.
trait End {
    fn message(&mut self) -> &mut [u8];
    async fn send(&mut self) -> Result<()>;
    async fn recv(&mut self) -> Result<()>;
}

struct Echo<'a, E> {
    end: E,
    runtime: &'a Runtime,
    is_leader: bool,
    is_intact: bool,
    word: u64,
}

impl<E: End> Round for Echo<'_, E> {
    const STEP: u64 = 1;

    fn prepare(&mut self, word: u64) -> Result<()> {
        self.word = word;
        self.end
            .message()
            .as_chunks_mut()
            .0
            .fill(if self.is_leader { word } else { 0 }.to_ne_bytes());
        Ok(())
    }

    fn run(&mut self, count: u64) -> Result<()> {
        self.runtime.block_on(async {
            for trip in 0..count {
                if self.is_leader {
                    self.end.send().await?;
                }
                self.end.recv().await?;
                if trip + 1 == count {
                    let words = self.end.message().as_chunks().0;
                    self.is_intact = words.iter().all(|word| *word == self.word.to_ne_bytes());
                }
                if !self.is_leader {
                    self.end.send().await?;
                }
            }
            Ok(())
        })
    }

    fn has_received(&self, _: u64) -> bool {
        self.is_intact
    }
}

/// Thousands of round trips a second.
fn measure<E: End>(pair: &Pair, connect: impl Future<Output = Result<E>>) -> Result<f64> {
    let runtime = &sockets::runtime()?;
    let (end, is_leader) = (runtime.block_on(connect)?, pair.is_leader());
    Ok(pair.pace(&mut Echo { end, runtime, is_leader, is_intact: false, word: 0 })? / 1e3)
}

struct Rdma {
    connection: Connection,
    buffer: Option<Buffer>,
}

impl End for Rdma {
    fn message(&mut self) -> &mut [u8] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }

    async fn send(&mut self) -> Result<()> {
        self.buffer = Some(self.connection.send(self.buffer.take().ok_or("no buffer")?).await?);
        Ok(())
    }

    async fn recv(&mut self) -> Result<()> {
        let spare = self.buffer.take().ok_or("no buffer")?;
        self.buffer =
            Some(self.connection.recv().await?.exchange(spare).map_err(anyverbs::Error::from)?);
        Ok(())
    }
}

pub(crate) fn messages(pair: &Pair, size: usize) -> Result<f64> {
    measure(pair, async {
        let (connection, pd) = sockets::connection(pair, size).await?;
        Ok(Rdma { connection, buffer: Some(pd.alloc(size)?) })
    })
}

struct Bytes<S>(S, Vec<u8>);

impl<S: AsyncRead + AsyncWrite + Unpin> End for Bytes<S> {
    fn message(&mut self) -> &mut [u8] {
        &mut self.1
    }

    async fn send(&mut self) -> Result<()> {
        Ok(self.0.write_all(&self.1).await?)
    }

    async fn recv(&mut self) -> Result<()> {
        Ok(self.0.read_exact(&mut self.1).await.map(drop)?)
    }
}

pub(crate) fn bytes<S: AsyncRead + AsyncWrite + Unpin>(
    pair: &Pair,
    connect: impl Future<Output = Result<S>>,
    size: usize,
) -> Result<f64> {
    measure(pair, async { Ok(Bytes(connect.await?, vec![0; size])) })
}
