//! Runs a test in every configuration of the device, and connects queue pairs for it.

use std::io::{self, Write};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyverbs::marker::{Connects, Pending, PointToPoint, Rc, Sends};
use anyverbs::*;
use anyverbs_support::udp;
pub(crate) use anyverbs_support::{assert_refused, rerun, role};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// How long to wait for what must happen. Only a failing test waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// How long to watch for what must not happen.
pub(crate) const GLANCE: Duration = Duration::from_millis(20);

/// How `soft0` reaches a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Way {
    Direct,
    Served,
    Udp,
}

/// One configuration: a device opened in one way, and a kind of memory.
pub(crate) struct Setup {
    pub(crate) device: Device,
    pub(crate) pd: ProtectionDomain,
    pub(crate) api: Api,
    pub(crate) way: Way,
    pub(crate) private: bool,
}

/// Runs `test` with each API, each way to reach memory and each kind of memory.
pub(crate) fn each(test: impl Fn(&Setup)) {
    let ways = [Way::Direct, Way::Served, Way::Udp];
    each_of(&DeviceOptions::new(), &ways, &[false, true], test);
}

/// Runs `test` with each API, in shared memory and over UDP.
pub(crate) fn each_transport(test: impl Fn(&Setup)) {
    each_of(&DeviceOptions::new(), &[Way::Direct, Way::Udp], &[false], test);
}

/// The same, on a `soft0` with two ports and [`PKEYS`], and on InfiniBand too.
pub(crate) fn each_fabric(test: impl Fn(&Setup)) {
    if !is_card("its ports and partitions are not the test's to choose") {
        each_of(&fabric(), &[Way::Direct, Way::Udp], &[false], &test);
        each_infiniband(test);
    }
}

pub(crate) fn each_infiniband(test: impl Fn(&Setup)) {
    if !is_card("its link layer is not the test's to choose") {
        each_of(&fabric().link(LinkLayer::InfiniBand), &[Way::Direct], &[false], test);
    }
}

/// The default partition, a full and a limited member of another, and a third.
pub(crate) const PKEYS: [u16; 4] = [0xffff, 0x8001, 0x0001, 0x8002];

fn fabric() -> DeviceOptions {
    DeviceOptions::new().ports(2).pkeys(PKEYS)
}

/// Skips, saying `why`, unless the device is `soft0`.
pub(crate) fn is_card(why: &str) -> bool {
    let is_card = !Device::open_best().unwrap().is_soft();
    if is_card {
        skip(&format!("the device is not soft0, so {why}"));
    }
    is_card
}

fn each_of(options: &DeviceOptions, ways: &[Way], memories: &[bool], test: impl Fn(&Setup)) {
    let apis = match env::var("ANYVERBS_API").unwrap_or_default().to_lowercase().trim() {
        "" => &[Api::Classic, Api::Extended][..],
        "classic" => &[Api::Classic],
        "extended" => &[Api::Extended],
        _ => &[Api::Auto],
    };
    let is_soft = Device::open_best().unwrap().is_soft();
    let ways = if is_soft { ways } else { &[Way::Direct] };
    for &api in apis {
        for &way in ways {
            for &private in memories {
                let setup = Setup::on(options.clone(), api, way, private);
                if apis.len() > 1 && !setup.has_api() {
                    skip("the device lacks the extended API");
                    continue;
                }
                // Shown only on failure, when the last such line names the configuration.
                let link = setup.device.port().link_layer;
                println!("{api:?}, {way:?}, {link:?}, private memory: {private}");
                test(&setup);
            }
        }
    }
}

/// Like [`each`], on a device that has queue pairs of this type.
pub(crate) fn each_with(qp_type: QpType, test: impl Fn(&Setup)) {
    if !Setup::new(Api::Auto, Way::Direct, false).lacks_type(qp_type) {
        each(test);
    }
}

