//! The faults that `soft0` can be asked for, and how they are written.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyverbs_sys::ibv_wc_status;

use crate::{Cause, device};

/// The forms of a fault, one to a line.
pub const FORMS: &str = "\
loss=1%, duplicate=1%, reorder=1%, corrupt=1%   that share of the packets sent
delay=5ms                                       every packet sent
port-down=2s, port-up=3s, port2-down=0s         that long from now
request=5:RETRY_EXC_ERR                         the 5th send request fails so
ibv_reg_mr=3:ENOMEM                             the 3rd call of that verb fails so
fatal=2s                                        the device fails that long from now
soft1:port-down=2s                              any of these, on that device alone";

/// The verbs that can be made to fail. Each stands for its extended forms too.
pub const VERBS: [&str; 29] = [
    "ibv_alloc_mw",
    "ibv_alloc_pd",
    "ibv_attach_mcast",
    "ibv_create_ah",
    "ibv_create_comp_channel",
    "ibv_create_cq",
    "ibv_create_flow",
    "ibv_create_qp",
    "ibv_create_srq",
    "ibv_dealloc_pd",
    "ibv_dereg_mr",
    "ibv_destroy_ah",
    "ibv_destroy_cq",
    "ibv_destroy_qp",
    "ibv_destroy_srq",
    "ibv_modify_qp",
    "ibv_modify_srq",
    "ibv_open_device",
    "ibv_poll_cq",
    "ibv_post_recv",
    "ibv_post_send",
    "ibv_post_srq_recv",
    "ibv_query_device",
    "ibv_query_gid",
    "ibv_query_port",
    "ibv_query_qp",
    "ibv_reg_mr",
    "ibv_req_notify_cq",
    "ibv_resize_cq",
];

/// The statuses with which a request can be made to fail, without their `IBV_WC_`.
pub const STATUSES: [(&str, Cause); 13] = [
    ("LOC_LEN_ERR", Cause::InjectedLocalLength),
    ("LOC_QP_OP_ERR", Cause::InjectedLocalOperation),
    ("LOC_PROT_ERR", Cause::InjectedLocalProtection),
    ("MW_BIND_ERR", Cause::InjectedBind),
    ("BAD_RESP_ERR", Cause::InjectedBadResponse),
    ("LOC_ACCESS_ERR", Cause::InjectedLocalAccess),
    ("REM_INV_REQ_ERR", Cause::InjectedInvalidRequest),
    ("REM_ACCESS_ERR", Cause::InjectedRemoteAccess),
    ("REM_OP_ERR", Cause::InjectedRemoteOperation),
    ("RETRY_EXC_ERR", Cause::InjectedRetry),
    ("RNR_RETRY_EXC_ERR", Cause::InjectedRnrRetry),
    ("FATAL_ERR", Cause::InjectedFatal),
    ("GENERAL_ERR", Cause::InjectedGeneral),
];

const ERRNOS: [(&str, i32); 16] = [
    ("EPERM", libc::EPERM),
    ("ENOENT", libc::ENOENT),
    ("EINTR", libc::EINTR),
    ("EIO", libc::EIO),
    ("EAGAIN", libc::EAGAIN),
    ("ENOMEM", libc::ENOMEM),
    ("EACCES", libc::EACCES),
    ("EFAULT", libc::EFAULT),
    ("EBUSY", libc::EBUSY),
    ("ENODEV", libc::ENODEV),
    ("EINVAL", libc::EINVAL),
    ("EMFILE", libc::EMFILE),
    ("ENOSPC", libc::ENOSPC),
    ("EOPNOTSUPP", libc::EOPNOTSUPP),
    ("ENETUNREACH", libc::ENETUNREACH),
    ("ETIMEDOUT", libc::ETIMEDOUT),
];

const LONGEST_DELAY: Duration = Duration::from_secs(10);
const LATEST: Duration = Duration::from_secs(24 * 3600);

/// What may happen to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketFault {
    /// It never arrives.
    Loss,
    /// It arrives twice.
    Duplicate,
    /// It arrives after the next.
    Reorder,
    /// One of its bits is flipped.
    Corrupt,
}

