//! A process that the kernel forbids to copy to and from other processes, or to use rseq.
#![allow(unsafe_code)]

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use anyverbs::*;
use anyverbs_support::{Memory, SocketExt};
use libc::*;

use crate::roles::*;
use crate::side::*;

const LEN: usize = 1 << 20;
const ONES: u64 = u64::from_ne_bytes([1; 8]);

/// Makes system calls fail with `EPERM` in every thread of this process, and after `exec`.
pub(crate) fn refuse(calls: &[c_long]) {
    let step = |code: u32, jt, k| sock_filter { code: code as u16, jt, jf: 0, k };
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    let jumps = calls.iter().zip((1..=calls.len() as u8).rev());
    filter.extend(jumps.map(|(&call, skip)| step(BPF_JMP | BPF_JEQ | BPF_K, skip, call as u32)));
    filter.push(step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW));
    filter.push(step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | EPERM as u32));
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives its call.
    unsafe {
        assert_eq!(prctl(PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        let (mode, flags) = (SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC);
        assert_eq!(syscall(SYS_seccomp, mode, flags, &raw const program), 0);
    }
    for &call in calls {
        // SAFETY: the calls that tests refuse touch no memory when given only zeroes.
        assert_eq!(unsafe { syscall(call, 0_u64, 0_u64, 0_u64, 0_u64, 0_u64, 0_u64) }, -1);
        assert_eq!(io::Error::last_os_error().raw_os_error(), Some(EPERM));
    }
}

pub(crate) fn confine() {
    refuse(&[SYS_process_vm_readv, SYS_process_vm_writev]);
}

/// Runs this child again from its start, with a glibc that registers no rseq area.
pub(crate) fn drop_glibcs_rseq() {
    if env::var_os("GLIBC_TUNABLES").is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        let again =
            again.args(env::args_os().skip(1)).env("GLIBC_TUNABLES", "glibc.pthread.rseq=0");
        panic!("{}", again.exec());
    }
}

pub(crate) fn refuse_rseq() {
    drop_glibcs_rseq();
    refuse(&[SYS_rseq]);
}

/// Moves checked data both ways by every kind of transfer. Both processes call it.
fn exchange(memory: Memory, socket: &UnixStream, once_connected: fn()) {
    let mut side = Side::open(memory);
    let mut qp = side.connect(socket, long_timeouts());
    once_connected();
    let exposed = side.buffer(LEN, 0).expose(Access::all()).unwrap();
    socket.send_bytes(&exposed.remote().to_bytes()).unwrap();
    let remote = RemoteMemory::read_from(socket).unwrap();

    qp.post_send(SendRequest::write(side.buffer(LEN, 1), remote)).unwrap();
    side.succeed();
    qp.post_send(SendRequest::read(side.buffer(LEN, 0), remote)).unwrap();
    assert!(is_all(&side.next_buffer(), 1));
    qp.post_recv(side.buffer(LEN, 0)).unwrap();
    qp.post_send(SendRequest::send(side.buffer(LEN, 2))).unwrap();
    assert!(is_all(&side.next_buffer(), 2) && is_all(&side.next_buffer(), 2));
    for (add, before) in [(7, ONES), (7_u64.wrapping_neg(), ONES + 7)] {
        qp.post_send(SendRequest::fetch_add(side.buffer(8, 0), remote.slice(..8).unwrap(), add))
            .unwrap();
        assert_eq!(side.next_buffer()[..], before.to_ne_bytes());
    }
    socket.barrier().unwrap();
    assert!(is_all(&exposed.revoke().unwrap(), 1));
}

fn assert_exchanges_with(memory: Memory, at_start: fn(), once_connected: fn()) {
    role("confined", |memory, socket| {
        at_start();
        exchange(memory, socket, once_connected);
    });
    let peer = spawn("confined", memory);
    exchange(memory, &peer.socket, || ());
    peer.join().unwrap();
}

#[test]
fn private_memory_works_in_a_process_that_starts_confined() {
    assert_exchanges_with(Memory::Private, confine, || ());
}

#[test]
fn private_memory_works_in_a_process_that_is_confined_after_connecting() {
    assert_exchanges_with(Memory::Private, || (), confine);
}

#[test]
fn library_memory_works_without_rseq() {
    assert_exchanges_with(Memory::Library, refuse_rseq, || ());
}

#[test]
fn library_memory_works_without_rseq_and_the_kernels_copy() {
    assert_exchanges_with(Memory::Library, refuse_rseq, confine);
}
