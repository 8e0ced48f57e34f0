//! A ring's slots and bulk area, and the request for a long message's other half.

use std::convert::Infallible;
use std::rc::Rc;

use anyverbs_sys::IBV_WR_SEND;
use loom::cell::Cell;

use crate::check::{beside, check, zeroed};
use crate::os::Span;
use crate::shm::copy_request::CopyRequest;
use crate::shm::record::{Header, Record};
use crate::shm::ring::{FRAGMENT, Producer};
use crate::shm::segment::{AckWord, RxSegment};
use crate::types::Sge;

/// Publishes a SEND of `len` bytes, for which `write` stands. Returns false if the ring is full.
pub(crate) fn push(
    producer: &mut Producer,
    to: &RxSegment,
    len: u32,
    ack: u32,
    write: impl FnOnce(),
) -> bool {
    let (ring, header) = (&to.requests, Header::new(IBV_WR_SEND, false, 0));
    let fill = |_: Span| {
        write();
        Ok::<_, Infallible>(())
    };
    let Ok(is_sent) = match len {
        0 => producer.push_eager(ring, (header, 0, ack), fill),
        _ => producer.push_bulk(ring, (header, &Record { len, ..Record::default() }, ack), fill),
    };
    is_sent
}

#[test]
fn messages_are_whole_and_in_order() {
    check(6, &["publish store", "peek load"], || {
        let shared = (zeroed::<RxSegment>(), Rc::new([Cell::new(0), Cell::new(0)]));
        let sender = beside(&shared, |(segment, payloads)| {
            let mut producer = Producer::new();
            for (payload, number) in payloads.iter().zip(1..) {
                assert!(push(&mut producer, &segment, 0, 10 * number, || payload.set(number)));
            }
        });
        let (segment, payloads) = shared;
        for (payload, number) in payloads.iter().zip(1..) {
            let Some((_, acknowledgement)) = segment.requests.peek(number - 1) else { break };
            assert_eq!((payload.get(), acknowledgement), (number, 10 * number));
        }
        sender.join().unwrap();
    });
}

/// Fills the ring with messages of `len` bulk bytes. One more takes the first one's place as soon
/// as the ACK word allows.
fn overtake(len: u32) {
    let shared = (zeroed::<RxSegment>(), zeroed::<RxSegment>(), Rc::new(Cell::new("first")));
    let (theirs, ours, payload) = &shared;
    let mut producer = Producer::new();
    while push(&mut producer, theirs, len, 0, || ()) {}
    let receiver = beside(&shared, |(segment, senders, payload)| {
        assert!(segment.requests.peek(0).is_some());
        assert_eq!(payload.get(), "first");
        senders.store_ack(AckWord::from_bits(1));
    });
    producer.acknowledge(AckWord::from_bits(ours.ack()).requests);
    push(&mut producer, theirs, len, 0, || payload.set("next"));
    receiver.join().unwrap();
}

#[test]
fn a_slot_is_filled_again_only_after_it_was_read() {
    check(520, &["store_ack store", "ack load"], || overtake(0));
}

#[test]
fn the_bulk_area_is_filled_again_only_after_it_was_read() {
    check(80, &["store_ack store", "ack load"], || overtake(FRAGMENT));
}

#[test]
fn a_copy_request_is_served_by_one_side() {
    check(5, &["open store", "peek load", "advance update", "outcome load"], || {
        let shared = (zeroed::<CopyRequest>(), Rc::new(Cell::new(0)));
        let sender = beside(&shared, |(request, copies)| {
            if let Some((id, [source, target])) = request.peek()
                && request.take(id)
            {
                assert_eq!((source.addr, target.addr), (1, 2));
                copies.set(copies.get() + 1);
                request.end(id, true);
            }
        });
        let (request, copies) = shared;
        let [source, target] = [1, 2].map(|addr| Sge { addr, ..Sge::default() });
        let id = request.open(source, target);
        if request.withdraw(id) {
            copies.set(copies.get() + 1);
        } else if let Some(is_done) = request.outcome(id) {
            assert!(is_done && copies.get() == 1);
        }
        sender.join().unwrap();
        assert_eq!(copies.get(), 1);
    });
}
