//! Which requests complete, in what order, and what happens when there is no room.

use std::ptr::null_mut;
use std::time::Duration;

use anyverbs_sys::*;

use crate::rig::*;

const FLUSHED: ibv_wc_status = IBV_WC_WR_FLUSH_ERR;

#[test]
fn error_state_flushes_unsignaled_requests_too_and_in_order() {
    on_every_path(|rig| {
        let receives = rig.cq(16);
        let mut attr = ibv_qp_init_attr { recv_cq: receives.0, ..rig.cq(16).init_attr() };
        let (a, _) = rig.join(rig.create_qp(&mut attr).unwrap(), rig.qp());
        let send = |id| request(id, IBV_WR_SEND);
        a.post_all(&mut [unsignaled(send(1)), send(2), unsignaled(send(3))]).unwrap();
        a.recv(11, &[]).unwrap();
        a.recv(12, &[]).unwrap();
        a.enter(IBV_QPS_ERR);
        a.post(unsignaled(send(4)), &[]).unwrap();
        a.recv(13, &[]).unwrap();
        a.cq().expect(&[1, 2, 3, 4].map(|id| (id, FLUSHED)));
        receives.expect(&[11, 12, 13].map(|id| (id, FLUSHED)));
    });
}

#[test]
fn failure_spares_what_came_before_it_and_flushes_what_follows() {
    on_every_path(|rig| {
        let ((a, b), source) = (rig.pair(), rig.mr(8, 1));
        let (first, last) = (rig.mr(8, 0), rig.mr(8, 0));
        b.recv(9, &[rig.mr(8, 0).sge()]).unwrap();
        for request in [
            unsignaled(request(1, IBV_WR_SEND)),
            aimed(2, IBV_WR_RDMA_WRITE, first.remote()),
            unsignaled(aimed(3, IBV_WR_RDMA_WRITE, (first.remote().0 + 1, first.remote().1))),
            unsignaled(aimed(4, IBV_WR_RDMA_WRITE, last.remote())),
            aimed(5, IBV_WR_RDMA_WRITE, last.remote()),
        ] {
            a.post(request, &[source.sge()]).unwrap();
        }
        a.cq().expect(&[
            (2, IBV_WC_SUCCESS),
            (3, IBV_WC_REM_ACCESS_ERR),
            (4, FLUSHED),
            (5, FLUSHED),
        ]);
        assert_eq!((first.bytes(), last.bytes()), (vec![1; 8], vec![0; 8]));
    });
}

#[test]
fn sq_sig_all_completes_unsignaled_requests() {
    on_every_path(|rig| {
        for (sq_sig_all, ids) in [(0, &[3][..]), (1, &[1, 2, 3])] {
            let mut attr = ibv_qp_init_attr { sq_sig_all, ..rig.cq(16).init_attr() };
            let (a, b) = rig.join(rig.create_qp(&mut attr).unwrap(), rig.qp());
            b.recv(9, &[]).unwrap();
            let write = |id| aimed(id, IBV_WR_RDMA_WRITE, rig.mr(8, 0).remote());
            a.post_all(&mut [unsignaled(write(1)), unsignaled(request(2, IBV_WR_SEND)), write(3)])
                .unwrap();
            a.cq().expect(&ids.iter().map(|&id| (id, IBV_WC_SUCCESS)).collect::<Vec<_>>());
        }
    });
}

#[test]
fn overrun_raises_events_and_ends_the_queue_and_its_queue_pair() {
    on_every_path(|rig| {
        let cq = rig.cq(2);
        let (a, _) = rig.join(rig.create_qp(&mut cq.init_attr()).unwrap(), rig.qp());
        let (source, target, room) = (rig.mr(8, 1), rig.mr(8, 0), fields(cq.0).cqe as u64);
        for id in 0..=room {
            a.post(aimed(id, IBV_WR_RDMA_WRITE, target.remote()), &[source.sge()]).unwrap();
        }
        assert_eq!(rig.event(), (IBV_EVENT_CQ_ERR, cq.0.addr()));
        assert_eq!(rig.event(), (IBV_EVENT_QP_FATAL, a.0.addr()));
        assert_eq!(a.query().qp_state, IBV_QPS_ERR);
        (0..room).for_each(|id| assert_eq!(cq.wait().wr_id, id));
        cq.poll().err().unwrap().assert(libc::EOVERFLOW, "overran");
    });
}

#[test]
fn armed_queue_raises_one_event_with_its_context_though_nobody_polls() {
    on_every_path(|rig| {
        let channel = object(verb!(ibv_create_comp_channel(rig.context))).unwrap();
        let tag = std::ptr::without_provenance_mut(42);
        let cq = Cq(object(verb!(ibv_create_cq(rig.context, 8, tag, channel, 0))).unwrap());
        let (a, b) = rig.join(rig.qp(), rig.create_qp(&mut cq.init_attr()).unwrap());
        // SAFETY: the queue is live.
        status(unsafe { ibv_req_notify_cq(cq.0, 0) }).unwrap();
        for id in [1, 2] {
            b.recv(id, &[]).unwrap();
            a.post(request(id, IBV_WR_SEND), &[]).unwrap();
        }
        assert!(is_readable(fields(channel).fd, TIMEOUT));
        let mut event = (null_mut(), null_mut());
        minus_one(verb!(ibv_get_cq_event(channel, &mut event.0, &mut event.1))).unwrap();
        verb!(ibv_ack_cq_events(cq.0, 1));
        assert_eq!(event, (cq.0, tag));
        cq.expect(&[(1, IBV_WC_SUCCESS), (2, IBV_WC_SUCCESS)]);
        assert!(!is_readable(fields(channel).fd, Duration::ZERO));
    });
}
