//! Thin wrappers of the C calls. Their objects live until a test destroys them or drops its rig.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::thread;
use std::time::{Duration, Instant};

use anyverbs_soft::EXTENSIONS;
use anyverbs_soft::extensions::Options;
use anyverbs_sys::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(crate) use crate::refusal::*;

/// Calls a function of `soft0`'s table.
macro_rules! verb {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: the tests pass live objects, or bad values that the verb has to refuse.
        unsafe { (anyverbs_soft::VERBS.$name)($($argument),*) }
    }};
}

/// How long a test waits for something that must happen.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) const REMOTE: u32 =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
pub(crate) const ALL: u32 = IBV_ACCESS_LOCAL_WRITE | REMOTE;

pub(crate) const CAP: ibv_qp_cap = ibv_qp_cap {
    max_send_wr: 8,
    max_recv_wr: 8,
    max_send_sge: 2,
    max_recv_sge: 2,
    max_inline_data: 64,
};

/// The states on the way to ReadyToSend, with the attributes that each requires.
pub(crate) const STEPS: [(ibv_qp_state, u32); 3] = [
    (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
    (
        IBV_QPS_RTR,
        IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER,
    ),
    (
        IBV_QPS_RTS,
        IBV_QP_SQ_PSN
            | IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY
            | IBV_QP_MAX_QP_RD_ATOMIC,
    ),
];

/// The C structure of a live object.
pub(crate) fn fields<T>(object: *mut T) -> T {
    // SAFETY: the object is live, and the C structures are plain data.
    unsafe { object.read() }
}

pub(crate) fn is_readable(fd: c_int, limit: Duration) -> bool {
    // SAFETY: the descriptor's object outlives the call.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let limit = Timespec::try_from(limit).unwrap();
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit)).unwrap() == 1
}

/// Calls `attempt` until it gives a value.
#[track_caller]
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "nothing happened");
        thread::yield_now();
    }
}

/// Runs `test` on each way that the device has of reaching memory.
pub(crate) fn on_every_path(test: impl Fn(&Rig)) {
    for (served, library) in [(false, false), (false, true), (true, false), (true, true)] {
        println!("served: {served}, library memory: {library}");
        test(&Rig::open(served, library));
    }
}

