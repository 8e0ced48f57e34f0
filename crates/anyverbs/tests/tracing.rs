//! The events for `tracing`.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyverbs::aio::Connector;
use anyverbs::{Device, RemoteMemory};
use anyverbs_support::wait_until;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<String>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_retries_and_failures_are_reported_with_the_peer() {
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(tracing::Level::DEBUG)
        .with_writer(move || writer.clone())
        .init();
    let expect =
        |words: &str| wait_until(|| log.0.lock().unwrap().clone(), |log| log.contains(words));

    let pd = Device::open("soft0").unwrap().alloc_pd().unwrap();
    let connector = Connector::new(&pd).unwrap().max_recv_wr(1);
    let listener = connector.listen("127.0.0.1:0").await.unwrap();
    let peer = listener.local_addr();
    let (a, b) = tokio::try_join!(connector.connect(peer), listener.accept()).unwrap();
    expect(&format!("DEBUG anyverbs: connected local={} peer={peer}", a.local_addr()));

    a.send("takes the receive").await.unwrap();
    tokio::time::timeout(Duration::from_millis(20), a.send("finds none")).await.unwrap_err();
    expect(&format!("retried peer={peer} retransmissions=0 rnrs=1"));

    b.recv().await.unwrap();
    a.write("x", RemoteMemory::new(0, 1, 0)).await.unwrap_err();
    expect(&format!("WARN anyverbs: connection failed peer={peer} error=cannot complete WRITE"));

    drop(listener);
    connector.connect(peer).await.unwrap_err();
    expect(&format!("could not connect error=cannot connect to {peer}"));
}
