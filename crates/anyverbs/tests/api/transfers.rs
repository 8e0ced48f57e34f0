//! Each operation moves the right bytes, in the right order.

use std::sync::atomic::Ordering;

use anyverbs::*;

use crate::harness::*;

/// Sizes on both sides of where a device changes method. A card may be slow, and gets less.
fn sizes(setup: &Setup) -> impl Iterator<Item = usize> {
    let huge = setup.device.is_soft().then_some(3 << 20);
    [0, 1, 48, 49, 112, 113, 2047, 2048, 4097, (32 << 10) + 1, 300 << 10].into_iter().chain(huge)
}

/// `bytes` between the zeros that show a stray write.
fn framed(bytes: &[u8]) -> Vec<u8> {
    [&[0; 3], bytes, &[0; 5]].concat()
}

#[test]
fn send_delivers_its_bytes_and_immediate_and_no_more() {
    each(|setup| {
        let (mut a, mut b) = setup.pair();
        for (len, imm) in sizes(setup).flat_map(|len| [(len, None), (len, Some(0x0102_0304))]) {
            let bytes = pattern(len, 1);
            b.qp.post_recv(RecvRequest::new(setup.buffer(len + 8)).user_data(u64::MAX)).unwrap();
            let request = match imm {
                Some(imm) => SendRequest::send_with_imm(setup.filled(&bytes), imm),
                None => SendRequest::send(setup.filled(&bytes)),
            };
            let sent = a.run(request.user_data(7));
            assert_eq!(
                (sent.operation(), sent.user_data(), sent.qp_num()),
                (Operation::Send, 7, a.qp.qp_num())
            );
            assert_bytes(&sent.into_buffer().unwrap(), &bytes);

            let received = b.next();
            assert_eq!(
                (received.operation(), received.user_data()),
                (Operation::Receive, u64::MAX)
            );
            let transfer = received.result().unwrap();
            assert_eq!((transfer.len, transfer.imm), (len, imm));
            let mut buffer = received.into_buffer().unwrap();
            assert_bytes(&buffer, &bytes);
            buffer.set_len(len + 8);
            assert_eq!(buffer[len..], [0; 8]);
        }
    });
}

#[test]
fn write_changes_only_its_range() {
    each(|setup| {
        let (mut a, mut b) = setup.pair();
        for len in sizes(setup) {
            let (bytes, target) = (pattern(len, 2), setup.exposed(len + 8));
            let remote = target.remote().slice(3..).unwrap();
            let done = a.run(SendRequest::write(setup.filled(&bytes), remote));
            assert_eq!((done.operation(), done.result().unwrap().len), (Operation::Write, len));
            assert_bytes(&target.revoke().unwrap(), &framed(&bytes));
        }
        b.assert_quiet();
    });
}

#[test]
fn write_with_immediate_consumes_a_receive_once_its_bytes_are_there() {
    each(|setup| {
        let (mut a, mut b) = setup.pair();
        for len in sizes(setup) {
            let (bytes, target) = (pattern(len, 3), setup.exposed(len + 8));
            let remote = target.remote().slice(3..).unwrap();
            b.qp.post_recv(setup.buffer(4)).unwrap();
            a.qp.post_send(SendRequest::write_with_imm(setup.filled(&bytes), remote, 9)).unwrap();
            let received = b.next();
            assert_bytes(&contents(&target), &framed(&bytes));
            let transfer = received.result().unwrap();
            assert_eq!(received.operation(), Operation::ReceiveWrite);
            assert_eq!((transfer.len, transfer.imm), (len, Some(9)));
            assert!(received.into_buffer().unwrap().is_empty());
            a.next().result().unwrap();
        }
    });
}

#[test]
fn read_fetches_its_range() {
    each(|setup| {
        let (mut a, _b) = setup.pair();
        for len in sizes(setup) {
            let bytes = pattern(len, 4);
            let source = setup.filled(&framed(&bytes)).share().expose_for_reading().unwrap();
            let remote = source.remote().slice(3..).unwrap();
            let done = a.run(SendRequest::read(setup.buffer(len), remote));
            assert_eq!((done.operation(), done.result().unwrap().len), (Operation::Read, len));
            assert_bytes(&done.into_buffer().unwrap(), &bytes);
        }
    });
}