/// A context and a protection domain.
pub(crate) struct Rig {
    pub(crate) context: *mut ibv_context,
    pub(crate) pd: *mut ibv_pd,
    library: bool,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::open(false, false)
    }

    fn open(served: bool, library: bool) -> Self {
        Self::with(&Options { served: Some(served), ..Options::default() }, library)
    }

    pub(crate) fn with(options: &Options, library: bool) -> Self {
        let context = object((EXTENSIONS.open_device_with)(0, options)).unwrap();
        Self { context, pd: object(verb!(ibv_alloc_pd(context))).unwrap(), library }
    }

    pub(crate) fn cq(&self, cqe: c_int) -> Cq {
        Cq(object(verb!(ibv_create_cq(self.context, cqe, null_mut(), null_mut(), 0))).unwrap())
    }

    pub(crate) fn create_qp(&self, attr: &mut ibv_qp_init_attr) -> Result<Qp, Refusal> {
        object(verb!(ibv_create_qp(self.pd, attr))).map(Qp)
    }

    /// A queue pair in Reset, with a completion queue of its own.
    pub(crate) fn qp(&self) -> Qp {
        self.create_qp(&mut self.cq(64).init_attr()).unwrap()
    }

    /// Attributes for every step of connecting to `peer`, with timeouts that never expire.
    pub(crate) fn path_to(&self, peer: Qp) -> ibv_qp_attr {
        let mut attr = ibv_qp_attr {
            port_num: 1,
            qp_access_flags: REMOTE,
            path_mtu: IBV_MTU_1024,
            dest_qp_num: peer.number(),
            rq_psn: 77,
            sq_psn: 77,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            min_rnr_timer: 1,
            timeout: 21,
            retry_cnt: 7,
            rnr_retry: 7,
            ah_attr: ibv_ah_attr { is_global: 1, port_num: 1, ..Default::default() },
            ..Default::default()
        };
        minus_one(verb!(ibv_query_gid(self.context, 1, 0, &mut attr.ah_attr.grh.dgid))).unwrap();
        attr
    }

    pub(crate) fn join(&self, a: Qp, b: Qp) -> (Qp, Qp) {
        a.connect(self.path_to(b));
        b.connect(self.path_to(a));
        (a, b)
    }

    pub(crate) fn pair(&self) -> (Qp, Qp) {
        self.join(self.qp(), self.qp())
    }

    /// Memory that is never freed, so that no request can outlive it.
    pub(crate) fn allocate(&self, len: usize, byte: u8) -> *mut u8 {
        let start: *mut u8 = if self.library {
            object(verb!(ibv_alloc_buf(self.pd, len, &mut null_mut()))).unwrap().cast()
        } else {
            vec![0_u64; len.div_ceil(8)].leak().as_mut_ptr().cast()
        };
        // SAFETY: that many bytes were just allocated.
        unsafe { start.write_bytes(byte, len) };
        start
    }

    /// A region full of `byte` that allows everything.
    pub(crate) fn mr(&self, len: usize, byte: u8) -> Mr {
        Mr::register(self.pd, self.allocate(len, byte), len, ALL).unwrap()
    }

    /// The next asynchronous event, acknowledged, and the address of its object.
    #[track_caller]
    pub(crate) fn event(&self) -> (ibv_event_type, usize) {
        assert!(is_readable(fields(self.context).async_fd, TIMEOUT), "no event came");
        let mut event = ibv_async_event::default();
        minus_one(verb!(ibv_get_async_event(self.context, &mut event))).unwrap();
        verb!(ibv_ack_async_event(&mut event));
        // SAFETY: the union's pointers coincide.
        (event.event_type, unsafe { event.element.qp }.addr())
    }

    pub(crate) fn has_event(&self) -> bool {
        is_readable(fields(self.context).async_fd, Duration::ZERO)
    }

    /// Checks that a message goes from `a` to `b`, and that nothing else completes first.
    #[track_caller]
    pub(crate) fn assert_delivers(&self, a: Qp, b: Qp) {
        let (source, target) = (self.mr(100, 7), self.mr(100, 0));
        b.recv(901, &[target.sge()]).unwrap();
        a.post(request(900, IBV_WR_SEND), &[source.sge()]).unwrap();
        a.cq().expect(&[(900, IBV_WC_SUCCESS)]);
        b.cq().expect(&[(901, IBV_WC_SUCCESS)]);
        assert_eq!(target.bytes(), [7; 100]);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        verb!(ibv_close_device(self.context));
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mr(pub(crate) *mut ibv_mr);

impl Mr {
    pub(crate) fn register(
        pd: *mut ibv_pd,
        start: *mut u8,
        len: usize,
        access: u32,
    ) -> Result<Self, Refusal> {
        object(verb!(ibv_reg_mr(pd, start.cast(), len, access.cast_signed()))).map(Self)
    }

    pub(crate) fn sge(self) -> ibv_sge {
        let mr = fields(self.0);
        ibv_sge {
            addr: mr.addr.expose_provenance() as u64,
            length: mr.length as u32,
            lkey: mr.lkey,
        }
    }

    /// Its address and rkey.
    pub(crate) fn remote(self) -> (u64, u32) {
        (self.sge().addr, fields(self.0).rkey)
    }

    pub(crate) fn bytes(self) -> Vec<u8> {
        let mr = fields(self.0);
        // SAFETY: the memory is never freed, and tests look only when no request is in flight.
        unsafe { std::slice::from_raw_parts(mr.addr.cast(), mr.length) }.to_vec()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cq(pub(crate) *mut ibv_cq);

// SAFETY: verbs objects may be used from any number of threads.
unsafe impl Sync for Cq {}

impl Cq {
    pub(crate) fn init_attr(self) -> ibv_qp_init_attr {
        let (send_cq, recv_cq) = (self.0, self.0);
        ibv_qp_init_attr { send_cq, recv_cq, cap: CAP, qp_type: IBV_QPT_RC, ..Default::default() }
    }

    pub(crate) fn poll(self) -> Result<Option<ibv_wc>, Refusal> {
        let mut wc = ibv_wc::default();
        // SAFETY: the queue is live, and there is room for one completion.
        let count = unsafe { ibv_poll_cq(self.0, 1, &mut wc) };
        status(-count.min(0)).map(|()| (count == 1).then_some(wc))
    }

    #[track_caller]
    pub(crate) fn wait(self) -> ibv_wc {
        eventually(|| self.poll().unwrap())
    }

    /// Waits for exactly these ids and statuses, in this order.
    #[track_caller]
    pub(crate) fn expect(self, expected: &[(u64, ibv_wc_status)]) {
        for &expected in expected {
            let wc = self.wait();
            assert_eq!((wc.wr_id, wc.status), expected, "vendor_err is {}", wc.vendor_err);
        }
        assert_eq!(self.poll().unwrap().map(|wc| (wc.wr_id, wc.status)), None);
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Qp(pub(crate) *mut ibv_qp);

// SAFETY: verbs objects may be used from any number of threads.
unsafe impl Sync for Qp {}

impl Qp {
    pub(crate) fn number(self) -> u32 {
        fields(self.0).qp_num
    }

    pub(crate) fn cq(self) -> Cq {
        Cq(fields(self.0).send_cq)
    }

    pub(crate) fn query(self) -> ibv_qp_attr {
        let (mut attr, mut init) = Default::default();
        status(verb!(ibv_query_qp(self.0, &mut attr, 0, &mut init))).unwrap();
        attr
    }

    pub(crate) fn modify(
        self,
        to: ibv_qp_state,
        attr: ibv_qp_attr,
        mask: u32,
    ) -> Result<(), Refusal> {
        let mut attr = ibv_qp_attr { qp_state: to, ..attr };
        status(verb!(ibv_modify_qp(self.0, &mut attr, (mask | IBV_QP_STATE).cast_signed())))
    }

    /// Makes a transition that needs no attributes.
    pub(crate) fn enter(self, state: ibv_qp_state) {
        self.modify(state, Default::default(), 0).unwrap();
    }

    /// Takes the first `count` of the [`STEPS`].
    pub(crate) fn advance(self, attr: ibv_qp_attr, count: usize) {
        for &(state, mask) in &STEPS[..count] {
            self.modify(state, attr, mask).unwrap();
        }
    }

    pub(crate) fn connect(self, attr: ibv_qp_attr) {
        self.advance(attr, STEPS.len());
    }

    /// Posts a chain. A refusal comes with the index of `bad_wr`.
    pub(crate) fn post_all(self, requests: &mut [ibv_send_wr]) -> Result<(), (usize, Refusal)> {
        let (first, mut bad) = (requests.as_mut_ptr(), null_mut());
        // SAFETY: the links stay inside the slice, and the caller's lists outlive the call.
        unsafe {
            (1..requests.len()).for_each(|next| (*first.add(next - 1)).next = first.add(next));
            status(ibv_post_send(self.0, first, &mut bad))
        }
        .map_err(|refusal| ((bad.addr() - first.addr()) / size_of::<ibv_send_wr>(), refusal))
    }

    /// Like [`Self::post_all`], for receives.
    pub(crate) fn recv_all(self, requests: &mut [ibv_recv_wr]) -> Result<(), (usize, Refusal)> {
        let (first, mut bad) = (requests.as_mut_ptr(), null_mut());
        // SAFETY: the links stay inside the slice, and the caller's lists outlive the call.
        unsafe {
            (1..requests.len()).for_each(|next| (*first.add(next - 1)).next = first.add(next));
            status(ibv_post_recv(self.0, first, &mut bad))
        }
        .map_err(|refusal| ((bad.addr() - first.addr()) / size_of::<ibv_recv_wr>(), refusal))
    }

    pub(crate) fn post(self, request: ibv_send_wr, list: &[ibv_sge]) -> Result<(), Refusal> {
        let (sg_list, num_sge) = (list.as_ptr().cast_mut(), list.len() as c_int);
        self.post_all(&mut [ibv_send_wr { sg_list, num_sge, ..request }]).map_err(|bad| bad.1)
    }

    pub(crate) fn recv(self, wr_id: u64, list: &[ibv_sge]) -> Result<(), Refusal> {
        let (sg_list, num_sge) = (list.as_ptr().cast_mut(), list.len() as c_int);
        let request = ibv_recv_wr { wr_id, sg_list, num_sge, next: null_mut() };
        self.recv_all(&mut [request]).map_err(|bad| bad.1)
    }
}

/// A signaled request with no data.
pub(crate) fn request(wr_id: u64, opcode: ibv_wr_opcode) -> ibv_send_wr {
    ibv_send_wr { wr_id, opcode, send_flags: IBV_SEND_SIGNALED, ..Default::default() }
}

/// A signaled request aimed at an address and an rkey. An atomic adds 1, or compares with it.
pub(crate) fn aimed(wr_id: u64, opcode: ibv_wr_opcode, remote: (u64, u32)) -> ibv_send_wr {
    let mut request = request(wr_id, opcode);
    if matches!(opcode, IBV_WR_ATOMIC_FETCH_AND_ADD | IBV_WR_ATOMIC_CMP_AND_SWP) {
        (request.wr.atomic.remote_addr, request.wr.atomic.rkey) = remote;
        request.wr.atomic.compare_add = 1;
    } else {
        (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = remote;
    }
    request
}

pub(crate) fn unsignaled(request: ibv_send_wr) -> ibv_send_wr {
    ibv_send_wr { send_flags: request.send_flags & !IBV_SEND_SIGNALED, ..request }
}
