//! The steps that a worker can run, their names in the report, and how their outcomes are judged.

use std::fmt;

use anyhow::Result;
use anyverbs::Device;
use anyverbs::pools::Location;
use serde::{Deserialize, Serialize};

use super::rig::{Rig, Skip};
use super::transfer::Verb;
use super::{addresses, batches, datagrams, gpu_memory, operations, versions, windows};
use crate::doctor::{Check, Status, devices, gpus};
use crate::network::Network;

pub(super) const REPORT: &str = "look in `dmesg`, and send us this whole report";

/// Devices and GPUs go by their names, and a GPU comes before a device.
#[derive(Deserialize, Serialize)]
pub(super) enum Step {
    ListDevices,
    /// Loads a vendor's runtime, and lists its GPUs.
    Runtime(String),
    /// The checks of cards, ports and `soft0` that plain `doctor` makes.
    Devices,
    Open(String),
    Device(String, DeviceTest),
    Pools(String),
    DmaBuf {
        gpu: String,
        has_card: bool,
    },
    Register(String, String),
    Gpu(String, String, GpuTest),
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Outcome {
    pub(super) checks: Vec<Check>,
    /// The devices or the GPUs that the step has listed.
    pub(super) names: Vec<String>,
}

impl From<Check> for Outcome {
    fn from(check: Check) -> Self {
        Self { checks: vec![check], names: Vec::new() }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) enum DeviceTest {
    Transfer(Verb),
    Inline,
    Atomics,
    Batches,
    Drain,
    Uc,
    Ud,
    Srq,
    Type1Windows,
    Type2Windows,
    SendWithInvalidate,
    ConnectByAddress,
}

impl DeviceTest {
    pub(super) const ALL: [Self; 16] = [
        Self::Transfer(Verb::Send),
        Self::Transfer(Verb::SendWithImm),
        Self::Transfer(Verb::Write),
        Self::Transfer(Verb::WriteWithImm),
        Self::Transfer(Verb::Read),
        Self::Inline,
        Self::Atomics,
        Self::Batches,
        Self::Drain,
        Self::Uc,
        Self::Ud,
        Self::Srq,
        Self::Type1Windows,
        Self::Type2Windows,
        Self::SendWithInvalidate,
        Self::ConnectByAddress,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Transfer(verb) => verb.name(),
            Self::Inline => "inline",
            Self::Atomics => "atomics",
            Self::Batches => "batches",
            Self::Drain => "drain",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::Srq => "SRQ",
            Self::Type1Windows => "type 1 windows",
            Self::Type2Windows => "type 2 windows",
            Self::SendWithInvalidate => "SEND with invalidate",
            Self::ConnectByAddress => "connect by address",
        }
    }

    fn run(self, rig: &Rig) -> Result<String> {
        match self {
            Self::Transfer(verb) => operations::transfers(rig, verb),
            Self::Inline => operations::inline(rig),
            Self::Atomics => operations::atomics(rig),
            Self::Batches => batches::mixed(rig),
            Self::Drain => operations::drain(rig),
            Self::Uc => operations::unreliable(rig),
            Self::Ud => datagrams::echo(rig),
            Self::Srq => operations::shared_receives(rig),
            Self::Type1Windows => windows::type1(rig),
            Self::Type2Windows => windows::type2(rig),
            Self::SendWithInvalidate => windows::send_with_invalidate(rig),
            Self::ConnectByAddress => addresses::connect(rig),
        }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) enum GpuTest {
    Transfer(Verb),
    Flush,
}

impl GpuTest {
    pub(super) const ALL: [Self; 4] = [
        Self::Transfer(Verb::Send),
        Self::Transfer(Verb::Write),
        Self::Transfer(Verb::Read),
        Self::Flush,
    ];

    fn run(self, rig: &Rig, gpu: Location) -> Result<String> {
        match self {
            Self::Transfer(verb) => gpu_memory::transfers(rig, gpu, verb),
            Self::Flush => gpu_memory::flush(rig, gpu),
        }
    }
}

impl Step {
    pub(super) fn run(&self, network: &Network) -> Result<Outcome> {
        let check = match self {
            Self::ListDevices => {
                let names = Device::list().names;
                return Ok(Outcome { checks: Vec::from_iter(versions::of_libibverbs()), names });
            }
            Self::Runtime(vendor) => {
                let locations = (0..).map_while(|index| {
                    let location: Location = format!("{vendor}:{index}").parse().ok()?;
                    location.query().ok().map(|_| location.to_string())
                });
                let checks = vec![gpus::runtime(vendor.parse()?)];
                return Ok(Outcome { checks, names: locations.collect() });
            }
            Self::Devices => {
                let checks = devices::check(&Device::list(), network);
                return Ok(Outcome { checks, names: Vec::new() });
            }
            Self::Open(device) => self.judge(Rig::open(device).and_then(|rig| rig.describe())),
            Self::Device(device, test) => {
                self.judge(Rig::open(device).and_then(|it| test.run(&it)))
            }
            Self::Pools(gpu) => gpus::pools(gpu.parse()?),
            Self::DmaBuf { gpu, has_card } => gpus::dma_buf(gpu.parse()?, *has_card),
            Self::Register(gpu, device) => match Rig::open(device) {
                Ok(rig) => gpus::registration(gpu.parse()?, rig.device()),
                // The device has a check of its own.
                Err(error) => Check::skipped(self, crate::sentence(&error)),
            },
            Self::Gpu(gpu, device, test) => {
                self.judge(Rig::open(device).and_then(|rig| test.run(&rig, gpu.parse()?)))
            }
        };
        Ok(check.into())
    }

    fn judge(&self, result: Result<String>) -> Check {
        match result.map_err(anyhow::Error::downcast::<Skip>) {
            Ok(finding) => Check::ok(self, finding),
            Err(Ok(reason)) => Check::skipped(self, reason),
            Err(Err(error)) => Check::new(self, Status::Problem, crate::sentence(&error), REPORT),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ListDevices => f.write_str("libibverbs"),
            Self::Devices => f.write_str("devices"),
            Self::Runtime(name) | Self::Pools(name) => f.write_str(name),
            Self::Open(device) => write!(f, "{device} open"),
            Self::Device(device, test) => write!(f, "{device} {}", test.name()),
            Self::DmaBuf { gpu, .. } => write!(f, "{gpu} dma-buf"),
            Self::Register(gpu, device) => write!(f, "{gpu} with {device}"),
            Self::Gpu(gpu, device, GpuTest::Flush) => write!(f, "{gpu} with {device} flush"),
            Self::Gpu(gpu, device, GpuTest::Transfer(verb)) => {
                write!(f, "{gpu} with {device} {}", verb.name())
            }
        }
    }
}
