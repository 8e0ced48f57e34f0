//! Polling a batch as views, and reposting its receives in place.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;
use std::{mem, thread};

use anyverbs::marker::{Sends, Ud};
use anyverbs::*;

use crate::harness::*;
use crate::refusals::{assert_released, each_fallible, refuse};

/// Gives the next `count` completions to `look`, and leaves the others.
#[track_caller]
fn view(cq: &mut CompletionQueue, mut count: usize, mut look: impl FnMut(CompletionRef)) {
    let start = Instant::now();
    while count > 0 {
        assert!(start.elapsed() < PATIENCE, "{count} completions never came");
        let mut batch = cq.wait_batch(PATIENCE).unwrap();
        while count > 0
            && let Some(completion) = batch.next()
        {
            look(completion);
            count -= 1;
        }
    }
}

fn pair(setup: &Setup, depth: u32) -> (Side, Side) {
    setup.pair_with(options(), |builder| builder.max_recv_wr(depth))
}

fn numbered(setup: &Setup, count: u64) -> impl ExactSizeIterator<Item = RecvRequest> {
    (0..count as u32).map(|number| RecvRequest::new(setup.buffer(16)).user_data(number.into()))
}

fn say(side: &mut Side, text: &[u8]) {
    side.run(SendRequest::send(text)).result().unwrap();
}

fn drained<T: Sends>(Side { qp, mut cq }: Side<T>) -> Vec<(u64, Status, usize)> {
    outcomes(qp.drain([&mut cq]).unwrap().1)
}

fn outcomes(completions: Vec<Completion>) -> Vec<(u64, Status, usize)> {
    let outcome = |it: Completion| (it.user_data(), it.status(), it.into_buffers().len());
    let mut outcomes: Vec<_> = completions.into_iter().map(outcome).collect();
    outcomes.sort_by_key(|it| it.0);
    outcomes
}

fn flushed(count: u64) -> Vec<(u64, Status, usize)> {
    (0..count).map(|number| (number, Status::Flushed, 1)).collect()
}

#[test]
fn reposted_receives_keep_their_buffers_and_user_data() {
    each(|setup| {
        // A full ring, a full queue that is smaller than its ring, and a queue that is not full.
        for (depth, posted) in [(4, 4), (3, 3), (8, 5)] {
            let (mut a, mut b) = pair(setup, depth);
            b.qp.post_recvs(numbered(setup, posted)).unwrap();
            let (mut addresses, mut seen) = (vec![None; posted as usize], 0);
            for round in 0..12 {
                let count = round % 3 + 1;
                (0..count).for_each(|at| say(&mut a, &pattern(at + 1, round as u8)));
                let mut len = 0;
                view(&mut b.cq, count, |completion| {
                    len += 1;
                    let (bytes, number) = (completion.bytes().unwrap(), seen % posted);
                    assert_eq!(bytes, pattern(len, round as u8));
                    assert_eq!(
                        (completion.user_data(), completion.qp_num()),
                        (number, b.qp.qp_num())
                    );
                    assert_eq!(
                        *addresses[number as usize].get_or_insert(bytes.as_ptr()),
                        bytes.as_ptr()
                    );
                    seen += 1;
                });
                assert_eq!(b.qp.recv_room() as u64, u64::from(depth) - posted);
                assert_eq!([(); 2].map(|()| b.qp.repost_recvs().unwrap()), [count, 0]);
            }
            assert_eq!(drained(b), flushed(posted));
        }
    });
}

