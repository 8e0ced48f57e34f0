//! The data path's lock.
//!
//! An atomic exchange takes 6 ns, and a message passes five locks. So a lock that one thread takes
//! again and again becomes *biased*: that thread, its owner, then takes it with a plain store and a
//! plain load. Any other thread ends the bias, and pays for the fence that the owner left out by
//! having the kernel run one on all of the process's CPUs.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicUsize, compiler_fence};
use std::sync::{LockResult, PoisonError};
use std::time::{Duration, Instant};
use std::{hint, thread};

use rustix::thread::{MembarrierCommand, membarrier};

use super::threads;

pub(crate) type Lock<T> = lock_api::Mutex<RawLock, T>;

pub(crate) type Guard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

/// How many acquisitions in a row bias a lock. They cost about as much as ending the bias does.
const STREAK: u16 = 256;

/// The values of [`RawLock::state`].
const BIASED: u8 = 0;
const FREE: u8 = 1;
const HELD: u8 = 2;

static CAN_BIAS: AtomicBool = AtomicBool::new(false);

pub(crate) struct RawLock {
    /// The one thread that it is ever biased to, or zero. With a second, one that was preempted in
    /// mid-attempt could overwrite the other's `key`.
    owner: AtomicUsize,
    /// The same, but zero while the owner holds the lock by its bias, or tries to.
    key: AtomicUsize,
    state: AtomicU8,
    /// Set by a thread that sleeps between its attempts, and so would miss a short pause.
    has_sleeper: AtomicBool,
    /// The rest belong to the holder. This is what `state` is to become, plus one. It is zero if
    /// the lock is held by its bias.
    release: AtomicU8,
    last_holder: AtomicUsize,
    streak: AtomicU16,
}

// SAFETY: a thread holds the lock if it has cleared `key` and then read `BIASED`, or if it has
// stored `HELD` and then read `key` uncleared. The `membarrier` that follows the end of `BIASED` is
// a fence between both pairs of steps, so they cannot both succeed. Each way to unlock is a release
// store, which the next holder reads with acquire ordering.
unsafe impl lock_api::RawMutex for RawLock {
    const INIT: Self = Self {
        owner: AtomicUsize::new(0),
        key: AtomicUsize::new(0),
        state: AtomicU8::new(FREE),
        has_sleeper: AtomicBool::new(false),
        release: AtomicU8::new(0),
        last_holder: AtomicUsize::new(0),
        streak: AtomicU16::new(0),
    };
    type GuardMarker = lock_api::GuardSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.try_biased() {
            self.lock_unbiased();
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.try_biased() || self.try_unbiased()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        match self.release.load(Relaxed) {
            0 => self.key.store(self.owner.load(Relaxed), Release),
            release => {
                self.release.store(0, Relaxed);
                self.state.store(release - 1, Release);
            }
        }
    }
}

impl RawLock {
    #[inline(always)]
    fn try_biased(&self) -> bool {
        let thread = threads::control_block().addr();
        if self.key.load(Acquire) != thread {
            return false;
        }
        self.key.store(0, Relaxed);
        compiler_fence(SeqCst);
        let is_biased = self.state.load(Acquire) == BIASED;
        if !is_biased {
            self.key.store(thread, Release);
        }
        is_biased
    }

    #[cold]
    fn try_unbiased(&self) -> bool {
        let (thread, owner) = match self.state.swap(HELD, Acquire) {
            HELD => return false,
            before => {
                if before == BIASED {
                    fence_all_threads();
                }
                (threads::control_block().addr(), self.owner.load(Relaxed))
            }
        };
        let is_repeat = self.last_holder.load(Relaxed) == thread;
        let streak = if is_repeat { self.streak.load(Relaxed) + 1 } else { 0 };
        self.last_holder.store(thread, Relaxed);
        self.streak.store(streak % STREAK, Relaxed);
        if self.key.load(Acquire) != owner {
            self.state.store(FREE, Release);
            return false;
        }
        let becomes_biased =
            streak == STREAK && [0, thread].contains(&owner) && CAN_BIAS.load(Relaxed);
        if becomes_biased {
            self.owner.store(thread, Relaxed);
            self.key.store(thread, Relaxed);
        }
        self.release.store(if becomes_biased { BIASED } else { FREE } + 1, Relaxed);
        true
    }