/// Like [`each`], on a device that `has` the `feature`.
pub(crate) fn each_having(feature: &str, has: impl Fn(&Limits) -> bool, test: impl Fn(&Setup)) {
    if !Setup::new(Api::Auto, Way::Direct, false).lacks(feature, has) {
        each(test);
    }
}

/// Says that a test did not run, past the capture that would hide a passing test's output.
pub(crate) fn skip(why: &str) {
    let line = format!("skipped {}: {why}\n", thread::current().name().unwrap_or("a test"));
    io::stderr().write_all(line.as_bytes()).unwrap();
}

impl Setup {
    pub(crate) fn new(api: Api, way: Way, private: bool) -> Self {
        Self::on(DeviceOptions::new(), api, way, private)
    }

    pub(crate) fn on(options: DeviceOptions, api: Api, way: Way, private: bool) -> Self {
        // A test for each core runs at once, and 64 of them need more than the usual 1,024.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let options = options.api(api).served(way == Way::Served).udp_port(udp::port());
        let transport = if way == Way::Udp { SoftTransport::Udp } else { SoftTransport::Auto };
        let device = options.transport(transport).open().unwrap();
        Self { pd: device.alloc_pd().unwrap(), device, api, way, private }
    }

    fn has_api(&self) -> bool {
        self.api != Api::Extended
            || self.device.create_cq(1).and_then(|cq| self.pd.create_qp(&cq)).is_ok()
    }

    pub(crate) fn lacks_atomics(&self) -> bool {
        self.lacks("atomics", |limits| limits.atomics)
    }

    pub(crate) fn lacks(&self, feature: &str, has: impl Fn(&Limits) -> bool) -> bool {
        let lacks = !has(self.device.limits());
        if lacks {
            skip(&format!("the device has no {feature}"));
        }
        lacks
    }

    pub(crate) fn lacks_type(&self, qp_type: QpType) -> bool {
        self.lacks(&format!("{qp_type} queue pairs"), |_| self.device.supports(qp_type).unwrap())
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
        let atomic = if self.device.limits().atomics { Access::ATOMIC } else { Access::empty() };
        self.buffer(len).expose(Access::READ | Access::WRITE | atomic).unwrap()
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
        self.pair_of(options, shape)
    }

    pub(crate) fn pair_of<T: PointToPoint>(
        &self,
        options: ConnectOptions,
        shape: impl Fn(QpBuilder<T>) -> QpBuilder<T>,
    ) -> (Side<T>, Side<T>) {
        let cqs = [self.cq(), self.cq()];
        let qps = cqs.each_ref().map(|cq| shape(self.pd.qp_builder_for(cq)).build().unwrap());
        join(qps, cqs, options)
    }

    pub(crate) fn pair_on(&self, cqs: [CompletionQueue; 2]) -> (Side, Side) {
        join(cqs.each_ref().map(|cq| self.pd.create_qp(cq).unwrap()), cqs, options())
    }

    /// A queue pair that is not connected yet, and its completion queue.
    pub(crate) fn pending(
        &self,
        shape: impl FnOnce(QpBuilder) -> QpBuilder,
    ) -> (QueuePair<Rc, Pending>, CompletionQueue) {
        let cq = self.cq();
        (shape(self.pd.qp_builder(&cq)).build().unwrap(), cq)
    }

    /// A side that is connected to a queue pair that is not, and so never answers.
    pub(crate) fn unanswered(&self, options: ConnectOptions) -> (Side, impl FnOnce() -> Side) {
        let ((a, cq), (b, b_cq)) = (self.pending(|it| it), self.pending(|it| it));
        let to_a = a.endpoint();
        let a = Side { qp: a.connect_with(&b.endpoint(), &options).unwrap(), cq };
        (a, move || Side { qp: b.connect_with(&to_a, &self::options()).unwrap(), cq: b_cq })
    }

    /// Port `number` as it is now.
    pub(crate) fn port(&self, number: u8) -> Port {
        self.device.query_ports().unwrap().remove(usize::from(number) - 1)
    }

