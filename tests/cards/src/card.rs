//! The cards that the environment lists.

use std::ffi::c_char;
use std::net::Ipv4Addr;
use std::sync::LazyLock;
use std::{array, env};

use anyverbs_sys::*;

use crate::driver::Driver;

/// A pointer to its device is a pointer to the card.
#[repr(C)]
pub(crate) struct Card {
    pub(crate) device: ibv_device,
    pub(crate) driver: Driver,
    pub(crate) address: Ipv4Addr,
    suffixes: Vec<String>,
}

pub(crate) static CARDS: LazyLock<Vec<Card>> = LazyLock::new(|| {
    let listed = env::var("DOUBLE_CARDS").unwrap_or_default();
    let mut cards = Vec::new();
    for (index, text) in (0..).zip(listed.split_terminator(',')) {
        let speaks_ib = |card: &&Card| card.device.transport_type == IBV_TRANSPORT_IB;
        let host = cards.iter().filter(speaks_ib).count() as u8 + 1;
        cards.push(Card::new(text, index, Ipv4Addr::new(127, 0, 0, host)));
    }
    cards
});

fn c_string<const N: usize>(text: &str) -> [c_char; N] {
    assert!(text.len() < N, "{text} is too long");
    array::from_fn(|index| text.as_bytes().get(index).map_or(0, |&byte| byte as c_char))
}

impl Card {
    fn new(text: &str, index: u8, address: Ipv4Addr) -> Self {
        let mut words = text.split('+');
        let name = words.next().unwrap_or_default();
        let (driver, suffixes) = (Driver::named(name), words.map(String::from).collect());
        let (node_type, transport_type) = driver.transport();
        let device = ibv_device {
            node_type,
            transport_type,
            name: c_string(&format!("{name}_{index}")),
            // It holds the types of mlx5's GIDs.
            ibdev_path: c_string(concat!(env!("CARGO_MANIFEST_DIR"), "/sysfs")),
            ..Default::default()
        };
        Self { device, driver, address, suffixes }
    }

    /// # Safety
    /// `context` is an open one of ours.
    pub(crate) unsafe fn of(context: *mut ibv_context) -> &'static Self {
        // SAFETY: opening has set the context's device to a card's.
        unsafe { &*(*context).device.cast() }
    }

    pub(crate) fn as_device(&self) -> *mut ibv_device {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    pub(crate) fn is(&self, suffix: &str) -> bool {
        self.suffixes.iter().any(|it| it == suffix)
    }
}

/// Whether the library and the kernel are old, which holds for all cards if for any.
pub(crate) fn is_old() -> bool {
    CARDS.iter().any(|card| card.is("old"))
}
