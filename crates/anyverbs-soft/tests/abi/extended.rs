//! Posting with `ibv_wr_*` and polling with `ibv_start_poll`.

use std::time::SystemTime;

use anyverbs_sys::*;
use libc::{EINVAL, ENOENT, ENOMEM};

use crate::rig::*;

pub(crate) fn extended_qp(rig: &Rig, cq: Cq, cap: ibv_qp_cap) -> Result<Qp, Refusal> {
    let mut attr = ibv_qp_init_attr_ex {
        send_cq: cq.0,
        recv_cq: cq.0,
        cap,
        qp_type: IBV_QPT_RC,
        comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd: rig.pd,
        send_ops_flags: (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE).into(),
        ..Default::default()
    };
    // SAFETY: the objects are live.
    object(unsafe { ibv_create_qp_ex(rig.context, &mut attr) }).map(Qp)
}

/// The requests between `ibv_wr_start` and its end.
#[must_use]
pub(crate) struct Batch(*mut ibv_qp_ex);

macro_rules! wr {
    ($batch:ident.$name:ident($($argument:expr),*)) => {{
        // SAFETY: the batch is open, and a list or bytes are as long as is claimed or allowed.
        unsafe { (*$batch.0).$name.unwrap()($batch.0, $($argument),*) }
    }};
}

impl Batch {
    pub(crate) fn start(qp: Qp) -> Self {
        let batch = Self(object(verb!(ibv_qp_to_qp_ex(qp.0))).unwrap());
        wr!(batch.wr_start());
        batch
    }

    pub(crate) fn write(self, wr_id: u64, flags: u32, (addr, rkey): (u64, u32)) -> Self {
        // SAFETY: these fields are the program's to set while the batch is open.
        unsafe { ((*self.0).wr_id, (*self.0).wr_flags) = (wr_id, flags) };
        wr!(self.wr_rdma_write(rkey, addr));
        self
    }

    pub(crate) fn list(self, list: *const ibv_sge, len: usize) -> Self {
        wr!(self.wr_set_sge_list(len, list));
        self
    }

    pub(crate) fn inline(self, bytes: *mut u8, len: usize) -> Self {
        wr!(self.wr_set_inline_data(bytes.cast(), len));
        self
    }

    /// A signaled WRITE of a whole region.
    fn copy(self, wr_id: u64, source: Mr, target: Mr) -> Self {
        self.write(wr_id, IBV_SEND_SIGNALED, target.remote()).list(&source.sge(), 1)
    }

    pub(crate) fn complete(self) -> Result<(), Refusal> {
        status(wr!(self.wr_complete()))
    }

    fn abort(self) {
        wr!(self.wr_abort());
    }
}

/// Checks that `spoil` posts none of its writes, and that the next batch is unharmed.
fn assert_posts_nothing(spoil: impl Fn(Qp, Mr, Mr)) {
    on_every_path(|rig| {
        let (a, _) = rig.join(extended_qp(rig, rig.cq(64), CAP).unwrap(), rig.qp());
        let (source, spared, target) = (rig.mr(8, 1), rig.mr(8, 0), rig.mr(8, 0));
        spoil(a, source, spared);
        Batch::start(a).copy(100, source, target).complete().unwrap();
        a.cq().expect(&[(100, IBV_WC_SUCCESS)]);
        assert_eq!((spared.bytes(), target.bytes()), (vec![0; 8], vec![1; 8]));
    });
}

#[test]
fn aborted_batch_posts_nothing() {
    assert_posts_nothing(|qp, source, target| {
        Batch::start(qp).copy(1, source, target).copy(2, source, target).abort();
        Batch::start(qp).copy(3, source, target).list([source.sge(); 3].as_ptr(), 3).abort();
    });
}

#[test]
fn batch_with_one_bad_request_posts_nothing() {
    assert_posts_nothing(|qp, source, target| {
        let batch = Batch::start(qp).copy(1, source, target).write(2, 0, target.remote());
        let batch = batch.inline([0; 65].as_mut_ptr(), 65).copy(3, source, target);
        batch.complete().unwrap_err().assert(EINVAL, "inline length is 65");
    });
}

#[test]
fn batch_longer_than_the_queue_posts_nothing() {
    assert_posts_nothing(|qp, source, target| {
        let batch = (0..9).fold(Batch::start(qp), |batch, id| batch.copy(id, source, target));
        batch.complete().unwrap_err().assert(ENOMEM, "max_send_wr");
    });
}

