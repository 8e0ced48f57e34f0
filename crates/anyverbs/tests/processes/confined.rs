//! A process that the kernel forbids to copy to and from other processes.
#![allow(unsafe_code)]

use std::io;
use std::ptr::null;

use anyverbs::*;
use libc::*;

use crate::child::*;
use crate::side::*;

const LEN: usize = 1 << 20;

/// Makes `process_vm_readv` and `process_vm_writev` fail in every thread of this process.
fn confine() {
    let step = |code: u32, jt, k| sock_filter { code: code as u16, jt, jf: 0, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 2, SYS_process_vm_readv as u32),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_process_vm_writev as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | EPERM as u32),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives its call, and the copy has no ranges.
    unsafe {
        assert_eq!(prctl(PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        let (mode, flags) = (SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC);
        assert_eq!(syscall(SYS_seccomp, mode, flags, &raw const program), 0);
        assert_eq!(process_vm_writev(getpid(), null(), 0, null(), 0, 0), -1);
    }
    assert_eq!(io::Error::last_os_error().raw_os_error(), Some(EPERM));
}

/// Moves checked data both ways by every kind of transfer. Both processes call it.
fn exchange(line: &Line, once_connected: fn()) {
    let mut side = Side::open(Memory::Private);
    let mut qp = side.connect(line, patient());
    once_connected();
    let exposed = side.buffer(LEN, 0).expose(Access::all()).unwrap();
    line.offer(exposed.remote());
    let remote = line.accept();

    qp.post_send(SendRequest::write(side.buffer(LEN, 1), remote)).unwrap();
    side.succeed();
    qp.post_send(SendRequest::read(side.buffer(LEN, 0), remote)).unwrap();
    assert!(is_all(&side.next_buffer(), 1));
    qp.post_recv(side.buffer(LEN, 0)).unwrap();
    qp.post_send(SendRequest::send(side.buffer(LEN, 2))).unwrap();
    assert!(is_all(&side.next_buffer(), 2) && is_all(&side.next_buffer(), 2));
    line.meet();
    assert!(is_all(&exposed.revoke().unwrap(), 1));
}

fn assert_exchanges_with(confined: fn(&Line)) {
    role("confined", |_, line| confined(line));
    let peer = Child::spawn("confined", Memory::Private);
    exchange(&peer.line, || ());
    peer.join();
}

#[test]
fn private_memory_works_in_a_process_that_starts_confined() {
    assert_exchanges_with(|line| {
        confine();
        exchange(line, || ());
    });
}

#[test]
fn private_memory_works_in_a_process_that_is_confined_after_connecting() {
    assert_exchanges_with(|line| exchange(line, confine));
}
