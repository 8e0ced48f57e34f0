//! Paged transfers on a queue pair.

use std::time::Duration;

use anyverbs::marker::Rc;
use anyverbs::pools::Location;
use anyverbs::*;

use crate::harness::*;

const PAGE: usize = 5000;
const SLOTS: usize = 256;
const LEN: usize = SLOTS * PAGE;

fn transfer<M: PagedMemory>(
    side: &mut Side,
    request: PagedRequest<M>,
) -> Result<M, Refused<Vec<Buffer>>> {
    side.qp.transfer_pages(request, &mut side.cq, |other| panic!("unexpected {other:?}"))
}

#[test]
fn receiver_is_told_once_when_all_of_a_long_list_has_landed() {
    each(|pd, location| {
        let ((mut a, mut b), bytes, pages) = (pair(pd), pattern(LEN, 1), table(200, SLOTS));
        let (ours, theirs) = (filled(pd, location, &bytes), zeroed(pd, location, LEN));
        b.qp.post_recvs([RecvRequest::empty(), RecvRequest::empty()]).unwrap();
        let request = PagedRequest::write(ours.range(..), theirs.remote(), PAGE, pages.clone());
        std::thread::scope(|scope| {
            scope.spawn(|| transfer(&mut a, request.notify(77)).unwrap());
            assert_eq!(b.next().result().unwrap().imm, Some(77));
            assert_holds(&theirs, &placed(&bytes, PAGE, pages));
        });
        assert!(b.cq.poll().unwrap().is_none() && a.cq.poll().unwrap().is_none());
        ours.deregister().unwrap();
    });
}

#[test]
fn peer_may_reuse_its_pages_once_it_is_told_that_they_were_read() {
    each(|pd, location| {
        let ((mut a, mut b), bytes, pages) = (pair(pd), pattern(LEN, 2), table(200, SLOTS));
        let (ours, theirs) = (zeroed(pd, location, LEN), filled(pd, location, &bytes));
        b.qp.post_recv(RecvRequest::empty()).unwrap();
        let request = PagedRequest::read(ours.range(..), theirs.remote(), PAGE, pages.clone());
        std::thread::scope(|scope| {
            scope.spawn(|| transfer(&mut a, request.notify(0)).unwrap());
            b.next().result().unwrap();
            theirs.allocation().write_at(0, &vec![0; LEN]).unwrap();
        });
        assert_holds(&ours, &placed(&bytes, PAGE, pages.into_iter().map(|(to, from)| (from, to))));
    });
}

#[test]
fn buffers_come_back_and_pages_count_from_the_start_of_a_slice() {
    let pd = open(Way::Direct);
    let ((mut a, _b), theirs) = (pair(&pd), zeroed(&pd, Location::Host, 6));
    let shared = pd.register(b"-aabb".to_vec()).unwrap().share();
    let write = PagedRequest::write(shared.slice(1..), theirs.remote(), 2, [(0, 2), (1, 0)]);
    assert_eq!(&transfer(&mut a, write).unwrap()[..], b"aabb");
    let read = PagedRequest::read(shared.unshare().unwrap(), theirs.remote(), 2, [(0, 0), (1, 2)]);
    assert_eq!(&transfer(&mut a, read).unwrap()[..], b"bbaab");
}

#[test]
fn empty_list_only_notifies() {
    let pd = open(Way::Direct);
    let ((mut a, mut b), nowhere) = (pair(&pd), RemoteMemory::new(0, 0, 0));
    b.qp.post_recv(RecvRequest::empty()).unwrap();
    let buffer =
        transfer(&mut a, PagedRequest::write(pd.alloc(1).unwrap(), nowhere, 1, [])).unwrap();
    transfer(&mut a, PagedRequest::write(buffer, nowhere, 1, []).notify(3)).unwrap();
    assert_eq!(b.next().result().unwrap().imm, Some(3));
}

