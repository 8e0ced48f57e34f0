//! Waiting for a condition.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// How long anything that must happen may take.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Measures until the measurement is good, and returns it.
pub fn try_wait_until<T: Debug>(
    mut measure: impl FnMut() -> Result<T>,
    is_good: impl Fn(&T) -> bool,
) -> Result<T> {
    let start = Instant::now();
    loop {
        let value = measure()?;
        if is_good(&value) {
            return Ok(value);
        }
        // A child fails with this message before its parent's `join` gives up.
        ensure!(start.elapsed() < TIMEOUT / 2, "it is still {value:?}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Like [`try_wait_until`], but panics.
#[track_caller]
pub fn wait_until<T: Debug>(mut measure: impl FnMut() -> T, is_good: impl Fn(&T) -> bool) {
    try_wait_until(|| Ok(measure()), is_good).unwrap();
}
