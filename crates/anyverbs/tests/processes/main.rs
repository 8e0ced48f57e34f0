//! `soft0` between real processes that die, stop, sleep or are confined.

mod child;
mod confined;
mod death;
mod idle;
mod revoke;
mod side;
mod sleep;
