//! Engines in each way that the device has, and memory with known bytes.

use std::fmt::Debug;
use std::io::{self, Write};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use std::{env, thread};

use anyverbs::{Device, DeviceOptions, SoftTransport};
pub(crate) use anyverbs_engine::pools::{HandleType, HostBuffer, Location, Pool};
pub(crate) use anyverbs_engine::*;
pub(crate) use anyverbs_support::{TIMEOUT, wait_until};
use anyverbs_support::{rerun, role, udp};

/// How long to watch for what must not happen.
pub(crate) const SHORT_WAIT: Duration = Duration::from_millis(30);
pub(crate) const PAGE: usize = 4096;
pub(crate) const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Way {
    Direct,
    Served,
    Udp,
}

impl Way {
    pub(crate) fn options(self) -> DeviceOptions {
        let transport = if self == Self::Udp { SoftTransport::Udp } else { SoftTransport::Auto };
        DeviceOptions::new().served(self == Self::Served).transport(transport).udp_port(udp::port())
    }

    /// With a timeout so long that a loaded machine does not look like a stopped holder.
    pub(crate) fn builder(self) -> EngineBuilder {
        let builder = Engine::builder().devices([self.options().open().unwrap()]);
        builder.revoke_timeout(TIMEOUT).listen("127.0.0.1:0")
    }

    pub(crate) fn engine(self) -> Engine {
        self.builder().build().unwrap()
    }
}

pub(crate) fn is_soft() -> bool {
    Device::open_best().unwrap().is_soft()
}

/// Runs `test` in each way. A card has only one.
pub(crate) fn each(test: impl Fn(Way)) {
    for way in [Way::Direct, Way::Served, Way::Udp].into_iter().take(if is_soft() { 3 } else { 1 })
    {
        // Shown only on failure, when the last such line names the way.
        println!("{way:?}");
        test(way);
    }
}

/// Says what did not run, past the capture that would hide a passing test's output. Returns false.
pub(crate) fn skip(why: &str) -> bool {
    let line = format!("skipped {}: {why}\n", thread::current().name().unwrap_or("a test"));
    io::stderr().write_all(line.as_bytes()).unwrap();
    false
}

pub(crate) fn has_doubles() -> bool {
    env::var_os("ANYVERBS_LIBCUDA").is_some_and(|it| it == anyverbs_doubles::library())
}

/// Runs `test` in a process of its own, with these variables.
pub(crate) fn alone<V: AsRef<std::ffi::OsStr>>(
    variables: impl IntoIterator<Item = (&'static str, V)>,
    test: impl FnOnce(),
) {
    if role().is_some() {
        return test();
    }
    let output = rerun("alone").envs(variables).output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&text));
}

pub(crate) const NO_VARIABLES: [(&str, &str); 0] = [];

/// Bytes that are never zero, with a prime period so that a misplaced piece shows.
pub(crate) fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let period = Vec::from_iter((0..4093).map(|i| ((i + i / 255 + seed as usize) % 255 + 1) as u8));
    period.repeat(len.div_ceil(period.len()))[..len].to_vec()
}

pub(crate) fn holding_at(engine: &Engine, location: Location, bytes: &[u8]) -> Memory {
    let pool = Pool::new(location, PAGE + bytes.len(), HandleType::PosixFileDescriptor).unwrap();
    // Not at the start of its pool, where a lost offset would not show.
    let (_first, allocation) = (pool.alloc(1), pool.alloc(bytes.len()).unwrap());
    allocation.write_at(0, bytes).unwrap();
    engine.register(allocation).unwrap()
}

pub(crate) fn holding(engine: &Engine, bytes: &[u8]) -> Memory {
    holding_at(engine, Location::Host, bytes)
}

pub(crate) fn zeroed(engine: &Engine, len: usize) -> Memory {
    holding(engine, &vec![0; len])
}

/// A lease that is only for notices.
pub(crate) fn mailbox(engine: &Engine) -> Lease {
    zeroed(engine, 1).lease(0..0, Access::empty()).unwrap()
}

/// What `len` zero bytes hold once `from` of `source` has been copied to `to`.
pub(crate) fn placed(source: &[u8], from: &Layout, to: &Layout, len: usize) -> Vec<u8> {
    let (mut target, mut bytes) = (vec![0; len], Vec::new());
    from.ranges().for_each(|range| bytes.extend(&source[range]));
    let mut rest = &bytes[..];
    to.ranges().for_each(|range| io::Read::read_exact(&mut rest, &mut target[range]).unwrap());
    target
}

/// Like `assert_eq`, without printing megabytes.
#[track_caller]
pub(crate) fn assert_holds(memory: &Memory, expected: &[u8]) {
    let found = memory.allocation().to_vec().unwrap();
    let difference = || found.iter().zip(expected).position(|(a, b)| a != b);
    assert!(found == expected, "of {} bytes, {:?} is the first wrong", found.len(), difference());
}

/// Checks that a call failed with this kind, in a sentence that has these words.
#[track_caller]
pub(crate) fn refused<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

/// Waits for what must happen soon.
#[track_caller]
pub(crate) fn soon<T>(pending: Pending<T>) -> T {
    pending.wait_timeout(TIMEOUT).expect("it has not happened")
}

/// The least executor that there is.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