#[test]
fn compare_swap_stores_only_on_a_match() {
    each(|setup| {
        if setup.lacks_atomics() {
            return;
        }
        let ((mut a, _b), target) = (setup.pair(), setup.exposed(16));
        let remote = target.remote().slice(8..).unwrap();
        target.atomic_u64(8).store(5, Ordering::SeqCst);
        for (expected, after) in [(4, 5), (5, 0x0102_0304_0506_0708)] {
            let done = a.run(SendRequest::compare_swap(
                setup.buffer(8),
                remote,
                expected,
                0x0102_0304_0506_0708,
            ));
            assert_eq!((done.operation(), word(done)), (Operation::CompareSwap, 5));
            assert_eq!(target.atomic_u64(8).load(Ordering::SeqCst), after);
        }
        assert_eq!(contents(&target)[..8], [0; 8]);
    });
}

#[test]
fn fetch_add_returns_each_earlier_value_and_wraps() {
    each(|setup| {
        if setup.lacks_atomics() {
            return;
        }
        let ((mut a, _b), target) = (setup.pair(), setup.exposed(8));
        target.atomic_u64(0).store(u64::MAX - 3, Ordering::SeqCst);
        let results = setup.buffer(32).into_chunks(8).into_iter();
        a.qp.post_sends(results.map(|it| SendRequest::fetch_add(it, target.remote(), 2))).unwrap();
        assert_eq!([(); 4].map(|()| word(a.next())), [u64::MAX - 3, u64::MAX - 1, 0, 2]);
        assert_eq!(target.atomic_u64(0).load(Ordering::SeqCst), 4);
    });
}

#[test]
fn gathered_and_scattered_buffers_act_as_one_message() {
    each(|setup| {
        let (mut a, mut b) = setup.pair_with(options(), |qp| qp.max_send_sge(4).max_recv_sge(4));
        for unit in [3, 500, 20_001] {
            let bytes = pattern(6 * unit, 5);
            let parts = [&bytes[..unit], &[], &bytes[unit..4 * unit], &bytes[4 * unit..]];
            let gather = || Vec::from(parts.map(|part| setup.filled(part)));
            let scatter = |units: &[usize]| -> Vec<_> {
                units.iter().map(|count| setup.buffer(count * unit)).collect()
            };
            let whole =
                |buffers: &[Buffer]| buffers.iter().map(|it| &it[..]).collect::<Vec<_>>().concat();

            b.qp.post_recv(scatter(&[2, 3, 2, 1])).unwrap();
            assert_eq!(a.run(SendRequest::send(gather())).into_buffers().len(), 4);
            let received = b.next().into_buffers();
            let lens: Vec<_> = received.iter().map(|buffer| buffer.len()).collect();
            assert_eq!(lens, [2 * unit, 3 * unit, unit, 0]);
            assert_bytes(&whole(&received), &bytes);

            let target = setup.exposed(bytes.len());
            a.run(SendRequest::write(gather(), target.remote())).result().unwrap();
            assert_bytes(&contents(&target), &bytes);
            let read = a.run(SendRequest::read(scatter(&[4, 1, 1]), target.remote()));
            assert_bytes(&whole(&read.into_buffers()), &bytes);
        }
    });
}

#[test]
fn inline_bytes_are_copied_when_posted() {
    each(|setup| {
        let most = if setup.device.is_soft() { setup.device.limits().max_inline_data } else { 64 };
        let (mut a, mut b) = setup.pair_with(options(), |qp| qp.max_inline_data(most));
        for len in [0, 1, 32, 48, 49, most as usize] {
            let (mut bytes, target) = (pattern(len, 6), setup.exposed(len + 8));
            let remote = target.remote().slice(3..).unwrap();
            // With no receive posted, both requests are still queued when the bytes change.
            let requests = [SendRequest::send(&bytes[..]), SendRequest::write(&bytes[..], remote)];
            a.qp.post_sends(requests).unwrap();
            bytes.fill(0);
            b.qp.post_recv(setup.buffer(len + 1)).unwrap();
            assert_bytes(&b.next().into_buffer().unwrap(), &pattern(len, 6));
            assert_eq!([a.next().status(), a.next().status()], [Status::Success; 2]);
            assert_bytes(&contents(&target), &framed(&pattern(len, 6)));
        }
    });
}

