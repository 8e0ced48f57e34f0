//! The queue pair's state machine and its masks.

use anyverbs_sys::*;
use libc::EINVAL;

use crate::rig::*;

const NAMES: [(u32, &str); 16] = [
    (IBV_QP_PKEY_INDEX, "pkey_index"),
    (IBV_QP_PORT, "port_num"),
    (IBV_QP_ACCESS_FLAGS, "qp_access_flags"),
    (IBV_QP_AV, "ah_attr"),
    (IBV_QP_PATH_MTU, "path_mtu"),
    (IBV_QP_DEST_QPN, "dest_qp_num"),
    (IBV_QP_RQ_PSN, "rq_psn"),
    (IBV_QP_MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic"),
    (IBV_QP_MIN_RNR_TIMER, "min_rnr_timer"),
    (IBV_QP_SQ_PSN, "sq_psn"),
    (IBV_QP_TIMEOUT, "timeout"),
    (IBV_QP_RETRY_CNT, "retry_cnt"),
    (IBV_QP_RNR_RETRY, "rnr_retry"),
    (IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic"),
    (IBV_QP_QKEY, "qkey"),
    (IBV_QP_CAP, "cap"),
];

/// All that a transition can set.
pub(crate) fn snapshot(qp: Qp) -> impl PartialEq + std::fmt::Debug {
    let it = qp.query();
    (
        (it.qp_state, fields(qp.0).state, it.pkey_index, it.port_num, it.qp_access_flags),
        (it.ah_attr.is_global, it.path_mtu, it.dest_qp_num, it.rq_psn, it.sq_psn),
        (it.max_dest_rd_atomic, it.max_rd_atomic, it.min_rnr_timer),
        (it.timeout, it.retry_cnt, it.rnr_retry),
    )
}

#[track_caller]
fn assert_refused(qp: Qp, to: ibv_qp_state, attr: ibv_qp_attr, mask: u32, words: &str) {
    let before = snapshot(qp);
    qp.modify(to, attr, mask).unwrap_err().assert(EINVAL, words);
    assert_eq!(snapshot(qp), before);
}

#[test]
fn each_missing_attribute_is_named_and_changes_nothing() {
    let rig = Rig::new();
    let (a, b) = (rig.qp(), rig.qp());
    let attr = rig.path_to(b);
    for (state, mask) in STEPS {
        for (bit, name) in NAMES.into_iter().filter(|(bit, _)| mask & bit != 0) {
            assert_refused(a, state, attr, mask & !bit, &format!(": {name} is required"));
        }
        a.modify(state, attr, mask).unwrap();
    }
    b.connect(rig.path_to(a));
    rig.assert_delivers(a, b);
}

#[test]
fn each_forbidden_attribute_is_named_and_changes_nothing() {
    let rig = Rig::new();
    let (a, b) = (rig.qp(), rig.qp());
    let attr = rig.path_to(b);
    let optional =
        [0, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX, IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER];
    for ((state, mask), optional) in STEPS.into_iter().zip(optional) {
        for (bit, name) in NAMES.into_iter().filter(|(bit, _)| (mask | optional) & bit == 0) {
            assert_refused(a, state, attr, mask | bit, &format!(": {name} is not allowed"));
        }
        assert_refused(a, state, attr, mask | 1 << 31, "0x80000000");
        a.modify(state, attr, mask | optional).unwrap();
    }
    b.connect(rig.path_to(a));
    rig.assert_delivers(a, b);
}

#[test]
fn refusal_names_the_queue_pair_and_both_states() {
    let rig = Rig::new();
    let qp = rig.qp();
    let attr = rig.path_to(qp);
    qp.advance(attr, 1);
    let mask = STEPS[1].1 & !(IBV_QP_DEST_QPN | IBV_QP_MIN_RNR_TIMER);
    let sentence = format!(
        "cannot move queue pair {:#x} from Init to ReadyToReceive: \
         dest_qp_num and min_rnr_timer are required",
        qp.number()
    );
    assert_refused(qp, IBV_QPS_RTR, attr, mask, &sentence);
}

#[test]
fn illegal_transitions_are_refused_and_change_nothing() {
    let rig = Rig::new();
    let qp = rig.qp();
    let attr = rig.path_to(qp);
    let refuse = |targets: &[ibv_qp_state]| {
        for &to in targets.iter().chain(&[IBV_QPS_SQE, IBV_QPS_UNKNOWN, ibv_qp_state(u32::MAX)]) {
            let mask = STEPS.iter().find(|step| step.0 == to).map_or(0, |step| step.1);
            assert_refused(qp, to, attr, mask, "the next state can only be");
        }
    };
    let illegal: [&[_]; 3] = [
        &[IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR],
        &[IBV_QPS_RTS, IBV_QPS_SQD],
        &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_SQD],
    ];
    for ((state, mask), targets) in STEPS.into_iter().zip(illegal) {
        refuse(targets);
        qp.modify(state, attr, mask).unwrap();
    }
    refuse(&[IBV_QPS_INIT, IBV_QPS_RTR]);
    qp.enter(IBV_QPS_SQD);
    refuse(&[IBV_QPS_INIT, IBV_QPS_RTR]);
    qp.enter(IBV_QPS_ERR);
    refuse(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD]);
}

#[test]
fn cur_qp_state_must_be_the_true_state() {
    let rig = Rig::new();
    let (qp, _) = rig.pair();
    let mask = IBV_QP_CUR_STATE | IBV_QP_MIN_RNR_TIMER;
    let claiming =
        |cur_qp_state| ibv_qp_attr { cur_qp_state, min_rnr_timer: 9, ..Default::default() };
    assert_refused(qp, IBV_QPS_RTS, claiming(IBV_QPS_SQD), mask, "cur_qp_state");
    qp.modify(IBV_QPS_RTS, claiming(IBV_QPS_RTS), mask).unwrap();
    assert_eq!(qp.query().min_rnr_timer, 9);
}

#[test]
fn path_without_a_gid_is_refused() {
    let rig = Rig::new();
    let qp = rig.qp();
    let mut attr = rig.path_to(qp);
    qp.advance(attr, 1);
    attr.ah_attr.is_global = 0;
    assert_refused(qp, IBV_QPS_RTR, attr, STEPS[1].1, "is_global");
}
