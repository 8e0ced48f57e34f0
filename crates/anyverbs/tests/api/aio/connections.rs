//! A connection's operations.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{future, mem};

use anyverbs::aio::Connector;
use anyverbs::*;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::*;
use crate::addresses::assert_padded;

#[test]
fn every_operation_gives_back_what_it_was_given() {
    each_pair(async |setup, a, b| {
        let (exposed, bytes) = (setup.exposed(SIZE), pattern(SIZE, 1));
        let buffer = b.send(setup.filled(&bytes)).await.unwrap();
        assert_bytes(&a.recv().await.unwrap(), &bytes);
        a.send_with_imm([1, 2], 3).await.unwrap();
        let message = b.recv().await.unwrap();
        assert_eq!((&message[..], message.imm(), message.written()), (&[1, 2][..], Some(3), None));

        a.write_with_imm(buffer.share(), exposed.remote(), 4).await.unwrap();
        let notice = b.recv().await.unwrap();
        assert_eq!((notice.len(), notice.imm(), notice.written()), (0, Some(4), Some(SIZE)));
        let read = a.read(vec![setup.buffer(SIZE)], exposed.remote()).await.unwrap();
        assert_bytes(&read[0], &bytes);

        a.write(&7_u64.to_ne_bytes()[..], exposed.remote()).await.unwrap();
        if !setup.lacks_atomics() {
            assert_eq!(a.fetch_add(exposed.remote(), 2).await.unwrap(), 7);
            assert_eq!(a.compare_swap(exposed.remote(), 9, 1).await.unwrap(), 9);
            assert_eq!(exposed.atomic_u64(0).load(Ordering::SeqCst), 1);
        }
    });
}

#[test]
fn many_tasks_share_a_connection_and_each_message_arrives_once() {
    each_pair(async |_, a, b| {
        let (mut senders, mut receivers) = (JoinSet::new(), JoinSet::new());
        for task in 0..20_u8 {
            let (a, b) = (a.clone(), b.clone());
            senders.spawn(async move {
                for round in 0..5 {
                    a.send(&[task, round]).await.unwrap();
                }
            });
            receivers.spawn(async move {
                let mut got = Vec::new();
                for _ in 0..5 {
                    got.push(b.recv().await.unwrap().to_vec());
                }
                got
            });
        }
        let mut got = receivers.join_all().await.concat();
        senders.join_all().await;
        got.sort();
        assert!(got.into_iter().eq((0..100).map(|at| [at / 5, at % 5])));
    });
}

#[test]
fn concurrent_atomics_each_see_their_own_value() {
    each_pair(async |setup, a, _b| {
        if setup.lacks_atomics() {
            return;
        }
        let (counter, mut adders) = (setup.exposed(8), JoinSet::new());
        for (a, remote) in std::iter::repeat_n((a, counter.remote()), 50) {
            adders.spawn(async move {
                let short = a.fetch_add(remote.slice(..4).unwrap(), 1).await;
                assert_refused(short, ErrorKind::InvalidInput, &["length"]);
                a.fetch_add(remote, 1).await.unwrap()
            });
        }
        let mut seen = adders.join_all().await;
        seen.sort();
        assert!(seen.into_iter().eq(0..50));
    });
}

#[test]
fn full_queue_lets_waiters_through_in_the_order_that_they_came() {
    each_rig(async |rig| {
        let (a, b) = rig.with(|it| it.max_send_wr(1)).pair().await;
        fill_receives(&a).await;
        let mut senders = JoinSet::new();
        for number in 0..10 {
            let a = a.clone();
            let mut send = Box::pin(async move { a.send([number]).await.unwrap() });
            tokio::task::yield_now().await;
            assert!(!poll_once(send.as_mut()));
            senders.spawn(send);
        }
        let mut got = Vec::new();
        for _ in 0..DEPTH + 10 {
            got.push(b.recv().await.unwrap()[0]);
        }
        assert!(got.drain(DEPTH as usize..).eq(0..10));
        senders.join_all().await;
    });
}

#[test]
fn operations_go_out_in_the_order_of_their_first_poll_whichever_is_polled_next() {
    each_pair(async |setup, a, b| {
        let mut sends: Vec<Pin<Box<dyn Future<Output = ()> + Send>>> = Vec::new();
        for number in 0..30 {
            let (a, buffer) = (a.clone(), setup.filled(&[number]));
            sends.push(Box::pin(async move {
                match number % 3 {
                    0 => a.send([number]).await.unwrap(),
                    1 => a.send(vec![number; SIZE]).await.unwrap(),
                    _ => drop(a.send(buffer).await.unwrap()),
                }
            }));
        }
        sends.retain_mut(|send| !poll_once(send.as_mut()));
        // None is polled again until all have arrived.
        for number in 0..30 {
            assert_eq!(b.recv().await.unwrap()[0], number);
        }
        for send in sends.into_iter().rev() {
            send.await;
        }
    });
}

