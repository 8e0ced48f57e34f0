//! A stream whose peer is none, is of another version, breaks the protocol or vanishes. A plain
//! connection plays that peer.

use std::io;

use anyverbs::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const FIN: u32 = 1 << 16;
/// 4 credits of 1,024 bytes.
const OFFER: &[u8] = b"avS\x01\x06\0\0\x04\0\0\x04";

async fn stream_and_peer(rig: &Rig<'_>) -> (Stream, Connection) {
    let (listener, options) =
        (rig.connector.listen(rig.any).await.unwrap(), options().private_data(OFFER));
    let connect = rig.connector.connect_with(listener.local_addr(), &options);
    tokio::try_join!(listener.accept_stream(), connect).unwrap()
}

/// The bytes before the error, and the error.
async fn read_until_error(mut stream: Stream) -> (Vec<u8>, io::Error) {
    let mut bytes = Vec::new();
    let error = stream.read_to_end(&mut bytes).await.unwrap_err();
    assert!(stream.write_all(b"x").await.is_err());
    (bytes, error)
}

#[test]
fn messages_of_version_1_are_as_documented() {
    each_rig(async |rig| {
        let (mut stream, peer) = stream_and_peer(rig).await;
        assert_eq!(peer.private_data()[..OFFER.len()], *OFFER);
        peer.send_with_imm("ping", 0).await.unwrap();
        stream.read_exact(&mut [0; 4]).await.unwrap();
        stream.write_all(&[7; 1025]).await.unwrap();
        drop(stream);
        for expected in [(0, 1), (1024, 0), (1, 0), (0, FIN)] {
            let message = peer.recv().await.unwrap();
            assert_eq!((message.len(), message.imm().unwrap()), expected);
        }
    });
}

#[test]
fn peer_that_breaks_a_rule_gives_an_error_after_the_good_bytes() {
    let cases: [(&[(usize, _)], _, _); 6] = [
        (&[(1, None)], 0, "not a SEND with immediate"),
        (&[(1, Some(2 * FIN)), (1, Some(0))], 0, "unknown flag"),
        (&[(3, Some(0)), (0, Some(1))], 3, "more credits than"),
        (&[(0, Some(0))], 0, "neither bytes nor credits"),
        (&[(1024, Some(0)); 20], 4096, "without a credit"),
        (&[(1025, Some(0))], 0, "cannot complete a receive"),
    ];
    each_rig(async |rig| {
        for (messages, good, words) in cases {
            let (stream, peer) = stream_and_peer(rig).await;
            let flood = async {
                for &(len, imm) in messages {
                    let _ = match imm {
                        Some(imm) => peer.send_with_imm(vec![1; len], imm).await,
                        None => peer.send(vec![1; len]).await,
                    };
                }
                std::future::pending().await
            };
            tokio::select! {
                _ = peer.closed() => {}
                () = flood => {}
            }
            let (bytes, error) = read_until_error(stream).await;
            assert_eq!((bytes.len(), error.kind()), (good, io::ErrorKind::InvalidData), "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
    });
}

#[test]
fn peer_reaches_no_memory_through_a_stream() {
    each_rig(async |rig| {
        let ((stream, peer), exposed) = (stream_and_peer(rig).await, rig.setup.exposed(8));
        peer.write([1; 8], exposed.remote()).await.unwrap_err();
        read_until_error(stream).await;
        assert_eq!(contents(&exposed), [0; 8]);
    });
}

#[test]
fn disconnection_without_the_end_of_the_stream_is_a_reset() {
    each_rig(async |rig| {
        let (stream, peer) = stream_and_peer(rig).await;
        peer.send_with_imm("cut sh", 0).await.unwrap();
        drop(peer);
        let (bytes, error) = read_until_error(stream).await;
        assert_eq!((&bytes[..], error.kind()), (&b"cut sh"[..], io::ErrorKind::ConnectionReset));
    });
}

#[test]
fn listener_passes_over_clients_that_are_no_streams_of_its_version() {
    each_rig(async |Rig { connector, any, .. }| {
        let listener = connector.listen(any).await.unwrap();
        let clients = async {
            for data in [
                &b""[..],
                b"junk",
                b"avS\x02\x01\x01",
                b"avS\x01\x06\0\0\0\x01\0\x04",
                &OFFER[..10],
            ] {
                let refused = connector
                    .connect_with(listener.local_addr(), &options().private_data(data))
                    .await;
                assert!(refused.unwrap_err().private_data().unwrap().starts_with(b"avS\x01"));
            }
            connector.connect_stream(listener.local_addr()).await
        };
        let (server, client) = tokio::try_join!(listener.accept_stream(), clients).unwrap();
        assert_eq!(server.peer_addr(), client.local_addr());
    });
}

#[test]
fn client_says_why_a_listener_is_no_stream_of_its_version() {
    each_rig(async |Rig { connector, any, .. }| {
        let listener = connector.listen(any).await.unwrap();
        let connect = || connector.connect_stream(listener.local_addr());
        let (plain, _accepted) = tokio::join!(connect(), listener.accept());
        assert_refused(plain, ErrorKind::Protocol, &["not an `aio::Stream`"]);
        let reject =
            async { listener.next_request().await.unwrap().reject(b"avS\x02\x01\x01").unwrap() };
        assert_refused(
            tokio::join!(connect(), reject).0,
            ErrorKind::Protocol,
            &["version 2", "version 1"],
        );
    });
}
