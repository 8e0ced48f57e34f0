//! The ways in which a peer can reach a process's memory on `soft0`.

use anyverbs::{Buffer, DeviceOptions, ProtectionDomain, Result, SoftTransport};

/// How a process's memory is reached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    /// The peer maps it.
    Library,
    /// The kernel copies it.
    Private,
    /// Its owner copies it.
    Served,
    /// Private, and only through packets.
    Udp,
}

impl Memory {
    /// Those that use shared memory.
    pub const SHARED: [Self; 3] = [Self::Library, Self::Private, Self::Served];
    /// All, in the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Library, Self::Private, Self::Served, Self::Udp];

    /// Cycles through [`ALL`](Self::ALL).
    pub fn nth(number: u64) -> Self {
        Self::ALL[number as usize % Self::ALL.len()]
    }

    /// Options that open `soft0` for it.
    pub fn device_options(self) -> DeviceOptions {
        let transport = if self == Self::Udp { SoftTransport::Udp } else { SoftTransport::Auto };
        DeviceOptions::new().name("soft0").served(self == Self::Served).transport(transport)
    }

    /// A buffer of this kind that holds `bytes`.
    pub fn buffer(self, pd: &ProtectionDomain, bytes: &[u8]) -> Result<Buffer> {
        if self != Self::Library {
            return Ok(pd.register(bytes.to_vec())?);
        }
        let mut buffer = pd.alloc(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}
