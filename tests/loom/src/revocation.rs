//! Once memory is taken back, no byte lands in it; and what a peer looks up is never torn.

use std::rc::Rc;

use loom::cell::Cell;

use crate::check::{Shared, beside, check, check_within, zeroed};
use crate::shm::access::{Access, AccessSlot, AccessSlots, AccessTarget};
use crate::shm::directory::{Directory, MrEntry};
use crate::shm::table::SharedTable;
use crate::types::MrPermissions;

/// Two fields of the entry show whose it is. All keys share one entry.
fn publish(directory: &Directory, key: u32) {
    let permissions = MrPermissions { pd: key, iova: key.into(), ..MrPermissions::default() };
    directory.publish(key, MrEntry { permissions, backing: None }, 0);
}

fn enter(slots: &AccessSlots) -> Access {
    slots.enter(1, AccessTarget { key: 1, qp_num: 0, writes: true }).unwrap()
}

#[test]
fn a_peer_finds_its_key_gone_or_is_seen_in_its_slot() {
    check(30, &["take fence", "in_progress fence", "leave store", "holder load"], || {
        let shared =
            (zeroed::<AccessSlots>(), zeroed::<Directory>(), Rc::new(Cell::new("registered")));
        publish(&shared.1, 1);
        let peer = beside(&shared, |(slots, directory, memory)| {
            let access = enter(&slots);
            if directory.key(1).lookup(1).is_some() {
                assert_eq!(memory.replace("written"), "registered");
            }
            slots.leave(access);
        });
        let (slots, directory, memory) = shared;
        directory.key(1).withdraw();
        if slots.in_progress().next().is_none() {
            memory.set("freed");
        }
        peer.join().unwrap();
    });
}

#[test]
fn two_threads_never_hold_one_slot() {
    check(14, &["leave store"], || {
        let shared = (zeroed::<AccessSlots>(), Rc::new([Cell::new(0), Cell::new(0)]));
        let access_once = |(slots, counts): (Shared<AccessSlots>, Rc<[Cell<u32>; 2]>)| {
            let access = enter(&slots);
            let range = slots.stage(access, &[]).unwrap();
            let counts = &counts
                [(range.as_ptr().addr() - (&raw const **slots).addr()) / size_of::<AccessSlot>()];
            counts.set(counts.get() + 1);
            slots.leave(access);
        };
        let other = beside(&shared, access_once);
        access_once(shared.clone());
        other.join().unwrap();
        assert_eq!(shared.1[0].get() + shared.1[1].get(), 2);
    });
}

#[test]
fn a_revoked_copy_is_not_staged_or_is_cancelled() {
    check(9, &["stage fence", "revoke fence"], || {
        let slots = zeroed::<AccessSlots>();
        let access = enter(&slots);
        let owner = beside(&slots, |slots| slots.0[0].revoke(slots.0[0].holder().unwrap()));
        let range = slots.stage(access, &[[4096, 100], [8192, 1]]);
        // The peer is stopped until the owner is done, and only then enters the kernel.
        owner.join().unwrap();
        assert!(range.is_none() || slots.is_cancelled(access));
        assert!(slots.is_revoked(access));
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
        if let Some((found, _)) = directory.key(1).lookup(1) {
            assert_eq!((found.permissions.pd, found.permissions.iova), (1, 1));
        }
        owner.join().unwrap();
    });
}

#[test]
fn an_entry_is_never_part_old_and_part_new() {
    check(4, &["publish fence", "publish update", "entries load", "entries fence"], || {
        let table = zeroed::<SharedTable<2, 1>>();
        table.publish(0, [1, 1]);
        let owner = beside(&table, |table| {
            table.withdraw(0);
            table.publish(0, [2, 2]);
        });
        assert!(table.entries().all(|[first, second]| first == second));
        owner.join().unwrap();
    });
}

#[test]
fn a_peer_finds_that_its_cached_key_is_gone_or_is_seen_in_its_slot() {
    check(30, &["take fence", "in_progress fence"], || {
        let shared =
            (zeroed::<AccessSlots>(), zeroed::<Directory>(), Rc::new(Cell::new("registered")));
        publish(&shared.1, 1);
        let (_, cached) = shared.1.key(1).lookup(1).unwrap();
        let peer = beside(&shared, move |(slots, directory, memory)| {
            let access = enter(&slots);
            if directory.key(1).tag() == cached {
                assert_eq!(memory.replace("written"), "registered");
            }
            slots.leave(access);
        });
        // Re-registration gives the same key other memory.
        let (slots, directory, memory) = shared;
        directory.key(1).withdraw();
        if slots.in_progress().next().is_none() {
            memory.set("freed");
            publish(&directory, 1);
        }
        peer.join().unwrap();
    });
}
