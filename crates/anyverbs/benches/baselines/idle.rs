//! What streams cost that have been busy, and now wait for bytes. The leader watches the follower.

use std::fs;
use std::time::Duration;

use anyverbs::aio::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use crate::pair::Pair;
use crate::{Result, sockets};

const STREAMS: usize = 64;
/// Longer than a stream takes to free its buffers.
const REST: Duration = Duration::from_millis(1500);

pub(crate) struct Cost {
    /// Of each stream, with the shared pages counted in full.
    pub(crate) kib: f64,
    /// Of all of them, in one second.
    pub(crate) cpu_micros: f64,
}

pub(crate) fn measure(pair: &Pair) -> Result<Cost> {
    let follower = pair.swap(std::process::id().into())?;
    sockets::runtime()?.block_on(async {
        let connector = sockets::connector()?;
        if !pair.is_leader() {
            let listener = connector.listen(sockets::ANY).await?;
            pair.swap(listener.local_addr().port().into())?;
            loop {
                let (mut reader, mut writer) = listener.accept_stream().await?.into_split();
                tokio::spawn(async move { tokio::io::copy_buf(&mut reader, &mut writer).await });
            }
        }
        let (server, mut streams, mut resident) = (sockets::server(pair)?, Vec::new(), Vec::new());
        // The first stream pays for the device and the threads.
        for count in [1, STREAMS] {
            for _ in 0..count {
                streams.push(exercised(connector.connect_stream(server).await?).await?);
            }
            sleep(REST).await;
            resident.push(resident_kib(follower)?);
        }
        let before = cpu_micros(follower)?;
        sleep(Duration::from_secs(1)).await;
        let kib = (resident[1] - resident[0]) / STREAMS as f64;
        Ok(Cost { kib, cpu_micros: cpu_micros(follower)? - before })
    })
}

/// Has enough echoed that every buffer and every slot of the rings has been used.
async fn exercised(mut stream: Stream) -> Result<Stream> {
    for (len, times) in [(64, 300), (1 << 20, 2)] {
        for time in 0..times {
            let (sent, mut echo) = (vec![time as u8 | 1; len], vec![0; len]);
            let (reader, writer) = stream.split();
            tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut echo))?;
            if echo != sent {
                return Err("the data arrived changed".into());
            }
        }
    }
    Ok(stream)
}

fn first_number(text: &str) -> Result<f64> {
    Ok(text.split_whitespace().next().unwrap_or_default().parse()?)
}

fn resident_kib(pid: u64) -> Result<f64> {
    let totals = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    first_number(totals.split_once("Rss:").unwrap_or_default().1)
}

fn cpu_micros(pid: u64) -> Result<f64> {
    let of =
        |thread: fs::DirEntry| first_number(&fs::read_to_string(thread.path().join("schedstat"))?);
    fs::read_dir(format!("/proc/{pid}/task"))?.map(|thread| Ok(of(thread?)? / 1e3)).sum()
}