#[test]
fn batch_behind_waiting_requests_fits_wholly_or_not_at_all() {
    on_every_path(|rig| {
        let (a, b) = rig.join(extended_qp(rig, rig.cq(64), CAP).unwrap(), rig.qp());
        let (source, spared, target) = (rig.mr(8, 1), rig.mr(8, 0), rig.mr(8, 0));
        let batch = |ids: std::ops::Range<u64>, target| {
            ids.fold(Batch::start(a), |batch, id| batch.copy(id, source, target)).complete()
        };
        a.post(request(0, IBV_WR_SEND), &[]).unwrap();
        batch(11..19, spared).unwrap_err().assert(ENOMEM, "max_send_wr");
        batch(1..8, target).unwrap();
        b.recv(0, &[]).unwrap();
        a.cq().expect(&(0..8).map(|id| (id, IBV_WC_SUCCESS)).collect::<Vec<_>>());
        assert_eq!((spared.bytes(), target.bytes()), (vec![0; 8], vec![1; 8]));
    });
}

#[test]
fn classic_queue_pair_has_no_extended_form() {
    let rig = Rig::new();
    let qp = rig.qp();
    object(verb!(ibv_qp_to_qp_ex(qp.0))).unwrap_err().assert(EINVAL, "send_ops_flags");
}

fn extended_cq(rig: &Rig, wc_flags: u32) -> *mut ibv_cq_ex {
    let mut attr = ibv_cq_init_attr_ex { cqe: 16, wc_flags: wc_flags.into(), ..Default::default() };
    // SAFETY: the context is live.
    object(unsafe { ibv_create_cq_ex(rig.context, &mut attr) }).unwrap()
}

/// One round of polling: each completion's id, timestamp and wall-clock time.
fn poll_round(cq: *mut ibv_cq_ex) -> Vec<[u64; 3]> {
    let (ops, mut found) = (fields(cq), Vec::new());
    // SAFETY: the readers and `end_poll` follow only a successful `start_poll`.
    unsafe {
        let mut code = ops.start_poll.unwrap()(cq, &mut Default::default());
        while code == 0 {
            let wall = ops.read_completion_wallclock_ns.unwrap()(cq);
            found.push([(*cq).wr_id, ops.read_completion_ts.unwrap()(cq), wall]);
            code = ops.next_poll.unwrap()(cq);
        }
        if !found.is_empty() {
            ops.end_poll.unwrap()(cq);
        }
        assert_eq!(code, ENOENT);
    }
    found
}

#[test]
fn start_poll_on_an_empty_queue_gives_enoent_and_holds_no_lock() {
    let rig = Rig::new();
    let cq = extended_cq(&rig, 0);
    assert!(poll_round(cq).is_empty() && poll_round(cq).is_empty());
    let qp = rig.create_qp(&mut Cq(cq.cast()).init_attr()).unwrap();
    let (a, b) = rig.join(qp, rig.qp());
    rig.assert_delivers(a, b);
}

#[test]
fn timestamps_rise_and_lie_between_the_post_and_the_poll() {
    on_every_path(|rig| {
        let now = || {
            let mut values =
                ibv_values_ex { comp_mask: IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
            // SAFETY: the context is live.
            status(unsafe { ibv_query_rt_values_ex(rig.context, &mut values) }).unwrap();
            let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
            [0, values.raw_clock.tv_nsec as u64, wall]
        };
        let stamps =
            IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
        let cq = extended_cq(rig, stamps);
        let (a, _) = rig.join(extended_qp(rig, Cq(cq.cast()), CAP).unwrap(), rig.qp());
        let (source, target) = (rig.mr(8, 1), rig.mr(8, 0));
        let mut times = vec![now()];
        Batch::start(a).copy(1, source, target).copy(2, source, target).complete().unwrap();
        eventually(|| {
            times.extend(poll_round(cq));
            (times.len() >= 3).then_some(())
        });
        times.push(now());
        assert_eq!(times.iter().map(|time| time[0]).collect::<Vec<_>>(), [0, 1, 2, 0]);
        assert!(times.is_sorted_by_key(|time| time[1]), "{times:?}");
        // The wall clock may be stepped.
        assert!(times.iter().all(|time| time[2].abs_diff(times[0][2]) < 600_000_000_000));
    });
}
