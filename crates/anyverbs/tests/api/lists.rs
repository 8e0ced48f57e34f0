//! Lists of inline requests that are built once and posted again.

use anyverbs::*;

use crate::harness::*;
use crate::refusals::{each_fallible, refuse};

#[test]
fn list_is_posted_again_with_new_bytes_and_places() {
    each(|setup| {
        let ((mut a, mut b), exposed) = (setup.pair(), setup.exposed(64));
        let mut list = SendList::new([
            SendRequest::write([0; 4], exposed.remote()).quiet(true),
            SendRequest::send_with_imm(b"", 7).user_data(1),
            SendRequest::send(&[0; 40][..]).user_data(2),
        ])
        .unwrap();
        // Enough rounds for the list to lie across the end of the ring.
        for round in 0..16 {
            list.bytes_mut(0).fill(round + 1);
            list.bytes_mut(2).copy_from_slice(&pattern(40, round));
            list.set_remote(0, exposed.remote().slice(4 * usize::from(round)..).unwrap()).unwrap();
            b.qp.post_recvs([RecvRequest::empty(), setup.buffer(64).into()]).unwrap();
            a.qp.post_list(&mut list).unwrap();
            list.bytes_mut(2).fill(0);
            let sent = [a.next(), a.next()].map(|it| (it.user_data(), it.result().unwrap().len));
            assert_eq!(sent, [(1, 0), (2, 40)]);
            assert_eq!(b.next().result().unwrap().imm, Some(7));
            assert_eq!(b.next().bytes().unwrap(), pattern(40, round));
        }
        assert_eq!(contents(&exposed), Vec::from_iter((1..=16).flat_map(|byte| [byte; 4])));
    });
}

#[test]
fn quiet_lists_give_all_room_back_and_hide_no_other_request() {
    each_transport(|setup| {
        let ((mut a, _b), exposed) = (setup.pair(), setup.exposed(8));
        let write = || SendRequest::write(b"data", exposed.remote());
        let mut list = SendList::new([(); 3].map(|()| write().quiet(true))).unwrap();
        let (depth, mut reported) = (a.qp.capacity().max_send_wr as usize, Vec::new());
        let mut await_room = |a: &mut Side, room| {
            eventually(|| {
                reported.extend(a.cq.poll().unwrap().map(|it| it.user_data()));
                (a.qp.send_room() >= room).then_some(())
            });
        };
        for round in 0..100 {
            await_room(&mut a, 5);
            if round % 10 == 0 {
                a.qp.post_sends([write().user_data(round), write().quiet(true)]).unwrap();
            }
            a.qp.post_list(&mut list).unwrap();
        }
        await_room(&mut a, depth);
        assert_eq!(reported, Vec::from_iter((0..100).step_by(10)));
    });
}

#[test]
fn quiet_request_of_a_list_reports_its_failure() {
    each_transport(|setup| {
        let ((mut a, _b), exposed) = (setup.pair(), setup.exposed(8));
        let closed = setup.buffer(8).expose(Access::READ).unwrap();
        let places = [exposed.remote(), closed.remote(), exposed.remote()];
        let write =
            |(number, to)| SendRequest::write(b"data", to).user_data(number).quiet(number < 2);
        a.qp.post_list(&mut SendList::new((0..).zip(places).map(write)).unwrap()).unwrap();
        let outcomes = [a.next(), a.next()].map(|it| (it.user_data(), it.status()));
        assert_eq!(outcomes, [(1, Status::RemoteAccess), (2, Status::Flushed)]);
    });
}

#[test]
fn bad_lists_are_refused() {
    each_transport(|setup| {
        let (mut a, mut b) = setup.pair();
        let new = |requests: Vec<SendRequest>| SendList::new(requests);
        let (invalid, short) = (ErrorKind::InvalidInput, RemoteMemory::new(0, 2, 0));
        assert_refused(new(vec![]), invalid, &["no request"]);
        assert_refused(new(vec![SendRequest::write(b"abc", short)]), invalid, &["remote memory"]);
        assert_refused(
            new(vec![SendRequest::send_with_invalidate(b"", 1)]),
            invalid,
            &["post_send"],
        );
        let (error, buffers) =
            new(vec![SendRequest::send(setup.buffer(8))]).unwrap_err().into_parts();
        assert!(error.to_string().contains("inline") && buffers.len() == 1, "{error}");

        let roomy = RemoteMemory::new(0, 8, 0);
        let mut list =
            new(vec![SendRequest::send(b"abc"), SendRequest::write(b"abc", roomy)]).unwrap();
        assert_refused(list.set_remote(0, roomy), invalid, &["SEND"]);
        assert_refused(list.set_remote(1, short), invalid, &["remote memory"]);

        let mut long = new(vec![SendRequest::send(&[0; 65][..])]).unwrap();
        assert_refused(a.qp.post_list(&mut long), invalid, &["inline length"]);
        let mut many =
            SendList::new((0..=a.qp.send_room()).map(|_| SendRequest::send(b""))).unwrap();
        assert_refused(a.qp.post_list(&mut many), ErrorKind::QueueFull, &["max_send_wr"]);
        a.assert_reaches(&mut b);
    });
}

#[test]
fn list_that_the_device_refuses_takes_no_room() {
    each_fallible(|setup| {
        let ((mut a, _b), exposed) = (setup.pair(), setup.exposed(8));
        let mut list = SendList::new([SendRequest::write(b"data", exposed.remote())]).unwrap();
        let room = a.qp.send_room();
        refuse(setup, "ibv_post_send", [1]);
        assert_eq!(a.qp.post_list(&mut list).unwrap_err().raw_os_error(), Some(libc::EIO));
        assert_eq!(a.qp.send_room(), room);
        a.qp.post_list(&mut list).unwrap();
        a.next().result().unwrap();
        a.assert_quiet();
    });
}
