//! Runs a test in every configuration of the device, and connects queue pairs for it.

use std::fmt::Debug;
use std::io::{self, Write};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyverbs::marker::{Pending, Rc};
use anyverbs::*;

/// How long to wait for what must happen. Only a failing test waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// How long to watch for what must not happen.
pub(crate) const GLANCE: Duration = Duration::from_millis(20);

/// One configuration: a device opened in one way, and a kind of memory.
pub(crate) struct Setup {
    pub(crate) device: Device,
    pub(crate) pd: ProtectionDomain,
    pub(crate) api: Api,
    pub(crate) served: bool,
    pub(crate) private: bool,
}

/// Runs `test` with each API, each way to reach memory and each kind of memory.
pub(crate) fn each(test: impl Fn(&Setup)) {
    let apis = match env::var("ANYVERBS_API").unwrap_or_default().to_lowercase().trim() {
        "" => &[Api::Classic, Api::Extended][..],
        "classic" => &[Api::Classic],
        "extended" => &[Api::Extended],
        _ => &[Api::Auto],
    };
    let modes = if Device::open_best().unwrap().is_soft() { &[false, true][..] } else { &[false] };
    for &api in apis {
        for &served in modes {
            for private in [false, true] {
                let setup = Setup::new(api, served, private);
                if apis.len() > 1 && !setup.has_api() {
                    skip("the device lacks the extended API");
                    continue;
                }
                // Shown only on failure, when the last such line names the configuration.
                println!("{api:?}, served: {served}, private memory: {private}");
                test(&setup);
            }
        }
    }
}

/// Says that a test did not run, past the capture that would hide a passing test's output.
pub(crate) fn skip(why: &str) {
    let line = format!("skipped {}: {why}\n", thread::current().name().unwrap_or("a test"));
    io::stderr().write_all(line.as_bytes()).unwrap();
}

impl Setup {
    pub(crate) fn new(api: Api, served: bool, private: bool) -> Self {
        let device = DeviceOptions::new().api(api).served(served).open().unwrap();
        Self { pd: device.alloc_pd().unwrap(), device, api, served, private }
    }

    fn has_api(&self) -> bool {
        self.api != Api::Extended
            || self.device.create_cq(1).and_then(|cq| self.pd.create_qp(&cq)).is_ok()
    }

    pub(crate) fn lacks_atomics(&self) -> bool {
        let lacks = !self.device.limits().atomics;
        if lacks {
            skip("the device has no atomics");
        }
        lacks
    }

    /// Linux's Soft-RoCE departs from the specification in a few places.
    pub(crate) fn is_soft_roce(&self) -> bool {
        self.device.name().starts_with("rxe")
    }

    /// `len` zero bytes.
    pub(crate) fn buffer(&self, len: usize) -> Buffer {
        let mut buffer = match self.private {
            true => self.pd.register(vec![0_u8; len.max(1)]).unwrap(),
            false => self.pd.alloc(len.max(1)).unwrap(),
        };
        buffer.set_len(len);
        buffer
    }

