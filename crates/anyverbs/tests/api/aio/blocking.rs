//! Long work leaves the runtime free. These tests count polls, and time nothing.

use std::future::poll_fn;
use std::pin::pin;

use anyverbs::*;

use super::*;

const LONG: usize = 64 << 20;

/// Whether the last byte has landed.
fn is_done(target: &ExposedBuffer) -> bool {
    let mut last = [0];
    target.read_at(target.len() - 1, &mut last);
    last != [0]
}

#[test]
fn long_write_and_read_go_on_after_their_first_poll_without_another() {
    each_pair(async |setup, a, _b| {
        if setup.way != Way::Direct || setup.api == Api::Extended || !setup.device.is_soft() {
            return;
        }
        let (full, empty) = (setup.exposed(LONG), [(); 2].map(|()| setup.exposed(LONG)));
        full.write_at(LONG - 1, &[1]);
        assert!(!poll_once(pin!(a.write(full.range(..), empty[0].remote()))));
        // The runtime is blocked from here on, so the device does the rest by itself.
        eventually(|| is_done(&empty[0]).then_some(()));
        tokio::task::yield_now().await;
        assert!(!poll_once(pin!(a.read(empty[1].range(..), full.remote()))));
        a.settle().await;
        assert!(is_done(&empty[1]));
    });
}

#[test]
fn loop_of_writes_that_never_wait_yields_every_few_megabytes() {
    each_pair(async |setup, a, _b| {
        let (source, target) = (setup.buffer(1 << 20).share(), setup.exposed(1 << 20));
        let mut writes = pin!(async {
            for _ in 0..24 {
                a.write(source.clone(), target.remote()).await.unwrap();
            }
        });
        let mut polls = 0;
        poll_fn(|context| {
            polls += 1;
            writes.as_mut().poll(context)
        })
        .await;
        assert!(polls >= 5, "{polls}");
    });
}
