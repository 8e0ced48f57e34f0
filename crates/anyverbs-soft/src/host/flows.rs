//! The flows of the Ethernet segment that a user's raw-packet queue pairs share on one host.
//!
//! Each process lists its own in its directory, and a sender does the steering.

use std::sync::Mutex;

use anyverbs_proto::flow::{self, Rule};
use anyverbs_proto::frame::Fields;
use zerocopy::transmute;

use super::Host;
use super::multicast::insert_first_free;
use crate::error::Result;
use crate::limits::MAX_FLOWS;
use crate::os::unpoisoned;

/// The queue pair of each flow in the directory's list.
#[derive(Default)]
pub(super) struct Flows(Mutex<Vec<Option<u32>>>);

impl Host {
    /// Returns the flow's handle.
    pub(crate) fn add_flow(&self, rule: Rule) -> Result<usize> {
        self.join_topic()?;
        let flows = &mut *unpoisoned(self.flows.0.lock());
        let index = insert_first_free(flows, rule.qp_num, ("flows", MAX_FLOWS))?;
        self.directory.flows.publish(index, transmute!(rule));
        Ok(index)
    }

    pub(crate) fn remove_flow(&self, handle: usize) {
        let flows = &mut *unpoisoned(self.flows.0.lock());
        self.directory.flows.withdraw(handle);
        flows[handle] = None;
    }

    pub(crate) fn any_flow_of(&self, qp_num: u32) -> Option<usize> {
        unpoisoned(self.flows.0.lock()).iter().position(|flow| *flow == Some(qp_num))
    }

    /// Fills `rules` with one for each queue pair that gets a frame from `sender` on `port`.
    pub(crate) fn steer(&self, fields: &Fields, sender: u32, port: u8, rules: &mut Vec<Rule>) {
        rules.clear();
        self.visit_members(|directory| {
            let all = directory.flows.entries().map(|entry| -> Rule { transmute!(entry) });
            rules.extend(all.filter(|rule| rule.matches(fields)));
        });
        flow::steer(rules, sender, port);
    }
}
