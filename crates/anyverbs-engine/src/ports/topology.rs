//! How far a memory is from a port.

use std::fs;
use std::ops::Add;
use std::path::{Path, PathBuf};

use anyverbs::Device;
use anyverbs::pools::{Allocation, Location};
use serde::{Deserialize, Serialize};

/// Where a card, a GPU or host memory is, as far as the system says.
#[derive(Debug, Default)]
pub(crate) struct Place {
    /// A device's folder, whose path has the root complex and each bridge on the way.
    pci: Option<PathBuf>,
    numa_node: Option<u32>,
}

/// The lower, the nearer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Distance {
    /// From a GPU. A rail is used only while no nearer one is up, since a card reaches a GPU slowly
    /// through the CPU, and is probably another GPU's.
    pub(crate) pci: u8,
    /// From host memory. A rail is used when the nearer ones are full.
    pub(crate) numa: u8,
}

impl Add for Distance {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { pci: self.pci.saturating_add(other.pci), numa: self.numa.saturating_add(other.numa) }
    }
}

impl Place {
    pub(crate) fn of_device(device: &Device) -> Self {
        match device.is_soft() {
            true => Self::default(),
            false => {
                Self::at(&Path::new("/sys/class/infiniband").join(device.name()).join("device"))
            }
        }
    }

    pub(crate) fn of_memory(memory: &Allocation) -> Self {
        let address = match memory.location() {
            Location::Host => return Self { pci: None, numa_node: memory.numa_node() },
            gpu => gpu.query().ok().and_then(|info| info.pci_address),
        };
        address.map(|it| Self::at(&Path::new("/sys/bus/pci/devices").join(it))).unwrap_or_default()
    }

    fn at(link: &Path) -> Self {
        let node = fs::read_to_string(link.join("numa_node")).ok();
        Self {
            pci: link.canonicalize().ok(),
            numa_node: node.and_then(|it| it.trim().parse().ok()),
        }
    }

    /// From this memory to a port.
    pub(crate) fn distance_to(&self, port: &Self) -> Distance {
        let numa = self.numa_node.zip(port.numa_node).is_some_and(|(ours, its)| ours != its).into();
        let Some(gpu) = &self.pci else { return Distance { pci: 0, numa } };
        let shared = gpu.iter().zip(port.pci.iter().flatten()).take_while(|(a, b)| a == b);
        let shared = shared.skip_while(|(name, _)| !name.as_encoded_bytes().starts_with(b"pci"));
        // The root complex, a root port, and then a switch's upstream port.
        Distance { pci: if shared.count() >= 3 { 0 } else { 1 + numa }, numa: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_switch_is_nearest_and_another_node_farthest() {
        let sys = tempfile::tempdir().unwrap();
        let place = |path: &str, node: &str| {
            let (folder, link) = (sys.path().join(path), sys.path().join(path.replace('/', "-")));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("numa_node"), node).unwrap();
            std::os::unix::fs::symlink(folder, &link).unwrap();
            Place::at(&link)
        };
        let gpu = place("pci0000:15/15:01.0/16:00.0/17:00.0/18:00.0", "0\n");
        let cards = [
            place("pci0000:15/15:01.0/16:00.0/17:01.0/19:00.0", "0\n"),
            place("pci0000:15/15:02.0/1a:00.0", "0\n"),
            place("pci0000:97/97:01.0/98:00.0", "1\n"),
            place("pci0000:26/26:01.0", "-1\n"),
            Place::default(),
        ];
        assert_eq!(cards.each_ref().map(|card| gpu.distance_to(card).pci), [0, 1, 2, 1, 1]);
        let host = Place { pci: None, numa_node: Some(1) };
        let distances = cards.each_ref().map(|card| host.distance_to(card));
        assert_eq!(distances.map(|it| (it.pci, it.numa)), [(0, 1), (0, 1), (0, 0), (0, 0), (0, 0)]);
    }
}