#[test]
fn settling_waits_for_a_cancelled_read_and_frees_its_page() {
    each_pair(async |setup, a, b| {
        let (page, theirs) = (setup.exposed(SIZE), setup.exposed(SIZE));
        theirs.write_at(0, &pattern(SIZE, 3));
        a.settle().await;
        // The READ waits behind a message that finds no receive.
        fill_receives(&a).await;
        assert!(timeout(GLANCE, a.send(b"stuck")).await.is_err());
        assert!(timeout(GLANCE, a.read(page.range(..), theirs.remote())).await.is_err());
        assert!(timeout(GLANCE, a.settle()).await.is_err());
        assert_bytes(&contents(&page), &[0; SIZE]);

        tokio::join!(a.settle(), async { drop(b.recv().await.unwrap()) });
        assert_bytes(&page.revoke().unwrap(), &pattern(SIZE, 3));
    });
}

#[test]
fn settling_after_a_disconnection_needs_no_peer_and_nothing_lands_later() {
    each_pair(async |setup, a, b| {
        let (page, theirs) = (setup.exposed(SIZE), setup.exposed(SIZE));
        theirs.write_at(0, &pattern(SIZE, 3));
        fill_receives(&a).await;
        assert!(timeout(GLANCE, a.send(b"stuck")).await.is_err());
        assert!(timeout(GLANCE, a.read(page.range(..), theirs.remote())).await.is_err());
        a.disconnect();
        a.settle().await;
        let page = page.revoke().unwrap();
        drop(b.recv().await.unwrap());
        sleep(GLANCE).await;
        assert_bytes(&page, &[0; SIZE]);
    });
}

#[test]
fn addresses_and_counters_agree_at_both_ends() {
    each_pair(async |setup, a, b| {
        assert_eq!((a.local_addr(), a.peer_addr()), (b.peer_addr(), b.local_addr()));
        let exposed = setup.exposed(100);
        a.write(&[0; 100], exposed.remote()).await.unwrap();
        a.send("seven b").await.unwrap();
        b.recv().await.unwrap();
        let (ours, theirs) = (a.counters(), b.counters());
        assert_eq!((ours.sent_messages, ours.sent_bytes, ours.received_messages), (2, 107, 0));
        assert_eq!((theirs.received_messages, theirs.received_bytes), (1, 7));
        assert_eq!(ours.rnrs, setup.device.is_soft().then_some(0));
    });
}

#[test]
fn wildcard_listeners_connection_has_the_address_that_was_dialled() {
    each_rig(async |Rig { connector, any, .. }| {
        let wildcard = if any.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        let listener = connector.listen(wildcard).await.unwrap();
        let address = SocketAddr::new(any.ip(), listener.local_addr().port());
        let (_a, b) = tokio::try_join!(connector.connect(address), listener.accept()).unwrap();
        assert_eq!(b.local_addr(), address);
    });
}

#[test]
fn cancelled_receives_lose_and_double_nothing() {
    each_pair(async |_, a, b| {
        let sender = tokio::spawn(async move {
            for number in 0..100 {
                a.send([number]).await.unwrap();
            }
        });
        for number in 0..100 {
            // They are dropped unpolled, while polling the device, and asleep.
            let mut polls = 0;
            let message = loop {
                let impatience = async {
                    for _ in 0..polls {
                        tokio::task::yield_now().await;
                    }
                };
                tokio::select! {
                    message = b.recv() => break message.unwrap(),
                    () = impatience => polls += 1,
                }
            };
            assert_eq!(message[..], [number]);
        }
        sender.await.unwrap();
        assert_refused(b.recv().await, ErrorKind::Disconnected, &[]);
    });
}

#[test]
fn cancelled_send_goes_on_if_it_was_posted_and_otherwise_never_happens() {
    each_pair(async |setup, a, b| {
        fill_receives(&a).await;
        let mut shared = setup.filled(b"posted").share();
        for source in [shared.clone(), shared.clone(), setup.filled(b"waited").share()] {
            assert!(timeout(GLANCE, a.send(source)).await.is_err());
        }
        for expected in [b"filler", b"filler", b"posted", b"posted"] {
            assert_eq!(b.recv().await.unwrap()[..], *expected);
        }
        // Their memory is let go although nothing uses the connection.
        while let Err(busy) = shared.unshare() {
            shared = busy.into_parts().1;
            sleep(GLANCE / 20).await;
        }
        a.send(b"last").await.unwrap();
        assert_eq!(b.recv().await.unwrap()[..], *b"last");
    });
}

