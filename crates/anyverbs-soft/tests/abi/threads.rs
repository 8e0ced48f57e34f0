//! Several threads on the same objects.

use std::sync::Mutex;
use std::thread;

use anyverbs_sys::*;

use crate::rig::*;

const THREADS: u64 = 4;
const EACH: u64 = 250;
const RECEIVE: u64 = 1 << 32;

#[test]
fn threads_sharing_a_queue_pair_and_a_completion_queue_lose_and_repeat_nothing() {
    on_every_path(|rig| {
        let total = THREADS * EACH;
        let cq = rig.cq(3 * total as i32);
        let cap = ibv_qp_cap { max_send_wr: 64, max_recv_wr: total as u32, ..CAP };
        let qp = || rig.create_qp(&mut ibv_qp_init_attr { cap, ..cq.init_attr() }).unwrap();
        let ((a, b), counter, results) =
            (rig.join(qp(), qp()), rig.mr(8, 0), rig.mr(8 * total as usize, 0));
        let (word, slots) = (counter.remote(), results.sge());
        let seen = Mutex::new(Vec::new());
        let poll = || {
            while let Some(wc) = cq.poll().unwrap() {
                assert_eq!(wc.status, IBV_WC_SUCCESS);
                seen.lock().unwrap().push(wc.wr_id);
            }
        };
        let post = |request, list: &[ibv_sge]| {
            eventually(|| {
                poll();
                a.post(request, list).map_err(|it| it.assert(libc::ENOMEM, "full")).ok()
            });
        };
        let work = |thread| {
            for id in thread * EACH..(thread + 1) * EACH {
                b.recv(RECEIVE + id, &[]).unwrap();
                post(request(id, IBV_WR_SEND), &[]);
                let slot = ibv_sge { addr: slots.addr + 8 * id, length: 8, ..slots };
                post(aimed(total + id, IBV_WR_ATOMIC_FETCH_AND_ADD, word), &[slot]);
            }
            eventually(|| {
                poll();
                (seen.lock().unwrap().len() as u64 >= 3 * total).then_some(())
            });
        };
        thread::scope(|scope| {
            for thread in 0..THREADS {
                scope.spawn(move || work(thread));
            }
        });

        let mut seen = seen.into_inner().unwrap();
        seen.sort_unstable();
        assert!(seen.into_iter().eq((0..2 * total).chain(RECEIVE..RECEIVE + total)));
        let mut fetched: Vec<_> =
            results.bytes().as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        fetched.sort_unstable();
        assert!(fetched.into_iter().eq(0..total));
        assert_eq!(counter.bytes(), total.to_ne_bytes());
    });
}
