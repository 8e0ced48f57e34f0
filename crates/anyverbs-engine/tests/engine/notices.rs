//! Notices arrive once, and in order.

use std::thread;

use crate::harness::*;
use crate::proxy::{Proxy, TO_HOLDER};

#[test]
fn notice_whose_answer_is_lost_does_not_arrive_again() {
    let ((owner, proxy), holder) = (Proxy::before(Way::Direct.builder()), Way::Direct.engine());
    let lease = mailbox(&owner);
    holder.connect(&lease.ticket()).wait().unwrap();
    proxy.hold(TO_HOLDER);
    let notices = ["first", "second"].map(|text| holder.notify(&lease.ticket(), text));
    assert_eq!(soon(lease.notice()).unwrap(), b"first");
    proxy.sever();
    notices.iter().try_for_each(Transfer::wait).unwrap();
    assert_eq!(soon(lease.notice()).unwrap(), b"second");
    assert!(lease.notice().wait_timeout(SHORT_WAIT).is_none());
}

#[test]
fn notices_keep_their_order_while_connections_end() {
    let ((owner, proxy), holder) = (Proxy::before(Way::Direct.builder()), Way::Direct.engine());
    let leases = [(); 2].map(|()| mailbox(&owner));
    let send = |number: u16| {
        holder.notify(&leases[usize::from(number % 2)].ticket(), number.to_be_bytes())
    };
    let sent = Vec::from_iter((0..1000).map(send));
    for number in 0..1000_u16 {
        assert_eq!(soon(leases[usize::from(number % 2)].notice()).unwrap(), number.to_be_bytes());
        if number % 97 == 0 {
            proxy.sever();
        }
    }
    sent.iter().try_for_each(Transfer::wait).unwrap();
    thread::sleep(SHORT_WAIT);
    assert!(leases.iter().all(|lease| lease.notice().wait_timeout(Default::default()).is_none()));
}

#[test]
fn notices_are_bounded_in_size_and_number() {
    let engine = Way::Direct.engine();
    let lease = mailbox(&engine);
    let notify = |len| engine.notify(&lease.ticket(), vec![7; len]).wait();
    refused(
        notify(MAX_NOTICE + 1),
        ErrorKind::InvalidInput,
        "4097 bytes, but can have at most 4096",
    );
    (0..MAX_UNREAD_NOTICES).try_for_each(|_| notify(MAX_NOTICE)).unwrap();
    refused(notify(0), ErrorKind::Full, "1024 unread notices");
    assert_eq!(soon(lease.notice()).unwrap().len(), MAX_NOTICE);
    notify(0).unwrap();
    lease.revoke();
    refused(notify(0), ErrorKind::Revoked, "revoked");
    assert_eq!(std::iter::from_fn(|| soon(lease.notice()).ok()).count(), MAX_UNREAD_NOTICES);
}

#[test]
fn notice_does_not_arrive_again_behind_an_earlier_one_to_another_lease() {
    let ((owner, proxy), holder) = (Proxy::before(Way::Direct.builder()), Way::Direct.engine());
    let [unopened, open] = [(); 2].map(|()| mailbox(&owner));
    holder.connect(&open.ticket()).wait().unwrap();
    proxy.hold(TO_HOLDER);
    let notices = [&unopened, &open].map(|lease| holder.notify(&lease.ticket(), "once"));
    soon(open.notice()).unwrap();
    proxy.sever();
    notices.iter().try_for_each(Transfer::wait).unwrap();
    soon(unopened.notice()).unwrap();
    assert!(open.notice().wait_timeout(SHORT_WAIT).is_none());
}
