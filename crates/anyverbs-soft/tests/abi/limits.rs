//! Every size, count and index is refused with an errno, or granted in full.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyverbs_soft::{EXTENSIONS, VERBS};
use anyverbs_sys::*;
use libc::{EFAULT, EINVAL};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::extended::{Batch, extended_qp};
use crate::rig::*;
use crate::transitions::snapshot;

/// The edges of a field with this limit. Casting to a narrower type keeps its own edges.
fn edges(limit: u64) -> [u64; 10] {
    let (signed, huge) = (i32::MAX as u64, u32::MAX.into());
    [0, 1, limit, limit + 1, 1 << 7, signed, 1 << 31, huge, 1 << 63, u64::MAX]
}

/// Mostly values that are allowed, so that a bad one is often alone.
fn edge(limit: u64) -> impl Strategy<Value = u64> {
    use prop::sample::select;
    prop_oneof![6 => select(vec![0, limit.min(1), limit]), 1 => select(edges(limit).to_vec())]
}

#[track_caller]
fn assert_verdict<T>(outcome: &Result<T, Refusal>, is_allowed: bool, field: &str) {
    match outcome {
        Ok(_) => assert!(is_allowed, "a bad {field} was granted"),
        Err(refusal) => {
            assert!(!is_allowed, "{refusal:?}");
            refusal.assert(EINVAL, field);
        }
    }
}

fn device() -> ibv_device_attr {
    let (rig, mut attr) = (Rig::new(), ibv_device_attr::default());
    status(verb!(ibv_query_device(rig.context, &mut attr))).unwrap();
    attr
}

fn gid_count() -> u64 {
    let (rig, mut attr) = (Rig::new(), ibv_port_attr::default());
    // SAFETY: the context is live.
    status(unsafe { ibv_query_port(&VERBS, rig.context, 1, &mut attr) }).unwrap();
    attr.gid_tbl_len as u64
}

