//! The names of the software devices.

/// How many a process can have.
pub const MAX_DEVICES: u8 = 16;

/// `soft0` for index 0, and so on.
pub fn name(index: u8) -> String {
    format!("soft{index}")
}

/// The index of the software device that is called `device`, if one can be.
pub fn index_of(device: &str) -> Option<u8> {
    let index = device.strip_prefix("soft")?.parse().ok()?;
    (index < MAX_DEVICES && name(index) == device).then_some(index)
}

/// Whether `device` is the name of a software device, and so of no card.
pub fn is_soft(device: &str) -> bool {
    index_of(device).is_some()
}