#[test]
fn forgotten_futures_in_flight_hold_up_nobody() {
    each_pair(async |_, a, b| {
        fill_receives(&a).await;
        for _ in 0..DEPTH {
            let mut send = Box::pin(a.send(b"forgotten"));
            tokio::task::yield_now().await;
            assert!(!poll_once(send.as_mut()));
            mem::forget(send);
        }
        let receive = async { while b.recv().await.unwrap()[..] != *b"last" {} };
        tokio::join!(a.send(b"last"), receive).0.unwrap();
    });
}

#[test]
fn disconnection_wakes_every_waiter_and_gives_back_the_buffers() {
    each_rig(async |rig| {
        for is_ours in [false, true] {
            let ((a, b), mut waiters) = (rig.pair().await, JoinSet::new());
            fill_receives(&a).await;
            for _ in 0..2 * DEPTH {
                let (sender, receiver, buffer) = (a.clone(), a.clone(), rig.setup.buffer(8));
                waiters.spawn(async move { receiver.recv().await.unwrap_err() });
                waiters.spawn(async move {
                    let (error, buffers) = sender.send(buffer).await.unwrap_err().into_parts();
                    assert_eq!(buffers.len(), 1);
                    error
                });
            }
            sleep(GLANCE).await;
            if is_ours { &a } else { &b }.disconnect();
            for error in waiters.join_all().await {
                assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
            }
        }
    });
}

#[test]
fn messages_from_before_a_disconnection_come_before_its_error() {
    each_pair(async |_, a, b| {
        fill_receives(&a).await;
        drop(a);
        sleep(GLANCE).await;
        let held = [b.recv().await.unwrap(), b.recv().await.unwrap()];
        assert_refused(b.recv().await, ErrorKind::Disconnected, &["the peer has disconnected"]);
        drop(b);
        assert!(held.iter().all(|message| message[..] == *b"filler"));
    });
}

#[test]
fn failed_operation_ends_the_connection_with_its_cause_but_a_refused_one_does_not() {
    each_pair(async |setup, a, b| {
        let revoked = setup.exposed(8).remote();
        assert_refused(a.write(&[0; 2000], revoked).await, ErrorKind::InvalidInput, &["2000", "8"]);
        let (received, written) = tokio::join!(a.recv(), a.write(setup.buffer(8), revoked));
        let kind = ErrorKind::Completion(Status::RemoteAccess);
        assert_refused(written, kind, &["WRITE"]);
        assert_refused(received, kind, &["cannot receive", "WRITE"]);
        assert_refused(a.send(b"later").await, kind, &["cannot send", "WRITE"]);
        assert!(b.recv().await.is_err());
    });
}

#[test]
fn exchanged_buffer_is_the_messages_and_the_spare_takes_its_place() {
    each_pair(async |setup, a, b| {
        let foreign = setup.device.alloc_pd().unwrap().alloc(SIZE).unwrap();
        for (spare, word) in [(setup.buffer(SIZE - 1), "4999"), (foreign, "protection domain")] {
            a.send(b"kept").await.unwrap();
            let refused = b.recv().await.unwrap().exchange(spare).unwrap_err();
            assert!(refused.to_string().contains(word), "{refused}");
            assert_eq!(refused.into_parts().1.0[..], *b"kept");
        }
        let mut taken = Vec::new();
        for number in 0..5 {
            a.send([number]).await.unwrap();
            taken.push(b.recv().await.unwrap().exchange(setup.buffer(SIZE)).unwrap());
        }
        assert_eq!(taken.iter().flat_map(|it| it.to_vec()).collect::<Vec<_>>(), [0, 1, 2, 3, 4]);
    });
}

#[test]
fn probes_of_a_live_peer_go_unseen() {
    each_rig(async |rig| {
        let (a, b) = rig.with(|it| it.keepalive(Some(GLANCE / 10))).pair().await;
        assert!(timeout(GLANCE, b.recv()).await.is_err());
        a.send(b"first").await.unwrap();
        assert_eq!(b.recv().await.unwrap()[..], *b"first");
    });
}