#[test]
fn views_mix_with_owned_completions_and_new_receives() {
    each_transport(|setup| {
        let (mut a, mut b) = pair(setup, 4);
        let (mut posted, mut kept, mut spare) = (VecDeque::new(), Vec::new(), Vec::new());
        spare.extend((0..4).map(|_| setup.buffer(16)));
        let mut random = 1_u32;
        for step in 0..400_u64 {
            random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            match (random >> 24) % 6 {
                0 => {
                    assert_eq!(b.qp.repost_recvs().unwrap(), kept.len());
                    posted.extend(kept.drain(..));
                }
                1 | 2 => {
                    let Some(buffer) = spare.pop() else { continue };
                    posted.extend(kept.drain(..).chain([(step, buffer.as_ptr())]));
                    b.qp.post_recv(RecvRequest::new(buffer).user_data(step)).unwrap();
                }
                way => {
                    let Some(expected) = posted.pop_front() else { continue };
                    say(&mut a, &step.to_ne_bytes());
                    let check = |completion: &Completion| {
                        let bytes = completion.bytes().unwrap();
                        assert_eq!((completion.user_data(), bytes.as_ptr()), expected);
                        assert_eq!(bytes, step.to_ne_bytes());
                    };
                    let mut owned = (way == 3).then(|| b.next());
                    view(&mut b.cq, usize::from(way != 3), |completion| {
                        check(&completion);
                        owned = (way == 4).then(|| completion.into_owned());
                    });
                    owned.iter().for_each(check);
                    match owned {
                        Some(completion) => spare.push(completion.into_buffer().unwrap()),
                        None => kept.push(expected),
                    }
                }
            }
            assert_eq!(b.qp.recv_room(), spare.len());
        }
        assert_eq!(drained(b).len(), 4 - spare.len());
    });
}

#[test]
fn one_receive_can_be_taken_out_of_the_middle_of_a_batch() {
    each_transport(|setup| {
        let (mut a, mut b) = pair(setup, 4);
        b.qp.post_recvs(numbered(setup, 4)).unwrap();
        (0..4).for_each(|_| say(&mut a, b"first"));
        let mut taken = None;
        view(&mut b.cq, 4, |it| {
            taken = taken.take().or((it.user_data() == 1).then(|| it.into_owned()))
        });
        assert_eq!(b.qp.repost_recvs().unwrap(), 3);
        (0..3).for_each(|_| say(&mut a, b"second"));
        assert_eq!([(); 3].map(|()| b.next().user_data()), [0, 2, 3]);
        assert_eq!(&taken.unwrap().into_buffer().unwrap()[..], b"first");
    });
}

#[test]
fn receive_is_not_reposted_while_it_is_viewed() {
    each_transport(|setup| {
        let (mut a, mut b) = pair(setup, 1);
        b.qp.post_recv(setup.buffer(8)).unwrap();
        say(&mut a, b"first");
        a.qp.post_send(SendRequest::send(b"second")).unwrap();
        view(&mut b.cq, 1, |completion| {
            let bytes = completion.bytes().unwrap();
            assert_eq!((b.qp.repost_recvs().unwrap(), b.qp.recv_room()), (0, 0));
            a.assert_quiet();
            assert_eq!(bytes, b"first");
        });
        assert_eq!(b.qp.repost_recvs().unwrap(), 1);
        assert_eq!(b.next().bytes().unwrap(), b"second");
    });
}

#[test]
fn leaks_and_panics_lose_no_receive() {
    each_transport(|setup| {
        let (mut a, mut b) = pair(setup, 4);
        b.qp.post_recvs(numbered(setup, 4)).unwrap();
        (0..4).for_each(|_| say(&mut a, b"text"));
        let mut batch = b.cq.wait_batch(PATIENCE).unwrap();
        assert_eq!(batch.next().unwrap().user_data(), 0);
        mem::forget(batch);
        assert_eq!(b.qp.repost_recvs().unwrap(), 0);

        let mut batch = b.cq.wait_batch(PATIENCE).unwrap();
        let owned = batch.next().unwrap().into_owned();
        mem::forget(batch);
        assert_eq!((owned.user_data(), owned.bytes().unwrap()), (0, &b"text"[..]));

        view(&mut b.cq, 1, |completion| assert_eq!(completion.user_data(), 1));
        let fail = || view(&mut b.cq, 1, |_| panic::resume_unwind(Box::new(())));
        panic::catch_unwind(AssertUnwindSafe(fail)).unwrap_err();
        assert_eq!(b.qp.repost_recvs().unwrap(), 2);
        let left = [(1, Status::Flushed, 1), (2, Status::Flushed, 1), (3, Status::Success, 1)];
        assert_eq!(drained(b), left);
    });
}

