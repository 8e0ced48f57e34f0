//! A requester and a responder, under virtual time, across a network with seeded faults.

mod cards;
mod congestion;
mod delivery;
mod failure;
mod host;
mod link;
mod queue;
mod sharing;
mod simulation;
mod unreliable;
mod work;
