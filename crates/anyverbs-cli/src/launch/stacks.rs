//! The settings with which UCX, libfabric and MPI use `soft0`, and use it correctly.

use std::env;
use std::ffi::OsString;

const SETTINGS: [(&str, &str); 9] = [
    // UCX would take its own shared memory or TCP.
    ("UCX_TLS", "^sm,tcp"),
    // The strong fence reads through a key that UCX makes only on NVIDIA's cards.
    (FENCE_MODE, "weak"),
    // Open MPI takes UCX only on cards that it lists, and Debian's configuration excludes it.
    ("OMPI_MCA_pml", "^cm"),
    ("OMPI_MCA_osc", "^monitoring"),
    ("OMPI_MCA_osc_ucx_priority", "200"),
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml_ucx_devices", "any"),
    // MPICH and Intel MPI would take their own shared memory within a host.
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("I_MPI_FABRICS", "ofi"),
];
const FENCE_MODE: &str = "UCX_FENCE_MODE";

/// Those that the user has not set. `netdev` is the list of interfaces that the user has named.
pub(super) fn variables(netdev: &str) -> Vec<(&'static str, OsString)> {
    let mut settings = SETTINGS.to_vec();
    if env::var_os(FENCE_MODE).is_none() {
        // An older UCX would warn that it does not know that variable.
        settings.push(("UCX_WARN_UNUSED_ENV_VARS", "n"));
    }
    // libfabric passes over loopback, and would be left with no provider at all.
    if netdev.split(',').any(is_network) || (netdev.is_empty() && has_network()) {
        settings.push(("FI_PROVIDER", "verbs"));
    }
    if is_network(netdev) && !netdev.contains(',') {
        settings.push(("FI_VERBS_IFACE", netdev));
    }
    settings.retain(|(name, _)| env::var_os(name).is_none());
    settings.into_iter().map(|(name, value)| (name, value.into())).collect()
}

fn is_network(netdev: &str) -> bool {
    !["", "lo"].contains(&netdev.trim())
}

fn has_network() -> bool {
    let ports = anyverbs_preload::describe_devices().into_iter().flat_map(|device| device.ports);
    let mut gids = ports.flat_map(|port| port.gids).flatten();
    gids.any(|(gid, netdev)| is_network(&netdev) && !gid.is_unicast_link_local())
}
