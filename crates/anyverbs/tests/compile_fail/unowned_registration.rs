//! Only memory that is known to stay put can be registered.
use anyverbs::*;

fn borrowed(pd: &ProtectionDomain, bytes: &mut [u8]) {
    pd.register(bytes);
}

fn any_as_mut(pd: &ProtectionDomain, bytes: impl AsMut<[u8]> + Send + Sync + 'static) {
    pd.register(bytes);
}

fn main() {}
