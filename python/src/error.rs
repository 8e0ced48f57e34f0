//! Which exception each error becomes. The classes are in `_errors.py`.

use std::fmt::Display;

use anyverbs::pools;
use pyo3::prelude::*;

pyo3::import_exception!(anyverbs, CancelledError);
pyo3::import_exception!(anyverbs, ClosedError);
pyo3::import_exception!(anyverbs, DeviceError);
pyo3::import_exception!(anyverbs, InvalidInputError);
pyo3::import_exception!(anyverbs, PeerError);
pyo3::import_exception!(anyverbs, RevokedError);
pyo3::import_exception!(anyverbs, TimedOutError);

pub(crate) fn invalid(sentence: impl Display) -> PyErr {
    InvalidInputError::new_err(sentence.to_string())
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for anyverbs_engine::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        use anyverbs_engine::ErrorKind::*;
        self.map_err(|error| match error.kind() {
            InvalidInput => invalid(error),
            Revoked => RevokedError::new_err(error.to_string()),
            Cancelled => CancelledError::new_err(error.to_string()),
            TimedOut => TimedOutError::new_err(error.to_string()),
            Closed => ClosedError::new_err(error.to_string()),
            Device | System => DeviceError::new_err(error.to_string()),
            _ => PeerError::new_err(error.to_string()),
        })
    }
}

impl<T> OrRaise<T> for pools::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| match error.kind() {
            pools::ErrorKind::InvalidInput => invalid(error),
            _ => DeviceError::new_err(error.to_string()),
        })
    }
}
