//! Flow steering: which queue pairs get an Ethernet frame.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::frame::Fields;

/// The values of [`Rule::class`], in the order in which they are tried.
pub mod class {
    /// Takes what it matches.
    pub const NORMAL: u8 = 0;
    /// Takes the multicast frames that no normal rule has.
    pub const MULTICAST_DEFAULT: u8 = 1;
    /// Takes whatever is left.
    pub const DEFAULT: u8 = 2;
    /// Gets a copy of everything.
    pub const SNIFFER: u8 = 3;
}

/// The bits of [`Rule::flags`].
pub mod flag {
    /// Later rules get the frame too.
    pub const PASSES: u8 = 1;
    /// It is for the frames that leave its port.
    pub const EGRESS: u8 = 2;
    /// The frame goes nowhere.
    pub const DROPS: u8 = 4;
    /// Its queue pair has VLAN tags taken out.
    pub const STRIPS: u8 = 8;
}

/// One flow. It is plain bytes, so that processes can share it.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Rule {
    /// What a frame's fields must be.
    pub value: Fields,
    /// Which bits of them count.
    pub mask: Fields,
    /// Who gets the frame.
    pub qp_num: u32,
    /// What its completion says.
    pub flow_tag: u32,
    /// The lowest comes first.
    pub priority: u16,
    /// The port whose frames it sees.
    pub port: u8,
    /// One of [`class`].
    pub class: u8,
    /// Any of [`flag`].
    pub flags: u8,
    unused: [u8; 3],
}

impl Rule {
    /// Whether a frame with `fields` is of this flow.
    pub fn matches(&self, fields: &Fields) -> bool {
        let pairs = fields.as_bytes().iter().zip(self.value.as_bytes());
        pairs.zip(self.mask.as_bytes()).all(|((got, wanted), mask)| (got ^ wanted) & mask == 0)
    }

    /// Whether it has `flag`.
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    fn turn(&self) -> (u8, u8, u16) {
        (self.port, self.class, self.priority)
    }
}

/// Narrows the `rules` that match a frame from the queue pair `sender` on `port` to one for each
/// queue pair that gets it. Every port sees the frame, and its sender does not.
pub fn steer(rules: &mut Vec<Rule>, sender: u32, port: u8) {
    if rules.iter().any(|rule| rule.has(flag::EGRESS) && rule.has(flag::DROPS) && rule.port == port)
    {
        rules.clear();
    }
    rules.retain(|rule| !rule.has(flag::EGRESS) && rule.qp_num != sender);
    rules.sort_unstable_by_key(|rule| (rule.turn(), !rule.has(flag::DROPS)));
    let mut trap: Option<Rule> = None;
    rules.retain(|rule| match trap.filter(|trap| trap.port == rule.port) {
        _ if rule.class == class::SNIFFER => !rule.has(flag::DROPS),
        Some(trap) => trap.turn() == rule.turn() && !trap.has(flag::DROPS),
        None => {
            trap = Some(*rule).filter(|rule| rule.has(flag::DROPS) || !rule.has(flag::PASSES));
            !rule.has(flag::DROPS)
        }
    });
    rules.sort_unstable_by_key(|rule| (rule.qp_num, rule.turn()));
    rules.dedup_by_key(|rule| rule.qp_num);
}

#[cfg(test)]
mod tests {
    use super::class::*;
    use super::flag::*;
    use super::*;

    const SENDER: u32 = 99;

    /// Who gets a frame from port 1, given each rule's queue pair, port, class, priority and flags.
    fn recipients(rules: &[(u32, u8, u8, u16, u8)]) -> Vec<u32> {
        let rule = |&(qp_num, port, class, priority, flags)| Rule {
            qp_num,
            port,
            class,
            priority,
            flags,
            ..Rule::default()
        };
        let mut rules = rules.iter().map(rule).collect();
        steer(&mut rules, SENDER, 1);
        rules.iter().map(|rule| rule.qp_num).collect()
    }

    #[test]
    fn first_priority_takes_the_frame_unless_it_passes_it_on() {
        let later = [(3, 1, NORMAL, 5, 0), (4, 1, NORMAL, 6, 0), (5, 1, DEFAULT, 0, 0)];
        assert_eq!(recipients(&[&later[..], &[(1, 1, NORMAL, 0, 0)]].concat()), [1]);
        assert_eq!(recipients(&[&later[..], &[(1, 1, NORMAL, 0, PASSES)]].concat()), [1, 3]);
        assert_eq!(recipients(&[&later[..], &[(1, 1, NORMAL, 5, 0)]].concat()), [1, 3]);
    }

    #[test]
    fn drop_hides_a_frame_from_its_port_but_not_from_a_sniffer() {
        let rules = [(1, 1, NORMAL, 0, 0), (2, 1, NORMAL, 0, DROPS), (3, 1, SNIFFER, 0, 0)];
        assert_eq!(recipients(&[&rules[..], &[(4, 2, DEFAULT, 0, 0)]].concat()), [3, 4]);
    }

    #[test]
    fn egress_drop_holds_for_its_own_port_alone() {
        let with =
            |port| recipients(&[(1, 1, SNIFFER, 0, 0), (2, port, NORMAL, 0, EGRESS | DROPS)]);
        assert_eq!((with(1), with(2)), (vec![], vec![1]));
    }

    #[test]
    fn queue_pair_gets_one_copy_and_none_of_its_own_frames() {
        let rules = [(SENDER, 1, NORMAL, 0, 0), (1, 1, DEFAULT, 0, 0), (1, 1, SNIFFER, 0, 0)];
        assert_eq!(recipients(&rules), [1]);
    }
}
