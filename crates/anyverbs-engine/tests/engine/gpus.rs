//! GPU memory on the rails, and from GPU to GPU on one host.

use std::io::{BufRead, BufReader, Write};
use std::mem::discriminant;
use std::process::Command;
use std::{env, thread};

use anyverbs_doubles::{Vendor, copies, live_objects};
use anyverbs_engine::pools::Allocator;
use anyverbs_support::{Child, SocketExt, connect_to_parent, role, udp};

use crate::harness::*;
use crate::proxy::{Proxy, TO_HOLDER, TO_OWNER};

const LEN: usize = 1024 * PAGE;

fn gpus() -> Vec<Location> {
    let gpus = Location::list().split_off(1);
    if gpus.is_empty() {
        skip("there is no GPU");
    }
    gpus
}

fn pages(step: usize) -> Layout {
    Layout::pages(PAGE, (0..600).map(|page| page * step % 1024))
}

/// Writes pages to `theirs` and reads them back. Returns the holder's report.
fn there_and_back(holder: &Engine, ours: impl Fn(&[u8]) -> Memory, theirs: &Memory) -> PeerReport {
    let bytes = pattern(LEN, 5);
    let lease = theirs.lease(pages(907), Access::WRITE | Access::READ).unwrap();
    let (source, back) = (ours(&bytes), ours(&vec![0; LEN]));
    holder.write(source.view(pages(389)), &lease.ticket()).wait().unwrap();
    soon(lease.filled()).unwrap();
    assert_holds(theirs, &placed(&bytes, &pages(389), &pages(907), LEN));
    holder.read(back.view(pages(5)), &lease.ticket()).wait().unwrap();
    assert_holds(&back, &placed(&bytes, &pages(389), &pages(5), LEN));
    holder.explain().peers.remove(0)
}

fn between(way: Way, ours: Location, theirs: Location) -> PeerReport {
    let (owner, holder) = (way.engine(), way.engine());
    there_and_back(
        &holder,
        |bytes| holding_at(&holder, ours, bytes),
        &holding_at(&owner, theirs, &vec![0; LEN]),
    )
}

#[test]
fn bytes_go_between_the_host_and_a_gpu_on_the_rails() {
    each(|way| {
        for gpu in gpus().into_iter().step_by(2) {
            for (ours, theirs) in [(Location::Host, gpu), (gpu, Location::Host)] {
                let report = between(way, ours, theirs);
                assert_eq!((report.bytes_between_gpus, report.why_not_between_gpus), (0, None));
            }
        }
    });
}

#[test]
fn gpus_that_reach_each_other_need_no_rail_and_the_others_say_why() {
    for (ours, theirs) in
        gpus().into_iter().flat_map(|ours| gpus().into_iter().map(move |it| (ours, it)))
    {
        let report = between(Way::Direct, ours, theirs);
        if ours == theirs || has_doubles() && discriminant(&ours) == discriminant(&theirs) {
            assert_eq!(
                (report.bytes_between_gpus, report.rails[0].bytes),
                (1200 * PAGE as u64, 0),
                "{report}"
            );
        } else if has_doubles() {
            assert!(report.why_not_between_gpus.unwrap().contains("cannot reach each other"));
        }
    }
}

#[test]
fn pool_that_cannot_be_exported_goes_on_the_rails() {
    for gpu in gpus().into_iter().take(1) {
        let (owner, holder) = (Way::Direct.engine(), Way::Direct.engine());
        let private = |bytes: &[u8]| {
            let allocation = Pool::new(gpu, LEN, HandleType::None).unwrap().alloc(LEN).unwrap();
            allocation.write_at(0, bytes).map(|()| holder.register(allocation)).unwrap().unwrap()
        };
        let report = there_and_back(&holder, private, &holding_at(&owner, gpu, &vec![0; LEN]));
        // The read needs only the owner's handle.
        assert_eq!([report.bytes_between_gpus, report.rails[0].bytes], [600 * PAGE as u64; 2]);
        assert!(report.why_not_between_gpus.unwrap().contains("the pool's handle type is None"));
    }
}

#[test]
fn two_processes_copy_without_the_host_and_let_go_of_each_others_pools() {
    // The stand-ins count for a whole process.
    alone(NO_VARIABLES, copy_between_processes);
}

