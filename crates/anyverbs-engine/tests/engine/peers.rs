//! Peers that end, restart or are no engines, and what an engine uses meanwhile.

use std::io::Write;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io, thread};

use anyverbs_support::open_descriptors;

use crate::harness::*;
use crate::proxy::Proxy;

#[test]
fn restarted_peer_is_reached_again_and_refuses_its_old_tickets() {
    // Alone, so that no other test takes the port meanwhile.
    alone(NO_VARIABLES, || {
        each(|way| {
            let (holder, mut address) = (way.engine(), "127.0.0.1:0".parse().unwrap());
            let (source, mut old, mut descriptors) =
                (holding(&holder, b"again"), None::<Ticket>, Vec::new());
            for _ in 0..4 {
                let owner = way.builder().listen(address).build().unwrap();
                let target = zeroed(&owner, 5);
                let lease = target.lease(0..5, Access::WRITE).unwrap();
                address = lease.ticket().address();
                if let Some(old) = old.replace(lease.ticket()) {
                    let error =
                        refused(holder.write(&source, &old).wait(), ErrorKind::Stale, "restarted");
                    assert_eq!(error.peer(), Some(address));
                    assert_holds(&target, &[0; 5]);
                }
                holder.write(&source, &lease.ticket()).wait().unwrap();
                assert_holds(&target, b"again");
                owner.close();
                refused(
                    holder.write(&source, &lease.ticket()).wait(),
                    ErrorKind::Unreachable,
                    "nothing listens",
                );
                wait_until(|| holder.explain().peers, Vec::is_empty);
                drop((lease, target, owner));
                descriptors.push(open_descriptors());
            }
            wait_until(open_descriptors, |&now| now <= descriptors[0]);
        });
    });
}

#[test]
fn transfers_outlast_their_control_connections() {
    each(|way| {
        let ((owner, proxy), holder, bytes) =
            (Proxy::before(way.builder()), way.engine(), pattern(8 * MIB, 4));
        let (source, target) = (holding(&holder, &bytes), zeroed(&owner, bytes.len()));
        let leases = Vec::from_iter(
            (0..8).map(|it| target.lease(it * MIB..(it + 1) * MIB, Access::WRITE).unwrap()),
        );
        let write = |(it, lease): (usize, &Lease)| {
            holder.write(source.view(it * MIB..(it + 1) * MIB), &lease.ticket())
        };
        let transfers = Vec::from_iter(leases.iter().enumerate().map(write));
        for lease in &leases {
            soon(lease.filled()).unwrap();
            proxy.sever();
        }
        transfers.iter().try_for_each(Transfer::wait).unwrap();
        assert_holds(&target, &bytes);
    });
}

#[test]
fn something_else_at_the_address_is_named_and_told_nothing() {
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let engine = Way::Direct.builder().advertise(other.local_addr().unwrap()).build().unwrap();
    let lease = mailbox(&engine);
    let connecting = engine.connect(&lease.ticket());
    let (mut stream, _) = other.accept().unwrap();
    stream.write_all(b"SSH-2.0-OpenSSH_9.2\r\n").unwrap();
    refused(connecting.wait(), ErrorKind::Protocol, "is not an engine of this release");
    assert_eq!(io::read_to_string(stream).unwrap_or_default(), "");
}

#[test]
fn idle_engines_threads_are_never_woken() {
    let switches = || -> u64 {
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten().map(|it| it.path());
        let statuses = threads.filter_map(|it| fs::read_to_string(it.join("status")).ok());
        let ours =
            statuses.filter(|it| it.contains("anyverbs-holder") || it.contains("anyverbs-owner"));
        let count = |line: &str| line.split_once("ctxt_switches:")?.1.trim().parse::<u64>().ok();
        ours.map(|status| status.lines().filter_map(count).sum::<u64>()).sum()
    };
    alone(NO_VARIABLES, || {
        let (owner, holder) = (Way::Direct.engine(), Way::Direct.engine());
        let lease = zeroed(&owner, 4 * MIB).lease(0..4 * MIB, Access::WRITE).unwrap();
        holder.write(&zeroed(&holder, 4 * MIB), &lease.ticket()).wait().unwrap();
        let in_a_while = || {
            let before = switches();
            thread::sleep(Duration::from_millis(500));
            (before, switches())
        };
        wait_until(in_a_while, |(before, after)| before == after && *before > 0);
    });
}

#[test]
fn events_tell_of_connections_rails_and_failures() {
    #[derive(Clone, Default)]
    struct Log(Arc<Mutex<Vec<u8>>>);
    impl Write for Log {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    alone(NO_VARIABLES, || {
        let (log, level) = (Log::default(), tracing::Level::DEBUG);
        let writer = log.clone();
        tracing_subscriber::fmt()
            .with_ansi(false)
            .with_max_level(level)
            .with_writer(move || writer.clone())
            .init();
        let engine = Way::Direct.engine();
        let lease = mailbox(&engine);
        engine.connect(&lease.ticket()).wait().unwrap();
        lease.revoke();
        engine.notify(&lease.ticket(), "").wait().unwrap_err();
        let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
        for words in
            ["connected peer=127.0.0.1", "a rail is up", "revoked lease=1", "a transfer has failed"]
        {
            assert!(
                log.lines().any(|it| it.contains("anyverbs_engine") && it.contains(words)),
                "{log}"
            );
        }
    });
}
