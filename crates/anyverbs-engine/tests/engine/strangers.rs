//! Whoever connects without a ticket learns nothing, and keeps nobody out.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyverbs_support::open_descriptors;

use crate::harness::*;

const GREETING: usize = 16;

fn connect(engine: &Engine) -> TcpStream {
    let stream = TcpStream::connect(engine.local_addr().unwrap()).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).map(|()| stream).unwrap()
}

fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

/// Everything that the engine says until it hangs up.
fn answer_to(engine: &Engine, input: &[u8]) -> Vec<u8> {
    let (mut stream, mut answer) = (connect(engine), Vec::new());
    let _ = stream.write_all(input);
    let ended = stream.read_to_end(&mut answer);
    assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    answer
}

#[test]
fn stranger_gets_only_the_greeting_and_refusals() {
    let engine = Way::Direct.engine();
    let _lease = zeroed(&engine, PAGE).lease(0..PAGE, Access::WRITE).unwrap();
    let (hello, proof) = (frame(&[0, 7]), [&[1][..], &[0; 16], &[0]].concat());
    let junk =
        [b"GET / HTTP/1.1\r\n\r\n".to_vec(), vec![0xff; 100_000], frame(&[0; 65]), frame(&[])];
    // Each other request, with the first lease's number.
    let others =
        (2..12).map(|kind| [hello.clone(), frame(&[&[kind][..], &proof].concat())].concat());
    for input in junk.into_iter().chain(others) {
        assert!(answer_to(&engine, &input).len() <= GREETING);
    }
    let guesses = [hello, frame(&[&[1][..], &proof].concat()).repeat(256)].concat();
    let refusal = frame(&[&[2][..], &proof, &[0]].concat());
    assert!(answer_to(&engine, &guesses)[GREETING..] == refusal.repeat(256));
    assert!(engine.explain().holders.is_empty());
}

#[test]
fn flood_of_silent_connections_is_bounded_and_stops_nobody() {
    alone(NO_VARIABLES, || {
        let (owner, holder) = (Way::Direct.engine(), Way::Direct.engine());
        let (lease, before) = (mailbox(&owner), open_descriptors());
        let mut flood = Vec::from_iter((0..500).map(|_| connect(&owner)));
        for stream in &mut flood {
            // The start of a message that never ends.
            let _ = stream
                .read_exact(&mut [0; GREETING])
                .and_then(|()| stream.write_all(&[0, 0, 0, 9, 0]));
        }
        wait_until(|| open_descriptors() - before - flood.len(), |&theirs| theirs <= 128);
        holder.notify(&lease.ticket(), "through").wait().unwrap();
        assert_eq!(soon(lease.notice()).unwrap(), b"through");
        assert!(flood.iter().all(|mut stream| {
            stream
                .read(&mut [0])
                .map_or_else(|it| it.kind() != std::io::ErrorKind::WouldBlock, |len| len == 0)
        }));
    });
}
