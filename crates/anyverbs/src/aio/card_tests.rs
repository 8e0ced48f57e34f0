//! The keepalive and a faulty driver on a card, which is `soft0` without its own table of extensions.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::LazyLock;
use std::time::Duration;

use anyverbs_soft::extensions::Extensions;
use anyverbs_soft::{EXTENSIONS, VERBS};
use tokio::time::{sleep, timeout};

use super::{Connection, Connector};
use crate::raw::Provider;
use crate::sys::{CmVerbs, ibv_qp, ibv_send_wr, rdma_cm_id, rdma_conn_param};
use crate::{Access, ConnectOptions, DeviceOptions, ErrorKind};

const TIMEOUT: Duration = Duration::from_secs(30);

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

thread_local! {
    static REQUESTS: Cell<u32> = const { Cell::new(0) };
    static POST_SEND: Cell<Option<PostSend>> = const { Cell::new(None) };
    static HOST_IS_DOWN: Cell<bool> = const { Cell::new(false) };
}

unsafe extern "C" fn connect(id: *mut rdma_cm_id, param: *mut rdma_conn_param) -> c_int {
    REQUESTS.set(REQUESTS.get() + 1);
    // SAFETY: this stands in for `rdma_connect`, so `id` is live and `param` readable.
    if HOST_IS_DOWN.get() { 0 } else { unsafe { (EXTENSIONS.cm.rdma_connect)(id, param) } }
}

/// Posts, and then fails without saying what it has posted.
unsafe extern "C" fn post_and_fail(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: this stands in for `post_send`, whose arguments it passes on.
    POST_SEND.get().map(|post| unsafe { post(qp, wr, bad) });
    libc::EIO
}

/// A side that probes, and its peer, which has `options`.
async fn pair(options: ConnectOptions, peer_connects: bool, each_try: Duration) -> [Connection; 2] {
    static CM: LazyLock<CmVerbs> = LazyLock::new(|| {
        let mut verbs = *EXTENSIONS.cm;
        verbs.rdma_connect = connect;
        verbs
    });
    static CARD: LazyLock<Extensions> = LazyLock::new(|| {
        let mut extensions = EXTENSIONS;
        extensions.cm = &CM;
        extensions
    });
    let provider = Provider { verbs: &VERBS, extensions: Some(&CARD) };
    let device = DeviceOptions::new().open_on(Some(provider), "soft0", None).unwrap();
    let theirs = Connector::new(&device.alloc_pd().unwrap()).unwrap().keepalive(None);
    let ours = theirs.clone().keepalive(Some(Duration::from_millis(1))).timeout(Some(each_try));
    let listener = ours.listen("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr();
    if peer_connects {
        tokio::try_join!(listener.accept(), theirs.connect_with(address, &options)).unwrap().into()
    } else {
        let accept = async { theirs.accept_with(listener.next_request().await?, &options) };
        tokio::try_join!(ours.connect(address), accept).unwrap().into()
    }
}

fn without_writes() -> ConnectOptions {
    ConnectOptions::new().access(Access::READ).private_data(b"data")
}

#[tokio::test]
async fn peer_that_denies_writes_is_probed_through_its_connection_manager() {
    for peer_connects in [false, true] {
        let [ours, theirs] = pair(without_writes(), peer_connects, TIMEOUT).await;
        let (data, padding) = ours.private_data().split_at(4);
        assert!(data == b"data" && padding.iter().all(|&byte| byte == 0), "{padding:?}");
        REQUESTS.set(0);
        let probed = async {
            while REQUESTS.get() < 2 {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(TIMEOUT, probed).await.unwrap();
        assert_eq!(ours.0.lock().core.queues.qp.counters().unwrap().sent_messages, 0);
        theirs.send(b"alive").await.unwrap();
        assert_eq!(ours.recv().await.unwrap()[..], *b"alive");
    }
}

#[tokio::test]
async fn silent_host_of_such_a_peer_ends_the_connection() {
    let [ours, _theirs] = pair(without_writes(), false, Duration::from_millis(1)).await;
    HOST_IS_DOWN.set(true);
    let error = timeout(TIMEOUT, ours.recv()).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    assert!(error.to_string().contains("127.0.0.1 has not answered"), "{error}");
}

#[tokio::test]
async fn notice_is_sent_only_when_due_and_never_displaces_private_data() {
    let [ours, _] = pair(ConnectOptions::new(), true, TIMEOUT).await;
    assert!(!ours.0.link.refuses_probes);
    for (len, has_room) in [(48, true), (49, false), (56, false)] {
        let [ours, _] = pair(without_writes().private_data(&[7; 56][..len]), true, TIMEOUT).await;
        assert_eq!(ours.private_data(), [vec![7; len], vec![0; 56 - len]].concat());
        assert_eq!(ours.0.link.refuses_probes, has_room);
    }
}

#[tokio::test]
async fn completion_of_a_request_that_seemed_refused_only_ends_the_connection() {
    let [ours, _theirs] = pair(without_writes(), false, TIMEOUT).await;
    let context = ours.0.lock().core.queues.qp.device().as_raw();
    // SAFETY: the context is open, and only this thread posts sends through it.
    POST_SEND.set(unsafe { (*context).ops.post_send.replace(post_and_fail) });
    assert_eq!(ours.send("x").await.unwrap_err().error().raw_os_error(), Some(libc::EIO));
    timeout(TIMEOUT, ours.closed()).await.unwrap();
    ours.send("y").await.unwrap_err();
}