#[test]
fn view_outlives_its_queue_pair_and_buffers_are_freed_afterwards() {
    each_transport(|setup| {
        let (mut a, Side { mut qp, mut cq }) = pair(setup, 2);
        let mut witness = setup.pd.register(vec![0_u8; 24]).unwrap();
        qp.post_recvs(witness.split_off(8).into_chunks(8)).unwrap();
        [b"one", b"two"].into_iter().for_each(|text| say(&mut a, text));
        view(&mut cq, 1, |completion| assert_eq!(completion.bytes().unwrap(), b"one"));
        let mut qp = Some(qp);
        view(&mut cq, 1, |completion| {
            qp = None;
            assert_eq!(completion.bytes().unwrap(), b"two");
        });
        assert!(cq.poll_batch().unwrap().next().is_none());
        assert_released(witness);
    });
}

#[test]
fn failed_receives_stay_until_a_drain_returns_them() {
    each_transport(|setup| {
        let (_a, mut b) = pair(setup, 4);
        b.qp.post_recvs(numbered(setup, 3)).unwrap();
        b.qp.set_error().unwrap();
        view(&mut b.cq, 2, |completion| {
            assert_refused(completion.bytes(), ErrorKind::Completion(Status::Flushed), &[]);
        });
        let (qp, completions) = b.qp.drain([&mut b.cq]).unwrap();
        assert_eq!((outcomes(completions), qp.recv_room()), (flushed(3), 4));
    });
}

#[test]
fn every_kind_of_receive_is_reposted() {
    each_transport(|setup| {
        let (mut a, mut b) = setup.pair_with(options(), |it| it.max_recv_wr(3).max_recv_sge(2));
        let (exposed, target) = (setup.exposed(8), setup.exposed(8));
        let pieces = vec![setup.buffer(2), setup.buffer(2)];
        b.qp.post_recvs([pieces.into(), exposed.range(2..6).into(), RecvRequest::empty()]).unwrap();
        for text in [b"abcd", b"efgh", b"ijkl"] {
            (0..2).for_each(|_| say(&mut a, text));
            a.run(SendRequest::write_with_imm(text, target.remote(), 7)).result().unwrap();
            view(&mut b.cq, 2, |completion| {
                assert_eq!(completion.result().unwrap().len, 4);
                assert_refused(completion.bytes(), ErrorKind::InvalidInput, &["one `Buffer`"]);
            });
            view(&mut b.cq, 1, |it| {
                assert_eq!(
                    (it.operation(), it.result().unwrap().imm),
                    (Operation::ReceiveWrite, Some(7))
                );
            });
            assert_eq!(contents(&exposed), [&[0; 2], &text[..], &[0; 2]].concat());
            assert_eq!(b.qp.repost_recvs().unwrap(), 3);
        }
        say(&mut a, b"xyz");
        let pieces = b.next().into_buffers();
        assert_eq!([&pieces[0][..], &pieces[1][..]], [&b"xy"[..], b"z"]);
    });
}

#[test]
fn send_requests_are_viewed_in_order_without_the_quiet_ones() {
    each_transport(|setup| {
        let (mut a, _b) = setup.pair();
        let exposed = setup.exposed(4);
        let write = |number| SendRequest::write(b"data", exposed.remote()).user_data(number);
        let read = SendRequest::read(setup.buffer(4), exposed.remote()).user_data(2);
        a.qp.post_sends([write(0).quiet(true), write(1), read]).unwrap();
        view(&mut a.cq, 1, |completion| assert_eq!(completion.user_data(), 1));
        view(&mut a.cq, 1, |completion| {
            assert_eq!(completion.bytes().unwrap(), b"data");
            assert_eq!(&completion.into_owned().into_buffer().unwrap()[..], b"data");
        });
        assert_eq!(a.qp.send_room(), a.qp.capacity().max_send_wr as usize);
    });
}

#[test]
fn one_thread_views_while_another_reposts() {
    const MESSAGES: u64 = 2000;
    each_transport(|setup| {
        let (mut a, Side { mut qp, mut cq }) = pair(setup, 8);
        qp.post_recvs(numbered(setup, 8)).unwrap();
        thread::scope(|scope| {
            let viewer = scope.spawn(|| {
                let mut numbers = 0_u64..;
                view(&mut cq, MESSAGES as usize, |completion| {
                    assert_eq!(completion.bytes().unwrap(), numbers.next().unwrap().to_ne_bytes());
                });
            });
            let mut room = 8;
            for number in 0..MESSAGES {
                while room == 0 && !viewer.is_finished() {
                    room += qp.repost_recvs().unwrap();
                    thread::yield_now();
                }
                say(&mut a, &number.to_ne_bytes());
                room = room - 1 + qp.repost_recvs().unwrap();
            }
        });
    });
}