    /// The usual route between two of the device's own ports.
    pub(crate) fn route(&self, from: u8, to: u8) -> Route {
        let port = self.port(to);
        self.device.route(from, port.gids[0].gid, port.lid).unwrap()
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

/// Timers for a request that is meant to go unanswered.
pub(crate) fn hasty() -> ConnectOptions {
    ConnectOptions::new().timeout(Some(Duration::from_millis(16))).retry_count(1)
}

pub(crate) fn connect<T: Connects>(
    qps: [QueuePair<T, Pending>; 2],
    options: ConnectOptions,
) -> [QueuePair<T>; 2] {
    let [a, b] = qps;
    let (to_a, to_b) = (a.endpoint(), b.endpoint());
    [a.connect_with(&to_b, &options).unwrap(), b.connect_with(&to_a, &options).unwrap()]
}

pub(crate) fn join<T: Connects>(
    qps: [QueuePair<T, Pending>; 2],
    [a_cq, b_cq]: [CompletionQueue; 2],
    options: ConnectOptions,
) -> (Side<T>, Side<T>) {
    let [a, b] = connect(qps, options);
    (Side { qp: a, cq: a_cq }, Side { qp: b, cq: b_cq })
}

/// A queue pair that is ready, and its completion queue.
pub(crate) struct Side<T = Rc> {
    pub(crate) qp: QueuePair<T>,
    pub(crate) cq: CompletionQueue,
}

impl<T: Sends> Side<T> {
    #[track_caller]
    pub(crate) fn next(&mut self) -> Completion {
        next(&mut self.cq)
    }

    /// Posts a request and waits for it.
    #[track_caller]
    pub(crate) fn run(&mut self, request: SendRequest<T>) -> Completion {
        self.qp.post_send(request).unwrap();
        self.next()
    }

    #[track_caller]
    pub(crate) fn query(&mut self) -> QpAttributes {
        self.qp.query().unwrap()
    }

    #[track_caller]
    pub(crate) fn modify(&mut self, change: QpChange) {
        self.qp.modify(&change).unwrap();
    }

    /// Makes a change that needs a pause.
    #[track_caller]
    pub(crate) fn retune(&mut self, change: QpChange) {
        self.modify(QpChange::new().state(QpState::SendQueueDrain));
        eventually(|| (!self.query().is_draining).then_some(()));
        self.modify(change);
        self.qp.resume_sends().unwrap();
    }

    #[track_caller]
    pub(crate) fn assert_quiet(&mut self) {
        let completion = self.cq.wait_timeout(GLANCE).unwrap();
        assert!(completion.is_none(), "unexpected {completion:?}");
    }
}

impl<T: PointToPoint> Side<T> {
    /// Checks that a message gets from here to `peer`.
    #[track_caller]
    pub(crate) fn assert_reaches(&mut self, peer: &mut Self) {
        peer.qp.post_recv(RecvRequest::empty()).unwrap();
        self.run(SendRequest::send_with_imm(b"", 0x600d)).result().unwrap();
        assert_eq!(peer.next().result().unwrap().imm, Some(0x600d));
    }

    /// Checks that a message is never acknowledged, and does not get to `peer`.
    #[track_caller]
    pub(crate) fn assert_misses(&mut self, peer: &mut Self) {
        peer.qp.post_recv(RecvRequest::empty()).unwrap();
        assert_eq!(self.run(SendRequest::send(b"")).status(), Status::RetryExceeded);
        peer.assert_quiet();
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

/// Runs the current test again in a new network namespace, and `test` there.
pub(crate) fn in_empty_network(test: impl FnOnce()) {
    if role().is_some() {
        return test();
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net"]);
        command
    };
    if !unshare().arg("true").output().is_ok_and(|output| output.status.success()) {
        return skip("`unshare` cannot make an empty network namespace");
    }
    let test = rerun("isolated");
    let mut command = unshare();
    command.arg(test.get_program()).args(test.get_args());
    command.envs(test.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // It may say that the test was skipped.
    io::stderr().write_all(&output.stderr).unwrap();
}
