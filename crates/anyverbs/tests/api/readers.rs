//! What a completion tells of any request: its kind, its numbers, its cause and its time.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyverbs::*;
use anyverbs_proto::Cause;
use anyverbs_proto::completion::status_name;

use crate::harness::*;

#[test]
fn receive_tells_what_consumed_it_with_its_length_and_immediate() {
    each_transport(|setup| {
        let ((mut a, mut b), target) = (setup.pair(), setup.exposed(9));
        for (request, expected) in [
            (SendRequest::send(b"abc"), (Operation::Receive, 3, None)),
            (SendRequest::send_with_imm(b"", 0), (Operation::Receive, 0, Some(0))),
            (
                SendRequest::send_with_imm(b"a", 0x0102_0304),
                (Operation::Receive, 1, Some(0x0102_0304)),
            ),
            (
                SendRequest::write_with_imm([1; 9], target.remote(), 5),
                (Operation::ReceiveWrite, 9, Some(5)),
            ),
        ] {
            b.qp.post_recv(setup.buffer(8)).unwrap();
            a.run(request).result().unwrap();
            let received = b.next();
            let Transfer { len, imm, .. } = received.result().unwrap();
            assert_eq!((received.operation(), len, imm), expected);
            assert_eq!((received.vendor_err(), received.timestamp()), (None, None));
            assert_eq!((received.datagram_info(), received.frame_info()), (None, None));
            assert_eq!((received.tag_info(), received.wallclock()), (None, None));
        }
    });
}

#[test]
fn failures_of_one_status_have_a_code_and_a_sentence_for_each_cause() {
    if is_card("its codes are its vendor's") {
        return;
    }
    each_transport(|setup| {
        let target = setup.buffer(8).expose(Access::WRITE).unwrap();
        let (addr, rkey) = (target.remote().addr(), target.remote().rkey());
        for (request, code, words) in [
            (SendRequest::write([1], RemoteMemory::new(addr, 1, rkey ^ 1)), 32, "no region"),
            (SendRequest::write([1], RemoteMemory::new(addr + 8, 1, rkey)), 34, "leaves its"),
            (SendRequest::read(setup.buffer(1), target.remote()), 35, "does not allow"),
        ] {
            let (mut a, _b) = setup.pair();
            let failed = a.run(request);
            assert_eq!(failed.vendor_err(), Some(code));
            assert_refused(failed.result(), ErrorKind::Completion(Status::RemoteAccess), &[words]);
        }
    });
}

#[test]
fn documentation_lists_each_of_soft0s_codes_and_no_other() {
    let page = include_str!("../../src/cq/vendor_err.md");
    let row = |code| {
        let cause = Cause::from_code(code)?;
        Some(format!("| {code} | {} | {cause} |", status_name(cause.status())))
    };
    let listed = page.lines().skip_while(|line| !line.starts_with("| Code |")).skip(2);
    let (listed, codes) = (Vec::from_iter(listed), Vec::from_iter((0..256).filter_map(row)));
    for row in &codes {
        assert!(listed.contains(&row.as_str()), "vendor_err.md lacks this row:\n{row}");
    }
    assert_eq!(listed.len(), codes.len());
}

fn each_with_clock(test: impl Fn(&Setup)) {
    each_transport(|setup| {
        if setup.api != Api::Classic && !setup.lacks("timestamps", |limits| limits.timestamps) {
            test(setup);
        }
    });
}

#[test]
fn times_are_those_of_completion_and_not_of_polling() {
    each_with_clock(|setup| {
        let cq = || setup.device.cq_builder(8).timestamps(true).wallclock(true).build().unwrap();
        let (mut a, mut b) = setup.pair_on([cq(), cq()]);
        let now = || (setup.device.now().unwrap(), SystemTime::now());
        b.qp.post_recv(RecvRequest::empty()).unwrap();
        // An event proves that the completion is there, without polling it.
        a.cq.arm().unwrap();
        b.cq.arm().unwrap();
        let before = now();
        a.qp.post_send(SendRequest::send(b"")).unwrap();
        for cq in [&a.cq, &b.cq] {
            cq.channel().next_event(PATIENCE).unwrap().unwrap();
        }
        let after = now();
        thread::sleep(2 * GLANCE);
        for completion in [a.next(), b.next()] {
            let (timestamp, wallclock) = (completion.timestamp(), completion.wallclock());
            assert!((before.0..=after.0).contains(&timestamp.unwrap()), "{completion:?}");
            // A card's clock follows the host's only roughly.
            let span = before.1 - GLANCE..=after.1 + GLANCE;
            assert!(span.contains(&wallclock.unwrap()), "{wallclock:?} is outside {span:?}");
        }
    });
}

#[test]
fn each_of_many_completions_has_its_own_time_unless_it_was_not_signaled() {
    each_with_clock(|setup| {
        let cq = setup.device.cq_builder(128).wallclock(true).build().unwrap();
        let ((mut a, _b), target) = (setup.pair_on([cq, setup.cq()]), setup.exposed(1));
        let write = || SendRequest::write([1], target.remote());
        let mut last = SystemTime::UNIX_EPOCH;
        for _ in 0..40 {
            a.qp.post_sends([write(), write()]).unwrap();
            let (unsignaled, signaled) = (a.next(), a.next());
            assert_eq!((unsignaled.wallclock(), signaled.timestamp()), (None, None));
            assert!(std::mem::replace(&mut last, signaled.wallclock().unwrap()) < last);
        }
    });
}

#[test]
fn devices_clock_runs_at_the_rate_that_it_states() {
    each_with_clock(|setup| {
        let (outer, first, inner) = (Instant::now(), setup.device.now().unwrap(), Instant::now());
        thread::sleep(Duration::from_millis(50));
        let (least, second, most) = (inner.elapsed(), setup.device.now().unwrap(), outer.elapsed());
        let span = least.mul_f64(0.99)..=most.mul_f64(1.01);
        assert!(span.contains(&(second - first)), "{:?} is outside {span:?}", second - first);
    });
}
