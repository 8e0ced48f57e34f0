//! Finding the cards.

use anyverbs_proto::{device, parse_switch};

use super::DeviceOptions;
use super::variables::variable;
use crate::ErrorKind;
use crate::raw::Provider;

pub(super) const HIDE_CARDS: &str = "ANYVERBS_HIDE_CARDS";

/// The devices on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceList {
    /// The cards, and then `soft0` and any [further software devices](DeviceOptions::devices).
    pub names: Vec<String>,
    /// Why no card is listed, if none is.
    pub why_no_card: Option<String>,
}

impl DeviceOptions {
    /// Lists the devices that can be opened with these options.
    pub fn list(&self) -> DeviceList {
        let (mut names, why_no_card) =
            self.cards().map_or_else(|why| (Vec::new(), Some(why)), |names| (names, None));
        names.extend((0..(anyverbs_soft::EXTENSIONS.device_count)(&self.soft)).map(device::name));
        DeviceList { names, why_no_card }
    }

    /// The cards' names, or why there are none.
    pub(super) fn cards(&self) -> Result<Vec<String>, String> {
        let by_variable = || parse_switch(&variable(HIDE_CARDS)?);
        if self.hides_cards.or_else(by_variable) == Some(true) {
            return Err("cards are hidden".to_owned());
        }
        let provider = Provider::rdma_core()
            .map_err(|error| format!("rdma-core cannot be loaded ({error})"))?;
        let mut names = provider.device_names().map_err(|error| match error.kind() {
            ErrorKind::Unsupported => {
                "the kernel has no RDMA support loaded (the ib_uverbs module)".to_owned()
            }
            _ => format!("rdma-core {error}"),
        })?;
        // Under `anyverbs run`, what we load lists the software devices too.
        names.retain(|name| !device::is_soft(name));
        if names.is_empty() { Err("rdma-core finds no card".to_owned()) } else { Ok(names) }
    }
}