#[test]
fn refused_repost_gives_the_buffers_back() {
    each_fallible(|setup| {
        let (mut a, mut b) = pair(setup, 2);
        b.qp.post_recvs(numbered(setup, 2)).unwrap();
        (0..2).for_each(|_| say(&mut a, b"text"));
        view(&mut b.cq, 2, |completion| assert_eq!(completion.status(), Status::Success));
        refuse(setup, "ibv_post_recv", [1]);
        let (error, buffers) = b.qp.repost_recvs().unwrap_err().into_parts();
        assert_eq!((error.raw_os_error(), buffers.len()), (Some(libc::EIO), 2));
        assert_eq!((b.qp.recv_room(), b.qp.repost_recvs().unwrap()), (2, 0));
        a.assert_reaches(&mut b);
    });
}

#[test]
fn shared_receives_are_reposted_and_drained() {
    each_having(
        "shared receive queues",
        |limits| limits.max_srq > 0,
        |setup| {
            let mut srq = setup.pd.srq_builder(2).build().unwrap();
            let cqs = [setup.cq(), setup.cq()];
            let server = setup.pd.qp_builder(&cqs[1]).srq(&srq).build().unwrap();
            let (mut a, mut b) =
                join([setup.pd.create_qp(&cqs[0]).unwrap(), server], cqs, options());
            srq.post_recvs(numbered(setup, 2)).unwrap();
            for round in 0..5 {
                assert_eq!(srq.repost_recvs().unwrap(), usize::from(round > 0));
                say(&mut a, &[round]);
                view(&mut b.cq, 1, |it| {
                    assert_eq!((it.bytes().unwrap(), it.qp_num()), (&[round][..], b.qp.qp_num()))
                });
                assert_eq!(srq.recv_room(), 0);
                assert_refused(srq.post_recv(setup.buffer(8)), ErrorKind::QueueFull, &[]);
            }
            assert_eq!(drained(b), []);
            assert_eq!(outcomes(srq.drain().unwrap()), flushed(2));
        },
    );
}

#[test]
fn datagram_receives_are_reposted_and_drained() {
    each_with(QpType::Ud, |setup| {
        let [mut a, mut b] = [setup.cq(), setup.cq()]
            .map(|cq| Side { qp: setup.pd.qp_builder_for::<Ud>(&cq).build().unwrap(), cq });
        let to = setup.pd.create_ah(&b.qp.address()).unwrap();
        b.qp.post_recvs(numbered(setup, 2)).unwrap();
        for round in 0..5 {
            assert_eq!(b.qp.repost_recvs().unwrap(), usize::from(round > 0));
            a.run(SendRequest::send_to([round], &to)).result().unwrap();
            view(&mut b.cq, 1, |completion| {
                assert_eq!(completion.bytes().unwrap(), [round]);
                assert_eq!(completion.result().unwrap().sender.unwrap().qp_num, a.qp.qp_num());
            });
        }
        assert_eq!(drained(b), flushed(2));
    });
}

#[test]
fn views_have_timestamps() {
    each_having(
        "completion timestamps",
        |limits| limits.timestamps,
        |setup| {
            if setup.api == Api::Classic {
                return;
            }
            let cqs =
                [(); 2].map(|()| setup.device.cq_builder(64).timestamps(true).build().unwrap());
            let (mut a, mut b) = setup.pair_on(cqs);
            b.qp.post_recvs(numbered(setup, 3)).unwrap();
            let mut last = setup.device.now().unwrap();
            (0..3).for_each(|_| say(&mut a, b"text"));
            view(&mut b.cq, 3, |completion| {
                let time = completion.timestamp().unwrap();
                assert!(mem::replace(&mut last, time) <= time);
            });
        },
    );
}
