//! Faults on demand, so that error handling can be tested.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyverbs_proto::fault::{self, BadFault, FaultSpec, PacketFault};

use crate::{Error, Status};

/// Something that `soft0` is to do wrong, as a network or a card could.
///
/// Give it to [`DeviceOptions::faults`](crate::DeviceOptions::faults) or to
/// [`Device::inject`](crate::Device::inject), which check its values, and from where its times and
/// counts run. As text it is what `anyverbs run --fault` takes.
///
/// ```
/// use anyverbs::{DeviceOptions, Fault, Status};
///
/// let faults = [Fault::request(3, Status::RetryExceeded), "loss=1%".parse()?];
/// let device = DeviceOptions::new().name("soft0").faults(faults).seed(7).open()?;
/// # Ok::<(), anyverbs::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a fault does nothing until it is given to a device"]
pub struct Fault(Result<FaultSpec, BadFault>);

impl Fault {
    /// Loses this share, from 0 to 1, of the packets that the device sends.
    ///
    /// Shared memory has no packets. So a queue pair that is connected after any packet fault uses
    /// UDP, and a peer on the same host follows it there.
    pub fn loss(share: f64) -> Self {
        fault::Fault::Packets(PacketFault::Loss, share).into()
    }

    /// Sends this share of the packets twice.
    pub fn duplicate(share: f64) -> Self {
        fault::Fault::Packets(PacketFault::Duplicate, share).into()
    }

    /// Lets the next packet overtake this share of them.
    pub fn reorder(share: f64) -> Self {
        fault::Fault::Packets(PacketFault::Reorder, share).into()
    }

    /// Flips a bit in this share of the packets, which the receiver's checksum then drops.
    pub fn corrupt(share: f64) -> Self {
        fault::Fault::Packets(PacketFault::Corrupt, share).into()
    }

    /// Makes every packet late, by at most 10 seconds.
    pub fn delay(delay: Duration) -> Self {
        fault::Fault::Delay(delay).into()
    }

    /// Takes a port down `after` a time, or at once if that is zero.
    pub fn port_down(port: u8, after: Duration) -> Self {
        fault::Fault::Port { port, is_down: true, after }.into()
    }

    /// Brings a port up again.
    pub fn port_up(port: u8, after: Duration) -> Self {
        fault::Fault::Port { port, is_down: false, after }.into()
    }

    /// Fails the device's `nth` send request, counted from 1, before any of it is sent.
    pub fn request(nth: u64, status: Status) -> Self {
        let mut known = fault::STATUSES.iter().map(|(_, cause)| cause.status());
        let raw = known.find(|&raw| Status::from_raw(raw) == status);
        Self(
            fault::Fault::request(nth, raw.unwrap_or(crate::sys::IBV_WC_SUCCESS), status)
                .map(Into::into),
        )
    }

    /// Fails the `nth` call of a verb such as `ibv_reg_mr` with `errno`. The verbs that post, poll
    /// and arm can fail only on a device that was opened with some fault.
    pub fn call(verb: &str, nth: u64, errno: i32) -> Self {
        Self(fault::Fault::call(verb, nth, errno).map(Into::into))
    }

    /// Fails the whole device `after` a time: all requests are flushed, and only teardown works.
    pub fn fatal(after: Duration) -> Self {
        fault::Fault::Fatal(after).into()
    }

    /// Keeps the fault to one of [several devices](crate::DeviceOptions::devices), such as `soft1`,
    /// so that all can be opened with the same options.
    pub fn on(self, device: &str) -> Self {
        Self(self.0.and_then(|spec| spec.on(device)))
    }

    /// The fault for `soft0`, or why its values are refused.
    pub(crate) fn checked(&self) -> Result<FaultSpec, Error> {
        self.0.clone().map_err(refusal)
    }
}

fn refusal(reason: BadFault) -> Error {
    Error::invalid("inject a fault", reason)
}

#[doc(hidden)]
impl From<fault::Fault> for Fault {
    fn from(fault: fault::Fault) -> Self {
        FaultSpec::from(fault).into()
    }
}

#[doc(hidden)]
impl From<FaultSpec> for Fault {
    fn from(spec: FaultSpec) -> Self {
        Self(spec.fault.checked().map(|_| spec))
    }
}

impl FromStr for Fault {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(Self(Ok(text.parse().map_err(refusal)?)))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Ok(fault) => fault.fmt(f),
            Err(refused) => f.write_str(refused.spec()),
        }
    }
}
