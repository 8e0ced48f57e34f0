//! A runtime with a bug in one function, for tests of programs that must report it.

use std::sync::LazyLock;
use std::{env, process, thread};

static BUG: LazyLock<String> = LazyLock::new(|| env::var("DOUBLE_BUG").unwrap_or_default());

/// Crashes or hangs if `function` is to, and otherwise returns whether it is to do nothing.
pub(crate) fn ignores(function: &str) -> bool {
    match BUG.split_once('=').filter(|&(name, _)| name == function) {
        None => false,
        Some((_, "ignore")) => true,
        Some((_, "hang")) => loop {
            thread::park();
        },
        Some((_, "abort")) => {
            eprintln!("{function} has crashed");
            process::abort()
        }
        Some((_, other)) => panic!("the bug is {other}, but must be abort, hang or ignore"),
    }
}
