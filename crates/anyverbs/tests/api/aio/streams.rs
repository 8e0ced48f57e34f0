//! Byte streams have the habits of TCP.

use std::io::{ErrorKind, IoSlice};
use std::pin::pin;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::*;

const WINDOW: usize = 64 << 10;

fn each_streams(test: impl AsyncFn(Stream, Stream)) {
    each_rig(async |rig| {
        let (a, b) = rig.with(|it| it.stream_window(WINDOW)).streams().await;
        test(a, b).await;
    });
}

async fn read_all(mut reader: impl AsyncReadExt + Unpin) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).await.unwrap();
    bytes
}

/// Writes `bytes` in pieces of every size.
async fn write_unevenly(mut writer: impl AsyncWriteExt + Unpin, mut bytes: &[u8]) {
    let mut lens = [1, 64, 65, 0, 1000, 4096, 7, 4097, 100_000].into_iter().cycle();
    while !bytes.is_empty() {
        let piece = bytes.split_off(..lens.next().unwrap().min(bytes.len())).unwrap();
        writer.write_all(piece).await.unwrap();
    }
}

/// Sends `len` bytes each way at once, from tasks that own the halves.
async fn exchange(streams: (Stream, Stream), len: usize) {
    let readers = [(streams.0, 1, 2), (streams.1, 2, 1)].map(|(stream, ours, theirs)| {
        let (reader, writer) = stream.into_split();
        tokio::spawn(async move { write_unevenly(writer, &pattern(len, ours)).await });
        tokio::spawn(async move {
            let mut reader = reader;
            assert_bytes(&read_all(&mut reader).await, &pattern(len, theirs));
            reader
        })
    });
    for reader in readers {
        assert_eq!(reader.await.unwrap().counters().rnrs.unwrap_or(0), 0);
    }
}

#[test]
fn both_directions_carry_their_bytes_at_once_without_an_rnr() {
    each_streams(async |a, b| exchange((a, b), 1 << 20).await);
}

#[test]
fn bytes_are_intact_under_loss() {
    with_fault(Fault::loss(0.05), async |rig| exchange(rig.streams().await, 2 << 20).await);
}

#[test]
fn server_may_speak_first_and_leave_at_once() {
    each_rig(async |Rig { connector, any, .. }| {
        let listener = connector.listen(any).await.unwrap();
        let greet =
            async { listener.accept_stream().await.unwrap().write_all(b"220 hello\n").await };
        let hear = async {
            read_all(connector.connect_stream(listener.local_addr()).await.unwrap()).await
        };
        let (greeted, heard) = tokio::join!(greet, hear);
        assert_eq!((greeted.unwrap(), &heard[..]), ((), &b"220 hello\n"[..]));
    });
}

#[test]
fn reader_that_does_not_read_holds_the_writer_back_within_the_smaller_window() {
    each_rig(async |rig| {
        for (len, windows) in
            [(100, [WINDOW, 16 * WINDOW]), (3000, [WINDOW; 2]), (9000, [16 * WINDOW, WINDOW])]
        {
            let [ours, theirs] = windows.map(|it| rig.connector.clone().stream_window(it));
            let listener = theirs.listen(rig.any).await.unwrap();
            let (mut a, b) = tokio::try_join!(
                ours.connect_stream(listener.local_addr()),
                listener.accept_stream()
            )
            .unwrap();
            let (bytes, mut written) = (pattern(2 * WINDOW, 0), 0);
            loop {
                let limit = if written < WINDOW / 3 { PATIENCE } else { GLANCE };
                let Ok(more) = timeout(limit, a.write(&bytes[written..][..len])).await else {
                    break;
                };
                written += more.unwrap();
            }
            assert!((WINDOW / 3..=WINDOW).contains(&written), "{written} in writes of {len}");
            assert_eq!(a.counters().rnrs.unwrap_or(0), 0);
            let rest = async move { a.write_all(&bytes[written..]).await.unwrap() };
            assert_bytes(&tokio::join!(read_all(b), rest).0, &pattern(2 * WINDOW, 0));
        }
    });
}

