//! Quiet requests succeed unseen, fail aloud, and never starve their queue.

use anyverbs::*;

use crate::harness::*;

#[test]
fn only_the_request_that_is_not_quiet_completes() {
    each(|setup| {
        let (mut a, _b) = setup.pair();
        let target = setup.exposed(8);
        let write = |n: u8| {
            let remote = target.remote().slice(usize::from(n)..).unwrap();
            SendRequest::write([n + 1], remote).user_data(n.into()).quiet(n != 2)
        };
        a.qp.post_sends((0..4).map(write)).unwrap();
        assert_eq!(a.next().user_data(), 2);
        eventually(|| {
            assert!(a.cq.poll().unwrap().is_none());
            (a.qp.send_room() == 16).then_some(())
        });
        assert_eq!(contents(&target), [1, 2, 3, 4, 0, 0, 0, 0]);
    });
}

#[test]
fn polling_makes_room_in_a_queue_of_quiet_requests() {
    each(|setup| {
        for depth in [1, 2, 7] {
            let (mut a, _b) = setup.pair_with(options(), |qp| qp.max_send_wr(depth));
            let target = setup.exposed(8);
            for n in 1..=40_u64 {
                eventually(|| {
                    assert!(a.cq.poll().unwrap().is_none());
                    (a.qp.send_room() > 0).then_some(())
                });
                let request = SendRequest::write(n.to_ne_bytes(), target.remote());
                a.qp.post_send(request.quiet(true)).unwrap();
            }
            eventually(|| (contents(&target) == 40_u64.to_ne_bytes()).then_some(()));
        }
    });
}

#[test]
fn quiet_request_that_fails_completes() {
    each(|setup| {
        let (mut a, _b) = setup.pair();
        let target = setup.exposed(8);
        let good = target.remote();
        let bad = RemoteMemory::new(good.addr() + 8, 8, good.rkey());
        let write = |(tag, remote)| SendRequest::write(b"x", remote).user_data(tag).quiet(true);
        a.qp.post_sends([(1, good), (2, bad)].map(write)).unwrap();
        let failed = a.next();
        assert_eq!((failed.user_data(), failed.status()), (2, Status::RemoteAccess));
    });
}

#[test]
fn request_with_a_buffer_cannot_be_quiet() {
    each(|setup| {
        let (mut a, _b) = setup.pair();
        let target = setup.exposed(8);
        let request = SendRequest::write(setup.filled(b"kept"), target.remote()).quiet(true);
        assert_eq!(&a.run(request).into_buffer().unwrap()[..], b"kept");
    });
}

#[test]
fn prompt_conversation_keeps_every_message_and_completion() {
    const TURNS: u64 = 300;
    // Spinning, unlike waiting, keeps the queue unarmed, so acknowledgements ride on replies.
    let spin = |side: &mut Side| loop {
        match side.cq.poll().unwrap() {
            Some(completion) => break completion,
            None => std::thread::yield_now(),
        }
    };
    each(|setup| {
        let talk = |mut side: Side, opens: bool| {
            side.qp.post_recvs(setup.buffer(4 * 8).into_chunks(8)).unwrap();
            let (mut said, mut sent, mut heard) = (0, 0, 0);
            while sent < TURNS || heard < TURNS {
                if said < TURNS && said < heard + u64::from(opens) && side.qp.send_room() > 0 {
                    side.qp
                        .post_send(SendRequest::send(said.to_ne_bytes()).user_data(said))
                        .unwrap();
                    said += 1;
                }
                let completion = spin(&mut side);
                if completion.operation() == Operation::Send {
                    assert_eq!(
                        (completion.user_data(), completion.status()),
                        (sent, Status::Success)
                    );
                    sent += 1;
                } else {
                    let message = completion.into_buffer().unwrap();
                    assert_eq!(message[..], heard.to_ne_bytes());
                    side.qp.post_recv(message).unwrap();
                    heard += 1;
                }
            }
            side
        };
        let (a, b) = setup.pair();
        std::thread::scope(|scope| {
            let peer = scope.spawn(|| talk(b, false));
            drop((talk(a, true), peer.join().unwrap()));
        });
    });
}

#[test]
fn batch_as_long_as_the_queue_fits_after_any_number_of_quiet_requests() {
    each_transport(|setup| {
        let target = setup.exposed(8);
        let write = || SendRequest::write(b"x", target.remote());
        for depth in [1, 2, 7, 16] {
            let (mut a, _b) = setup.pair_with(options(), |qp| qp.max_send_wr(depth));
            let depth = depth as usize;
            for quiet in 1..=depth {
                a.qp.post_sends((0..quiet).map(|_| write().quiet(true))).unwrap();
                eventually(|| {
                    assert!(a.cq.poll().unwrap().is_none());
                    (a.qp.send_room() == depth).then_some(())
                });
                // The room is there for a batch and for single requests alike, and no more.
                let batch = if quiet % 2 == 0 { 1 } else { depth };
                for _ in 0..depth / batch {
                    a.qp.post_sends((0..batch).map(|_| write())).unwrap();
                }
                assert_refused(a.qp.post_send(write()), ErrorKind::QueueFull, &["max_send_wr"]);
                (0..depth).for_each(|_| assert_eq!(a.next().status(), Status::Success));
            }
        }
    });
}