/// One fault. Counts start at 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// A packet fault, and the share of packets that it affects.
    Packets(PacketFault, f64),
    /// Every packet is this late.
    Delay(Duration),
    /// A port changes its state.
    Port {
        /// Which one.
        port: u8,
        /// Whether it goes down, rather than up.
        is_down: bool,
        /// When.
        after: Duration,
    },
    /// The send request of this count fails.
    Request(u64, Cause),
    /// One of [`VERBS`] fails at this count with this errno.
    Call(&'static str, u64, i32),
    /// The device fails after this time.
    Fatal(Duration),
}

/// A fault, and where it happens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FaultSpec {
    /// The index of the only device that has it. Without one, every device does.
    pub device: Option<u8>,
    /// What goes wrong.
    pub fault: Fault,
}

/// Why a fault is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the fault {spec:?} {reason}. The forms are:\n{FORMS}")]
pub struct BadFault {
    spec: String,
    reason: String,
}

impl BadFault {
    fn new(spec: impl ToString, reason: String) -> Self {
        Self { spec: spec.to_string(), reason }
    }

    /// The fault, in its written form.
    pub fn spec(&self) -> &str {
        &self.spec
    }
}

impl Fault {
    /// Fails the `nth` send request with `status`, which an error calls `status_name`.
    pub fn request(
        nth: u64,
        status: ibv_wc_status,
        status_name: impl fmt::Debug,
    ) -> Result<Self, BadFault> {
        let spec = format_args!("request={nth}:{status_name:?}");
        let known = STATUSES.iter().find(|(_, cause)| cause.status() == status);
        let (_, cause) = known.ok_or_else(|| BadFault::new(spec, needs_status()))?;
        Self::Request(nth, *cause).checked()
    }

    /// Fails the `nth` call of `verb` with `errno`.
    pub fn call(verb: &str, nth: u64, errno: i32) -> Result<Self, BadFault> {
        let refuse = |reason| BadFault::new(format_args!("{verb}={nth}:{errno}"), reason);
        Self::Call(find_verb(&normalize(verb)).map_err(refuse)?, nth, errno).checked()
    }

    /// The same fault, if its values are in range.
    pub fn checked(self) -> Result<Self, BadFault> {
        self.in_range().map_err(|reason| BadFault::new(self, reason))
    }

    fn in_range(self) -> Result<Self, String> {
        match self {
            Self::Packets(_, share) if !(0.0..=1.0).contains(&share) => Err(NEEDS_SHARE.into()),
            Self::Delay(delay) if delay > LONGEST_DELAY => Err(needs_time(LONGEST_DELAY)),
            Self::Port { after, .. } | Self::Fatal(after) if after > LATEST => {
                Err(needs_time(LATEST))
            }
            Self::Request(0, _) | Self::Call(_, 0, _) => Err(NEEDS_COUNT.into()),
            Self::Call(.., errno) if !(1..4096).contains(&errno) => Err(needs_errno()),
            _ => Ok(self),
        }
    }
}

/// One of the [`FORMS`].
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Packets(PacketFault::Loss, share) => write!(f, "loss={share}"),
            Self::Packets(PacketFault::Duplicate, share) => write!(f, "duplicate={share}"),
            Self::Packets(PacketFault::Reorder, share) => write!(f, "reorder={share}"),
            Self::Packets(PacketFault::Corrupt, share) => write!(f, "corrupt={share}"),
            Self::Delay(delay) => write!(f, "delay={delay:?}"),
            Self::Port { port, is_down: true, after } => write!(f, "port{port}-down={after:?}"),
            Self::Port { port, is_down: false, after } => write!(f, "port{port}-up={after:?}"),
            Self::Request(nth, cause) => {
                let known = STATUSES.iter().find(|(_, other)| *other == cause);
                write!(f, "request={nth}:{}", known.map_or("?", |(name, _)| name))
            }
            Self::Call(verb, nth, errno) => write!(f, "{verb}={nth}:{errno}"),
            Self::Fatal(after) => write!(f, "fatal={after:?}"),
        }
    }
}

impl FaultSpec {
    /// The same fault, on the device of this name alone.
    pub fn on(self, name: &str) -> Result<Self, BadFault> {
        let spec = format_args!("{name}:{}", self.fault);
        let index = find_device(name).map_err(|reason| BadFault::new(spec, reason))?;
        Ok(Self { device: Some(index), ..self })
    }

    /// Whether the device with this index has it.
    pub fn applies_to(&self, index: u8) -> bool {
        self.device.is_none_or(|named| named == index)
    }
}