    pub(crate) fn filled(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.buffer(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }

    /// `len` zero bytes that the peer may use in every way that the device has.
    pub(crate) fn exposed(&self, len: usize) -> ExposedBuffer {
        let mut access = Access::all();
        access.set(Access::ATOMIC, self.device.limits().atomics);
        self.buffer(len).expose(access).unwrap()
    }

    pub(crate) fn cq(&self) -> CompletionQueue {
        self.device.create_cq(128).unwrap()
    }

    pub(crate) fn pair(&self) -> (Side, Side) {
        self.pair_with(options(), |builder| builder)
    }

    pub(crate) fn pair_with(
        &self,
        options: ConnectOptions,
        shape: impl Fn(QpBuilder) -> QpBuilder,
    ) -> (Side, Side) {
        let cqs = [self.cq(), self.cq()];
        let qps = cqs.each_ref().map(|cq| shape(self.pd.qp_builder(cq)).build().unwrap());
        join(qps, cqs, options)
    }

    pub(crate) fn pair_on(&self, cqs: [CompletionQueue; 2]) -> (Side, Side) {
        join(cqs.each_ref().map(|cq| self.pd.create_qp(cq).unwrap()), cqs, options())
    }

    /// Waits for an event of this kind, passing over others.
    pub(crate) fn event(&self, kind: EventKind) -> Event {
        loop {
            let event = self.device.next_event(PATIENCE).unwrap();
            match event.unwrap_or_else(|| panic!("no {kind:?} event came")) {
                event if event.kind == kind => return event,
                _ => {}
            }
        }
    }
}

/// Timers long enough that a loaded machine does not look like a dead peer.
pub(crate) fn options() -> ConnectOptions {
    ConnectOptions::new().timeout(Some(Duration::from_secs(2)))
}

pub(crate) fn connect(qps: [QueuePair<Rc, Pending>; 2], options: ConnectOptions) -> [QueuePair; 2] {
    let [a, b] = qps;
    let (to_a, to_b) = (a.endpoint(), b.endpoint());
    [a.connect_with(&to_b, &options).unwrap(), b.connect_with(&to_a, &options).unwrap()]
}

pub(crate) fn join(
    qps: [QueuePair<Rc, Pending>; 2],
    [a_cq, b_cq]: [CompletionQueue; 2],
    options: ConnectOptions,
) -> (Side, Side) {
    let [a, b] = connect(qps, options);
    (Side { qp: a, cq: a_cq }, Side { qp: b, cq: b_cq })
}

/// One end of a connection.
pub(crate) struct Side {
    pub(crate) qp: QueuePair,
    pub(crate) cq: CompletionQueue,
}

impl Side {
    #[track_caller]
    pub(crate) fn next(&mut self) -> Completion {
        next(&mut self.cq)
    }

    /// Posts a request and waits for it.
    #[track_caller]
    pub(crate) fn run(&mut self, request: SendRequest) -> Completion {
        self.qp.post_send(request).unwrap();
        self.next()
    }

    #[track_caller]
    pub(crate) fn assert_quiet(&mut self) {
        let completion = self.cq.wait_timeout(GLANCE).unwrap();
        assert!(completion.is_none(), "unexpected {completion:?}");
    }

    /// Checks that a message gets from here to `peer`.
    #[track_caller]
    pub(crate) fn assert_reaches(&mut self, peer: &mut Side) {
        peer.qp.post_recv(RecvRequest::empty()).unwrap();
        self.run(SendRequest::send_with_imm(b"", 0x600d)).result().unwrap();
        assert_eq!(peer.next().result().unwrap().imm, Some(0x600d));
    }
}

#[track_caller]
pub(crate) fn next(cq: &mut CompletionQueue) -> Completion {
    cq.wait_timeout(PATIENCE).unwrap().expect("no completion came")
}

#[track_caller]
pub(crate) fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_micros(200));
    }
}

/// Bytes that are never zero, with a prime period so that a misplaced block shows.
pub(crate) fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let period: Vec<_> =
        (0..4093).map(|i| ((i + i / 255 + seed as usize) % 255 + 1) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub(crate) fn contents(exposed: &ExposedBuffer) -> Vec<u8> {
    let mut bytes = vec![0; exposed.len()];
    exposed.read_at(0, &mut bytes);
    bytes
}

pub(crate) fn word(completion: Completion) -> u64 {
    u64::from_ne_bytes(completion.into_buffer().unwrap()[..].try_into().unwrap())
}

/// Like `assert_eq`, without printing megabytes.
#[track_caller]
pub(crate) fn assert_bytes(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    let difference = || found.iter().zip(expected).position(|(a, b)| a != b);
    assert!(found == expected, "of {} bytes, {:?} is the first wrong", found.len(), difference());
}

/// Checks that a call failed with this kind, in a message that has all these words.
#[track_caller]
pub(crate) fn assert_refused<T: Debug>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    words: &[&str],
) {
    let error = result.map_err(Into::into).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}

const ROLE: &str = "ANYVERBS_TEST_ROLE";

/// Runs the current test again in another process, where [`role`] returns `role`.
pub(crate) fn rerun(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(ROLE, role);
    command
}

pub(crate) fn role() -> Option<String> {
    env::var(ROLE).ok()
}
