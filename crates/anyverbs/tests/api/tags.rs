//! Tag matching: expected and unexpected messages, eager and by rendezvous.

use anyverbs::*;

use crate::harness::*;

/// A sender, and a receiver that matches four tags and has four ordinary receives posted.
struct Rig<'a> {
    setup: &'a Setup,
    sender: Side,
    receiver: Side,
    srq: SharedReceiveQueue,
}

fn each_rig(test: impl Fn(Rig)) {
    each(|setup| {
        let cq = setup.device.cq_builder(64).tag_info(true).build();
        if setup.api == Api::Classic || setup.lacks("tag matching", |limits| limits.max_tags > 0) {
            return assert_refused(cq, ErrorKind::Unsupported, &["tag matching"]);
        }
        let cqs = [setup.cq(), cq.unwrap()];
        let mut srq = setup.pd.srq_builder(4).tag_matching(&cqs[1], 4).build().unwrap();
        srq.post_recvs(setup.buffer(4 * 64).into_chunks(64)).unwrap();
        let qps = [setup.pd.create_qp(&cqs[0]), setup.pd.qp_builder(&cqs[1]).srq(&srq).build()];
        let (sender, receiver) = join(qps.map(Result::unwrap), cqs, options());
        test(Rig { setup, sender, receiver, srq });
    });
}

fn message(header: TagHeader, payload: &[u8]) -> Vec<u8> {
    let mut bytes = [0; TagHeader::MAX_LEN];
    let len = header.write(&mut bytes).unwrap();
    [&bytes[..len], payload].concat()
}

impl Rig<'_> {
    /// Posts a tagged receive of `len` bytes, whose completion has the tag `name`.
    fn expect(&mut self, (tag, mask): (u64, u64), name: u64, len: usize) -> TagHandle {
        let request = RecvRequest::new(self.setup.buffer(len)).user_data(name);
        self.srq.post_tagged_recv(tag, mask, request).unwrap()
    }

    fn send(&mut self, header: TagHeader, payload: &[u8]) {
        let source = self.setup.filled(&message(header, payload));
        self.sender.run(SendRequest::send(source)).result().unwrap();
    }

    fn eager(&mut self, tag: u64, payload: &[u8]) {
        self.send(TagHeader::Eager { tag, context: !tag as u32 }, payload);
    }

    #[track_caller]
    fn assert_matches(&mut self, name: u64, tag: u64, payload: &[u8]) {
        let received = self.receiver.next();
        assert_eq!((received.operation(), received.user_data()), (Operation::TaggedReceive, name));
        assert_eq!(received.tag_info().map(|it| (it.tag, it.context)), Some((tag, !tag as u32)));
        assert_eq!(received.qp_num(), self.receiver.qp.qp_num());
        assert_eq!(received.result().unwrap().len, payload.len());
        assert_bytes(&received.into_buffer().unwrap(), payload);
    }

    #[track_caller]
    fn assert_unexpected(&mut self, tag: u64, payload: &[u8]) {
        let received = self.receiver.next();
        assert_eq!(
            (received.operation(), received.tag_info()),
            (Operation::ReceiveUnexpected, None)
        );
        let (header, message) =
            (TagHeader::Eager { tag, context: !tag as u32 }, received.into_buffer());
        assert_eq!(TagHeader::parse(&message.unwrap()).unwrap(), (header, payload));
    }

    fn cancel(&mut self, handle: TagHandle) -> Option<usize> {
        let buffers = self.srq.cancel_tagged_recv(handle, &mut self.receiver.cq).unwrap();
        buffers.map(|buffers| buffers[0].capacity())
    }
}

#[test]
fn message_fills_the_oldest_receive_that_its_tag_matches() {
    each_rig(|mut rig| {
        const HIGH: u64 = 0x0102_0304 << 32;
        rig.expect((HIGH | 1, !0), 1, 8);
        rig.expect((HIGH | 0x2ff, !0xff), 2, 50_000);
        rig.expect((0, 0), 3, 8);
        rig.expect((HIGH | 0x200, !0xff), 4, 8);
        let long = pattern(50_000, 1);
        let messages =
            [(2, HIGH | 0x242, &long[..]), (1, HIGH | 1, b"one"), (3, HIGH | 0x200, b"")];
        for (name, tag, payload) in messages.into_iter().chain([(4, HIGH | 0x201, &b"four"[..])]) {
            rig.eager(tag, payload);
            rig.assert_matches(name, tag, payload);
        }
        rig.receiver.assert_quiet();
        assert_eq!(rig.srq.recv_room(), 0);
    });
}

#[test]
fn message_without_a_match_or_a_tag_takes_an_ordinary_receive_whole() {
    each_rig(|mut rig| {
        rig.expect((1, !0), 1, 8);
        rig.eager(2, b"other");
        rig.assert_unexpected(2, b"other");
        rig.send(TagHeader::NoTag, &pattern(30, 1));
        let plain = rig.receiver.next();
        assert_eq!(plain.operation(), Operation::Receive);
        assert_eq!(plain.into_buffer().unwrap()[1..], pattern(30, 1));
        // It was posted before the unexpected message came.
        rig.eager(1, b"mine");
        rig.assert_matches(1, 1, b"mine");
    });
}

