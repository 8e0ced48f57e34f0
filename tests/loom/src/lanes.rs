//! Once memory is taken back, no byte lands in it; and what a peer looks up is never torn.

use std::rc::Rc;

use loom::cell::Cell;

use crate::atomic::Ordering::SeqCst;
use crate::atomic::fence;
use crate::check::{Shared, beside, check, check_within, zeroed};
use crate::memory::Grant;
use crate::shm::board::Board;
use crate::shm::directory::{Directory, Listing};
use crate::shm::lane::{Lane, Lanes};

/// Two fields of the listing show whose it is. All keys share one entry.
fn publish(directory: &Directory, key: u32) {
    let grant = Grant { pd: key, iova: key.into(), ..Grant::default() };
    directory.publish(key, Listing { grant, home: None }, 0);
}

/// Whether the first lane is free, as `Node::shut_out` finds out.
fn wait_out(lanes: &Lanes) -> bool {
    fence(SeqCst);
    lanes.0[0].holder().is_none()
}

#[test]
fn a_peer_finds_its_key_gone_or_is_seen_in_its_lane() {
    check(14, &["enter fence", "wait_out fence", "leave store", "holder load"], || {
        let shared = (zeroed::<Lanes>(), zeroed::<Directory>(), Rc::new(Cell::new("registered")));
        publish(&shared.1, 1);
        let peer = beside(&shared, |(lanes, directory, memory)| {
            let turn = lanes.enter(0, 1).unwrap();
            if directory.key(1).lookup(1).is_some() {
                assert_eq!(memory.replace("written"), "registered");
            }
            lanes.leave(turn);
        });
        let (lanes, directory, memory) = shared;
        directory.key(1).withdraw();
        if wait_out(&lanes) {
            memory.set("freed");
        }
        peer.join().unwrap();
    });
}

#[test]
fn two_threads_never_hold_one_lane() {
    check(12, &["leave store"], || {
        let shared = (zeroed::<Lanes>(), Rc::new([Cell::new(0), Cell::new(0)]));
        let take_turn = |(lanes, turns): (Shared<Lanes>, Rc<[Cell<u32>; 2]>)| {
            let turn = lanes.enter(0, 1).unwrap();
            let range = lanes.stage(turn, &[]).unwrap();
            let turns =
                &turns[(range.as_ptr().addr() - (&raw const **lanes).addr()) / size_of::<Lane>()];
            turns.set(turns.get() + 1);
            lanes.leave(turn);
        };
        let other = beside(&shared, take_turn);
        take_turn(shared.clone());
        other.join().unwrap();
        assert_eq!(shared.1[0].get() + shared.1[1].get(), 2);
    });
}

#[test]
fn a_revoked_copy_is_not_staged_or_is_cancelled() {
    check(8, &["stage fence", "revoke fence"], || {
        let lanes = zeroed::<Lanes>();
        let turn = lanes.enter(0, 1).unwrap();
        let owner = beside(&lanes, |lanes| lanes.0[0].revoke(lanes.0[0].holder().unwrap()));
        let range = lanes.stage(turn, &[[4096, 100], [8192, 1]]);
        // The peer is stopped until the owner is done, and only then enters the kernel.
        owner.join().unwrap();
        assert!(range.is_none() || lanes.is_cancelled(turn));
        assert!(lanes.is_revoked(turn));
    });
}

#[test]
fn a_key_never_gives_its_successors_region() {
    // Each of eight fields may be read old or new, which leaves time for few schedules.
    check_within(Some(1), 11, &["publish fence", "lookup fence"], || {
        let directory = zeroed::<Directory>();
        publish(&directory, 1);
        let owner = beside(&directory, |directory| {
            directory.key(1).withdraw();
            publish(&directory, 2);
        });
        if let Some(found) = directory.key(1).lookup(1) {
            assert_eq!((found.grant.pd, found.grant.iova), (1, 1));
        }
        owner.join().unwrap();
    });
}

#[test]
fn a_notice_is_never_part_old_and_part_new() {
    check(4, &["publish fence", "publish update", "notices load", "notices fence"], || {
        let board = zeroed::<Board<2, 1>>();
        board.publish(0, [1, 1]);
        let owner = beside(&board, |board| {
            board.withdraw(0);
            board.publish(0, [2, 2]);
        });
        assert!(board.notices().all(|[first, second]| first == second));
        owner.join().unwrap();
    });
}
