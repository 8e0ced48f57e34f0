//! What is done when the process ends.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once, Weak};

use super::{Context, Device};
use crate::engine::stats;
use crate::os::fork::PerProcess;
use crate::os::{last_report, process, unpoisoned};

/// The contexts that have something to report.
static OPEN: PerProcess<Mutex<Vec<Weak<Context>>>> = PerProcess::new();
/// The process that has yet to print its statistics, even if it has none.
static PENDING_STATS: AtomicU32 = AtomicU32::new(0);

pub(super) fn register_handler() {
    extern "C" fn at_exit() {
        Device::current().inspect(|device| device.engine.network.send_last_acks());
        let open = OPEN.get().try_lock().map(|mut open| std::mem::take(&mut *open));
        for context in open.unwrap_or_default().iter().filter_map(Weak::upgrade) {
            context.finish("the program ends");
        }
        print_stats();
    }
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(|| process::at_exit(at_exit));
}

/// Has [`Context::finish`] called when the process ends, unless the context is closed by then.
pub(super) fn finish_at_exit(context: &Arc<Context>) {
    let mut open = unpoisoned(OPEN.get().lock());
    open.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(context));
    open.push(Arc::downgrade(context));
}

/// Has this process say at its end if it has used no queue pair, even if it opens no device.
pub fn expect_stats() {
    PENDING_STATS.store(std::process::id(), Relaxed);
    register_handler();
}

/// Takes back [`expect_stats`], since another copy of this crate in the process will print them.
pub fn leave_stats_to_another() {
    if !last_report::is_registered() {
        take_pending_stats();
    }
}

/// Has the statistics printed however the process ends.
pub(super) fn print_stats_at_end() {
    // A Rust program under `anyverbs run` has its own copy, besides the preloaded one.
    process::notify_preloaded_library();
    expect_stats();
    last_report::register(print_stats);
}

/// To be called before `_exit`, which runs no exit handlers. It is safe in a signal handler, and
/// after `vfork`.
pub fn finish_before_exit() {
    if !last_report::make() && take_pending_stats() {
        stats::print_none();
    }
}

fn take_pending_stats() -> bool {
    PENDING_STATS.compare_exchange(std::process::id(), 0, Relaxed, Relaxed).is_ok()
}

fn print_stats() {
    // The lock keeps a second thread from ending the process before the table is out.
    static PRINTING: PerProcess<Mutex<()>> = PerProcess::new();
    let _printing = PRINTING.get().lock();
    let device = Device::current();
    device.as_ref().inspect(|device| device.publish_counters());
    if take_pending_stats() {
        for qp in device.iter().flat_map(|it| it.engine.qps(|qp| qp.config.nic.settings.stats)) {
            qp.counters().inspect(|counters| stats::remember(&qp.config, counters));
        }
        stats::print();
    }
}
