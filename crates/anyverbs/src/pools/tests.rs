//! The routes of a card, which is played by `soft0` without its extensions, and with refusals.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use anyverbs_soft::VERBS;
use libc::{EFAULT, EINVAL, ENOMEM, EOPNOTSUPP};

use super::Location::{self, Cuda, Hip, Host};
use super::{HandleType, Pool, Registration};
use crate::raw::Provider;
use crate::sys::*;
use crate::{Access, Device, ErrorKind, ProtectionDomain, Result, SendRequest};

anyverbs_doubles::install!();

thread_local! {
    /// The errno for a dma-buf, which at 0 is left to `soft0`, and for peer memory.
    static REFUSALS: Cell<(i32, i32)> = const { Cell::new((0, 0)) };
    static CALLS: RefCell<Vec<&'static str>> = RefCell::default();
}

fn answer(call: &'static str, errno: i32, succeed: impl FnOnce() -> *mut ibv_mr) -> *mut ibv_mr {
    CALLS.with_borrow_mut(|calls| calls.push(call));
    // SAFETY: errno is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    if errno == 0 { succeed() } else { ptr::null_mut() }
}

unsafe extern "C" fn dma_buf(
    pd: *mut ibv_pd,
    offset: u64,
    len: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut ibv_mr {
    // The kernel's rule.
    let errno = if offset % 4096 == iova % 4096 { REFUSALS.get().0 } else { EINVAL };
    // SAFETY: this stands in for the same verb, so `pd` is live and `fd` is open.
    answer("dma-buf", errno, || unsafe {
        (VERBS.ibv_reg_dmabuf_mr)(pd, offset, len, iova, fd, access)
    })
}

unsafe extern "C" fn by_address(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    _: usize,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: `pd` is a live domain of `soft0`, and a length of 0 registers no memory.
    answer("address", REFUSALS.get().1, || unsafe { (VERBS.ibv_reg_mr)(pd, addr, 0, access) })
}

fn domain() -> ProtectionDomain {
    Device::open("soft0").unwrap().alloc_pd().unwrap()
}

/// Registers five bytes in the middle of a pool.
fn register(
    pd: &ProtectionDomain,
    location: Location,
    refusals: (i32, i32),
) -> Result<Registration> {
    static CARD: LazyLock<Verbs> = LazyLock::new(|| {
        let mut verbs = Verbs::UNSUPPORTED;
        (verbs.ibv_reg_dmabuf_mr, verbs.ibv_reg_mr) = (dma_buf, by_address);
        verbs
    });
    REFUSALS.set(refusals);
    let memory =
        Pool::new(location, 1 << 20, HandleType::None)?.alloc(1 << 20)?.slice(5000..5005)?;
    let card = Provider { verbs: &CARD, extensions: None };
    // SAFETY: the verbs pass the domain on to `soft0`.
    unsafe { pd.register_through(card, &memory, Access::WRITE) }
}

#[test]
fn card_tries_a_dma_buf_and_then_peer_memory() {
    for (location, refusals, expected) in [
        (Host, (0, 0), &["address"][..]),
        (Hip(0), (0, 0), &["dma-buf"]),
        (Cuda(0), (EOPNOTSUPP, 0), &["dma-buf", "address"]),
        // This GPU gives no dma-buf.
        (Cuda(1), (0, 0), &["address"]),
    ] {
        register(&domain(), location, refusals).unwrap();
        assert_eq!(CALLS.take(), expected, "on {location}");
    }
}

#[test]
fn write_through_a_dma_buf_lands_in_the_allocation() {
    let pd = domain();
    let (memory, mut cq) =
        (register(&pd, Hip(0), (0, EFAULT)).unwrap(), pd.device().create_cq(64).unwrap());
    let qp = pd.create_qp(&cq).unwrap();
    let itself = qp.endpoint();
    let mut qp = qp.connect(&itself).unwrap();
    qp.post_send(SendRequest::write(b"hello", memory.remote())).unwrap();
    cq.wait().unwrap().result().unwrap();
    assert_eq!(memory.allocation().to_vec().unwrap(), b"hello");
}

#[test]
fn card_with_neither_route_says_what_each_lacks() {
    use ErrorKind::{OutOfResources, Unsupported};
    for (location, refusals, kind, words) in [
        (Cuda(0), (EOPNOTSUPP, EFAULT), Unsupported, ["Linux 5.12", "nvidia_peermem"]),
        (Hip(0), (EINVAL, EFAULT), Unsupported, ["Invalid argument", "amdgpu"]),
        (Cuda(1), (0, EFAULT), Unsupported, ["cannot get a dma-buf", "nvidia_peermem"]),
        (Hip(0), (ENOMEM, EFAULT), OutOfResources, ["ulimit -l", "amdgpu"]),
    ] {
        let error = register(&domain(), location, refusals).unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
    }
}

#[test]
fn only_a_cards_writes_to_a_gpu_that_needs_it_are_flushed() {
    let pd = domain();
    let [needs, needless] =
        [Cuda(0), Cuda(1)].map(|it| register(&pd, it, (EOPNOTSUPP, 0)).unwrap());
    let copied = pd.register_allocation(needs.allocation(), Access::WRITE).unwrap();
    for (memory, flushes) in [(needless, 0), (copied, 0), (needs, 1)] {
        memory.flush().unwrap();
        assert_eq!(anyverbs_doubles::flushes(), flushes);
    }
}
