//! The GPU runtimes, sharing each GPU's memory with a second process, and a card's way to it.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Result, ensure};
use anyverbs::pools::HandleType::{self, PosixFileDescriptor};
use anyverbs::pools::{Allocator, ErrorKind, Location, Pool};
use anyverbs::{Access, Device};

use super::probe::{self, WORD};
use super::{Check, Status};

const REPAIR: &str = "check that the runtime matches the kernel's driver, and that this user may \
                      open its devices";

pub(super) fn check(devices: &[String], has_card: bool) -> Vec<Check> {
    let mut checks = vec![runtime(Location::Hip(0)), runtime(Location::Cuda(0))];
    for gpu in Location::list().into_iter().filter(|&it| it != Location::Host) {
        let pools = pools(gpu);
        let works = pools.status != Status::Problem;
        checks.push(pools);
        if works {
            checks.push(dma_buf(gpu, has_card));
            // A device that does not open has had a check of its own.
            let devices = devices.iter().filter_map(|name| Device::open(name).ok());
            checks.extend(devices.map(|device| registration(gpu, &device)));
        }
    }
    checks.push(running_kernel(has_card));
    checks
}

/// The runtime of the vendor whose `first` GPU this is.
pub(super) fn runtime(first: Location) -> Check {
    let (name, driver) = match first {
        Location::Hip(_) => ("hip", "/dev/kfd"),
        _ => ("cuda", "/dev/nvidiactl"),
    };
    match first.query().map(|info| info.runtime_version.unwrap_or_default()) {
        Ok((major, minor)) => Check::ok(name, format_args!("version {major}.{minor}")),
        // Many desktops have the driver only for their display, so this is never a problem.
        Err(error) if Path::new(driver).exists() || error.kind() != ErrorKind::NotFound => {
            Check::failed(name, Status::Warning, error, REPAIR)
        }
        Err(error) => {
            let fix = format!("to use a GPU, load its driver, or give a container {driver}");
            Check::failed(name, Status::Absent, error, &fix)
        }
    }
}

pub(super) fn pools(gpu: Location) -> Check {
    let info = match gpu.query() {
        Ok(info) => info,
        Err(error) => return Check::failed(gpu, Status::Problem, error, REPAIR),
    };
    let mut finding = format!("{}, {} MiB", info.name, info.size >> 20);
    // Programs get stream-ordered pools only if they ask, and HIP cannot import them on every GPU.
    for (allocator, name, status) in [
        (Allocator::VirtualMemory, "virtual memory", Status::Problem),
        (Allocator::StreamOrdered, "stream-ordered pools", Status::Warning),
    ] {
        let shares = info.handle_types(allocator).contains(&PosixFileDescriptor);
        if shares && let Err(error) = share(gpu, allocator) {
            let error = error.context(format!("{finding}, but sharing {name} fails"));
            return Check::failed(gpu, status, crate::sentence(&error), REPAIR);
        }
        finding += &format!(", {} {name}", if shares { "shares" } else { "cannot export" });
    }
    Check::ok(gpu, finding)
}

fn share(gpu: Location, allocator: Allocator) -> Result<()> {
    let pool = Pool::builder(gpu, WORD.len(), PosixFileDescriptor).allocator(allocator).build()?;
    let memory = pool.alloc(WORD.len())?;
    memory.write_at(0, &WORD)?;
    let (ours, theirs) = UnixStream::pair()?;
    memory.export()?.send(&ours)?;
    probe::run_in_child(&["reverse"], OwnedFd::from(theirs).into())?;
    ensure!(memory.to_vec()?.iter().rev().eq(&WORD), "the importer's write did not arrive");
    Ok(())
}

pub(super) fn dma_buf(gpu: Location, has_card: bool) -> Check {
    let name = format!("{gpu} dma-buf");
    let memory = Pool::new(gpu, 1, HandleType::None).and_then(|pool| pool.alloc(1));
    let Err(error) = memory.and_then(|memory| memory.dma_buf().map(drop)) else {
        return Check::ok(name, "its memory can be given to a card as a dma-buf");
    };
    let (module, fix) = match gpu {
        Location::Cuda(_) => (
            "/sys/module/nvidia_peermem",
            "for a card to reach it, install NVIDIA's open kernel modules or load nvidia_peermem",
        ),
        _ => ("/sys/kernel/mm/memory_peers/amdkfd", "for a card to reach it, upgrade ROCm"),
    };
    if Path::new(module).exists() {
        return Check::ok(name, "there is none, but a card can use the peer memory module");
    }
    Check::new(name, if has_card { Status::Warning } else { Status::Absent }, error, fix)
}

pub(super) fn registration(gpu: Location, device: &Device) -> Check {
    let name = format!("{gpu} with {}", device.name());
    let register = || -> anyverbs::Result<_> {
        let memory = Pool::new(gpu, 4096, HandleType::None)?.alloc(4096)?;
        device.alloc_pd()?.register_allocation(&memory, Access::WRITE)
    };
    match register() {
        Ok(_) => Check::ok(name, "its memory registers"),
        Err(error) => {
            let fix = "supply what it lacks, or copy through host memory";
            Check::new(name, Status::Warning, error, fix)
        }
    }
}

pub(super) fn running_kernel(has_card: bool) -> Check {
    kernel(&rustix::system::uname().release().to_string_lossy(), has_card)
}

fn kernel(release: &str, has_card: bool) -> Check {
    const NAME: &str = "dma-buf";
    let numbers =
        release.split(|c: char| !c.is_ascii_digit()).map_while(|it| it.parse::<u32>().ok());
    if numbers.ge([5, 12]) {
        return Check::ok(NAME, format_args!("Linux {release} lets cards register dma-bufs"));
    }
    let finding = format!("Linux {release} is older than 5.12, which lets cards register dma-bufs");
    let fix = "for a card to reach a GPU, upgrade the kernel or load a peer memory module";
    Check::new(NAME, if has_card { Status::Warning } else { Status::Absent }, finding, fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_release_is_compared_by_its_numbers() {
        for release in ["5.12", "5.15.0-91-generic", "6.1.0", "10.0-rc1"] {
            assert_eq!(kernel(release, true).status, Status::Ok, "{release}");
        }
        for release in ["5.4.0-200-generic", "5.11.22", "4.18.0-513.el8.x86_64"] {
            assert_eq!(kernel(release, true).status, Status::Warning, "{release}");
        }
    }
}
