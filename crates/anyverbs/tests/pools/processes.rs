//! Pool memory between real processes.

use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyverbs::pools::Location;
use anyverbs::*;
use anyverbs_support::{Child, SocketExt, connect_to_parent, role};
use rustix::process::Signal;

use crate::harness::*;

/// Large enough that the writer is nearly always inside a copy.
const LEN: usize = 8 << 20;

fn connect(pd: &ProtectionDomain, socket: &UnixStream) -> Side {
    let cq = pd.device().create_cq(64).unwrap();
    Side { qp: pd.create_qp(&cq).unwrap().connect_via_with(socket, &options()).unwrap(), cq }
}

/// Writes ones until it is refused.
fn be_writer() {
    let (pd, socket) = (open(Way::Direct), connect_to_parent().unwrap());
    let (mut side, source) = (connect(&pd, &socket), pd.register(vec![1; LEN]).unwrap().share());
    let remote = RemoteMemory::read_from(&socket).unwrap();
    loop {
        side.qp.post_send(SendRequest::write(source.clone(), remote)).unwrap();
        match side.next().status() {
            Status::Success => {}
            status => return assert_eq!(status, Status::RemoteAccess),
        }
    }
}

#[test]
fn no_byte_lands_after_deregistration_though_the_writer_was_stopped() {
    if role().is_some() {
        return be_writer();
    }
    for (location, trial) in locations().into_iter().flat_map(|it| (0..3).map(move |n| (it, n))) {
        let (writer, pd) = (Child::rerun("writer", &[]).unwrap(), open(Way::Direct));
        let (_side, memory) = (connect(&pd, &writer.socket), zeroed(&pd, location, LEN));
        writer.socket.send_bytes(&memory.remote().to_bytes()).unwrap();
        let (last, start) = (memory.allocation().slice(LEN - 1..).unwrap(), Instant::now());
        while last.to_vec().unwrap() != [1] {
            assert!(start.elapsed() < TIMEOUT, "nothing was written");
            thread::sleep(Duration::from_micros(100 + 170 * trial));
        }
        writer.stop().unwrap();

        let allocation = memory.deregister().unwrap_or_else(|refusal| {
            assert_eq!(location, Location::Host, "{refusal}");
            let memory = refused::<(), _>(Err(refusal), ErrorKind::Busy, "a peer has stopped");
            writer.signal(Signal::CONT).unwrap();
            memory.deregister().unwrap()
        });
        allocation.write_at(0, &vec![2; LEN]).unwrap();
        writer.signal(Signal::CONT).unwrap();
        writer.join().unwrap();
        assert!(allocation.to_vec().unwrap() == vec![2; LEN], "bytes landed on {location}");
    }
}
