//! What idle connections cost.

use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, thread};

use anyverbs::*;
use anyverbs_support::{Child, Memory, SocketExt, open_descriptors, page_size, wait_until};

use crate::roles::*;
use crate::side::*;

const LARGE: usize = 1 << 20;
const CROWD: usize = 200;

/// Buffers for a SEND and a READ in each direction.
struct Traffic {
    source: SharedBuffer,
    target: ExposedBuffer,
    _readable: ReadableBuffer,
    remote: RemoteMemory,
}

impl Traffic {
    fn new(side: &Side, socket: &UnixStream) -> Self {
        let source = side.buffer(LARGE, 1).share();
        let readable = source.expose_for_reading().unwrap();
        socket.send_bytes(&readable.remote().to_bytes()).unwrap();
        let target = side.buffer(LARGE, 0).expose(Access::WRITE).unwrap();
        Self {
            source,
            target,
            _readable: readable,
            remote: RemoteMemory::read_from(socket).unwrap(),
        }
    }

    /// Both processes call it.
    fn run(&self, side: &mut Side, qp: &mut QueuePair) {
        qp.post_send(SendRequest::read(self.target.range(..), self.remote)).unwrap();
        side.succeed();
        qp.post_recv(self.target.range(..)).unwrap();
        qp.post_send(SendRequest::send(self.source.clone())).unwrap();
        side.succeed();
        side.succeed();
    }
}

/// The state and the context switches of each thread of a process.
fn activity(pid: u32) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let statuses: String =
        threads.map(|it| fs::read_to_string(it.unwrap().path().join("status")).unwrap()).collect();
    let tells = |row: &&str| row.starts_with("State:") || row.contains("ctxt_switches");
    statuses.lines().filter(tells).map(str::to_owned).collect()
}

/// Returns once none of its threads has run for a while.
pub(crate) fn wait_until_still(peer: &Child) {
    let watch = || {
        let before = activity(peer.id());
        thread::sleep(Duration::from_millis(500));
        (before, activity(peer.id()))
    };
    // A thread that has a core to itself could spin without a switch.
    let is_asleep = |rows: &[String]| !rows.iter().any(|row| row.contains("running"));
    wait_until(watch, |(before, after)| before == after && is_asleep(after));
}

#[test]
fn idle_connected_process_never_runs() {
    role("idler", |memory, socket| {
        let mut side = Side::open(memory);
        let mut qp = side.connect(socket, long_timeouts());
        let traffic = Traffic::new(&side, socket);
        traffic.run(&mut side, &mut qp);
        qp.post_recv(side.buffer(8, 0)).unwrap();
        socket.barrier().unwrap();
        assert_eq!(&side.next_buffer()[..], b"wake up");
    });
    for memory in Memory::ALL {
        let (peer, mut side) = (spawn("idler", memory), Side::open(memory));
        let mut qp = side.connect(&peer.socket, long_timeouts());
        let traffic = Traffic::new(&side, &peer.socket);
        traffic.run(&mut side, &mut qp);
        peer.socket.barrier().unwrap();
        wait_until_still(&peer);
        qp.post_send(SendRequest::send(b"wake up")).unwrap();
        side.succeed();
        peer.join().unwrap();
    }
}

pub(crate) fn resident_kib() -> usize {
    let totals = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let row = totals.lines().find_map(|row| row.strip_prefix("Rss:")).unwrap();
    row.trim_end_matches("kB").trim().parse().unwrap()
}

/// Connects many queue pairs and uses each. Both processes call it, and the child measures.
fn crowd(memory: Memory, socket: &UnixStream, measures: bool) {
    let mut side = Side::open(memory);
    // The first connection allocates the per-peer state.
    let mut first = side.connect(socket, long_timeouts());
    let traffic = Traffic::new(&side, socket);
    traffic.run(&mut side, &mut first);
    let (kib, fds) = (resident_kib(), open_descriptors());
    // 64 KiB with 4 KiB pages. The rings' first and last pages stay, however large those are.
    let most = 32 + 8 * (page_size() >> 10);
    let check = || {
        if measures {
            wait_until(|| resident_kib().saturating_sub(kib).div_ceil(CROWD), |it| *it <= most);
            // The first count may include one that the handshake was about to close.
            wait_until(open_descriptors, |count| *count <= fds);
        }
        socket.barrier().unwrap();
    };
    let mut qps: Vec<_> = (0..CROWD).map(|_| side.connect(socket, long_timeouts())).collect();
    check();
    qps.iter_mut().for_each(|qp| traffic.run(&mut side, qp));
    check();
}

#[test]
fn idle_queue_pair_costs_a_few_pages_and_no_descriptor_even_after_large_messages() {
    role("crowd", |memory, socket| crowd(memory, socket, true));
    for memory in Memory::ALL {
        let peer = spawn("crowd", memory);
        crowd(memory, &peer.socket, false);
        peer.join().unwrap();
    }
}