#[test]
fn shutdown_ends_one_direction_and_does_not_wait_for_the_reader() {
    each_streams(async |mut a, mut b| {
        a.write_all(&pattern(WINDOW, 1)).await.unwrap();
        a.shutdown().await.unwrap();
        a.shutdown().await.unwrap();
        assert_eq!(a.write(b"late").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_bytes(&read_all(&mut b).await, &pattern(WINDOW, 1));
        assert_eq!(b.read(&mut [0]).await.unwrap(), 0);

        let answer = async move { b.write_all(&pattern(4 * WINDOW, 2)).await.unwrap() };
        assert_bytes(&tokio::join!(read_all(a), answer).0, &pattern(4 * WINDOW, 2));
    });
}

#[test]
fn bytes_from_before_a_drop_arrive_and_then_writes_fail() {
    each_streams(async |mut a, mut b| {
        assert_eq!((a.local_addr(), a.peer_addr()), (b.peer_addr(), b.local_addr()));
        a.write_all(&pattern(WINDOW, 1)).await.unwrap();
        drop(a);
        let error = loop {
            match b.write(b"anyone?").await {
                Ok(_) => sleep(GLANCE / 10).await,
                Err(error) => break error,
            }
        };
        assert_eq!(
            (error.kind(), inner(&error).peer_addr()),
            (ErrorKind::BrokenPipe, Some(b.peer_addr()))
        );
        assert_bytes(&read_all(b).await, &pattern(WINDOW, 1));
    });
}

#[test]
fn bytes_arrive_if_the_writers_runtime_shuts_down_at_once() {
    each_at(|setup, any| {
        for is_in_task in [false, true] {
            let (ours, theirs) = (runtime(setup.private), runtime(true));
            let listener =
                theirs.block_on(async { Rig::new(setup, any).connector.listen(any).await });
            let listener = listener.unwrap();
            let address = listener.local_addr();
            let reader = theirs
                .spawn(async move { read_all(listener.accept_stream().await.unwrap()).await });
            ours.block_on(async {
                let mut stream =
                    Rig::new(setup, any).connector.connect_stream(address).await.unwrap();
                stream.write_all(&pattern(1 << 20, 1)).await.unwrap();
                if is_in_task {
                    tokio::spawn(read_all(stream));
                }
            });
            drop(ours);
            assert_bytes(&theirs.block_on(reader).unwrap(), &pattern(1 << 20, 1));
        }
    });
}

#[test]
fn vectored_writes_lines_and_empty_calls_work() {
    each_streams(async |mut a, mut b| {
        assert_eq!((a.write(b"").await.unwrap(), b.read(&mut []).await.unwrap()), (0, 0));
        assert!(!poll_once(pin!(b.read(&mut [0]))));
        let long = "x".repeat(WINDOW / 4);
        let mut slices = &mut [b"one\nt", &b""[..], b"wo\n", long.as_bytes()].map(IoSlice::new)[..];
        while !slices.is_empty() {
            let len = a.write_vectored(slices).await.unwrap();
            IoSlice::advance_slices(&mut slices, len);
        }
        drop(a);
        let mut lines = b.lines();
        for expected in [Some("one"), Some("two"), Some(&long[..]), None] {
            assert_eq!(lines.next_line().await.unwrap().as_deref(), expected);
        }
    });
}

#[test]
fn codec_runs_on_it() {
    each_streams(async |a, b| {
        let [mut a, b] = [a, b].map(|it| Framed::new(it, LengthDelimitedCodec::new()));
        let (sink, frames) = b.split();
        let echo = tokio::spawn(frames.map(|frame| frame.map(|it| it.freeze())).forward(sink));
        for len in [0, 1, 100, 3 * WINDOW] {
            a.send(&pattern(len, 0)[..]).await.unwrap();
            assert_bytes(&a.next().await.unwrap().unwrap(), &pattern(len, 0));
        }
        drop(a);
        echo.await.unwrap().unwrap();
    });
}

#[test]
fn bytes_survive_the_freeing_of_an_idle_streams_memory() {
    each_transport(|setup| {
        if setup.api == Api::Extended || !setup.device.is_soft() {
            return;
        }
        runtime(false).block_on(async {
            let (mut a, mut b) = Rig::new(setup, ([127, 0, 0, 1], 0).into()).streams().await;
            let bytes = pattern(1 << 20, 1);
            a.write_all(&bytes[..200_000]).await.unwrap();
            assert_eq!(b.read_u8().await.unwrap(), bytes[0]);
            sleep(Duration::from_millis(1300)).await;
            let rest = async {
                a.write_all(&bytes[200_000..]).await.unwrap();
                drop(a);
            };
            assert_bytes(&tokio::join!(read_all(b), rest).0, &bytes[1..]);
        });
    });
}