#[test]
fn new_receive_matches_nothing_until_unexpected_messages_are_reported() {
    each_rig(|mut rig| {
        rig.eager(1, b"first");
        rig.assert_unexpected(1, b"first");
        rig.expect((1, !0), 1, 8);
        rig.eager(1, b"second");
        rig.assert_unexpected(1, b"second");
        rig.srq.sync_unexpected(1).unwrap();
        rig.eager(1, b"third");
        rig.assert_unexpected(1, b"third");
        rig.srq.sync_unexpected(2).unwrap();
        rig.eager(1, b"fourth");
        rig.assert_matches(1, 1, b"fourth");
    });
}

#[test]
fn rendezvous_completes_once_with_the_payload_and_is_answered() {
    each_rig(|mut rig| {
        for len in [1, 300_000] {
            let payload = rig.setup.filled(&pattern(len, 1)).expose(Access::READ).unwrap();
            let (tag, context, source) = (9, !9, payload.remote());
            rig.expect((tag, !0), 1, 300_000);
            rig.sender.qp.post_recv(rig.setup.buffer(64)).unwrap();
            let request = message(TagHeader::Rendezvous { tag, context, source }, b"");
            rig.sender.qp.post_send(SendRequest::send(&request[..])).unwrap();
            rig.assert_matches(1, tag, &pattern(len, 1));

            let mut both = [rig.sender.next(), rig.sender.next()];
            both.sort_by_key(|it| it.operation() == Operation::Receive);
            let [_, answer] = both;
            let header = TagHeader::parse(&answer.into_buffer().unwrap()).unwrap().0;
            assert_eq!(header, TagHeader::Finished { tag, context });
            rig.receiver.assert_quiet();
        }
        rig.receiver.qp.post_send(SendRequest::send(b"own")).unwrap();
        rig.sender.qp.post_recv(rig.setup.buffer(8)).unwrap();
        assert_eq!(rig.receiver.next().result().unwrap().len, 3);
    });
}

#[test]
fn rendezvous_that_is_unexpected_or_too_long_is_left_to_the_program() {
    each_rig(|mut rig| {
        let payload = rig.setup.filled(&pattern(100, 1)).expose(Access::READ).unwrap();
        let request = |tag| TagHeader::Rendezvous { tag, context: 5, source: payload.remote() };
        rig.expect((1, !0), 1, 99);
        rig.send(request(1), b"");
        let incomplete = rig.receiver.next();
        assert_eq!(
            (incomplete.user_data(), incomplete.status()),
            (1, Status::RendezvousIncomplete)
        );
        assert_eq!(TagHeader::parse(&incomplete.into_buffers()[0]).unwrap().0, request(1));

        rig.send(request(2), b"more");
        let unexpected = rig.receiver.next();
        assert_eq!(unexpected.operation(), Operation::ReceiveUnexpected);
        let found = unexpected.into_buffer().unwrap();
        assert_eq!(TagHeader::parse(&found).unwrap(), (request(2), &b"more"[..]));
        let read = SendRequest::read(rig.setup.buffer(100), payload.remote());
        assert_bytes(&rig.receiver.run(read).into_buffer().unwrap(), &pattern(100, 1));
    });
}

#[test]
fn receive_can_be_cancelled_only_until_a_message_matches() {
    each_rig(|mut rig| {
        let (gone, matched) = (rig.expect((1, !0), 1, 11), rig.expect((2, !0), 2, 12));
        assert_eq!([rig.cancel(gone), rig.cancel(gone)], [Some(11), None]);
        rig.eager(2, b"two");
        // It may take the device's entry of either.
        rig.expect((3, !0), 3, 13);
        assert_eq!([rig.cancel(matched), rig.cancel(gone)], [None, None]);
        rig.assert_matches(2, 2, b"two");
        rig.eager(3, b"three");
        rig.assert_matches(3, 3, b"three");
        rig.eager(1, b"one");
        rig.assert_unexpected(1, b"one");
    });
}

#[test]
fn room_for_tags_comes_back_with_each_receive() {
    each_rig(|mut rig| {
        for round in 0..40 {
            let handles = [0, 1, 2, 3].map(|tag| rig.expect((tag, !0), round, 8));
            let full = rig.srq.post_tagged_recv(4, !0, rig.setup.buffer(8));
            let (error, buffers) = full.unwrap_err().into_parts();
            assert_eq!((error.kind(), buffers.len()), (ErrorKind::QueueFull, 1), "{error}");
            for (handle, tag) in handles.into_iter().zip(0..) {
                if (round + tag) % 2 == 0 {
                    assert_eq!(rig.cancel(handle), Some(8));
                } else {
                    rig.eager(tag, b"x");
                    rig.assert_matches(round, tag, b"x");
                }
            }
        }
    });
}

#[test]
fn payload_too_long_for_its_tagged_receive_fails_it() {
    each_rig(|mut rig| {
        rig.expect((1, !0), 7, 4);
        let long = message(TagHeader::Eager { tag: 1, context: 0 }, b"five!");
        rig.sender.qp.post_send(SendRequest::send(&long[..])).unwrap();
        let failed = rig.receiver.next();
        assert_eq!((failed.user_data(), failed.status()), (7, Status::LocalLength));
        assert_eq!(failed.into_buffers().len(), 1);
    });
}

