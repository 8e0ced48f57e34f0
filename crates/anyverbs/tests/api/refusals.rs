//! When the device refuses a verb, memory is neither handed out nor lost.

use anyverbs::pools::{HandleType, Location, Pool};
use anyverbs::*;

use crate::harness::*;

/// More refusals than a drop tries at once.
const SEVERAL: u64 = 4;

/// Runs `test` on a `soft0` whose posting and polling can fail too.
pub(crate) fn each_fallible(test: impl Fn(&Setup)) {
    if is_card("it has no faults") {
        return;
    }
    let never = Fault::call("ibv_resize_cq", 1, libc::EIO);
    for (api, way) in [(Api::Classic, Way::Direct), (Api::Extended, Way::Udp)] {
        println!("{api:?}, {way:?}");
        test(&Setup::on(DeviceOptions::new().faults([never.clone()]), api, way, false));
    }
}

pub(crate) fn refuse(setup: &Setup, verb: &str, calls: impl IntoIterator<Item = u64>) {
    for nth in calls {
        setup.device.inject(Fault::call(verb, nth, libc::EIO)).unwrap();
    }
}

/// Waits until no other piece of the region is left.
#[track_caller]
pub(crate) fn assert_released(witness: Buffer) {
    let mut witness = Some(witness);
    eventually(|| {
        let taken = witness.take()?.into_memory::<Vec<u8>>();
        taken.map_err(|refused| witness = Some(refused.into_parts().1)).ok()
    });
}

#[test]
fn pool_gets_its_memory_back_after_a_refused_deregistration() {
    each_fallible(|setup| {
        let pool = Pool::new(Location::Host, 4096, HandleType::None).unwrap();
        let memory = setup.pd.register_allocation(&pool.alloc(1).unwrap(), Access::WRITE).unwrap();
        refuse(setup, "ibv_dereg_mr", 1..=SEVERAL);
        let (error, memory) = memory.deregister().unwrap_err().into_parts();
        assert_eq!(error.raw_os_error(), Some(libc::EIO));
        let remote = memory.remote();
        drop(memory);
        eventually(|| (pool.available() == pool.capacity()).then_some(()));
        // It came back only once the key was dead.
        let (mut a, _b) = setup.pair();
        assert_eq!(a.run(SendRequest::write(b"x", remote)).status(), Status::RemoteAccess);
    });
}

#[test]
fn exposed_buffer_is_released_after_a_refused_revocation() {
    each_fallible(|setup| {
        let mut witness = setup.pd.register(vec![0_u8; 16]).unwrap();
        let exposed = witness.split_off(8).expose(Access::WRITE).unwrap();
        refuse(setup, "ibv_dereg_mr", 1..=SEVERAL);
        let (_, exposed) = exposed.revoke().unwrap_err().into_parts();
        let remote = exposed.remote();
        drop(exposed);
        assert_released(witness);
        let (mut a, _b) = setup.pair();
        assert_eq!(a.run(SendRequest::write(b"x", remote)).status(), Status::RemoteAccess);
    });
}

#[test]
fn receives_are_released_after_their_queue_is_refused_destruction() {
    each_fallible(|setup| {
        let mut witness = setup.pd.register(vec![0_u8; 24]).unwrap();
        let mut srq = setup.pd.srq_builder::<marker::Rc>(1).build().unwrap();
        srq.post_recv(witness.split_off(16)).unwrap();
        let mut datagrams = setup.pd.qp_builder_for::<marker::Ud>(&setup.cq()).build().unwrap();
        datagrams.post_recv(witness.split_off(8)).unwrap();
        let (mut qp, cq) = setup.pending(|it| it);
        qp.post_recv(witness.split_off(4)).unwrap();
        refuse(setup, "ibv_destroy_qp", 1..=2 * SEVERAL);
        refuse(setup, "ibv_destroy_srq", 1..=SEVERAL);
        refuse(setup, "ibv_destroy_cq", 1..=SEVERAL);
        drop((qp, cq, datagrams, srq));
        assert_released(witness);
    });
}

/// Drains `qp` twice at most, and returns every completion that came in any way.
fn salvage<T: marker::Transport>(
    qp: QueuePair<T>,
    cq: &mut CompletionQueue,
    polls: bool,
) -> Vec<Completion> {
    let qp = match qp.drain([&mut *cq]) {
        Ok((_, all)) => return all,
        Err(refused) => refused.into_parts().1,
    };
    let mut found = Vec::from_iter(std::iter::from_fn(|| polls.then(|| cq.poll().unwrap())?));
    found.extend(qp.drain([cq]).map(|(_, all)| all).unwrap_or_default());
    found
}

