//! The versions and settings that a report starts with.

use std::path::Path;
use std::{env, fs};

use anyverbs_proto::device::is_soft;

use crate::doctor::Check;

pub(super) fn of_machine(devices: &[String]) -> Vec<Check> {
    let uname = rustix::system::uname();
    let (release, machine) = (uname.release().to_string_lossy(), uname.machine().to_string_lossy());
    let page = rustix::param::page_size();
    let mut checks = vec![
        Check::ok("anyverbs", concat!("version ", env!("CARGO_PKG_VERSION"))),
        Check::ok("system", format_args!("Linux {release}, {machine}, pages of {page} bytes")),
    ];
    checks.extend(settings());
    checks.extend(devices.iter().filter(|name| !is_soft(name)).map(|card| firmware(card)));
    for module in ["amdgpu", "nvidia"] {
        let version = read(format!("/sys/module/{module}/version"));
        checks.extend(version.map(|it| Check::ok(module, format_args!("version {it}"))));
    }
    checks
}

/// The loaded library's file, whose name ends in the version of rdma-core.
pub(super) fn of_libibverbs() -> Option<Check> {
    let maps = read("/proc/self/maps")?;
    let mut files = maps.lines().filter_map(|line| line.rsplit_once('/')).map(|(_, file)| file);
    files.find(|file| file.starts_with("libibverbs.so")).map(|file| Check::ok("libibverbs", file))
}

fn settings() -> Option<Check> {
    let all = env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let mut ours: Vec<_> =
        all.filter(|it| it.starts_with("ANYVERBS_") || it.starts_with("MLX5_")).collect();
    ours.sort();
    (!ours.is_empty()).then(|| Check::ok("settings", ours.join(" ")))
}

fn firmware(card: &str) -> Check {
    let (name, folder) = (format!("{card} firmware"), format!("/sys/class/infiniband/{card}"));
    let Some(version) = read(format!("{folder}/fw_ver")) else {
        return Check::skipped(name, format_args!("{folder}/fw_ver gives no version"));
    };
    let driver = fs::read_link(format!("{folder}/device/driver")).ok();
    let details = [
        Some(format!("version {version}")),
        read(format!("{folder}/hca_type")),
        driver.and_then(|it| Some(format!("driver {}", it.file_name()?.display()))),
    ];
    Check::ok(name, Vec::from_iter(details.into_iter().flatten()).join(", "))
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}
