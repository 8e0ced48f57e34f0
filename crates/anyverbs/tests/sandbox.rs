//! `soft0` where a sandbox refuses a system call, or reports success and does nothing.
//!
//! Each test runs in children, which a seccomp filter confines as gVisor would.
#![allow(unsafe_code)]

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::process;

use anyverbs::marker::Ud;
use anyverbs::*;
use anyverbs_proto::packet::Envelope;
use anyverbs_support::{Child, Memory, SocketExt, TIMEOUT, connect_to_parent, role, udp};
use libc::*;

const MIB: usize = 1 << 20;
const CYCLES: usize = 400;

/// A system call, and the values of some of its arguments by their positions.
type Call = (c_long, &'static [(u32, c_int)]);

const PUNCHING: [Call; 2] = [(SYS_fallocate, &[]), (SYS_madvise, &[(2, MADV_REMOVE)])];
const STEERING: [Call; 1] = [(SYS_setsockopt, &[(1, SOL_SOCKET), (2, SO_ATTACH_REUSEPORT_CBPF)])];

/// With this errno a call returns 0.
const IGNORED: c_int = 0;

/// Makes `calls` do nothing and give `errno`, in every thread of this process.
fn intercept(calls: &[Call], errno: c_int) {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = Vec::new();
    for &(number, arguments) in calls {
        let arguments = arguments.iter().map(|&(at, value)| (16 + 8 * at, value as u32));
        let words: Vec<_> = arguments.chain([(0, number as u32)]).collect();
        for (&(offset, value), left) in words.iter().zip((0..words.len() as u8).rev()) {
            filter.push(step(BPF_LD | BPF_W | BPF_ABS, 0, offset));
            filter.push(step(BPF_JMP | BPF_JEQ | BPF_K, 2 * left + 1, value));
        }
        filter.push(step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | errno as u32));
    }
    filter.push(step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW));
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives its call.
    unsafe {
        assert_eq!(prctl(PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        let (mode, flags) = (SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC);
        assert_eq!(syscall(SYS_seccomp, mode, flags, &raw const program), 0);
    }
}

/// Runs `test` in a child for each of `errnos`, in which `calls` give it.
fn confined(calls: &[Call], errnos: &[c_int], test: impl FnOnce()) {
    if let Some(errno) = role() {
        intercept(calls, errno.parse().unwrap());
        return test();
    }
    for errno in errnos {
        println!("with errno {errno}");
        Child::rerun(&errno.to_string(), &[]).unwrap().join().unwrap();
    }
}

struct Side {
    pd: ProtectionDomain,
    cq: CompletionQueue,
}

impl Side {
    fn open(memory: Memory) -> Self {
        let device = memory.device_options().udp_port(udp::port()).open().unwrap();
        Self { pd: device.alloc_pd().unwrap(), cq: device.create_cq(64).unwrap() }
    }

    fn pair(&self) -> Result<[QueuePair; 2]> {
        let (a, b) = (self.pd.create_qp(&self.cq)?, self.pd.create_qp(&self.cq)?);
        let (to_a, to_b) = (a.endpoint(), b.endpoint());
        let options = ConnectOptions::new().timeout(Some(TIMEOUT / 4));
        Ok([a.connect_with(&to_b, &options)?, b.connect_with(&to_a, &options)?])
    }

    fn private(&self, len: usize, byte: u8) -> Buffer {
        Memory::Private.buffer(&self.pd, &vec![byte; len]).unwrap()
    }

    fn next(&mut self) -> Completion {
        self.cq.wait_timeout(TIMEOUT).unwrap().expect("nothing completed")
    }

    /// Checks that the next `count` completions have buffers full of `byte`.
    fn expect(&mut self, count: usize, byte: u8) {
        (0..count).for_each(|_| assert!(is_all(&self.next().into_buffer().unwrap(), byte)));
    }

    /// Sends a message that is long, but goes through the ring.
    fn carry(&mut self, [a, b]: &mut [QueuePair; 2], byte: u8) {
        b.post_recv(self.private(200_000, 0)).unwrap();
        a.post_send(SendRequest::send(self.private(200_000, byte))).unwrap();
        self.expect(2, byte);
    }

    /// Allocates library memory, checks that it is zero, and fills it.
    fn fill_new(&self, len: usize, byte: u8) -> Buffer {
        let mut buffer = self.pd.alloc(len).unwrap();
        assert!(is_all(&buffer, 0), "new memory holds old bytes");
        buffer.copy_from_slice(&vec![byte; len]);
        buffer
    }
}

/// Compares whole slices, which is fast without optimization too.
fn is_all(bytes: &[u8], byte: u8) -> bool {
    bytes == vec![byte; bytes.len()]
}

/// How much memory this process's arena takes.
fn arena_bytes() -> usize {
    let mut fds = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_arena = |target: &str| target.trim_end_matches(" (deleted)").ends_with("memfd:anyverbs");
    let arena = fds.find(|fd| fs::read_link(fd).is_ok_and(|it| is_arena(&it.to_string_lossy())));
    512 * fs::metadata(arena.unwrap()).unwrap().blocks() as usize
}

/// Each cycle uses so much that all of them together would take well over the bound.
fn assert_bounded(cycle: impl FnMut(usize)) {
    let before = arena_bytes();
    (0..CYCLES).for_each(cycle);
    let growth = arena_bytes().saturating_sub(before);
    assert!(growth < 12 * MIB, "the arena has grown by {growth} bytes");
}

fn assert_allocations_are_bounded(side: &Side) {
    let kept = side.fill_new(MIB, 7);
    assert_bounded(|cycle| drop(side.fill_new(1 + cycle * 7919 % MIB, 9)));
    assert!(is_all(&kept, 7));
}

#[test]
fn freed_memory_is_reused_and_zero_where_no_hole_can_be_punched() {
    confined(&PUNCHING, &[EOPNOTSUPP, IGNORED], || {
        assert_allocations_are_bounded(&Side::open(Memory::Library));
    });
}

#[test]
fn freed_memory_is_reused_in_a_process_that_is_confined_after_opening() {
    confined(&[], &[EPERM], || {
        let side = Side::open(Memory::Library);
        intercept(&PUNCHING, EPERM);
        assert_allocations_are_bounded(&side);
    });
}

#[test]
fn rings_of_destroyed_queue_pairs_are_reused_where_no_hole_can_be_punched() {
    confined(&PUNCHING, &[EOPNOTSUPP, IGNORED], || {
        let mut side = Side::open(Memory::Library);
        assert_bounded(|cycle| side.carry(&mut side.pair().unwrap(), cycle as u8 | 1));
    });
}

#[test]
fn channels_of_departed_senders_are_reused_where_no_hole_can_be_punched() {
    confined(&PUNCHING, &[EOPNOTSUPP, IGNORED], || {
        let mut side = Side::open(Memory::Library);
        let socket = |side: &Side| side.pd.qp_builder_for::<Ud>(&side.cq).build().unwrap();
        let mut receiver = socket(&side);
        let to = side.pd.create_ah(&receiver.address()).unwrap();
        assert_bounded(|cycle| {
            let (mut sender, byte) = (socket(&side), cycle as u8 | 1);
            for _ in 0..16 {
                receiver.post_recv(side.private(4096, 0)).unwrap();
                sender.post_send(SendRequest::send_to(side.private(4096, byte), &to)).unwrap();
                side.expect(2, byte);
            }
        });
    });
}

#[test]
fn the_peer_of_a_destroyed_queue_pair_changes_no_reused_memory() {
    confined(&PUNCHING, &[EOPNOTSUPP, IGNORED], || {
        let mut side = Side::open(Memory::Library);
        let mut pair = side.pair().unwrap();
        side.carry(&mut pair, 1);
        let [mut survivor, destroyed] = pair;
        drop(destroyed);
        let buffers: Vec<_> = (0..128).map(|_| side.fill_new(MIB / 8, 7)).collect();
        survivor.post_send(SendRequest::send(side.private(200_000, 2))).unwrap();
        drop(survivor);
        assert!(buffers.iter().all(|buffer| is_all(buffer, 7)));
    });
}

#[test]
fn a_confined_peer_leaves_no_pages_in_a_process_that_is_not() {
    let peer = role().is_none().then(|| Child::rerun("peer", &[]).unwrap());
    let socket = match &peer {
        Some(peer) => peer.socket.try_clone().unwrap(),
        None => {
            intercept(&PUNCHING, EPERM);
            connect_to_parent().unwrap()
        }
    };
    let mut side = Side::open(Memory::Library);
    let before = arena_bytes();
    for _ in 0..CYCLES {
        let mut qp = side.pd.create_qp(&side.cq).unwrap().connect_via(&socket).unwrap();
        match peer {
            Some(_) => qp.post_recv(RecvRequest::empty()).unwrap(),
            None => qp.post_send(SendRequest::send(b"")).unwrap(),
        }
        side.next().result().unwrap();
        socket.barrier().unwrap();
        // The peer's queue pair ends last, and touches a page of our freed ring.
        let qp = peer.is_none().then_some(qp);
        socket.barrier().unwrap();
        drop(qp);
    }
    if let Some(peer) = peer {
        let growth = arena_bytes() - before;
        assert!(growth < CYCLES / 2 * rustix::param::page_size(), "it has grown by {growth} bytes");
        peer.join().unwrap();
    }
}

#[test]
fn one_process_has_the_udp_port_and_the_next_is_refused_where_nothing_is_steered() {
    if let Some(errno) = role() {
        intercept(&STEERING, errno.parse().unwrap());
        let (parent, mut side) = (connect_to_parent().unwrap(), Side::open(Memory::Udp));
        loop {
            let outcome = side.pair().map(|mut pair| side.carry(&mut pair, 1));
            let report = outcome.map_or_else(|error| error.to_string(), |()| "carried".into());
            parent.send_bytes(format!("{report}\n").as_bytes()).unwrap();
            if parent.recv().unwrap() == 0 {
                process::exit(0);
            }
        }
    }
    let report = |child: &Child| BufReader::new(&child.socket).lines().next().unwrap().unwrap();
    for errno in [ENOPROTOOPT, EINVAL, IGNORED] {
        let first = Child::rerun(&errno.to_string(), &[]).unwrap();
        assert_eq!(report(&first), "carried", "with errno {errno}");
        let second = Child::rerun(&errno.to_string(), &[]).unwrap();
        let refusal = report(&second);
        assert!(
            refusal.contains("cannot share it") && refusal.contains("ANYVERBS_UDP_PORT"),
            "{refusal}"
        );
        for child in [first, second] {
            child.socket.send(1).unwrap();
            assert_eq!(report(&child), "carried");
            child.socket.send(0).unwrap();
            child.join().unwrap();
        }
    }
}

/// Checks by their ICRCs that no packet of a message has been segmented from a batch.
fn assert_sends_singly() {
    let (address, side) = (Ipv4Addr::new(127, 0, 0, 2), Side::open(Memory::Udp));
    let peer = UdpSocket::bind((address, udp::port())).unwrap();
    peer.set_read_timeout(Some(TIMEOUT)).unwrap();
    let endpoint = Endpoint::new(address.to_ipv6_mapped().into(), 0x4011, 0);
    let mut qp = side.pd.create_qp(&side.cq).unwrap().connect(&endpoint).unwrap();
    qp.post_send(SendRequest::send(side.private(8192, 1))).unwrap();
    for _ in 0..8 {
        let mut packet = [0; 2048];
        let (len, source) = peer.recv_from(&mut packet).unwrap();
        let envelope = Envelope { source, destination: peer.local_addr().unwrap() };
        assert_eq!(envelope.verify(&packet[..len], 0), Some(0));
    }
}

#[test]
fn packets_leave_singly_where_the_kernel_knows_no_segmentation() {
    let asking: Call = (SYS_getsockopt, &[(1, SOL_UDP), (2, UDP_SEGMENT)]);
    confined(&[asking], &[ENOPROTOOPT], assert_sends_singly);
}

#[test]
fn packets_leave_singly_if_segmentation_is_turned_off() {
    if role().is_some() {
        return assert_sends_singly();
    }
    Child::rerun("sender", &[("ANYVERBS_SEGMENTATION", "off")]).unwrap().join().unwrap();
}

#[test]
fn a_forked_child_has_its_buffers_where_holes_cannot_be_found() {
    confined(&[(SYS_lseek, &[(2, SEEK_DATA)])], &[EINVAL], || {
        let (buffer, mut status) = (Side::open(Memory::Library).fill_new(3 * MIB, 7), -1);
        // SAFETY: the child only reads its buffer and exits, and `waitpid` writes only the status.
        unsafe {
            match fork() {
                0 => _exit(buffer.iter().any(|&byte| byte != 7).into()),
                child => assert_eq!(waitpid(child, &raw mut status, 0), child),
            }
        }
        assert_eq!(status, 0);
    });
}