#[test]
fn bad_request_is_refused_before_anything_moves() {
    let pd = open(Way::Direct);
    let ((mut a, mut b), theirs) = (pair(&pd), zeroed(&pd, Location::Host, 45));
    let request = |pd: &ProtectionDomain, size, last| {
        PagedRequest::write(
            pd.register(vec![1; 30]).unwrap(),
            theirs.remote(),
            size,
            [(0, 0), last],
        )
    };
    for (request, words) in [
        (
            request(&pd, 10, (3, 1)),
            "local page 3 is out of range: the 30 local bytes hold 3 pages of 10",
        ),
        (request(&pd, 10, (1, 4)), "remote page 4 is out of range: the 45 remote bytes hold 4"),
        (request(&pd, 10, (1, usize::MAX)), "remote page 18446744073709551615"),
        (request(&pd, 20, (1, 1)), "local page 1"),
        (request(&pd, usize::MAX, (0, 0)), "local page 0"),
        (request(&pd, 0, (1, 1)), "page_size is 0"),
        (request(&open(Way::Direct), 10, (1, 1)), "another protection domain"),
    ] {
        assert_eq!(refused(transfer(&mut a, request), ErrorKind::InvalidInput, words).len(), 1);
    }
    let elsewhere = a.qp.transfer_pages(request(&pd, 10, (1, 1)), &mut b.cq, drop);
    refused(elsewhere, ErrorKind::InvalidInput, "another queue");
    assert_holds(&theirs, &[0; 45]);
    transfer(&mut a, request(&pd, 10, (2, 3))).unwrap();
}

#[test]
fn other_completions_are_handed_over_and_quiet_requests_make_room() {
    for pd in WAYS.map(open) {
        let ((mut a, mut b), theirs) = (pair::<Rc>(&pd), zeroed(&pd, Location::Host, LEN));
        a.qp.post_recv(RecvRequest::empty().user_data(1)).unwrap();
        b.run(SendRequest::send(b""));
        a.qp.post_send(SendRequest::write(b"", theirs.remote()).user_data(2)).unwrap();
        let quiet = |_| SendRequest::write(b"", theirs.remote()).quiet(true);
        a.qp.post_sends((0..a.qp.send_room()).map(quiet)).unwrap();

        let (ours, mut tags) = (pd.register(pattern(LEN, 3)).unwrap(), Vec::new());
        let request = PagedRequest::write(ours, theirs.remote(), PAGE, table(100, SLOTS));
        let ours =
            a.qp.transfer_pages(request, &mut a.cq, |other| tags.push(other.user_data())).unwrap();
        tags.sort_unstable();
        assert_eq!(tags, [1, 2]);
        assert_holds(&theirs, &placed(&ours, PAGE, table(100, SLOTS)));
    }
}

#[test]
fn page_that_fails_gives_the_buffer_back_and_tells_nobody() {
    each(|pd, location| {
        let ((mut a, mut b), theirs) = (pair(pd), zeroed(pd, location, LEN / 2));
        b.qp.post_recv(RecvRequest::empty()).unwrap();
        let overstated =
            RemoteMemory::new(theirs.remote().addr(), LEN as u64, theirs.remote().rkey());
        let request =
            PagedRequest::write(pd.alloc(LEN).unwrap(), overstated, PAGE, table(200, SLOTS));
        let kind = ErrorKind::Completion(Status::RemoteAccess);
        let buffers = refused(transfer(&mut a, request.notify(1)), kind, "WRITE");
        assert_eq!((buffers.len(), a.qp.send_room()), (1, 16));
        assert!(
            b.cq.wait_timeout(SHORT_WAIT).unwrap().is_none_or(|it| it.status() == Status::Flushed)
        );
    });
}

#[test]
fn timeout_gives_the_memory_back_when_the_peer_takes_no_notice() {
    each(|pd, location| {
        let ((mut a, _b), memory) = (pair(pd), zeroed(pd, location, 2));
        let request = PagedRequest::read(pd.alloc(2).unwrap(), memory.remote(), 1, [(0, 1)]);
        let request = request.notify(0).timeout(Duration::from_millis(50));
        assert_eq!(refused(transfer(&mut a, request), ErrorKind::TimedOut, "50ms").len(), 1);
        assert_eq!((a.qp.query_state().unwrap(), a.qp.send_room()), (QpState::Error, 16));
    });
}
