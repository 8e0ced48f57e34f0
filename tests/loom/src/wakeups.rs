//! A receiver that stops looking misses no message, and a sender no ACK.

use zerocopy::FromBytes;

use crate::atomic::Ordering::{Relaxed, SeqCst};
use crate::check::{Shared, beside, check, zeroed};
use crate::rings::push;
use crate::shm::directory::Directory;
use crate::shm::notify::NotifyMode;
use crate::shm::ring::Producer;
use crate::shm::segment::{AckWord, RxSegment};

/// What a QP and its process show their peer.
#[derive(FromBytes)]
struct Owner {
    segment: RxSegment,
    directory: Directory,
}

/// The peer's side. Each returns whether it wakes the service thread.
impl Owner {
    fn send(&self) -> bool {
        assert!(push(&mut Producer::new(), &self.segment, 0, 0, || ()));
        self.segment.notify_requests(&self.directory)
    }

    fn acknowledge(&self) -> bool {
        self.segment.notify_ack(&self.directory, AckWord::from_bits(1))
    }
}

/// The owner's side. Each returns whether it finds what the peer wrote.
impl Owner {
    fn look(&self) -> bool {
        self.segment.requests.peek(0).is_some() || self.segment.ack() != 0
    }

    fn park(&self) -> bool {
        self.segment.set_notify_mode(NotifyMode::Parked);
        self.look()
    }

    fn sleep(&self) -> bool {
        self.segment.set_notify_mode(NotifyMode::Asleep);
        self.look()
    }

    /// A poll, for which the QP is not hot.
    fn poll_parked(&self) -> bool {
        let (bell, mut is_found) = (self.directory.bell(0), false);
        if bell.is_rung() {
            bell.drain(|_| is_found = self.look());
        }
        is_found
    }

    /// `ibv_req_notify_cq`, and the poll that must follow it.
    fn arm_and_poll_parked(&self) -> bool {
        self.directory.bell(0).arm();
        self.poll_parked()
    }

    fn arm_and_poll_hot(&self) -> bool {
        self.directory.bell(0).arm();
        self.poll_parked() || self.look()
    }
}

type Act = fn(&Owner) -> bool;

fn in_mode(mode: NotifyMode) -> Shared<Owner> {
    let owner = zeroed::<Owner>();
    owner.segment.set_notify_mode(mode);
    owner
}

/// An owner that has slept on its CQ before. Until then its peer does not fence an ACK.
fn once_armed() -> Shared<Owner> {
    let owner = in_mode(NotifyMode::Polled);
    owner.directory.bell(0).arm();
    assert!(owner.directory.bell(0).disarm() && !owner.directory.bell(0).is_armed());
    owner
}

/// Returns whether the owner found the news or was woken.
fn race(owner: &Shared<Owner>, peer: Act, own: Act) -> bool {
    let peer = beside(owner, move |owner| peer(&owner));
    own(owner) | peer.join().unwrap()
}

#[test]
fn a_qp_that_is_being_parked_sees_the_message_or_is_rung() {
    check(14, &["notify_requests fence", "set_notify_mode fence"], || {
        let owner = in_mode(NotifyMode::Polled);
        assert!(race(&owner, Owner::send, Owner::park) || owner.poll_parked());
    });
}

#[test]
fn a_sender_channel_that_is_being_parked_sees_the_message_or_is_marked() {
    check(14, &["notify_requests fence", "set_notify_mode fence"], || {
        let owner = in_mode(NotifyMode::Polled);
        owner.segment.attrs.sender_bit.store(4, Relaxed);
        let is_found = race(&owner, Owner::send, Owner::park);
        assert!(is_found || owner.directory.active_senders(0).load(SeqCst) == 4);
    });
}

#[test]
fn a_ring_that_finds_its_bit_set_has_its_message_found() {
    check(14, &["drain fence", "notify_requests fence"], || {
        let owner = in_mode(NotifyMode::Parked);
        owner.directory.bell(0).ring(0);
        assert!(race(&owner, Owner::send, Owner::poll_parked) || owner.poll_parked());
    });
}

#[test]
fn a_service_thread_that_goes_to_sleep_sees_the_message_or_is_woken() {
    check(14, &["notify_requests fence", "set_notify_mode fence"], || {
        assert!(race(&in_mode(NotifyMode::Polled), Owner::send, Owner::sleep));
    });
}

#[test]
fn a_service_thread_that_goes_to_sleep_sees_the_ack_or_is_woken() {
    check(14, &["notify_ack fence", "set_notify_mode fence"], || {
        assert!(race(&once_armed(), Owner::acknowledge, Owner::sleep));
    });
}

#[test]
fn an_armed_cq_sees_a_hot_qps_message_or_is_woken() {
    check(14, &["notify_requests fence", "arm store"], || {
        assert!(race(&in_mode(NotifyMode::Polled), Owner::send, Owner::arm_and_poll_hot));
    });
}

#[test]
fn an_armed_cq_sees_a_parked_qps_message_or_is_woken() {
    check(14, &["ring update", "is_armed load", "arm store", "is_rung load"], || {
        assert!(race(&in_mode(NotifyMode::Parked), Owner::send, Owner::arm_and_poll_parked));
    });
}

#[test]
fn an_armed_cq_sees_the_ack_or_is_woken() {
    check(14, &["notify_ack fence", "arm store"], || {
        assert!(race(&once_armed(), Owner::acknowledge, Owner::arm_and_poll_hot));
    });
}