impl From<Fault> for FaultSpec {
    fn from(fault: Fault) -> Self {
        Self { device: None, fault }
    }
}

impl fmt::Display for FaultSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.device.iter().try_for_each(|&index| write!(f, "{}:", device::name(index)))?;
        self.fault.fmt(f)
    }
}

/// Reads faults that are joined by `;`.
pub fn read_list(list: &str) -> Result<Vec<FaultSpec>, BadFault> {
    list.split(';').filter(|spec| !spec.trim().is_empty()).map(str::parse).collect()
}

impl FromStr for FaultSpec {
    type Err = BadFault;

    /// Letter case and spaces do not count, and `-` is the same as `_`.
    fn from_str(spec: &str) -> Result<Self, BadFault> {
        let (name, value) = spec.split_once('=').unwrap_or((spec, ""));
        let value = value.split_whitespace().collect::<String>().to_ascii_lowercase();
        let (device, name) =
            name.split_once(':').map_or((None, name), |(it, name)| (Some(it), name));
        let refuse = |reason| BadFault::new(spec, reason);
        let fault = read(&normalize(name), &value).and_then(Fault::in_range).map_err(refuse)?;
        Ok(Self { device: device.map(find_device).transpose().map_err(refuse)?, fault })
    }
}

fn find_device(name: &str) -> Result<u8, String> {
    let last = device::name(device::MAX_DEVICES - 1);
    device::index_of(&normalize(name)).ok_or_else(|| format!("needs a device from soft0 to {last}"))
}

fn read(name: &str, value: &str) -> Result<Fault, String> {
    Ok(match name {
        "loss" => Fault::Packets(PacketFault::Loss, share(value)?),
        "duplicate" => Fault::Packets(PacketFault::Duplicate, share(value)?),
        "reorder" => Fault::Packets(PacketFault::Reorder, share(value)?),
        "corrupt" => Fault::Packets(PacketFault::Corrupt, share(value)?),
        "delay" => Fault::Delay(time(value, LONGEST_DELAY)?),
        "fatal" => Fault::Fatal(time(value, LATEST)?),
        "request" => {
            let (nth, status) = counted(value)?;
            let status = status.strip_prefix("IBV_WC_").unwrap_or(&status);
            Fault::Request(nth, look_up(&STATUSES, status).ok_or_else(needs_status)?)
        }
        _ if name.starts_with("ibv_") => {
            let (verb, (nth, errno)) = (find_verb(name)?, counted(value)?);
            let errno = errno.parse().ok().or_else(|| look_up(&ERRNOS, &errno));
            Fault::Call(verb, nth, errno.ok_or_else(needs_errno)?)
        }
        _ => {
            let (port, is_down) = port_change(name).ok_or("is of no known kind")?;
            Fault::Port { port, is_down, after: time(value, LATEST)? }
        }
    })
}

fn normalize(name: &str) -> String {
    name.split_whitespace().collect::<String>().to_ascii_lowercase().replace('-', "_")
}

fn find_verb(name: &str) -> Result<&'static str, String> {
    let verb = VERBS.into_iter().find(|&verb| verb == name.trim_end_matches("_ex"));
    verb.ok_or_else(|| format!("needs one of the verbs {}", VERBS.join(", ")))
}

fn port_change(name: &str) -> Option<(u8, bool)> {
    let (port, change) = name.strip_prefix("port")?.split_once('_')?;
    let port = if port.is_empty() { 1 } else { port.parse().ok()? };
    ["down", "up"].contains(&change).then_some((port, change == "down"))
}

fn share(value: &str) -> Result<f64, String> {
    let (number, whole) = value.strip_suffix('%').map_or((value, 1.0), |number| (number, 100.0));
    let share = number.parse().ok().map(|number: f64| number / whole);
    share.ok_or_else(|| NEEDS_SHARE.into())
}

fn time(value: &str, most: Duration) -> Result<Duration, String> {
    let units = [("ns", 1e9), ("us", 1e6), ("µs", 1e6), ("ms", 1e3), ("s", 1.0)];
    let in_unit = |(unit, each): (&str, f64)| {
        Duration::try_from_secs_f64(value.strip_suffix(unit)?.parse::<f64>().ok()? / each).ok()
    };
    let time =
        if value == "0" { Some(Duration::ZERO) } else { units.into_iter().find_map(in_unit) };
    time.ok_or_else(|| needs_time(most))
}