fn cap_limits() -> [(&'static str, u64); 5] {
    let (wr, sge) = (device().max_qp_wr as u64, device().max_sge as u64);
    [
        ("max_send_wr", wr),
        ("max_recv_wr", wr),
        ("max_send_sge", sge),
        ("max_recv_sge", sge),
        ("max_inline_data", EXTENSIONS.max_inline_data.into()),
    ]
}

fn cap_of(sizes: [u32; 5]) -> ibv_qp_cap {
    let [max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data] = sizes;
    ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
}

fn assert_still_works(rig: &Rig) {
    let (a, b) = rig.pair();
    rig.assert_delivers(a, b);
}

#[test]
fn absurd_inline_size_is_refused_with_the_field_the_value_and_the_limit() {
    let rig = Rig::new();
    let (cq, cap) = (rig.cq(16), cap_of([10, 10, 10, 10, 1_075_060_724]));
    rig.create_qp(&mut ibv_qp_init_attr { cap, ..cq.init_attr() }).unwrap_err().assert(
        EINVAL,
        "cannot create queue pair: max_inline_data is 1075060724, but soft0 allows at most 1024",
    );
    // Nothing was left behind that uses them.
    status(verb!(ibv_destroy_cq(cq.0))).unwrap();
    status(verb!(ibv_dealloc_pd(rig.pd))).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn queue_pair_sizes_are_refused_or_granted_in_full(
        sizes in cap_limits().map(|(_, limit)| edge(limit)),
        is_extended: bool,
    ) {
        let (rig, sizes) = (Rig::new(), sizes.map(|size| size as u32));
        let (cq, cap) = (rig.cq(1), cap_of(sizes));
        let outcome = match is_extended {
            true => extended_qp(&rig, cq, cap),
            false => rig.create_qp(&mut ibv_qp_init_attr { cap, ..cq.init_attr() }),
        };
        let bad = cap_limits().into_iter().zip(sizes).find(|(it, size)| u64::from(*size) > it.1);
        let words = bad.map(|((field, _), size)| format!("{field} is {size},"));
        assert_verdict(&outcome, bad.is_none(), &words.unwrap_or_default());
        if let Ok(qp) = outcome {
            let it = qp.query().cap;
            let granted =
                [it.max_send_wr, it.max_recv_wr, it.max_send_sge, it.max_recv_sge, it.max_inline_data];
            prop_assert!(granted.iter().zip(sizes).all(|(granted, size)| *granted >= size));
            status(verb!(ibv_destroy_qp(qp.0))).unwrap();
        }
        assert_still_works(&rig);
    }

    #[test]
    fn connection_attributes_are_refused_or_granted_in_full(
        values in attributes().map(|attribute| edge(attribute.max - attribute.min)),
    ) {
        let rig = Rig::new();
        let qp = rig.qp();
        let mut attr = rig.path_to(qp);
        for (attribute, value) in attributes().iter().zip(values) {
            let value = if value <= attribute.max { value + attribute.min } else { value };
            (attribute.set)(&mut attr, value);
        }
        connect_as_far_as_allowed(qp, attr);
        assert_still_works(&rig);
    }
}

struct Attribute {
    name: &'static str,
    bit: u32,
    min: u64,
    max: u64,
    set: fn(&mut ibv_qp_attr, u64),
    get: fn(&ibv_qp_attr) -> u64,
}

fn attributes() -> [Attribute; 12] {
    macro_rules! attribute {
        ($bit:ident, $name:literal, $($field:tt).+, $min:expr, $max:expr) => {
            Attribute {
                name: $name,
                bit: $bit,
                min: $min,
                max: $max,
                set: |attr, value| attr.$($field).+ = value as _,
                get: |attr| attr.$($field).+.into(),
            }
        };
    }
    let device = device();
    let (ours, theirs) = (device.max_qp_init_rd_atom as u64, device.max_qp_rd_atom as u64);
    [
        attribute!(IBV_QP_PORT, "port_num", port_num, 1, 1),
        attribute!(IBV_QP_PKEY_INDEX, "pkey_index", pkey_index, 0, 0),
        attribute!(IBV_QP_PATH_MTU, "path_mtu", path_mtu.0, 1, 5),
        attribute!(IBV_QP_AV, "sl", ah_attr.sl, 0, 15),
        attribute!(IBV_QP_AV, "port_num", ah_attr.port_num, 1, 1),
        attribute!(IBV_QP_AV, "sgid_index", ah_attr.grh.sgid_index, 0, gid_count() - 1),
        attribute!(IBV_QP_MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", max_dest_rd_atomic, 0, theirs),
        attribute!(IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", min_rnr_timer, 0, 31),
        attribute!(IBV_QP_TIMEOUT, "timeout", timeout, 0, 31),
        attribute!(IBV_QP_RETRY_CNT, "retry_cnt", retry_cnt, 0, 7),
        attribute!(IBV_QP_RNR_RETRY, "rnr_retry", rnr_retry, 0, 7),
        attribute!(IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic", max_rd_atomic, 0, ours),
    ]
}

/// Checks that each step takes all its values, or names a bad one and changes nothing.
fn connect_as_far_as_allowed(qp: Qp, attr: ibv_qp_attr) {
    let attributes = attributes();
    for (state, mask) in STEPS {
        let mut taken = attributes.iter().filter(|it| it.bit & mask != 0);
        let mut bad = taken.clone().filter(|it| !(it.min..=it.max).contains(&(it.get)(&attr)));
        let before = snapshot(qp);
        if let Err(refusal) = qp.modify(state, attr, mask) {
            let words = |it: &Attribute| format!("{} is {},", it.name, (it.get)(&attr));
            assert!(bad.any(|it| refusal.reason.contains(&words(it))), "{refusal:?}");
            assert_eq!((refusal.errno, snapshot(qp)), (EINVAL, before));
            return;
        }
        assert_eq!(bad.next().map(|it| it.name), None);
        assert!(taken.all(|it| (it.get)(&qp.query()) == (it.get)(&attr)));
    }
}

#[test]
fn each_connection_attribute_is_checked_at_each_edge() {
    let rig = Rig::new();
    let qp = rig.qp();
    for attribute in attributes() {
        for value in edges(attribute.max) {
            let mut attr = rig.path_to(qp);
            (attribute.set)(&mut attr, value);
            connect_as_far_as_allowed(qp, attr);
            qp.enter(IBV_QPS_RESET);
        }
    }
}

#[test]
fn psns_keep_24_bits_and_wider_queue_pair_numbers_are_refused() {
    let rig = Rig::new();
    for value in edges(0xff_ffff).map(|value| value as u32) {
        let (a, b) = (rig.qp(), rig.qp());
        for (qp, peer) in [(a, b), (b, a)] {
            qp.connect(ibv_qp_attr { rq_psn: value, sq_psn: value, ..rig.path_to(peer) });
        }
        assert_eq!((a.query().sq_psn, a.query().rq_psn), (value & 0xff_ffff, value & 0xff_ffff));
        rig.assert_delivers(a, b);
        rig.assert_delivers(a, b);

        let qp = rig.qp();
        // Those that fit are reserved numbers, which no process owns.
        let attr = ibv_qp_attr { dest_qp_num: value, ..rig.path_to(qp) };
        qp.advance(attr, 1);
        assert_verdict(&qp.modify(IBV_QPS_RTR, attr, STEPS[1].1), value < 1 << 24, "dest_qp_num");
    }
}

#[test]
fn largest_queues_hold_as_many_requests_as_were_granted() {
    let (rig, depth) = (Rig::new(), device().max_qp_wr as usize);
    let cap = ibv_qp_cap { max_send_wr: depth as u32, max_recv_wr: depth as u32, ..CAP };
    let qp = rig.create_qp(&mut ibv_qp_init_attr { cap, ..rig.cq(1).init_attr() }).unwrap();
    rig.join(qp, rig.qp());
    assert_eq!(qp.recv_all(&mut vec![Default::default(); depth + 1]).unwrap_err().0, depth);
    assert_eq!(qp.post_all(&mut vec![request(0, IBV_WR_SEND); depth + 1]).unwrap_err().0, depth);
}

#[test]
fn completion_queue_sizes_and_vectors_are_checked_at_each_edge() {
    let (rig, max) = (Rig::new(), device().max_cqe as u32);
    let both = |cqe: u32, comp_vector: u32| {
        let (size, vector) = (cqe.cast_signed(), comp_vector.cast_signed());
        let mut attr = ibv_cq_init_attr_ex { cqe, comp_vector, ..Default::default() };
        [
            object(verb!(ibv_create_cq(rig.context, size, null_mut(), null_mut(), vector))),
            // SAFETY: the context is live.
            object(unsafe { ibv_create_cq_ex(rig.context, &mut attr) }.cast()),
        ]
    };
    for cqe in edges(max.into()).map(|value| value as u32) {
        for outcome in both(cqe, 0) {
            assert_verdict(&outcome, (1..=max).contains(&cqe), "cqe");
            if let Ok(cq) = outcome {
                assert!(fields(cq).cqe as u32 >= cqe);
                status(verb!(ibv_destroy_cq(cq))).unwrap();
            }
        }
    }
    let vectors = fields(rig.context).num_comp_vectors as u32;
    for vector in edges(u64::from(vectors) - 1).map(|value| value as u32) {
        for outcome in both(1, vector) {
            assert_verdict(&outcome, vector < vectors, "comp_vector");
        }
    }
    let cq = rig.cq(1);
    for count in edges(1).map(|value| value as c_int) {
        // SAFETY: the queue is empty, so nothing is written.
        let polled = unsafe { ibv_poll_cq(cq.0, count, &mut ibv_wc::default()) };
        assert_verdict(&status(-polled), count >= 0, "num_entries");
    }
    assert_still_works(&rig);
}

#[test]
fn ports_and_table_indices_are_checked_at_each_edge() {
    let (rig, gids) = (Rig::new(), gid_count());
    let (context, size) = (rig.context, size_of::<ibv_gid_entry>());
    let (mut gid, mut entry, mut pkey) = (ibv_gid::default(), ibv_gid_entry::default(), 0);
    for value in edges(1) {
        let (port, wide) = (value as u8, value as u32);
        for outcome in [
            // SAFETY: the context is live.
            status(unsafe { ibv_query_port(&VERBS, context, port, &mut Default::default()) }),
            minus_one(verb!(ibv_query_gid(context, port, 0, &mut gid))),
            minus_one(verb!(ibv_query_pkey(context, port, 0, &mut pkey))),
            minus_one(verb!(ibv_get_pkey_index(context, port, 0xffff))),
        ] {
            assert_verdict(&outcome, port == 1, "port_num");
        }
        let outcome = status(verb!(_ibv_query_gid_ex(context, wide, 0, &mut entry, 0, size)));
        assert_verdict(&outcome, wide == 1, "port_num");
        let outcome = minus_one(verb!(ibv_query_pkey(context, 1, wide.cast_signed(), &mut pkey)));
        assert_verdict(&outcome, wide == 0, "index");
    }
    for index in edges(gids - 1).map(|value| value as u32) {
        for outcome in [
            minus_one(verb!(ibv_query_gid(context, 1, index.cast_signed(), &mut gid))),
            status(verb!(_ibv_query_gid_ex(context, 1, index, &mut entry, 0, size))),
        ] {
            assert_verdict(&outcome, u64::from(index) < gids, "index");
        }
    }
    let mut table = vec![entry; gids as usize];
    for room in edges(gids - 1) {
        let count = verb!(_ibv_query_gid_table(context, table.as_mut_ptr(), room as _, 0, size));
        assert_eq!(count, if room >= gids { gids as isize } else { -EINVAL as isize });
    }
    for size in [0, size - 1, 1 << 31, usize::MAX] {
        let outcome = status(verb!(_ibv_query_gid_ex(context, 1, 0, &mut entry, 0, size)));
        assert_verdict(&outcome, false, "entry_size");
    }
}

#[test]
fn memory_sizes_are_checked_at_each_edge() {
    let (rig, max) = (Rig::new(), device().max_mr_size);
    for len in edges(max) {
        // Nothing is mapped at null, so a length that is allowed gets as far as that check.
        let errno = Mr::register(rig.pd, null_mut(), len as usize, 0).err().map(|it| it.errno);
        assert_eq!(errno, (len > 0).then_some(if len > max { EINVAL } else { EFAULT }));

        let mut buf = null_mut();
        match object(verb!(ibv_alloc_buf(rig.pd, len as usize, &mut buf))) {
            Ok(start) => {
                assert!((1..max).contains(&len));
                let last = start.cast::<u8>().wrapping_add(len as usize - 1);
                let mr = Mr::register(rig.pd, last, 1, ALL).unwrap();
                status(verb!(ibv_dereg_mr(mr.0))).unwrap();
                verb!(ibv_free_buf(buf));
            }
            Err(refusal) => assert!(len == 0 || len > 1 << 30, "{refusal:?}"),
        }
    }
    let start = rig.allocate(16, 0).cast();
    for iova in edges(u64::MAX - 17) {
        let outcome = object(verb!(ibv_reg_mr_iova2(rig.pd, start, 16, iova, 0)));
        assert_verdict(&outcome, iova != u64::MAX, "length");
    }
    assert_still_works(&rig);
}

#[test]
fn list_and_inline_lengths_are_checked_at_each_edge() {
    let rig = Rig::new();
    let (a, b) = rig.join(extended_qp(&rig, rig.cq(64), CAP).unwrap(), rig.qp());
    let (source, target) = (rig.mr(8, 1), rig.mr(64, 0));
    let (mut list, mut bytes) = ([source.sge(); 2], [0; 64]);
    let write = unsignaled(aimed(0, IBV_WR_RDMA_WRITE, target.remote()));
    for count in edges(CAP.max_send_sge.into()) {
        let (sg_list, num_sge) = (list.as_mut_ptr(), count as c_int);
        for outcome in [
            a.post_all(&mut [ibv_send_wr { sg_list, num_sge, ..write }]),
            a.recv_all(&mut [ibv_recv_wr { sg_list, num_sge, ..Default::default() }]),
        ] {
            assert_verdict(&outcome.map_err(|bad| bad.1), (0..=2).contains(&num_sge), "num_sge");
        }
        let batch = Batch::start(a).write(0, 0, target.remote()).list(sg_list, count as usize);
        assert_verdict(&batch.complete(), count <= 2, "num_sge");
    }
    for len in edges(CAP.max_inline_data.into()) {
        let sge = ibv_sge { length: len as u32, ..target.sge() };
        let outcome = a.post(ibv_send_wr { send_flags: IBV_SEND_INLINE, ..write }, &[sge]);
        assert_verdict(&outcome, sge.length <= 64, "inline");
        let batch = Batch::start(a).write(0, 0, target.remote());
        let outcome = batch.inline(bytes.as_mut_ptr(), len as usize).complete();
        assert_verdict(&outcome, len <= 64, "inline");
    }
    rig.assert_delivers(a, b);
}

#[test]
fn request_longer_than_its_region_fails_without_a_copy() {
    on_every_path(|rig| {
        for length in [9, i32::MAX as u32, 1 << 31, (1 << 31) + 1, u32::MAX] {
            let ((a, _), source, target) = (rig.pair(), rig.mr(8, 1), rig.mr(16, 0));
            let list = [ibv_sge { length, ..source.sge() }];
            a.post(aimed(1, IBV_WR_RDMA_WRITE, target.remote()), &list).unwrap();
            let error = if length > 1 << 31 { IBV_WC_LOC_LEN_ERR } else { IBV_WC_LOC_PROT_ERR };
            a.cq().expect(&[(1, error)]);
            assert_eq!(target.bytes(), [0; 16]);
        }
    });
}