#[test]
fn draining_returns_every_buffer_of_either_kind() {
    each_rig(|mut rig| {
        rig.expect((1, !0), 1, 8);
        rig.expect((2, !0), 2, 8);
        rig.eager(2, b"two");
        let Rig { receiver: Side { qp, mut cq }, srq, .. } = rig;
        let (qp, taken) = qp.drain([&mut cq]).unwrap();
        assert_eq!(
            Vec::from_iter(taken.iter().map(|it| (it.user_data(), it.status()))),
            [(2, Status::Success)]
        );
        drop(qp);
        let left = srq.drain().unwrap();
        assert_eq!(Vec::from_iter(left.iter().map(Completion::user_data)), [0, 0, 0, 0, 1]);
        assert_eq!(left.into_iter().flat_map(Completion::into_buffers).count(), 5);
        assert!(cq.poll().unwrap().is_none());
    });
}

#[test]
fn parts_that_do_not_belong_together_are_refused() {
    each_rig(|mut rig| {
        const INVALID: ErrorKind = ErrorKind::InvalidInput;
        let (pd, mut plain) = (&rig.setup.pd, rig.setup.cq());
        let build = |cq, max_tags| pd.srq_builder(1).tag_matching(cq, max_tags).build();
        assert_refused(build(&plain, 1), INVALID, &["tag_info"]);
        assert_refused(build(&rig.receiver.cq, 0), INVALID, &["max_tags is 0"]);
        assert_refused(build(&rig.receiver.cq, u32::MAX), INVALID, &["max_tags is 4294967295"]);
        assert_refused(pd.qp_builder(&plain).srq(&rig.srq).build(), INVALID, &["tag matching"]);
        let untagged =
            pd.srq_builder(1).build().unwrap().post_tagged_recv(0, 0, rig.setup.buffer(1));
        assert_refused(untagged, INVALID, &["without `tag_matching`"]);
        let handle = rig.expect((1, !0), 1, 8);
        assert_refused(rig.srq.cancel_tagged_recv(handle, &mut plain), INVALID, &["another"]);
    });
}

#[test]
fn header_has_the_layout_that_cards_read() {
    let source = RemoteMemory::new(0x1112_1314_1516_1718, 0x3132_3334, 0x2122_2324);
    let header = TagHeader::Rendezvous { tag: 0x0102_0304_0506_0708, context: 0x0a0b_0c0d, source };
    let bytes = message(header, b"");
    let text: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(text, "010000000a0b0c0d010203040506070811121314151617182122232431323334");
    assert_eq!(TagHeader::parse(&bytes).unwrap(), (header, &[][..]));
    for (bad, words) in [(&bytes[..31], "takes 32 bytes"), (&[], "has 0"), (&[4; 16], "is 4")] {
        assert_refused(TagHeader::parse(bad), ErrorKind::InvalidInput, &[words]);
    }
    assert_refused(header.write(&mut [0; 31]), ErrorKind::InvalidInput, &["at most 31"]);
}

#[test]
fn cancellation_never_takes_an_earlier_queues_completion_for_its_own() {
    each_rig(|Rig { setup, .. }| {
        let mut cq = setup.device.cq_builder(256).tag_info(true).build().unwrap();
        for _ in 0..8 {
            let mut srq = setup.pd.srq_builder(1).tag_matching(&cq, 1).build().unwrap();
            let handle = srq.post_tagged_recv(1, !0, setup.buffer(8)).unwrap();
            assert!(srq.cancel_tagged_recv(handle, &mut cq).unwrap().is_some());
        }
        // The deletions' completions are unpolled, and the next receive is cancelled in mid-message.
        let mut srq = setup.pd.srq_builder(1).tag_matching(&cq, 1).build().unwrap();
        let cqs = [setup.cq(), cq];
        let qps = [setup.pd.create_qp(&cqs[0]), setup.pd.qp_builder(&cqs[1]).srq(&srq).build()];
        let (sender, receiver) = join(qps.map(Result::unwrap), cqs, options());
        let mut rig = Rig { setup, sender, receiver, srq: srq.clone() };
        let len = if setup.way == Way::Udp { 1 << 20 } else { 8 << 20 };
        let handle = srq.post_tagged_recv(1, !0, setup.buffer(len)).unwrap();
        let (header, payload) = (TagHeader::Eager { tag: 1, context: !1 }, pattern(len, 1));
        let source = setup.filled(&message(header, &payload));
        rig.sender.qp.post_send(SendRequest::send(source)).unwrap();
        drop(rig.sender.cq.wait_timeout(std::time::Duration::from_millis(1)).unwrap());
        match srq.cancel_tagged_recv(handle, &mut rig.receiver.cq).unwrap() {
            Some(buffers) => assert!(buffers[0][..] == vec![0; len], "a message had matched it"),
            None => rig.assert_matches(0, 1, &payload),
        }
    });
}
