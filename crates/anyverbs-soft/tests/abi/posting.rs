//! What classic posting refuses, and what it leaves posted when it does.

use anyverbs_sys::*;
use libc::{EINVAL, ENOMEM};

use crate::rig::*;

#[test]
fn sends_are_refused_until_ready_to_send_and_receives_until_init() {
    let rig = Rig::new();
    let (a, b) = (rig.qp(), rig.qp());
    a.recv(1, &[]).unwrap_err().assert(EINVAL, "Reset");
    for ((state, mask), name) in STEPS.into_iter().zip(["Reset", "Init", "ReadyToReceive"]) {
        let (bad, refusal) = a.post_all(&mut [request(2, IBV_WR_SEND); 2]).unwrap_err();
        assert_eq!(bad, 0);
        refusal.assert(EINVAL, name);
        a.modify(state, rig.path_to(b), mask).unwrap();
    }
    b.connect(rig.path_to(a));
    rig.assert_delivers(a, b);
    rig.assert_delivers(b, a);
}

#[test]
fn full_queues_take_a_prefix_and_set_bad_wr_to_the_first_request_left_out() {
    on_every_path(|rig| {
        let (a, b) = rig.pair();
        let mut sends: Vec<_> = (0..10).map(|id| request(id, IBV_WR_SEND)).collect();
        let (bad, refusal) = a.post_all(&mut sends).unwrap_err();
        assert_eq!(bad, 8);
        refusal.assert(ENOMEM, "max_send_wr is 8");

        let receive = |wr_id| ibv_recv_wr { wr_id, ..Default::default() };
        let (bad, refusal) = b.recv_all(&mut (0..10).map(receive).collect::<Vec<_>>()).unwrap_err();
        assert_eq!(bad, 8);
        refusal.assert(ENOMEM, "max_recv_wr is 8");

        let prefix: Vec<_> = (0..8).map(|id| (id, IBV_WC_SUCCESS)).collect();
        a.cq().expect(&prefix);
        b.cq().expect(&prefix);
        rig.assert_delivers(a, b);
    });
}

#[test]
fn bad_request_in_a_chain_stops_it_there() {
    on_every_path(|rig| {
        let (a, b) = rig.pair();
        let (good, mut too_long) = (request(1, IBV_WR_SEND), rig.mr(65, 0).sge());
        let inline = ibv_send_wr { send_flags: IBV_SEND_INLINE, ..good };
        for (bad, words) in [
            (ibv_send_wr { sg_list: &mut too_long, num_sge: 1, ..inline }, "inline length is 65"),
            (ibv_send_wr { num_sge: 1, ..good }, "sg_list"),
            (ibv_send_wr { opcode: ibv_wr_opcode(u32::MAX), ..good }, "opcode"),
            (ibv_send_wr { send_flags: 1 << 31, ..good }, "send_flags"),
        ] {
            b.recv(1, &[]).unwrap();
            let (index, refusal) = a.post_all(&mut [good, bad, good]).unwrap_err();
            assert_eq!(index, 1);
            refusal.assert(EINVAL, words);
            a.cq().expect(&[(1, IBV_WC_SUCCESS)]);
            b.cq().expect(&[(1, IBV_WC_SUCCESS)]);
            rig.assert_delivers(a, b);
        }
    });
}

#[test]
fn inline_data_needs_no_key_and_is_copied_by_the_post() {
    on_every_path(|rig| {
        let ((a, b), target) = (rig.pair(), rig.mr(64, 0));
        let mut bytes = [5_u8; 64];
        let addr = bytes.as_mut_ptr().expose_provenance() as u64;
        let list =
            [(addr, 24), (addr + 24, 40)].map(|(addr, length)| ibv_sge { addr, length, lkey: 0 });
        let send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
        // Draining holds the request back until after the bytes have changed.
        a.enter(IBV_QPS_SQD);
        a.post(ibv_send_wr { send_flags, ..request(1, IBV_WR_SEND) }, &list).unwrap();
        std::hint::black_box(&mut bytes).fill(6);
        a.enter(IBV_QPS_RTS);
        b.recv(2, &[target.sge()]).unwrap();
        b.cq().expect(&[(2, IBV_WC_SUCCESS)]);
        assert_eq!(target.bytes(), [5; 64]);
    });
}
