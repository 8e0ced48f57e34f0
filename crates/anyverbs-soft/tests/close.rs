//! Closing a context frees what a program has left in it.
//!
//! The test counts the process's descriptors and memory, so it has the process to itself.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::fs::{self, File};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_soft::extensions::Options;
use anyverbs_soft::{EXTENSIONS, VERBS};
use anyverbs_sys::*;

const ROUNDS: usize = 10;
const BUFFER: usize = 1 << 20;
const DEPTH: u32 = 1024;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: `GlobalAlloc::alloc` is only called with a layout of non-zero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `pointer` came from `alloc` with this layout, and so from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[track_caller]
fn made<T>(object: *mut T) -> *mut T {
    assert!(!object.is_null(), "{}", std::io::Error::last_os_error());
    object
}

fn open(transport: &str) -> *mut ibv_context {
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = socket.local_addr().unwrap().port();
    drop(socket);
    let forces_udp = Some(transport == "udp");
    let options = Options { forces_udp, udp_port: Some(port), ..Options::default() };
    made((EXTENSIONS.open_device_with)(0, &options))
}

/// What is still looked at after the close.
struct Leftovers {
    qp: *mut ibv_qp,
    mr: *mut ibv_mr,
    buf: *mut ibv_buf,
    bytes: *mut c_void,
}

/// # Safety
/// `qp` is a live RC queue pair in Reset.
unsafe fn connect_to_itself(qp: *mut ibv_qp, ah_attr: ibv_ah_attr) {
    let init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    let responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    let requester = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | retries;
    for (qp_state, mask) in
        [(IBV_QPS_INIT, init), (IBV_QPS_RTR, path | responder), (IBV_QPS_RTS, requester)]
    {
        // SAFETY: `qp` is live, and the attributes outlive the call.
        unsafe {
            let (dest_qp_num, path_mtu) = ((*qp).qp_num, IBV_MTU_1024);
            let mut attr =
                ibv_qp_attr { qp_state, dest_qp_num, path_mtu, ah_attr, ..Default::default() };
            (attr.port_num, attr.rnr_retry) = (1, 7);
            assert_eq!((VERBS.ibv_modify_qp)(qp, &mut attr, (mask | IBV_QP_STATE) as i32), 0);
        }
    }
}

/// Makes an object of every kind. One takes all of the device memory, one has an event that is not
/// acknowledged, and one a request that never ends.
///
/// # Safety
/// `context` is open.
unsafe fn fill(context: *mut ibv_context) -> Leftovers {
    // SAFETY: the arguments are live, and each new object is checked for null before its use.
    unsafe {
        let extended =
            &*context.byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
        let pd = made((VERBS.ibv_alloc_pd)(context));
        let td = made(extended.alloc_td.unwrap()(context, &mut Default::default()));
        let mut attr = ibv_parent_domain_init_attr { pd, td, ..Default::default() };
        made(extended.alloc_parent_domain.unwrap()(context, &mut attr));
        let channel = made((VERBS.ibv_create_comp_channel)(context));
        let cq = made((VERBS.ibv_create_cq)(context, DEPTH as i32, null_mut(), channel, 0));

        let (mut buf, access) = (null_mut(), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
        let bytes = made((VERBS.ibv_alloc_buf)(pd, BUFFER, &mut buf));
        bytes.write_bytes(7, BUFFER);
        let mr = made((VERBS.ibv_reg_mr)(pd, bytes, BUFFER, access as i32));
        let mut device = ibv_device_attr_ex::default();
        assert_eq!(ibv_query_device_ex(&VERBS, context, &mut device), 0);
        let length = device.max_dm_size as usize;
        let dm = made(extended.alloc_dm.unwrap()(
            context,
            &mut ibv_alloc_dm_attr { length, ..Default::default() },
        ));
        made(extended.reg_dm_mr.unwrap()(pd, dm, 0, length, IBV_ACCESS_ZERO_BASED));

        let attr = ibv_srq_attr { max_wr: DEPTH, max_sge: 1, srq_limit: 0 };
        let srq =
            made((VERBS.ibv_create_srq)(pd, &mut ibv_srq_init_attr { attr, ..Default::default() }));
        let cap = ibv_qp_cap { max_send_wr: DEPTH, max_recv_wr: DEPTH, ..Default::default() };
        let init = ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, ..Default::default() };
        let create = |qp_type, srq| {
            made((VERBS.ibv_create_qp)(pd, &mut ibv_qp_init_attr { qp_type, srq, ..init }))
        };
        let mut ah_attr = ibv_ah_attr { is_global: 1, port_num: 1, ..Default::default() };
        assert_eq!((VERBS.ibv_query_gid)(context, 1, 0, &mut ah_attr.grh.dgid), 0);
        made((VERBS.ibv_create_ah)(pd, &mut ah_attr));

        let qp = create(IBV_QPT_RC, srq);
        connect_to_itself(qp, ah_attr);
        assert_eq!(ibv_req_notify_cq(cq, 0), 0);
        let mut bind = ibv_mw_bind { send_flags: IBV_SEND_SIGNALED, ..Default::default() };
        bind.bind_info = ibv_mw_bind_info { mr, addr: bytes as u64, length: 8, mw_access_flags: 0 };
        assert_eq!(ibv_bind_mw(qp, made(ibv_alloc_mw(pd, IBV_MW_TYPE_1)), &mut bind), 0);
        assert_eq!((VERBS.ibv_get_cq_event)(channel, &mut null_mut(), &mut null_mut()), 0);
        let mut send = ibv_send_wr { opcode: IBV_WR_SEND, ..Default::default() };
        assert_eq!(ibv_post_send(qp, &mut send, &mut null_mut()), 0);
        assert_eq!(ibv_poll_cq(cq, 1, &mut Default::default()), 1);

        let group = "ff0e::1".parse::<std::net::Ipv6Addr>().unwrap().into();
        assert_eq!((VERBS.ibv_attach_mcast)(create(IBV_QPT_UD, null_mut()), &group, 0), 0);
        let mut flow =
            ibv_flow_attr { type_: IBV_FLOW_ATTR_SNIFFER, port: 1, ..Default::default() };
        made(ibv_create_flow(create(IBV_QPT_RAW_PACKET, null_mut()), &mut flow));
        fill_xrc_domain(pd, cq);
        Leftovers { qp, mr, buf, bytes }
    }
}

