//! `doctor --thorough`: which steps run, in what order and in which processes.
//!
//! This process calls no driver. Each device and each GPU has a [`Worker`], and all run at once.

mod addresses;
mod batches;
mod datagrams;
mod gpu_memory;
mod memory;
mod operations;
mod rig;
mod step;
mod transfer;
mod versions;
mod windows;
mod worker;

use std::thread;
use std::time::{Duration, Instant};

use anyverbs_proto::device::is_soft;
use step::{DeviceTest, GpuTest, Step};
use worker::Worker;
pub(super) use worker::serve;

use super::{Check, Status, gpus, machine};
use crate::network::Network;

pub(super) fn check(network: &Network, time_limit: Duration) -> Vec<Check> {
    let deadline = Instant::now() + time_limit;
    let worker = || Worker::new(network, deadline, time_limit / 4);

    let finders = [Step::ListDevices, Step::Runtime("hip".into()), Step::Runtime("cuda".into())];
    let mut found = concurrently(&finders, |step| worker().run(step));
    let mut devices = found[0].names.split_off(0);
    let locations: Vec<_> = found.iter().flat_map(|it| it.names.clone()).collect();
    if devices.is_empty() {
        // Listing the cards has failed, and `soft0` opens without that.
        devices.push("soft0".into());
    }
    let has_card = !devices.iter().all(|name| is_soft(name));

    let mut checks = versions::of_machine(&devices);
    checks.extend(found.into_iter().flat_map(|it| it.checks));
    // It tries the UDP port, so no other worker may have that yet.
    checks.extend(worker().run(&Step::Devices).checks);
    checks.extend(machine::check(network, has_card));
    checks.push(gpus::running_kernel(has_card));
    let of_devices = devices.iter().map(|device| vec![device_steps(device)]);
    let of_gpus = locations.iter().map(|gpu| gpu_steps(gpu, &devices, has_card));
    let jobs: Vec<_> = of_devices.chain(of_gpus).collect();
    checks.extend(concurrently(&jobs, |groups| run_groups(worker(), groups)).into_iter().flatten());
    checks
}

/// Steps of which the others run only if the first is `ok`.
type Group = Vec<Step>;

fn device_steps(device: &str) -> Group {
    let tests = DeviceTest::ALL.map(|test| Step::Device(device.into(), test));
    [Step::Open(device.into())].into_iter().chain(tests).collect()
}

fn gpu_steps(gpu: &str, devices: &[String], has_card: bool) -> Vec<Group> {
    let with = |device: &String| {
        let tests = GpuTest::ALL.map(|test| Step::Gpu(gpu.into(), device.clone(), test));
        [Step::Register(gpu.into(), device.clone())].into_iter().chain(tests).collect()
    };
    let alone = [vec![Step::Pools(gpu.into())], vec![Step::DmaBuf { gpu: gpu.into(), has_card }]];
    alone.into_iter().chain(devices.iter().map(with)).collect()
}

fn run_groups(mut worker: Worker, groups: &[Group]) -> Vec<Check> {
    let mut checks = Vec::new();
    for group in groups {
        checks.extend(worker.run(&group[0]).checks);
        if checks.last().is_some_and(|first| first.status == Status::Ok) {
            checks.extend(group[1..].iter().flat_map(|step| worker.run(step).checks));
        }
    }
    checks
}

/// Maps each item on a thread of its own.
fn concurrently<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|it| it.join().expect("a worker's failure is a check")).collect()
    })
}
