//! What a connection can send.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use tokio::time::sleep;

use super::*;

#[test]
fn anything_that_is_bytes_can_be_sent() {
    each_pair(async |setup, a, b| {
        for len in [0, 1, 64, 65, SIZE] {
            let text = "0123456789".repeat(SIZE)[..len].to_owned();
            let bytes = text.as_bytes();
            macro_rules! check {
                ($($payload:expr),*) => {$(
                    a.send($payload).await.unwrap();
                    assert_bytes(&b.recv().await.unwrap(), bytes);
                )*};
            }
            check!(bytes, &text, text.as_str(), text.clone(), bytes.to_vec(), &bytes.to_vec());
            check!(Bytes::copy_from_slice(bytes), BytesMut::from(bytes), Box::<[u8]>::from(bytes));
            check!(Arc::<[u8]>::from(bytes), Cow::from(bytes), &mut bytes.to_vec()[..]);
            check!(&setup.filled(bytes));
        }
        a.send([7; 100]).await.unwrap();
        assert_eq!(b.recv().await.unwrap()[..], [7; 100]);
    });
}

#[test]
fn message_is_sent_on_and_its_receive_comes_back() {
    each_rig(async |rig| {
        let (a, b) = rig.pair().await;
        let other = rig.setup.device.alloc_pd().unwrap();
        let connector = Connector::new(&other).unwrap().recv_size(SIZE);
        let (foreign, its_peer) = Rig { connector, ..*rig }.pair().await;
        for len in [1, SIZE].repeat(2 * DEPTH as usize) {
            for (via, end) in [(&b, &a), (&foreign, &its_peer)] {
                a.send(pattern(len, 1)).await.unwrap();
                via.send(b.recv().await.unwrap()).await.unwrap();
                assert_bytes(&end.recv().await.unwrap(), &pattern(len, 1));
            }
        }
        // The same if the send is cancelled, in flight or before.
        fill_receives(&b).await;
        for _ in 0..DEPTH {
            a.send(pattern(SIZE, 2)).await.unwrap();
            assert!(timeout(GLANCE, b.send(b.recv().await.unwrap())).await.is_err());
        }
        for _ in 0..2 * DEPTH {
            a.recv().await.unwrap();
        }
        fill_receives(&a).await;
    });
}

#[test]
fn long_bytes_are_written_whole_and_before_the_next_message() {
    each_pair(async |setup, a, b| {
        for len in [40_000, 1 << 20, (1 << 20) + 1, 5 << 20] {
            let (exposed, bytes) = (setup.exposed(len), pattern(len, 4));
            let check = async {
                b.recv().await.unwrap();
                assert_bytes(&contents(&exposed), &bytes);
            };
            let (written, sent, ()) =
                tokio::join!(biased; a.write(&bytes, exposed.remote()), a.send("done"), check);
            written.and(sent).unwrap();
            a.write(pattern(len, 5), exposed.remote()).await.unwrap();
            assert_bytes(&contents(&exposed), &pattern(len, 5));
            let shared = Bytes::from(bytes);
            a.write(shared.clone(), exposed.remote()).await.unwrap();
            assert_bytes(&contents(&exposed), &shared);
        }
    });
}

#[test]
fn write_that_is_cancelled_while_its_bytes_are_copied_never_happens() {
    each_pair(async |setup, a, b| {
        let (exposed, bytes) = (setup.exposed(8 << 20), pattern(8 << 20, 4));
        assert!(!poll_once(std::pin::pin!(a.write(&bytes, exposed.remote()))));
        a.send("next").await.unwrap();
        b.recv().await.unwrap();
        sleep(GLANCE).await;
        assert_bytes(&contents(&exposed), &vec![0; 8 << 20]);
    });
}
