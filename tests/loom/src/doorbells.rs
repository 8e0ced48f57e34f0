//! A doorbell loses no ring, and its listener sleeps through none.

use crate::check::{beside, check, zeroed};
use crate::shm::Doorbell;
use crate::shm::directory::Directory;

/// As a poll does it.
fn answer_if_rung(bell: &Doorbell, each: impl FnMut(usize)) {
    if bell.is_rung() {
        bell.drain(each);
    }
}

/// Queue pair 0 has rung already, and `other` rings while that is answered.
fn ring_beside(other: u32) {
    let bell = zeroed::<Doorbell>();
    bell.ring(0);
    let ringer = beside(&bell, move |bell| bell.ring(other));
    let mut answered = Vec::new();
    answer_if_rung(&bell, |index| answered.push(index as u32));
    ringer.join().unwrap();
    answer_if_rung(&bell, |index| answered.push(index as u32));
    assert_eq!(answered, [0, other]);
}

#[test]
fn a_ring_in_the_same_word_is_answered_once() {
    check(6, &["ring update"], || ring_beside(1));
}

#[test]
fn a_ring_in_the_same_group_is_answered_once() {
    check(6, &["ring update", "ring load"], || ring_beside(64));
}

#[test]
fn the_service_thread_does_not_sleep_through_a_ring() {
    check(6, &["ring update", "is_armed load", "is_rung load"], || {
        let directory = zeroed::<Directory>();
        let ringer = beside(&directory, |directory| directory.request_service(0));
        let mut is_served = false;
        directory.service.drain(|_| is_served = true);
        let stays_awake = !directory.may_sleep();
        let is_signalled = ringer.join().unwrap();
        assert!(is_served || stays_awake || is_signalled);
    });
}
