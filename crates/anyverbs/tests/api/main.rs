//! The safe API's behaviour, on the device that the environment picks: `soft0` or a card.
#![forbid(unsafe_code)]

mod batches;
mod buffers;
mod devices;
mod encodings;
mod examples;
mod failures;
mod harness;
mod limits;
mod processes;
mod quiet;
mod teardown;
mod transfers;
mod waiting;
