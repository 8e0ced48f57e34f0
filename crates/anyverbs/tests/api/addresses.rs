//! Connecting by IP address.

use std::net::{Ipv6Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use anyverbs::marker::{Pending, Rc};
use anyverbs::*;

use crate::harness::*;

/// Like [`each`], with the device's own IP address and port 0.
pub(crate) fn each_at(test: impl Fn(&Setup, SocketAddr)) {
    if Device::open_best().unwrap().port().link_layer != LinkLayer::Ethernet {
        return skip("the device's GIDs are not IP addresses");
    }
    each(|setup| test(setup, (Ipv6Addr::from(setup.device.gid().gid).to_canonical(), 0).into()));
}

/// Checks private data, which zeros may follow.
#[track_caller]
pub(crate) fn assert_padded(found: &[u8], expected: &[u8]) {
    let (start, rest) = found.split_at(expected.len());
    assert!(start == expected && rest.iter().all(|&byte| byte == 0), "{found:?}");
}

fn pending(setup: &Setup) -> (QueuePair<Rc, Pending>, CompletionQueue) {
    let cq = setup.cq();
    (setup.pd.create_qp(&cq).unwrap(), cq)
}

fn request(listener: &Listener) -> ConnectRequest {
    listener.next_request(PATIENCE).unwrap().expect("no request came")
}

/// Runs `answer` on the request that `qp` makes.
fn dial<T: Send>(
    listener: &Listener,
    qp: QueuePair<Rc, Pending>,
    options: ConnectOptions,
    answer: impl FnOnce(ConnectRequest) -> T + Send,
) -> (Result<QueuePair, Refused<QueuePair<Rc, Pending>>>, T) {
    thread::scope(|scope| {
        let server = scope.spawn(|| answer(request(listener)));
        (qp.connect_to_with(listener.local_addr(), &options), server.join().unwrap())
    })
}

/// The side that dialled, and the side that accepted.
fn pair(setup: &Setup, listener: &Listener) -> (Side, Side) {
    let [(client, client_cq), (server, server_cq)] = [(); 2].map(|()| pending(setup));
    let (client, server) =
        dial(listener, client, options(), |it| it.accept_with(server, &options()));
    (Side { qp: client.unwrap(), cq: client_cq }, Side { qp: server.unwrap(), cq: server_cq })
}

#[test]
fn connection_carries_every_operation_and_outlives_its_listener() {
    each_at(|setup, any| {
        let (mut a, mut b) = pair(setup, &setup.device.listen(any).unwrap());
        a.assert_reaches(&mut b);
        b.assert_reaches(&mut a);
        for side in [&mut a, &mut b] {
            let (exposed, bytes) = (setup.exposed(10_000), pattern(10_000, 1));
            side.run(SendRequest::write(setup.filled(&bytes), exposed.remote())).result().unwrap();
            let read = side.run(SendRequest::read(setup.buffer(10_000), exposed.remote()));
            assert_bytes(&read.into_buffer().unwrap(), &bytes);
            if !setup.lacks_atomics() {
                let added = side.run(SendRequest::fetch_add(setup.buffer(8), exposed.remote(), 1));
                assert_eq!(word(added).to_ne_bytes(), bytes[..8]);
            }
        }
    });
}

#[test]
fn each_side_learns_the_others_address_and_private_data() {
    each_at(|setup, any| {
        let listener = setup.device.listen(any).unwrap();
        for (asked, answered) in [(0, 0), (3, 5), (56, 196)] {
            let (question, answer) = (pattern(asked, 1), pattern(answered, 2));
            let (server, ours) = (pending(setup).0, options().private_data(&question));
            let (client, server) = dial(&listener, pending(setup).0, ours, |request| {
                assert_padded(request.private_data(), &question);
                assert_eq!(request.peer_addr().ip(), any.ip());
                request.accept_with(server, &options().private_data(&answer)).unwrap()
            });
            let client = client.unwrap();
            assert_padded(client.private_data(), &answer);
            assert_padded(server.private_data(), &question);
            assert_eq!(client.peer_addr(), Some(listener.local_addr()));
        }
    });
}

#[test]
fn rejection_carries_its_data_and_the_queue_pair_can_try_again() {
    each_at(|setup, any| {
        let (listener, why) = (setup.device.listen(any).unwrap(), pattern(148, 3));
        let mut qp = pending(setup).0;
        let too_long = |it: ConnectRequest| {
            assert_refused(it.reject(&[0; 149]), ErrorKind::InvalidInput, &["149", "148"]);
        };
        let answers: [(&(dyn Fn(_) + Sync), &[u8]); 3] = [
            (&|it: ConnectRequest| it.reject(&why).unwrap(), &why),
            (&drop, &[]),
            (&too_long, &[]),
        ];
        for (answer, data) in answers {
            let error;
            (error, qp) = dial(&listener, qp, options(), answer).0.unwrap_err().into_parts();
            assert_eq!(error.kind(), ErrorKind::Rejected, "{error}");
            assert_padded(error.private_data().unwrap(), data);
        }
        let server = pending(setup).0;
        let (client, _server) = dial(&listener, qp, options(), |it| it.accept(server).unwrap());
        assert_eq!(client.unwrap().query_state().unwrap(), QpState::ReadyToSend);
    });
}

#[test]
fn address_is_in_use_until_its_listener_is_dropped_and_then_refuses() {
    each_at(|setup, any| {
        let listener = setup.device.listen(any).unwrap();
        let (address, port) = (listener.local_addr(), listener.local_addr().port().to_string());
        assert_refused(setup.device.listen(address), ErrorKind::AddressInUse, &[&port]);
        let wildcard = setup.device.listen(("0.0.0.0", address.port()));
        assert_refused(wildcard, ErrorKind::AddressInUse, &[&port]);
        drop(listener);
        let refused = pending(setup).0.connect_to(address);
        assert_refused(refused, ErrorKind::ConnectionRefused, &[&port, "nothing listens"]);
        assert_eq!(setup.device.listen(address).unwrap().local_addr(), address);
    });
}

#[test]
fn unanswered_request_times_out() {
    each_at(|setup, any| {
        let listener = setup.device.listen(any).unwrap();
        assert!(listener.next_request(Duration::ZERO).unwrap().is_none());
        let hasty = options().handshake_timeout(GLANCE);
        let connected = pending(setup).0.connect_to_with(listener.local_addr(), &hasty);
        assert_refused(connected, ErrorKind::TimedOut, &["connect to", "20ms"]);
    });
}

// Timeouts that need no rounding.
const USUAL: Option<Duration> = Some(Duration::from_nanos(4096 << 19));
const SHORT: Option<Duration> = Some(Duration::from_nanos(4096 << 14));
const MEDIUM: Option<Duration> = Some(Duration::from_nanos(4096 << 17));

#[test]
fn default_timers_outlast_ten_seconds_however_the_connection_is_made() {
    each_at(|setup, any| {
        let listener = setup.device.listen(any).unwrap();
        let [client, server, manual] = [(); 3].map(|()| pending(setup).0);
        let (client, server) =
            dial(&listener, client, ConnectOptions::new(), |it| it.accept(server));
        let itself = manual.endpoint();
        for qp in [client, server, manual.connect(&itself)] {
            let QpAttributes { timeout, retry_count, .. } = qp.unwrap().query().unwrap();
            assert_eq!((timeout, retry_count), (USUAL, 7));
            assert!(timeout.unwrap() * u32::from(retry_count) > Duration::from_secs(10));
        }
    });
}

#[test]
fn listeners_timeout_applies_unless_the_options_have_one() {
    each_at(|setup, any| {
        let listener = setup.device.listen(any).unwrap().timeout(SHORT);
        let usual = ConnectOptions::new;
        for (ours, expected) in
            [(usual(), SHORT), (usual().timeout(MEDIUM), MEDIUM), (usual().timeout(None), None)]
        {
            let server = pending(setup).0;
            let (_client, server) =
                dial(&listener, pending(setup).0, options(), |it| it.accept_with(server, &ours));
            assert_eq!(server.unwrap().query().unwrap().timeout, expected);
        }
    });
}

#[test]
fn address_with_no_route_is_unreachable_and_cannot_be_listened_on() {
    const ELSEWHERE: &str = "10.1.2.3:7471";
    in_empty_network(|| {
        let device = Device::open("soft0").unwrap();
        let qp = device.alloc_pd().unwrap().create_qp(&device.create_cq(1).unwrap()).unwrap();
        assert_refused(qp.connect_to(ELSEWHERE), ErrorKind::Unreachable, &[ELSEWHERE]);
        assert_refused(device.listen(ELSEWHERE), ErrorKind::NotFound, &["10.1.2.3"]);
    });
}

#[test]
fn every_way_of_leaving_flushes_the_peer() {
    let ways: [fn(Side) -> Option<Side>; 3] = [
        |mut side| side.qp.disconnect().map(|()| side).ok(),
        |_| None,
        |mut side| side.qp.drain([&mut side.cq]).map(|_| None).unwrap(),
    ];
    each_at(|setup, any| {
        let listener = setup.device.listen(any).unwrap();
        for (leave, swaps) in ways.into_iter().flat_map(|way| [(way, false), (way, true)]) {
            let (a, b) = pair(setup, &listener);
            let (leaving, mut staying) = if swaps { (b, a) } else { (a, b) };
            staying.qp.post_recv(setup.buffer(8)).unwrap();
            assert!(!staying.qp.wait_disconnected(Duration::ZERO).unwrap());
            let mut left = leave(leaving);
            assert_eq!(staying.next().status(), Status::Flushed);
            for side in left.iter_mut().chain([&mut staying]) {
                assert!(side.qp.wait_disconnected(PATIENCE).unwrap());
                assert_eq!(side.qp.query_state().unwrap(), QpState::Error);
                side.qp.disconnect().unwrap();
            }
        }
    });
}

#[test]
fn send_succeeds_though_the_receiver_disconnects_the_moment_it_has_the_message() {
    each_at(|setup, any| {
        let (mut a, mut b) = pair(setup, &setup.device.listen(any).unwrap());
        b.qp.post_recv(setup.buffer(8)).unwrap();
        a.qp.post_send(SendRequest::send(b"bye")).unwrap();
        b.next().result().unwrap();
        drop(b);
        assert!(a.qp.wait_disconnected(PATIENCE).unwrap());
        assert_eq!(a.next().status(), Status::Success);
    });
}

#[test]
fn bad_addresses_and_options_are_refused_with_the_reason() {
    use ErrorKind::InvalidInput;
    each_at(|setup, any| {
        let listener = setup.device.listen(any).unwrap();
        let connect = |options| pending(setup).0.connect_to_with(listener.local_addr(), &options);
        assert_refused(setup.device.listen("127.0.0.1"), InvalidInput, &["HOST:PORT"]);
        assert_refused(pending(setup).0.connect_to("127.0.0.1:65536"), InvalidInput, &["port"]);
        assert_refused(connect(options().private_data(&[1; 57])), InvalidInput, &["57", "56"]);
        assert_refused(connect(options().private_data(&[1; 300])), InvalidInput, &["300", "56"]);
        assert_refused(connect(options().retry_count(8)), InvalidInput, &["retry_cnt"]);
        assert_refused(setup.pair().0.qp.disconnect(), InvalidInput, &["not by address"]);

        let foreign = pending(&Setup::new(setup.api, setup.way, false)).0;
        let (client, server) =
            dial(&listener, pending(setup).0, options(), |it| it.accept(foreign));
        assert_refused(server, InvalidInput, &["different `Device`s"]);
        assert_refused(client, ErrorKind::Rejected, &[]);
    });
}