#[test]
fn probes_need_no_right() {
    each_rig(async |Rig { connector, any, .. }| {
        let connector = connector.clone().keepalive(Some(GLANCE / 10));
        let listener = connector.listen(any).await.unwrap();
        let closed = options().access(Access::empty());
        let accept = async { connector.accept_with(listener.next_request().await?, &closed) };
        let (a, b) =
            tokio::try_join!(connector.connect_with(listener.local_addr(), &closed), accept)
                .unwrap();
        assert!(timeout(GLANCE, b.recv()).await.is_err());
        a.send(b"first").await.unwrap();
        b.send(b"second").await.unwrap();
        // Any other WRITE is still denied.
        a.write(b"", RemoteMemory::new(0, 0, 0)).await.unwrap_err();
    });
}

#[test]
fn timeouts_of_the_connector_and_the_listener_apply() {
    if is_card("its port cannot be taken down") {
        return;
    }
    each_transport(|setup| {
        runtime(false).block_on(async {
            let short = Some(Duration::from_millis(1));
            let connector = Connector::new(&setup.pd).unwrap().timeout(None);
            let listener = connector.listen("127.0.0.1:0").await.unwrap().timeout(short);
            let (address, hasty) = (listener.local_addr(), connector.timeout(short));
            let (a, b) = tokio::try_join!(hasty.connect(address), listener.accept()).unwrap();
            let connected = hasty.handshake_timeout(GLANCE).connect(address).await;
            assert_refused(connected, ErrorKind::TimedOut, &["20ms"]);

            // The default would take 17 s, and `None` for ever.
            setup.device.inject(Fault::port_down(1, Duration::ZERO)).unwrap();
            let sends = async { tokio::join!(a.send(b""), b.send(b"")) };
            let (a, b) = timeout(Duration::from_secs(15), sends).await.unwrap();
            assert!(a.is_err() && b.is_err());
        });
    });
}

#[test]
fn request_can_be_rejected_and_a_cancelled_accept_loses_none() {
    each_rig(async |Rig { connector, any, .. }| {
        let listener = connector.listen(any).await.unwrap();
        let (address, asking) = (listener.local_addr(), options().private_data(b"may I?"));
        assert!(!poll_once(pin!(listener.accept())));
        let (refused, ()) = tokio::join!(connector.connect_with(address, &asking), async {
            let request = listener.next_request().await.unwrap();
            assert_padded(request.private_data(), b"may I?");
            request.reject(b"no").unwrap();
        });
        assert_padded(refused.unwrap_err().private_data().unwrap(), b"no");

        // The server speaks first, which has to wait until the client is ready.
        let greet = async { Ok(listener.accept().await?.send(b"welcome").await?) };
        let hear = async { connector.connect(address).await?.recv().await };
        assert_eq!(tokio::try_join!(greet, hear).unwrap().1[..], *b"welcome");

        let hasty = options().handshake_timeout(GLANCE);
        assert_refused(connector.connect_with(address, &hasty).await, ErrorKind::TimedOut, &[]);
    });
}

#[test]
fn bad_sizes_and_a_missing_runtime_are_refused() {
    use ErrorKind::InvalidInput;
    each_rig(async |Rig { connector, any, .. }| {
        for (connector, field) in [
            (connector.clone().max_send_wr(0), "max_send_wr is 0"),
            (connector.clone().max_recv_wr(u32::MAX), "max_recv_wr is 4294967295"),
            (connector.clone().recv_size(0), "recv_size is 0"),
            (connector.clone().stream_window(100), "stream_window is 100"),
            (connector.clone().keepalive(Some(Duration::ZERO)), "keepalive is 0 s"),
        ] {
            assert_refused(connector.listen(any).await, InvalidInput, &[field]);
            assert_refused(connector.connect(any).await, InvalidInput, &[field]);
            assert_refused(connector.connect_stream(any).await, InvalidInput, &[field]);
        }
    });
    let pd = Device::open_best().unwrap().alloc_pd().unwrap();
    assert_refused(Connector::new(&pd), InvalidInput, &["tokio runtime"]);
}

#[test]
fn connections_fail_when_their_connectors_runtime_shuts_down() {
    each_at(|setup, any| {
        let first = runtime(true);
        let (a, _b) = first.block_on(async { Rig::new(setup, any).pair().await });
        runtime(false).block_on(async {
            fill_receives(&a).await;
            let shut_down = async {
                sleep(GLANCE).await;
                first.shutdown_background();
                future::pending().await
            };
            let (sent, received) = tokio::select! {
                both = async { tokio::join!(a.send(b"stuck"), a.recv()) } => both,
                never = shut_down => never,
            };
            assert!(sent.is_err() && received.is_err());
        });
    });
}
