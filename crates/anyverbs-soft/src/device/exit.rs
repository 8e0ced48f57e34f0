//! What is done when the process ends with the device open.

use std::sync::{Arc, Mutex, Once, Weak};

use super::{Context, Device};
use crate::engine::stats;
use crate::os::fork::PerProcess;
use crate::os::{process, unpoisoned};

/// The contexts that have something to report.
static OPEN: PerProcess<Mutex<Vec<Weak<Context>>>> = PerProcess::new();

pub(super) fn register_handler() {
    extern "C" fn at_exit() {
        Device::current().inspect(|device| device.engine.network.send_last_acks());
        let open = OPEN.get().try_lock().map(|mut open| std::mem::take(&mut *open));
        for context in open.unwrap_or_default().iter().filter_map(Weak::upgrade) {
            if context.settings.stats {
                for qp in context.qps() {
                    qp.counters().inspect(|counters| stats::remember(&qp.config, counters));
                }
            }
            context.finish("the program ends");
        }
        stats::print();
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
