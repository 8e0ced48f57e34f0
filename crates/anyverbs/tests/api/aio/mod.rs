//! The module `aio`, and what its tests share.

mod blocking;
mod connections;
mod cq;
mod endings;
mod errors;
mod foreign_peers;
mod payloads;
mod streams;

use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Waker};

use anyverbs::aio::{Connection, Connector, Stream};
use anyverbs::{Api, DeviceOptions, Fault};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::addresses::each_at;
use crate::harness::*;

struct Rig<'a> {
    setup: &'a Setup,
    any: SocketAddr,
    /// Its queues are so short that they fill.
    connector: Connector,
}

const DEPTH: u32 = 2;
const SIZE: usize = 5000;

fn runtime(threads: bool) -> Runtime {
    let mut builder =
        if threads { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    builder.worker_threads(2).enable_all().build().unwrap()
}

impl<'a> Rig<'a> {
    fn new(setup: &'a Setup, any: SocketAddr) -> Self {
        let connector = Connector::new(&setup.pd).unwrap().recv_size(SIZE);
        Self { setup, any, connector: connector.max_send_wr(DEPTH).max_recv_wr(DEPTH) }
    }

    async fn pair(&self) -> (Connection, Connection) {
        let (listener, options) = (self.connector.listen(self.any).await.unwrap(), options());
        let accept = async { self.connector.accept_with(listener.next_request().await?, &options) };
        tokio::try_join!(self.connector.connect_with(listener.local_addr(), &options), accept)
            .unwrap()
    }

    async fn streams(&self) -> (Stream, Stream) {
        let listener = self.connector.listen(self.any).await.unwrap();
        let connect = self.connector.connect_stream(listener.local_addr());
        tokio::try_join!(connect, listener.accept_stream()).unwrap()
    }

    fn with(&self, change: impl FnOnce(Connector) -> Connector) -> Self {
        Self { connector: change(self.connector.clone()), ..*self }
    }
}

/// Runs `test` in every configuration, half of them on one thread and half on several.
fn each_rig(test: impl AsyncFn(&Rig)) {
    each_at(|setup, any| {
        runtime(setup.private).block_on(async {
            timeout(PATIENCE, test(&Rig::new(setup, any))).await.expect("it hangs");
        });
    });
}

fn each_pair(test: impl AsyncFn(&Setup, Connection, Connection)) {
    each_rig(async |rig| {
        let (a, b) = rig.pair().await;
        test(rig.setup, a, b).await;
    });
}

fn poll_once(future: Pin<&mut (impl Future + ?Sized)>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

/// Leaves `sender` with no receive at its peer, so that its next sends stay in flight.
async fn fill_receives(sender: &Connection) {
    for _ in 0..DEPTH {
        sender.send(b"filler").await.unwrap();
    }
}

/// Runs `test` on a `soft0` whose packets have this fault.
fn with_fault(fault: Fault, test: impl AsyncFn(&Rig)) {
    if !is_card("it cannot be made to lose or delay packets") {
        let faulty = DeviceOptions::new().faults([fault]).seed(17);
        let setup = Setup::on(faulty, Api::Auto, Way::Udp, false);
        runtime(true).block_on(async { test(&Rig::new(&setup, ([127, 0, 0, 1], 0).into())).await });
    }
}

/// The library's error in one of a stream's.
fn inner(error: &std::io::Error) -> &anyverbs::Error {
    error.get_ref().and_then(|it| it.downcast_ref()).unwrap()
}
