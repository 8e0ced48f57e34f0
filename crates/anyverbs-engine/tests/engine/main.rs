//! The engine on the best device, or on the one that `ANYVERBS_DEVICE` names. On `soft0` most tests
//! run in shared memory, served and over UDP.
//!
//! With `ANYVERBS_DOUBLES=no` the machine's own GPUs take the place of the stand-ins.

mod cards;
mod gpus;
mod harness;
mod leases;
mod notices;
mod peers;
mod proxy;
mod rails;
mod refusals;
mod sequences;
mod strangers;
mod tickets;
mod transfers;

anyverbs_doubles::install!();