/// # Safety
/// `pd` and `cq` are live, and of one context.
unsafe fn fill_xrc_domain(pd: *mut ibv_pd, cq: *mut ibv_cq) {
    let file = File::open(std::env::current_exe().unwrap()).unwrap();
    // SAFETY: the arguments are live, and each new object is checked for null before its use.
    unsafe {
        let (context, qp_type) = ((*pd).context, IBV_QPT_XRC_RECV);
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut attr =
            ibv_xrcd_init_attr { comp_mask, fd: file.as_raw_fd(), oflags: libc::O_CREAT };
        let xrcd = made(ibv_open_xrcd(context, &mut attr));

        let mut attr =
            ibv_srq_init_attr_ex { srq_type: IBV_SRQT_XRC, pd, xrcd, cq, ..Default::default() };
        attr.attr.max_wr = DEPTH;
        attr.comp_mask = IBV_SRQ_INIT_ATTR_TYPE
            | IBV_SRQ_INIT_ATTR_PD
            | IBV_SRQ_INIT_ATTR_XRCD
            | IBV_SRQ_INIT_ATTR_CQ;
        made(ibv_create_srq_ex(context, &mut attr));

        let comp_mask = IBV_QP_INIT_ATTR_XRCD;
        let mut attr = ibv_qp_init_attr_ex { qp_type, comp_mask, xrcd, ..Default::default() };
        let qp_num = (*made(ibv_create_qp_ex(context, &mut attr))).qp_num;
        let comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        let mut attr = ibv_qp_open_attr { comp_mask, qp_num, xrcd, qp_type, ..Default::default() };
        made(ibv_open_qp(context, &mut attr));
    }
}

fn fill_and_close(transport: &str) {
    let context = open(transport);
    // SAFETY: the context is open, and what is read after the close stays valid on a card too.
    unsafe {
        let Leftovers { qp, mr, buf, bytes } = fill(context);
        let open = descriptors();
        assert_eq!((VERBS.ibv_close_device)(context), 0);
        assert!(descriptors() < open);

        assert_eq!((*mr).addr, bytes);
        assert_eq!(std::slice::from_raw_parts(bytes.cast::<u8>(), BUFFER), vec![7; BUFFER]);
        assert_eq!(ibv_post_send(qp, &mut Default::default(), &mut null_mut()), libc::EINVAL);
        assert_eq!((VERBS.ibv_destroy_qp)(qp), 0);
        (VERBS.ibv_free_buf)(buf);
        assert!(!has_mapping_at(bytes));
    }
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn has_mapping_at(address: *mut c_void) -> bool {
    let (maps, start) =
        (fs::read_to_string("/proc/self/maps").unwrap(), format!("{:x}-", address.addr()));
    maps.lines().any(|row| row.starts_with(&start) && row.contains("memfd:anyverbs"))
}

#[test]
fn closing_frees_descriptors_memory_and_quotas_of_every_kind_of_object() {
    // The first round allocates the per-process state.
    fill_and_close("udp");
    let before = (descriptors(), HEAP_BYTES.load(Relaxed));
    for transport in ["auto", "udp"].repeat(ROUNDS / 2) {
        fill_and_close(transport);
        assert_eq!(descriptors(), before.0);
    }

    // Another context keeps the process's limits in force, and each round takes all of one.
    let other = open("auto");
    (0..ROUNDS).for_each(|_| fill_and_close("auto"));
    // SAFETY: the context is open.
    assert_eq!(unsafe { (VERBS.ibv_close_device)(other) }, 0);
    assert_eq!(descriptors(), before.0);

    // Only the C structures stay.
    let each = HEAP_BYTES.load(Relaxed).saturating_sub(before.1) / (2 * ROUNDS);
    assert!(each < 16 << 10, "each context has kept {each} bytes");
}
