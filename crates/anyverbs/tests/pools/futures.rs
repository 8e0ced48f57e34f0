//! Paged transfers on a connection.

use std::time::Duration;

use anyverbs::aio::{Connection, Connector};
use anyverbs::*;

use crate::harness::*;

const PAGE: usize = 5000;
const SLOTS: usize = 256;
const LEN: usize = SLOTS * PAGE;

fn each_connected(test: impl AsyncFn(&ProtectionDomain, pools::Location, Connection, Connection)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    each(|pd, location| {
        runtime.block_on(async {
            let connector = Connector::new(pd).unwrap().max_send_wr(4).max_recv_wr(1);
            let (listener, options) = (connector.listen("127.0.0.1:0").await.unwrap(), options());
            let accept = async { connector.accept_with(listener.next_request().await?, &options) };
            let connect = connector.connect_with(listener.local_addr(), &options);
            let (a, b) = tokio::try_join!(connect, accept).unwrap();
            tokio::time::timeout(TIMEOUT, test(pd, location, a, b)).await.unwrap();
        });
    });
}

#[test]
fn two_tasks_write_and_read_pages_through_one_short_queue() {
    each_connected(async |pd, location, a, b| {
        let (bytes, pages) = (pattern(LEN, 1), table(200, SLOTS));
        let (full, empty) = (filled(pd, location, &bytes), zeroed(pd, location, LEN));
        let write = PagedRequest::write(full.range(..), empty.remote(), PAGE, pages.clone());
        let read = PagedRequest::read(pd.alloc(LEN).unwrap(), full.remote(), PAGE, pages.clone());
        let (writer, reader) = (a.clone(), a);
        let written = tokio::spawn(async move { writer.transfer_pages(write.notify(5)).await });
        let read = reader.transfer_pages(read).await.unwrap();
        assert!(read[..] == placed(&bytes, PAGE, pages.iter().map(|&(to, from)| (from, to))));
        assert_eq!(b.recv().await.unwrap().imm(), Some(5));
        assert_holds(&empty, &placed(&bytes, PAGE, pages));
        written.await.unwrap().unwrap();
    });
}

#[test]
fn refusal_harms_nothing_and_failure_gives_the_buffer_back() {
    each_connected(async |pd, location, a, _b| {
        let theirs = zeroed(pd, location, LEN / 2);
        let request =
            |remote| PagedRequest::write(pd.alloc(LEN).unwrap(), remote, PAGE, table(200, SLOTS));
        let outcome = a.transfer_pages(request(theirs.remote())).await;
        assert_eq!(refused(outcome, ErrorKind::InvalidInput, "out of range").len(), 1);
        let foreign = pd.device().alloc_pd().unwrap().alloc(PAGE).unwrap();
        let outcome = a
            .transfer_pages(PagedRequest::write(foreign, theirs.remote(), PAGE, [(0, 0)]).notify(1))
            .await;
        assert_eq!(refused(outcome, ErrorKind::InvalidInput, "protection domain").len(), 1);
        assert_eq!(a.counters().sent_messages, 0);
        let overstated =
            RemoteMemory::new(theirs.remote().addr(), LEN as u64, theirs.remote().rkey());
        let outcome = a.transfer_pages(request(overstated)).await;
        let kind = ErrorKind::Completion(Status::RemoteAccess);
        // Only `soft0` knows the exact cause.
        let cause = if pd.device().is_soft() { "leaves its region" } else { "remote access" };
        assert_eq!(refused(outcome, kind, cause).len(), 1);
    });
}

#[test]
fn cancelled_transfer_keeps_its_memory_until_the_pages_in_flight_are_done() {
    each_connected(async |pd, location, a, b| {
        let (ours, theirs) = (filled(pd, location, &pattern(LEN, 2)), zeroed(pd, location, LEN));
        // The second message finds no receive, and holds up all that follows.
        a.send(b"first").await.unwrap();
        tokio::time::timeout(SHORT_WAIT, a.send(b"second")).await.unwrap_err();
        let pages = (0..100).map(|page| (2 * page, page));
        let request = PagedRequest::write(ours.range(..), theirs.remote(), PAGE, pages.clone());
        tokio::time::timeout(SHORT_WAIT, a.transfer_pages(request.notify(1))).await.unwrap_err();
        let ours = refused(ours.deregister(), ErrorKind::Busy, "3 ranges");

        drop(b.recv().await.unwrap());
        a.write(b"", theirs.remote()).await.unwrap();
        ours.deregister().unwrap();
        assert_holds(&theirs, &placed(&pattern(LEN, 2), PAGE, pages.take(3)));
    });
}

#[test]
fn timeout_ends_the_connection_and_gives_the_buffer_back() {
    each_connected(async |pd, location, a, _b| {
        let theirs = zeroed(pd, location, 1);
        a.send(b"takes the only receive").await.unwrap();
        let request = PagedRequest::write(pd.alloc(1).unwrap(), theirs.remote(), 1, [(0, 0)]);
        let outcome = a.transfer_pages(request.notify(0).timeout(Duration::from_millis(50))).await;
        assert_eq!(refused(outcome, ErrorKind::TimedOut, "50ms").len(), 1);
        assert_eq!(a.send(b"").await.unwrap_err().error().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn registered_pool_allocates_and_keeps_a_page_from_reuse_while_a_request_has_it() {
    each_connected(async |pd, location, a, b| {
        let pool = pools::Pool::new(location, LEN, pools::HandleType::None).unwrap();
        let registered = pd.register_pool(&pool, Access::READ).unwrap();
        let [source, page] = [(); 2].map(|()| registered.alloc(PAGE).unwrap());
        assert_eq!(source.remote().rkey(), registered.registration().remote().rkey());
        source.write_at(0, &pattern(PAGE, 3)).unwrap();
        a.read(page.range(..), source.remote()).await.unwrap();
        assert!(page.to_vec().unwrap() == pattern(PAGE, 3));

        a.send(b"first").await.unwrap();
        tokio::time::timeout(SHORT_WAIT, a.send(b"finds no receive")).await.unwrap_err();
        tokio::time::timeout(SHORT_WAIT, a.read(page.range(..), source.remote()))
            .await
            .unwrap_err();
        let (available, offset) = (pool.available(), page.offset());
        drop(page);
        assert!(
            pool.available() == available && registered.alloc(PAGE).unwrap().offset() != offset
        );
        drop(b.recv().await.unwrap());
        a.settle().await;
        assert!(pool.available() > available);

        let registered = refused(registered.deregister(), ErrorKind::Busy, "in use");
        drop(source);
        assert_eq!(registered.deregister().unwrap().available(), pool.capacity());
    });
}