fn copy_between_processes() {
    let (bytes, engine) = (pattern(LEN, 6), Way::Direct.engine());
    let cases = |gpu| [(gpu, Allocator::VirtualMemory), (gpu, Allocator::StreamOrdered)];
    let mut cases = gpus().into_iter().step_by(2).flat_map(cases);
    let memory = |(gpu, allocator), bytes: &[u8]| {
        let pool =
            Pool::builder(gpu, LEN, HandleType::PosixFileDescriptor).allocator(allocator).build();
        let allocation = pool.unwrap().alloc(LEN).unwrap();
        allocation.write_at(0, bytes).map(|()| engine.register(allocation)).unwrap().unwrap()
    };
    let count = |count: fn(Vendor) -> usize| {
        if has_doubles() { count(Vendor::Hip) + count(Vendor::Cuda) } else { 0 }
    };
    if role().is_some_and(|role| role == "holder") {
        let socket = connect_to_parent().unwrap();
        for line in BufReader::new(&socket).lines() {
            let (ticket, case) = (line.unwrap().parse().unwrap(), cases.next().unwrap());
            let (source, back) = (memory(case, &bytes), memory(case, &vec![0; LEN]));
            let before = count(copies);
            engine.write(source.view(pages(389)), &ticket).wait().unwrap();
            engine.read(back.view(pages(389)), &ticket).wait().unwrap();
            assert_eq!(
                (count(copies), engine.explain().peers[0].why_not_between_gpus.clone()),
                (before, None)
            );
            assert_holds(&back, &placed(&bytes, &pages(389), &pages(389), LEN));
            drop(source);
            socket.send(1).unwrap();
        }
        return;
    }
    let holder = Child::rerun("holder", &[]).unwrap();
    for case in cases {
        let target = memory(case, &vec![0; LEN]);
        let lease = target.lease(pages(907), Access::WRITE | Access::READ).unwrap();
        let before = (count(copies), count(live_objects));
        writeln!(&holder.socket, "{}", lease.ticket()).unwrap();
        holder.socket.recv().unwrap();
        wait_until(
            || (count(copies), count(live_objects)),
            |now| now.0 == before.0 && now.1 <= before.1,
        );
        assert_holds(&target, &placed(&bytes, &pages(389), &pages(907), LEN));
    }
    holder.socket.shutdown(std::net::Shutdown::Write).unwrap();
    holder.join().unwrap();
}

#[test]
fn copy_that_comes_after_the_revocation_neither_lands_nor_counts() {
    for gpu in gpus().into_iter().take(1) {
        let (owner, proxy) = Proxy::before(Way::Direct.builder().revoke_timeout(SHORT_WAIT));
        let holder = Way::Direct.engine();
        let (ours, theirs) = (holding_at(&holder, gpu, b"late"), holding_at(&owner, gpu, b"lent"));
        let lease = theirs.share(0..4, Access::WRITE | Access::READ).unwrap();
        holder.write(&ours, &lease.ticket()).wait().unwrap();
        holder.read(&ours, &lease.ticket()).wait().unwrap();
        assert_eq!(holder.explain().peers[0].bytes_between_gpus, 8);

        proxy.hold(TO_OWNER);
        proxy.hold(TO_HOLDER);
        let write = holder.write(&ours, &lease.ticket());
        lease.revoke();
        theirs.allocation().write_at(0, b"next").unwrap();
        let read = holder.read(&ours, &lease.ticket());
        thread::sleep(SHORT_WAIT);
        proxy.release();
        for transfer in [write, read] {
            refused(transfer.wait(), ErrorKind::Revoked, "revoked");
        }
        assert_holds(&theirs, b"next");
    }
}

#[test]
fn kv_cache_example_survives_its_abort_and_its_restart_on_every_memory() {
    let path = env::current_exe().unwrap().parent().unwrap().with_file_name("examples/kv_cache");
    if !path.exists() {
        skip("the examples are not built; run `cargo build --examples`");
        return;
    }
    let run = |memory: &str, transport| {
        let mut command = Command::new(&path);
        command.args(["--memory", memory]).env("ANYVERBS_TRANSPORT", transport);
        let output = command.env("ANYVERBS_UDP_PORT", udp::port().to_string()).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    let transports = || ["auto"].into_iter().chain(is_soft().then_some("udp"));
    let locations = gpus().into_iter().step_by(2).chain([Location::Host]);
    for (location, transport) in locations.flat_map(|at| transports().map(move |it| (at, it))) {
        let (code, text) = run(&location.to_string(), transport);
        let story = ["has been revoked", "pages of request 3", "is stale", "pages of request 4"];
        assert!(code == Some(0) && story.iter().all(|words| text.contains(words)), "{text}");
    }
    for (memory, words) in [("tpu", "give host, hip"), ("cuda:99", "cannot use cuda:99")] {
        let (code, text) = run(memory, "auto");
        assert!(code == Some(1) && text.contains(words), "{text}");
    }
}

#[test]
fn copy_between_gpus_needs_no_working_rail() {
    for gpu in gpus().into_iter().take(1) {
        let [owner, holder] = [0x8001, 0x8002].map(|pkey| {
            let device = Way::Direct.options().name("soft0").pkeys([pkey]).open().unwrap();
            Way::Direct.builder().devices([device]).rail_timeout(SHORT_WAIT).build().unwrap()
        });
        let (source, target) =
            (holding_at(&holder, gpu, b"near"), holding_at(&owner, gpu, &[0; 4]));
        let lease = target.lease(0..4, Access::WRITE).unwrap();
        let connecting = holder.connect(&lease.ticket());
        while !connecting.has_ended() {
            holder.write(&source, &lease.ticket()).wait().unwrap();
        }
        refused(connecting.wait(), ErrorKind::NoRail, "cannot connect");
        assert_holds(&target, b"near");
    }
}