/// Splits `5:name` into the count and the name in capitals.
fn counted(value: &str) -> Result<(u64, String), String> {
    let (nth, name) = value.split_once(':').unwrap_or((value, ""));
    let nth = nth.parse().ok().ok_or(NEEDS_COUNT)?;
    Ok((nth, name.replace('-', "_").to_ascii_uppercase()))
}

fn look_up<T: Copy>(table: &[(&str, T)], name: &str) -> Option<T> {
    table.iter().find(|(known, _)| *known == name).map(|(_, value)| *value)
}

const NEEDS_SHARE: &str = "needs a share from 0% to 100%, or from 0 to 1";
const NEEDS_COUNT: &str = "needs a count from 1 on";

fn needs_time(most: Duration) -> String {
    format!("needs a time in us, ms or s, of at most {most:?}")
}

fn needs_status() -> String {
    format!("needs one of the statuses {}", STATUSES.map(|(name, _)| name).join(", "))
}

fn needs_errno() -> String {
    format!("needs a number, or one of the errnos {}", ERRNOS.map(|(name, _)| name).join(", "))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn every_documented_form_is_read() {
        let specs = FORMS.lines().flat_map(|line| line.split("  ").next().unwrap().split(','));
        assert_eq!(specs.map(str::parse).collect::<Result<Vec<FaultSpec>, _>>().unwrap().len(), 12);
    }

    #[test]
    fn displayed_fault_is_read_back() {
        let specs = FORMS.lines().flat_map(|line| line.split("  ").next().unwrap().split(','));
        for fault in specs.map(|spec| spec.parse::<FaultSpec>().unwrap()) {
            assert_eq!(fault.to_string().parse(), Ok(fault));
        }
    }

    #[test]
    fn case_spaces_and_fractions_are_accepted() {
        for spec in ["loss=1%", " LOSS = 1 % ", "Loss=0.01", "loss=1e-2"] {
            let loss = FaultSpec::from(Fault::Packets(PacketFault::Loss, 0.01));
            assert_eq!(spec.parse(), Ok(loss), "{spec}");
        }
        let port = Fault::Port { port: 2, is_down: true, after: Duration::from_millis(1500) };
        let request = FaultSpec { device: Some(2), fault: Fault::Request(5, Cause::InjectedRetry) };
        let call = Fault::Call("ibv_create_qp", 1, libc::EIO);
        let list = "port2_down=1.5 s; Soft2 : request=5:ibv_wc_retry-exc-err;;IBV_CREATE_QP_EX=1:5";
        assert_eq!(read_list(list), Ok(vec![port.into(), request, call.into()]));
    }

    #[test]
    fn refusal_says_what_is_needed_and_lists_the_forms() {
        let refusals = [
            ("loss=5", "from 0% to 100%"),
            ("loss=nan", "from 0% to 100%"),
            ("delay=5", "us, ms or s"),
            ("delay=11s", "at most 10s"),
            ("fatal=-1s", "us, ms or s"),
            ("request=0:fatal_err", "count from 1"),
            ("request=1:success", "RNR_RETRY_EXC_ERR"),
            ("ibv_reg_mr=1:0", "ENOMEM"),
            ("ibv_fly=1:EIO", "ibv_reg_mr, "),
            ("port-left=1s", "no known kind"),
            ("mlx5_0:loss=1%", "soft0 to soft15"),
            ("soft01:loss=1%", "soft0 to soft15"),
        ];
        for (spec, hint) in refusals {
            let refusal = spec.parse::<FaultSpec>().unwrap_err().to_string();
            assert!(refusal.contains(hint) && refusal.ends_with(FORMS), "{refusal}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        #[test]
        fn whatever_is_read_is_in_range(spec in "(loss|delay)=[-+.0-9e]{0,6}(%|ms|s|µs|inf)?") {
            match spec.parse().map(|it: FaultSpec| it.fault) {
                Ok(Fault::Packets(_, share)) => prop_assert!((0.0..=1.0).contains(&share)),
                Ok(Fault::Delay(delay)) => prop_assert!(delay <= LONGEST_DELAY),
                other => prop_assert!(other.is_err()),
            }
        }
    }
}
