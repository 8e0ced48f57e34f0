//! Moving messages allocates nothing once the queues are warm.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use anyverbs::marker::Ud;
use anyverbs::*;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to `System` unchanged. Growing and zeroing go through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the layout is not empty, as this trait requires.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this pointer from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const TIMEOUT: Duration = Duration::from_secs(30);
const DEPTH: usize = 16;
const LIST: usize = 4;

/// `exchange` moves some messages on this thread.
#[track_caller]
fn assert_allocates_nothing(mut exchange: impl FnMut()) {
    (0..200).for_each(|_| exchange());
    let before = ALLOCATIONS.get();
    (0..1000).for_each(|_| exchange());
    assert_eq!(ALLOCATIONS.get() - before, 0);
}

fn each_api(test: impl Fn(&Device, &ProtectionDomain)) {
    for api in [Api::Classic, Api::Extended] {
        let options = DeviceOptions::new().name("soft0").transport(SoftTransport::Auto);
        let device = options.api(api).open().unwrap();
        test(&device, &device.alloc_pd().unwrap());
    }
}

fn connect(ours: QpBuilder, theirs: QpBuilder) -> (QueuePair, QueuePair) {
    let (ours, theirs) = (ours.build().unwrap(), theirs.build().unwrap());
    let (to_us, to_them) = (ours.endpoint(), theirs.endpoint());
    (ours.connect(&to_them).unwrap(), theirs.connect(&to_us).unwrap())
}

fn buffers(pd: &ProtectionDomain, count: usize) -> Vec<Buffer> {
    pd.alloc(count * 64).unwrap().into_chunks(64)
}

/// Views the completions of a list of messages, at both of its ends.
fn view_list(cq: &mut CompletionQueue) {
    let mut left = 2 * LIST;
    while left > 0 {
        let mut batch = cq.wait_batch(TIMEOUT).unwrap();
        while let Some(completion) = batch.next() {
            completion.result().unwrap();
            if completion.operation() == Operation::Receive {
                assert_eq!(completion.bytes().unwrap(), b"hello");
            }
            left -= 1;
        }
    }
}

#[test]
fn readme_program_does_not_allocate_for_a_message() {
    each_api(|device, pd| {
        let mut cq = device.create_cq(64).unwrap();
        let (mut ours, mut theirs) = connect(pd.qp_builder(&cq), pd.qp_builder(&cq));
        theirs.post_recv(pd.alloc(4096).unwrap()).unwrap();
        assert_allocates_nothing(|| {
            ours.post_send(SendRequest::send(b"hello")).unwrap();
            for _ in 0..2 {
                let completion = cq.wait().unwrap();
                completion.result().unwrap();
                if completion.operation() == Operation::Receive {
                    assert_eq!(completion.bytes().unwrap(), b"hello");
                    theirs.post_recv(completion.into_buffer().unwrap()).unwrap();
                }
            }
        });
    });
}

#[test]
fn lists_views_and_reposts_do_not_allocate() {
    for posted in [DEPTH, DEPTH - 3] {
        each_api(|device, pd| {
            let mut cq = device.create_cq(64).unwrap();
            let (mut ours, mut theirs) = connect(pd.qp_builder(&cq), pd.qp_builder(&cq));
            theirs.post_recvs(buffers(pd, posted)).unwrap();
            let mut list = SendList::new([b"hello"; LIST].map(SendRequest::send)).unwrap();
            assert_allocates_nothing(|| {
                ours.post_list(&mut list).unwrap();
                view_list(&mut cq);
                assert_eq!(theirs.repost_recvs().unwrap(), LIST);
            });
        });
    }
}

#[test]
fn shared_receives_are_reposted_without_allocating() {
    each_api(|device, pd| {
        let mut cq = device.create_cq(64).unwrap();
        let mut srq = pd.srq_builder(DEPTH as u32).build().unwrap();
        let (mut ours, _theirs) = connect(pd.qp_builder(&cq), pd.qp_builder(&cq).srq(&srq));
        srq.post_recvs(buffers(pd, DEPTH)).unwrap();
        assert_allocates_nothing(|| {
            ours.post_sends([b"hello"; LIST].map(SendRequest::send)).unwrap();
            view_list(&mut cq);
            assert_eq!(srq.repost_recvs().unwrap(), LIST);
        });
    });
}

#[test]
fn datagram_receives_are_reposted_without_allocating() {
    each_api(|device, pd| {
        let mut cq = device.create_cq(64).unwrap();
        let [mut ours, mut theirs] =
            [(); 2].map(|()| pd.qp_builder_for::<Ud>(&cq).build().unwrap());
        let to = pd.create_ah(&theirs.address()).unwrap();
        theirs.post_recvs(buffers(pd, DEPTH)).unwrap();
        assert_allocates_nothing(|| {
            ours.post_sends([b"hello"; LIST].map(|it| SendRequest::send_to(it, &to))).unwrap();
            view_list(&mut cq);
            assert_eq!(theirs.repost_recvs().unwrap(), LIST);
        });
    });
}

#[test]
fn async_messages_and_streams_do_not_allocate_for_each_message() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    each_api(|_, pd| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let ((a, b), (mut c, mut d)) = runtime.block_on(async {
            let connector = aio::Connector::new(pd).unwrap();
            let listener = connector.listen("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr();
            let connections = tokio::try_join!(connector.connect(address), listener.accept());
            let streams =
                tokio::try_join!(connector.connect_stream(address), listener.accept_stream());
            (connections.unwrap(), streams.unwrap())
        });
        let (bytes, before) = (&mut [7; 3000], ALLOCATIONS.get());
        runtime.block_on(async {
            for len in [5, 3000].into_iter().cycle().take(2000) {
                let (sent, received) = tokio::join!(a.send(&bytes[..len]), b.recv());
                assert_eq!((sent.unwrap(), received.unwrap().len()), ((), len));
                c.write_all(&bytes[..len]).await.unwrap();
                d.read_exact(&mut bytes[..len]).await.unwrap();
            }
        });
        // Those are the first use's buffers and tasks.
        let count = ALLOCATIONS.get() - before;
        assert!(count < 400, "{count}");
    });
}
