//! Peers that are misconfigured, late or reset.

use anyverbs_sys::*;

use crate::rig::*;

const OPCODES: [ibv_wr_opcode; 3] = [IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ];

/// Checks that no request gets through to a peer that `prepare` has set up.
fn assert_retries_run_out(prepare: impl Fn(&Rig, Qp, ibv_qp_attr)) {
    on_every_path(|rig| {
        for opcode in OPCODES {
            let (a, b, local, remote) = (rig.qp(), rig.qp(), rig.mr(8, 1), rig.mr(8, 0));
            prepare(rig, b, rig.path_to(a));
            if b.query().qp_state != IBV_QPS_RESET {
                b.recv(9, &[remote.sge()]).unwrap();
            }
            a.connect(ibv_qp_attr { timeout: 8, retry_cnt: 1, ..rig.path_to(b) });
            for id in [1, 2] {
                a.post(aimed(id, opcode, remote.remote()), &[local.sge()]).unwrap();
            }
            a.cq().expect(&[(1, IBV_WC_RETRY_EXC_ERR), (2, IBV_WC_WR_FLUSH_ERR)]);
            b.cq().expect(&[]);
            assert_eq!((local.bytes(), remote.bytes()), (vec![1; 8], vec![0; 8]));
        }
    });
}

#[test]
fn psn_mismatch_exhausts_the_retries() {
    assert_retries_run_out(|_, peer, path| peer.connect(ibv_qp_attr { rq_psn: 5, ..path }));
}

#[test]
fn peer_that_never_connects_exhausts_the_retries() {
    assert_retries_run_out(|_, _, _| ());
    assert_retries_run_out(|_, peer, path| peer.advance(path, 1));
}

#[test]
fn peer_that_is_connected_elsewhere_exhausts_the_retries() {
    assert_retries_run_out(|rig, peer, _| peer.connect(rig.path_to(rig.qp())));
}

#[test]
fn request_posted_before_the_peer_connects_goes_through_once_it_has() {
    on_every_path(|rig| {
        let (a, b) = (rig.qp(), rig.qp());
        a.connect(rig.path_to(b));
        a.post(request(1, IBV_WR_SEND), &[]).unwrap();
        b.connect(rig.path_to(a));
        b.recv(2, &[]).unwrap();
        b.cq().expect(&[(2, IBV_WC_SUCCESS)]);
        a.cq().expect(&[(1, IBV_WC_SUCCESS)]);
    });
}

#[test]
fn first_request_to_reach_ready_to_receive_raises_one_established_event() {
    on_every_path(|rig| {
        for opcode in OPCODES {
            let (a, b, local, remote) = (rig.qp(), rig.qp(), rig.mr(8, 1), rig.mr(8, 0));
            b.advance(rig.path_to(a), 2);
            a.connect(rig.path_to(b));
            assert!(!rig.has_event());
            for id in [1, 2] {
                b.recv(id, &[remote.sge()]).unwrap();
                a.post(aimed(id, opcode, remote.remote()), &[local.sge()]).unwrap();
                a.cq().expect(&[(id, IBV_WC_SUCCESS)]);
            }
            assert_eq!(rig.event(), (IBV_EVENT_COMM_EST, b.0.addr()));
            assert!(!rig.has_event());
        }
    });
}

#[test]
fn one_side_can_be_reset_and_reconnected_while_the_other_stays_ready() {
    on_every_path(|rig| {
        let (a, b) = rig.pair();
        for round in 0..6 {
            // Either side may be the first to notice, and either may be the one that is reset.
            let (first, second) = if round % 2 == 0 { (a, b) } else { (b, a) };
            let (stays, resets) = if round < 4 { (a, b) } else { (b, a) };
            resets.recv(1, &[]).unwrap();
            resets.enter(IBV_QPS_RESET);
            let ibv_qp_attr { sq_psn, rq_psn, .. } = stays.query();
            resets.connect(ibv_qp_attr { rq_psn: sq_psn, sq_psn: rq_psn, ..rig.path_to(stays) });
            rig.assert_delivers(first, second);
            rig.assert_delivers(second, first);

            let (local, remote) = (rig.mr(8, 0), rig.mr(8, 3));
            stays.post(aimed(2, IBV_WR_RDMA_READ, remote.remote()), &[local.sge()]).unwrap();
            stays.cq().expect(&[(2, IBV_WC_SUCCESS)]);
            assert_eq!(local.bytes(), [3; 8]);
        }
    });
}

#[test]
fn message_in_flight_to_a_peer_that_resets_fails_and_is_never_delivered() {
    on_every_path(|rig| {
        let (a, b) = (rig.qp(), rig.qp());
        b.connect(rig.path_to(a));
        a.connect(ibv_qp_attr { timeout: 10, ..rig.path_to(b) });
        a.post(request(1, IBV_WR_SEND), &[]).unwrap();
        b.enter(IBV_QPS_RESET);
        b.connect(ibv_qp_attr { rq_psn: 5000, ..rig.path_to(a) });
        b.recv(2, &[]).unwrap();
        a.cq().expect(&[(1, IBV_WC_RETRY_EXC_ERR)]);
        b.cq().expect(&[]);
    });
}
