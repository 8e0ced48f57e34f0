//! The objects of a context that have not been destroyed, so that closing it can free them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::os::unpoisoned;

type Cleanup = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Objects(Mutex<State>);

#[derive(Default)]
struct State {
    created: u64,
    /// In the order of creation.
    live: BTreeMap<u64, Cleanup>,
}

/// An object's place in the list, until this is dropped.
pub(crate) struct Listed {
    objects: Arc<Objects>,
    number: u64,
}

impl Objects {
    pub(crate) fn add(self: &Arc<Self>, cleanup: impl FnOnce() + Send + 'static) -> Listed {
        let state = &mut *unpoisoned(self.0.lock());
        state.created += 1;
        state.live.insert(state.created, Box::new(cleanup));
        Listed { objects: Arc::clone(self), number: state.created }
    }

    pub(crate) fn is_empty(&self) -> bool {
        unpoisoned(self.0.lock()).live.is_empty()
    }

    /// Runs each object's cleanup, the newest first, so that it comes before what it was made from.
    pub(super) fn clean_up(&self) {
        // The lock is not held meanwhile, since a parent domain's allocator may call verbs.
        let newest = || unpoisoned(self.0.lock()).live.pop_last();
        while let Some((_, cleanup)) = newest() {
            cleanup();
        }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        unpoisoned(self.objects.0.lock()).live.remove(&self.number);
    }
}
