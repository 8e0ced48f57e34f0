//! The async completion queue.

use std::pin::pin;

use anyverbs::marker::Ud;
use anyverbs::*;
use tokio::time::sleep;

use super::*;

#[test]
fn wait_sleeps_until_a_completion_and_loses_none_when_cancelled() {
    each(|setup| {
        runtime(setup.private).block_on(async {
            let (mut a, Side { mut qp, cq }) = setup.pair();
            let mut cq = aio::CompletionQueue::new(cq).unwrap();
            for number in 0..20 {
                qp.post_recv(setup.buffer(1)).unwrap();
                assert!(!poll_once(pin!(cq.wait())));
                let send = async {
                    if number % 2 == 0 {
                        sleep(GLANCE / 10).await;
                    }
                    a.run(SendRequest::send([number])).result().unwrap();
                };
                let (completion, _) = tokio::join!(timeout(PATIENCE, cq.wait()), send);
                assert_eq!(completion.unwrap().unwrap().bytes().unwrap(), [number]);
            }
        });
    });
}

#[test]
fn datagrams_come_as_views() {
    each_with(QpType::Ud, |setup| {
        runtime(setup.private).block_on(async {
            let (sent, mut cq) = (setup.cq(), aio::CompletionQueue::new(setup.cq()).unwrap());
            let [mut ours, mut theirs] =
                [&sent, &cq].map(|cq| setup.pd.qp_builder_for::<Ud>(cq).build().unwrap());
            let to = setup.pd.create_ah(&theirs.address()).unwrap();
            theirs.post_recv(setup.buffer(8)).unwrap();
            for text in [b"one", b"two"] {
                let send = async {
                    sleep(GLANCE).await;
                    ours.post_send(SendRequest::send_to(text, &to)).unwrap();
                };
                let (batch, ()) = tokio::join!(timeout(PATIENCE, cq.wait_batch()), send);
                assert_eq!(batch.unwrap().unwrap().next().unwrap().bytes().unwrap(), text);
                assert_eq!(theirs.repost_recvs().unwrap(), 1);
            }
        });
    });
}

#[test]
fn missing_runtime_and_shared_channel_are_refused() {
    let device = Device::open_best().unwrap();
    let outside = aio::CompletionQueue::new(device.create_cq(1).unwrap());
    assert_refused(outside, ErrorKind::InvalidInput, &["tokio runtime"]);
    let shared = device.cq_builder(1).channel(&device.create_channel().unwrap()).build().unwrap();
    let inside = runtime(false).block_on(async { aio::CompletionQueue::new(shared) });
    assert_refused(inside, ErrorKind::InvalidInput, &["shares a channel"]);
}
