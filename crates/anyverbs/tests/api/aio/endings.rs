//! Closing a connection, and learning that it has ended.

use std::pin::pin;
use std::time::Duration;

use anyverbs::*;
use tokio::task::JoinSet;

use super::*;

#[test]
fn close_waits_for_what_has_begun_and_refuses_the_rest() {
    each_pair(async |_, a, b| {
        fill_receives(&a).await;
        let mut waiting = Vec::from_iter((0..2 * DEPTH).map(|_| Box::pin(a.send("begun"))));
        assert!(waiting.iter_mut().all(|send| !poll_once(send.as_mut())));
        let mut close = pin!(a.close());
        assert!(timeout(GLANCE, &mut close).await.is_err());
        assert_refused(a.send("late").await, ErrorKind::Disconnected, &["this side"]);

        let count = async {
            let mut count = 0;
            while b.recv().await.is_ok() {
                count += 1;
            }
            count
        };
        let (closed, count) = tokio::join!(close, count);
        closed.unwrap();
        assert_eq!(count, 3 * DEPTH);
        for send in waiting {
            send.await.unwrap();
        }
        b.close().await.unwrap();
    });
}

#[test]
fn close_fails_if_a_send_did_even_one_that_was_cancelled() {
    each_pair(async |_, a, _b| {
        assert!(!poll_once(pin!(a.send(&[0; SIZE + 1]))) || a.send("").await.is_err());
        assert_refused(a.close().await, a.closed().await.kind(), &["cannot close", "SEND"]);
    });
}

#[test]
fn nothing_lands_after_close_and_what_had_arrived_stays() {
    each_pair(async |setup, a, b| {
        let exposed = setup.exposed(8);
        let remote = exposed.remote();
        b.send("early").await.unwrap();
        let writer = tokio::spawn(async move {
            for count in 1_u64.. {
                if let Err(refused) = b.write(count.to_ne_bytes(), remote).await {
                    return refused.error().kind();
                }
                tokio::task::yield_now().await;
            }
            unreachable!()
        });
        tokio::time::sleep(GLANCE).await;
        a.close().await.unwrap();
        exposed.write_at(0, &[0; 8]);
        assert_eq!(writer.await.unwrap(), ErrorKind::Disconnected);
        assert_eq!(contents(&exposed), [0; 8]);
        assert_eq!(a.recv().await.unwrap()[..], *b"early");
    });
}

#[test]
fn closed_wakes_at_any_end_and_says_why() {
    each_rig(async |rig| {
        let (a, b) = rig.pair().await;
        assert!(timeout(GLANCE, a.closed()).await.is_err());
        let (ours, theirs, closed) = tokio::join!(a.closed(), b.closed(), b.close());
        closed.unwrap();
        assert!(ours.to_string().contains("the peer has disconnected"), "{ours}");
        assert!(theirs.to_string().contains("this side has disconnected"), "{theirs}");

        let (a, b) = rig.pair().await;
        assert_eq!(tokio::join!(a.closed(), async { drop(b) }).0.kind(), ErrorKind::Disconnected);

        let (a, b) = rig.pair().await;
        let (both, other) = tokio::join!(a.close(), b.close());
        both.and(other).unwrap();
    });
}

async fn leave(connection: Connection, way: usize) {
    match way % 3 {
        0 => connection.close().await.unwrap(),
        1 => connection.disconnect(),
        _ => drop(connection),
    }
}

#[test]
fn reply_that_was_delivered_succeeds_under_loss_however_either_side_leaves() {
    with_fault(Fault::loss(0.05), async |rig| {
        let mut exchanges = JoinSet::new();
        let listener = std::sync::Arc::new(rig.connector.listen(rig.any).await.unwrap());
        for index in 0..300 {
            let (connector, address) = (rig.connector.clone(), listener.local_addr());
            let listener = listener.clone();
            exchanges.spawn(async move {
                let client = listener.accept().await.unwrap();
                client.send(client.recv().await.unwrap()).await.unwrap();
                let retransmissions = client.counters().retransmissions.unwrap();
                leave(client, index / 3).await;
                retransmissions
            });
            exchanges.spawn(async move {
                let server = connector.connect(address).await.unwrap();
                server.send("request").await.unwrap();
                assert_eq!(server.recv().await.unwrap()[..], *b"request");
                leave(server, index).await;
                0
            });
        }
        let retransmissions: u64 = exchanges.join_all().await.into_iter().sum();
        assert!(retransmissions > 0, "no reply or ACK was lost");
    });
}

#[test]
fn message_succeeds_if_its_ack_is_slow_however_the_receiver_leaves() {
    with_fault(Fault::delay(Duration::from_millis(1300)), async |rig| {
        let mut exchanges = JoinSet::new();
        for way in 0..3 {
            let (sender, receiver) = rig.pair().await;
            exchanges.spawn(async move { sender.send("slow").await.unwrap() });
            exchanges.spawn(async move {
                assert_eq!(receiver.recv().await.unwrap()[..], *b"slow");
                leave(receiver, way).await;
            });
        }
        exchanges.join_all().await;
    });
}