    /// Spins, then yields, then sleeps: the holder may be waiting for this very core.
    #[cold]
    fn lock_unbiased(&self) {
        let mut attempts = 0_u32;
        while self.state.load(Relaxed) == HELD || !self.try_unbiased() {
            attempts = attempts.saturating_add(1);
            match attempts {
                ..200 => hint::spin_loop(),
                200..220 => thread::yield_now(),
                _ => {
                    self.has_sleeper.store(true, Relaxed);
                    thread::sleep(Duration::from_micros(20));
                }
            }
        }
        if attempts >= 220 {
            self.has_sleeper.store(false, Relaxed);
        }
    }
}

/// Lets locks become biased, if the kernel allows what that takes. In a process that has other
/// threads already, the first call takes some milliseconds.
pub(crate) fn enable_biased_locks() {
    CAN_BIAS.store(membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(), Relaxed);
}

fn fence_all_threads() {
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // The program has installed a seccomp filter since. A CPU's timer interrupt is a fence too.
        CAN_BIAS.store(false, Relaxed);
        thread::sleep(Duration::from_millis(20));
    }
}

/// Takes a lock only if it is biased to this thread, which needs no call.
#[inline(always)]
pub(crate) fn lock_if_biased<T>(lock: &Lock<T>) -> Option<Guard<'_, T>> {
    // SAFETY: the raw lock is only locked here, and the guard is made only if that succeeded.
    unsafe { lock.raw().try_biased().then(|| lock.make_guard_unchecked()) }
}

/// Tries a lock, unless another thread has long been waiting for it.
pub(crate) fn try_lock_fairly<T>(lock: &Lock<T>) -> Option<Guard<'_, T>> {
    // SAFETY: the raw lock is only read here.
    if unsafe { lock.raw() }.has_sleeper.load(Relaxed) { None } else { lock.try_lock() }
}

/// Takes a lock that the calling thread may hold already.
pub(crate) fn lock_within<T>(lock: &Lock<T>, limit: Duration) -> Option<Guard<'_, T>> {
    let start = Instant::now();
    loop {
        match lock.try_lock() {
            None if start.elapsed() < limit => thread::yield_now(),
            guard => return guard,
        }
    }
}

/// Takes a standard lock even if a holder panicked, so that teardown still works.
pub(crate) fn unpoisoned<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bias<T>(lock: &Lock<T>) {
        enable_biased_locks();
        (0..=STREAK).for_each(|_| drop(lock.lock()));
    }

    fn is_free_elsewhere(lock: &Lock<()>) -> bool {
        thread::scope(|scope| scope.spawn(|| lock.try_lock().is_some()).join().unwrap())
    }

    #[test]
    fn a_biased_lock_excludes_its_owner_and_others() {
        let lock = Lock::new(());
        assert!(lock_if_biased(&lock).is_none());
        bias(&lock);
        let guard = lock_if_biased(&lock).unwrap();
        assert!(!is_free_elsewhere(&lock) && lock.try_lock().is_none());
        thread::scope(|scope| _ = scope.spawn(|| drop(guard)));
        assert!(is_free_elsewhere(&lock) && lock_if_biased(&lock).is_none());
        bias(&lock);
        assert!(lock_if_biased(&lock).is_some());
    }

    #[test]
    fn no_update_is_lost_while_the_bias_comes_and_goes() {
        const ROUNDS: u64 = 300;
        let (lock, is_done, mut own) = (Lock::new(0_u64), AtomicBool::new(false), 0);
        let add = |mut guard: Guard<u64>| *guard = hint::black_box(*guard) + 1;
        bias(&lock);
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..ROUNDS {
                    thread::sleep(Duration::from_micros(200));
                    add(lock.lock());
                }
                is_done.store(true, Relaxed);
            });
            while !is_done.load(Relaxed) {
                add(lock.lock());
                own += 1;
            }
        });
        assert_eq!(lock.into_inner(), own + ROUNDS);
    }
}