#[test]
fn drain_loses_nothing_whichever_verb_fails() {
    each_fallible(|setup| {
        for (verb, calls) in [("ibv_modify_qp", 3), ("ibv_query_qp", 5), ("ibv_poll_cq", 1)] {
            for (nth, polls) in (1..=calls).flat_map(|nth| [(nth, false), (nth, true)]) {
                println!("{verb} {nth}, polls: {polls}");
                let (mut a, mut b) = setup.pair();
                b.qp.post_recvs(setup.buffer(3 * 8).into_chunks(8)).unwrap();
                b.qp.post_send(SendRequest::send(setup.buffer(8))).unwrap();
                a.run(SendRequest::send(b"acked")).result().unwrap();
                refuse(setup, verb, [nth]);
                let found = salvage(b.qp, &mut b.cq, polls);
                let messages = found.iter().filter(|it| it.result().is_ok()).count();
                let buffers = found.into_iter().flat_map(Completion::into_buffers).count();
                assert_eq!((messages, buffers), (1, 4));
            }
        }
    });
}

#[test]
fn drain_of_a_datagram_queue_pair_loses_nothing_whichever_move_fails() {
    each_fallible(|setup| {
        for nth in 1..=5 {
            let mut cq = setup.cq();
            let mut qp = setup.pd.qp_builder_for::<marker::Ud>(&cq).build().unwrap();
            qp.post_recvs(setup.buffer(3 * 8).into_chunks(8)).unwrap();
            refuse(setup, "ibv_modify_qp", [nth]);
            let found = salvage(qp, &mut cq, nth % 2 == 0);
            assert_eq!(found.into_iter().flat_map(Completion::into_buffers).count(), 3);
        }
    });
}

#[test]
fn buffers_of_a_failed_device_can_be_polled_after_a_refused_drain() {
    each_fallible(|setup| {
        let (mut a, mut b) = setup.pair();
        b.qp.post_recvs(setup.buffer(3 * 8).into_chunks(8)).unwrap();
        a.run(SendRequest::send(b"acked")).result().unwrap();
        setup.device.inject(Fault::fatal(std::time::Duration::ZERO)).unwrap();
        let statuses =
            Vec::from_iter(salvage(b.qp, &mut b.cq, true).iter().map(Completion::status));
        assert_eq!(statuses, [Status::Success, Status::Flushed, Status::Flushed]);
    });
}

#[test]
fn paged_transfer_returns_its_buffer_although_its_own_cleanup_is_refused_once() {
    each_fallible(|setup| {
        // The peer never answers, so only the move to Error ends the pages.
        let ((mut a, _peer), target) =
            (setup.unanswered(options().timeout(None)), setup.exposed(8));
        let request = PagedRequest::write(setup.buffer(8), target.remote(), 8, [(0, 0)]);
        refuse(setup, "ibv_modify_qp", [1]);
        let refused = a.qp.transfer_pages(request.timeout(GLANCE), &mut a.cq, drop).unwrap_err();
        assert_eq!(refused.into_parts().1.len(), 1);
    });
}

#[test]
fn cancellation_that_fails_can_be_tried_again_or_polled() {
    each_fallible(|setup| {
        let Ok(mut cq) = setup.device.cq_builder(64).tag_info(true).build() else {
            return assert_eq!(setup.api, Api::Classic);
        };
        let mut srq = setup.pd.srq_builder(1).tag_matching(&cq, 1).build().unwrap();
        for polls in [false, true] {
            let handle = srq.post_tagged_recv(1, !0, setup.buffer(8)).unwrap();
            assert!(cq.poll().unwrap().is_none());
            // The first poll comes before the deletion is posted.
            refuse(setup, "ibv_poll_cq", [2]);
            srq.cancel_tagged_recv(handle, &mut cq).unwrap_err();
            let buffers = match polls {
                true => next(&mut cq).into_buffer().unwrap_err().into_parts().1,
                false => srq.cancel_tagged_recv(handle, &mut cq).unwrap().unwrap(),
            };
            assert_eq!(buffers.len(), 1);
            assert!(srq.cancel_tagged_recv(handle, &mut cq).unwrap().is_none());
        }
    });
}
