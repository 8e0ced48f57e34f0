//! Objects that are in use, missing, or from another context.

use std::ptr::null_mut;

use anyverbs_sys::*;
use libc::{EBUSY, EINVAL};

use crate::rig::*;

#[test]
fn objects_in_use_refuse_destruction_and_go_on_working() {
    let rig = Rig::new();
    let pd = object(verb!(ibv_alloc_pd(rig.context))).unwrap();
    let channel = object(verb!(ibv_create_comp_channel(rig.context))).unwrap();
    let sends = Cq(object(verb!(ibv_create_cq(rig.context, 8, null_mut(), channel, 0))).unwrap());
    let receives = rig.cq(8);
    let mut attr = ibv_qp_init_attr { recv_cq: receives.0, ..sends.init_attr() };
    let (a, b) = rig.join(Qp(object(verb!(ibv_create_qp(pd, &mut attr))).unwrap()), rig.qp());

    status(verb!(ibv_dealloc_pd(pd))).unwrap_err().assert(EBUSY, "queue pairs");
    status(verb!(ibv_destroy_comp_channel(channel))).unwrap_err().assert(EBUSY, "queues");
    for cq in [sends, receives] {
        status(verb!(ibv_destroy_cq(cq.0))).unwrap_err().assert(EBUSY, "queue pairs");
    }
    let mr = Mr::register(pd, rig.allocate(8, 1), 8, ALL).unwrap();
    b.recv(1, &[rig.mr(8, 0).sge()]).unwrap();
    a.post(request(2, IBV_WR_SEND), &[mr.sge()]).unwrap();
    sends.expect(&[(2, IBV_WC_SUCCESS)]);

    status(verb!(ibv_destroy_qp(a.0))).unwrap();
    status(verb!(ibv_dealloc_pd(pd))).unwrap_err().assert(EBUSY, "regions");
    status(verb!(ibv_dereg_mr(mr.0))).unwrap();
    status(verb!(ibv_dealloc_pd(pd))).unwrap();
    status(verb!(ibv_destroy_cq(sends.0))).unwrap();
    status(verb!(ibv_destroy_cq(receives.0))).unwrap();
    status(verb!(ibv_destroy_comp_channel(channel))).unwrap();
}

#[test]
fn destroying_a_queue_pair_takes_its_unread_events_along() {
    let rig = Rig::new();
    let (qp, _) = rig.pair();
    let attr = ibv_qp_attr { en_sqd_async_notify: 1, ..Default::default() };
    qp.modify(IBV_QPS_SQD, attr, IBV_QP_EN_SQD_ASYNC_NOTIFY).unwrap();
    eventually(|| rig.has_event().then_some(()));
    status(verb!(ibv_destroy_qp(qp.0))).unwrap();
    assert!(!rig.has_event());
}

#[test]
fn completion_queue_of_another_context_is_refused() {
    let (rig, other) = (Rig::new(), Rig::new());
    rig.create_qp(&mut other.cq(1).init_attr()).unwrap_err().assert(EINVAL, "another context");
}

#[test]
fn null_pointers_are_refused_by_name() {
    let rig = Rig::new();
    let (context, pd, (a, b)) = (rig.context, rig.pd, rig.pair());
    let channel = object(verb!(ibv_create_comp_channel(context))).unwrap();
    let (mut init, mut attr) = (a.cq().init_attr(), ibv_qp_attr::default());
    let (mut no_send_cq, mut no_recv_cq) = (init, init);
    (no_send_cq.send_cq, no_recv_cq.recv_cq) = (null_mut(), null_mut());
    macro_rules! refused {
        ($($judge:ident $name:ident($($argument:expr),*) => $field:literal;)*) => {$(
            $judge(verb!($name($($argument),*))).expect_err(stringify!($name)).assert(EINVAL, $field);
        )*};
    }
    refused! {
        object ibv_open_device(null_mut()) => "device";
        minus_one ibv_close_device(null_mut()) => "context is null";
        minus_one ibv_get_async_event(context, null_mut()) => "event is null";
        status ibv_query_device(null_mut(), &mut Default::default()) => "context is null";
        status ibv_query_device(context, null_mut()) => "attr is null";
        status ibv_query_port(context, 1, null_mut()) => "port_attr is null";
        minus_one ibv_query_gid(context, 1, 0, null_mut()) => "gid is null";
        minus_one ibv_query_pkey(context, 1, 0, null_mut()) => "pkey is null";
        object ibv_alloc_pd(null_mut()) => "context is null";
        status ibv_dealloc_pd(null_mut()) => "pd is null";
        object ibv_reg_mr(null_mut(), null_mut(), 0, 0) => "pd is null";
        status ibv_dereg_mr(null_mut()) => "mr is null";
        object ibv_alloc_buf(null_mut(), 8, &mut null_mut()) => "pd is null";
        object ibv_alloc_buf(pd, 8, null_mut()) => "buf is null";
        object ibv_create_comp_channel(null_mut()) => "context is null";
        status ibv_destroy_comp_channel(null_mut()) => "channel is null";
        object ibv_create_cq(null_mut(), 1, null_mut(), null_mut(), 0) => "context is null";
        status ibv_destroy_cq(null_mut()) => "cq is null";
        minus_one ibv_get_cq_event(channel, null_mut(), null_mut()) => "is null";
        object ibv_create_qp(null_mut(), &mut init) => "pd is null";
        object ibv_create_qp(pd, null_mut()) => "attr is null";
        object ibv_create_qp(pd, &mut no_send_cq) => "send_cq is null";
        object ibv_create_qp(pd, &mut no_recv_cq) => "recv_cq is null";
        object ibv_qp_to_qp_ex(null_mut()) => "qp is null";
        status ibv_modify_qp(null_mut(), &mut attr, 0) => "qp is null";
        status ibv_modify_qp(a.0, null_mut(), 0) => "attr is null";
        status ibv_query_qp(a.0, null_mut(), 0, &mut init) => "attr is null";
        status ibv_query_qp(a.0, &mut attr, 0, null_mut()) => "init_attr is null";
        status ibv_destroy_qp(null_mut()) => "qp is null";
    }
    // SAFETY: the objects are live, and the null pointers are to be refused.
    unsafe {
        object(ibv_create_cq_ex(context, null_mut())).unwrap_err().assert(EINVAL, "is null");
        object(ibv_create_qp_ex(context, null_mut())).unwrap_err().assert(EINVAL, "is null");
        status(-ibv_poll_cq(a.cq().0, 1, null_mut())).unwrap_err().assert(EINVAL, "wc is null");
        let mut listless = ibv_recv_wr { num_sge: 1, ..Default::default() };
        let refusal = status(ibv_post_recv(b.0, &mut listless, null_mut())).unwrap_err();
        refusal.assert(EINVAL, "sg_list is null");
    }
    rig.assert_delivers(a, b);
}
