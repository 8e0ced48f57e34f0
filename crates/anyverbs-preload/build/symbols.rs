//! The table in `src/table`, read for its names and versions alone.

/// A C name, and the Rust symbol that it stands for, less the prefix `anyverbs_`.
pub(crate) type Symbol = (String, &'static str);

/// Version nodes and their symbols. The node `""` holds the unversioned ones.
pub(crate) type Nodes = Vec<(String, Vec<Symbol>)>;

macro_rules! exports {
    ($($version:literal {
        $(fn $name:ident $arguments:tt $(-> $result:ty)? = $route:ident $how:tt;)*
    })*) => {
        &[$(($version, &[$(stringify!($name)),*])),*]
    };
}

type Table = &'static [(&'static str, &'static [&'static str])];

const CM: Table = include!("../src/table/cm.rs");
const TABLES: [Table; 3] =
    [include!("../src/table/verbs.rs"), CM, include!("../src/table/libc.rs")];

/// The numbers that rdma-core's private ABI has had, and will have for a good while.
const PRIVATE_ABIS: std::ops::RangeInclusive<u32> = 25..=99;

/// What the main library exports.
pub(crate) fn public() -> Nodes {
    let mut nodes = Nodes::new();
    for &(version, names) in TABLES.into_iter().flatten() {
        nodes.push((version.to_owned(), names.iter().map(|&it| (it.to_owned(), it)).collect()));
    }
    // The loader wants each version that a program names, whichever library has the symbol.
    nodes.extend(PRIVATE_ABIS.map(|abi| (format!("IBVERBS_PRIVATE_{abi}"), Vec::new())));
    nodes
}

/// librdmacm's versions alone. The loader wants them in the library of that name, wherever it then
/// finds the symbols.
pub(crate) fn cm_versions() -> Nodes {
    CM.iter().map(|&(version, _)| (version.to_owned(), Vec::new())).collect()
}

/// What vendors' libraries import from libibverbs, without versions so that any release matches.
pub(crate) fn private() -> Nodes {
    let mut symbols = Vec::new();
    let mut stand_in = "";
    for line in include_str!("../src/table/private.txt").lines().filter(|it| !it.starts_with('#')) {
        match line.strip_suffix(':') {
            Some(heading) => stand_in = heading,
            None => symbols.extend(line.split_whitespace().map(|it| (it.to_owned(), stand_in))),
        }
    }
    symbols.extend(PRIVATE_ABIS.map(|abi| (format!("verbs_register_driver_{abi}"), "no_object")));
    vec![(String::new(), symbols)]
}
