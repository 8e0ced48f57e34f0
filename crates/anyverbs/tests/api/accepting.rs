//! Clients that give up in the middle of a handshake. Each is a future that is no longer polled.

use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::thread;
use std::time::Duration;

use anyverbs::aio::Connector;
use anyverbs::marker::{Pending, Rc};
use anyverbs::*;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::addresses::each_at;
use crate::harness::*;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `client` until its request has come, so that it never confirms the acceptance.
fn request_of(
    runtime: &Runtime,
    mut client: Pin<&mut impl Future>,
    listener: &Listener,
) -> ConnectRequest {
    eventually(|| {
        runtime.block_on(async { timeout(Duration::from_millis(1), client.as_mut()).await.ok() });
        listener.next_request(Duration::ZERO).unwrap()
    })
}

/// A queue pair with a receive of each kind.
struct Server {
    cq: CompletionQueue,
    exposed: ExposedBuffer,
}

impl Server {
    fn new(setup: &Setup) -> (Self, QueuePair<Rc, Pending>) {
        let ((mut qp, cq), exposed) = (setup.pending(|it| it.max_recv_sge(2)), setup.exposed(16));
        let requests = [
            RecvRequest::new(setup.buffer(8)),
            RecvRequest::new(exposed.range(4..12)),
            RecvRequest::new(vec![setup.buffer(3), setup.buffer(5)]),
        ];
        qp.post_recvs(requests.into_iter().zip([0, 1, 2]).map(|(it, n)| it.user_data(n))).unwrap();
        (Self { cq, exposed }, qp)
    }

    /// Checks that a client's messages fill the receives, and that nothing else completes.
    fn assert_serves(
        mut self,
        setup: &Setup,
        address: SocketAddr,
        accept: impl FnOnce() -> QueuePair + Send,
    ) {
        let (qp, cq) = setup.pending(|it| it);
        let (client, _server) = thread::scope(|scope| {
            let server = scope.spawn(accept);
            (qp.connect_to(address).unwrap(), server.join().unwrap())
        });
        let mut client = Side { qp: client, cq };
        for (number, expected) in [&b"12345678"[..], b"", b"12345678"].into_iter().enumerate() {
            client.run(SendRequest::send(b"12345678")).result().unwrap();
            let done = next(&mut self.cq);
            assert_eq!((done.status(), done.user_data()), (Status::Success, number as u64));
            let bytes = done.into_buffers().into_iter().flat_map(|it| it.to_vec());
            assert_eq!(Vec::from_iter(bytes), expected);
        }
        assert_eq!(contents(&self.exposed), [&[0; 4][..], b"12345678", &[0; 4]].concat());
        assert!(self.cq.poll().unwrap().is_none());
    }
}

#[test]
fn queue_pair_keeps_its_receives_whenever_the_client_gives_up() {
    each_at(|setup, any| {
        let (runtime, listener) = (runtime(), setup.device.listen(any).unwrap());
        let connector = runtime.block_on(async { Connector::new(&setup.pd).unwrap() });
        let (mut server, mut qp) = Server::new(setup);
        // The client leaves before the accept, during it, or never.
        for delay in [Some(Duration::ZERO), Some(GLANCE), None] {
            let mut client = Box::pin(connector.connect(listener.local_addr()));
            let request = request_of(&runtime, client.as_mut(), &listener);
            let options = options().handshake_timeout(delay.map_or(GLANCE, |_| PATIENCE));
            let error;
            (error, qp) = thread::scope(|scope| {
                let _silent = match delay {
                    Some(Duration::ZERO) => {
                        drop(client);
                        None
                    }
                    Some(delay) => {
                        scope.spawn(move || (thread::sleep(delay), drop(client)));
                        None
                    }
                    None => Some(client),
                };
                request.accept_with(qp, &options).unwrap_err().into_parts()
            });
            assert_eq!(error.kind() == ErrorKind::TimedOut, delay.is_none(), "{error}");
            assert_eq!(qp.query_state().unwrap(), QpState::Init);
            assert!(server.cq.poll().unwrap().is_none());
        }
        server.assert_serves(setup, listener.local_addr(), || listener.accept(qp).unwrap());
    });
}

#[test]
fn listener_passes_over_a_client_that_gives_up_after_the_acceptance() {
    each_at(|setup, any| {
        let (runtime, listener) = (runtime(), setup.device.listen(any).unwrap());
        let connector = runtime.block_on(async { Connector::new(&setup.pd).unwrap() });
        let ((server, qp), address) = (Server::new(setup), listener.local_addr());
        let accepting = thread::spawn(move || listener.accept(qp).unwrap());
        // This client's side of the handshake fails once it has the acceptance.
        let odd = options().mtu(Mtu::Bytes256);
        let connected = runtime.block_on(connector.connect_with(address, &odd));
        assert_refused(connected, ErrorKind::InvalidInput, &["mtu is 256"]);
        server.assert_serves(setup, address, || accepting.join().unwrap());
    });
}

#[test]
fn receives_can_be_drained_if_the_device_refuses_to_undo_the_accept() {
    if is_card("no verb can be made to fail") {
        return;
    }
    // The accept makes three moves, and undoing it two.
    for fault in
        ["ibv_modify_qp=4:EIO", "ibv_modify_qp=5:EIO", "ibv_post_recv=1:EIO", "ibv_post_recv=3:EIO"]
    {
        // Posts can fail only on a device that is opened with such a fault.
        let options = DeviceOptions::new().faults(["ibv_post_recv=99:EIO".parse().unwrap()]);
        let setup = &Setup::on(options, Api::Classic, Way::Direct, false);
        let (runtime, listener) = (runtime(), setup.device.listen("127.0.0.1:0").unwrap());
        let listener = listener.handshake_timeout(GLANCE);
        let connector = runtime.block_on(async { Connector::new(&setup.pd).unwrap() });
        let (mut server, qp) = Server::new(setup);
        let client = pin!(connector.connect(listener.local_addr()));
        let request = request_of(&runtime, client, &listener);
        setup.device.inject(fault.parse().unwrap()).unwrap();
        let (error, qp) = request.accept(qp).unwrap_err().into_parts();
        assert_eq!(error.raw_os_error(), Some(libc::EIO), "{fault}: {error}");
        let (_, completions) = qp.drain([&mut server.cq]).unwrap();
        let found = completions.into_iter().map(|it| (it.user_data(), it.into_buffers().len()));
        assert_eq!(Vec::from_iter(found), [(0, 1), (1, 0), (2, 2)], "{fault}");
    }
}