#[test]
fn fenced_send_carries_what_the_read_before_it_fetched() {
    each(|setup| {
        let (mut a, mut b) = setup.pair();
        let bytes = pattern(40_000, 7);
        let source = setup.filled(&bytes).expose(Access::READ).unwrap();
        let staging = setup.exposed(bytes.len());
        b.qp.post_recv(setup.buffer(bytes.len())).unwrap();
        let read = SendRequest::read(staging.range(..), source.remote());
        a.qp.post_sends([read, SendRequest::send(staging.range(..)).fenced(true)]).unwrap();
        assert_bytes(&b.next().into_buffer().unwrap(), &bytes);
    });
}

#[test]
fn write_waits_behind_an_earlier_send() {
    each(|setup| {
        let ((mut a, mut b), target) = (setup.pair(), setup.exposed(4));
        a.qp.post_send(SendRequest::send(b"first").user_data(1)).unwrap();
        a.qp.post_send(SendRequest::write(b"next", target.remote()).user_data(2)).unwrap();
        a.assert_quiet();
        assert_eq!(contents(&target), [0; 4]);
        b.qp.post_recv(setup.buffer(8)).unwrap();
        assert_eq!([a.next().user_data(), a.next().user_data()], [1, 2]);
        assert_eq!(contents(&target), b"next");
    });
}

#[test]
fn send_arrives_after_an_earlier_write() {
    each(|setup| {
        let ((mut a, mut b), bytes) = (setup.pair(), pattern(200_000, 8));
        let target = setup.exposed(bytes.len());
        b.qp.post_recv(RecvRequest::empty()).unwrap();
        let write = SendRequest::write(setup.filled(&bytes), target.remote());
        a.qp.post_sends([write, SendRequest::send(b"")]).unwrap();
        b.next().result().unwrap();
        assert_bytes(&contents(&target), &bytes);
    });
}

#[test]
fn requests_complete_though_the_target_never_polls() {
    each(|setup| {
        let ((mut a, mut b), target) = (setup.pair(), setup.exposed(64));
        b.qp.post_recvs([setup.buffer(8), setup.buffer(100_000)]).unwrap();
        a.run(SendRequest::send(b"small")).result().unwrap();
        a.run(SendRequest::send(setup.buffer(100_000))).result().unwrap();
        a.run(SendRequest::write(b"abc", target.remote())).result().unwrap();
        let read = a.run(SendRequest::read(setup.buffer(3), target.remote()));
        assert_eq!(&read.into_buffer().unwrap()[..], b"abc");
    });
}

#[test]
fn write_lands_though_neither_side_polls() {
    each(|setup| {
        let ((mut a, _b), target) = (setup.pair(), setup.exposed(8));
        a.qp.post_send(SendRequest::write(77_u64.to_ne_bytes(), target.remote())).unwrap();
        let seen = || Some(target.atomic_u64(0).load(Ordering::Acquire)).filter(|&word| word != 0);
        assert_eq!(eventually(seen), 77);
    });
}

#[test]
fn queue_pair_can_be_its_own_peer() {
    each(|setup| {
        let cq = setup.cq();
        let qp = setup.pd.create_qp(&cq).unwrap();
        let endpoint = qp.endpoint();
        let mut side = Side { qp: qp.connect_with(&endpoint, &options()).unwrap(), cq };
        side.qp.post_recv(setup.buffer(8)).unwrap();
        side.qp.post_send(SendRequest::send(b"echo")).unwrap();
        let mut both = [side.next(), side.next()];
        both.sort_by_key(|completion| completion.operation() == Operation::Receive);
        let [sent, received] = both;
        sent.result().unwrap();
        assert_eq!(&received.into_buffer().unwrap()[..], b"echo");
    });
}

#[test]
fn messages_survive_the_wrap_of_sequence_numbers() {
    each(|setup| {
        let (mut a, mut b) = setup.pair_with(options().mtu(Mtu::Bytes256), |qp| qp.psn(0xff_fffa));
        for seed in 0..4 {
            b.qp.post_recv(setup.buffer(1000)).unwrap();
            a.run(SendRequest::send(setup.filled(&pattern(1000, seed)))).result().unwrap();
            assert_bytes(&b.next().into_buffer().unwrap(), &pattern(1000, seed));
        }
    });
}
