//! Resolving a path among our entries, as the kernel would.
#![forbid(unsafe_code)]

use std::io;
use std::path::{Component, Path, PathBuf};

use super::tree::{Node, ROOTS};

pub(super) enum Destination<'a> {
    /// The path passes through no entry of ours.
    Elsewhere,
    /// It leaves them again, for this path of the system's.
    Real(PathBuf),
    Entry(PathBuf, &'a Node),
}

/// `path` is absolute. `find` gives the entry at a path that has no links before its end.
pub(super) fn walk<'a>(
    path: &Path,
    follows_link: bool,
    find: impl Fn(&Path) -> Option<&'a Node>,
) -> io::Result<Destination<'a>> {
    let is_ours = |path: &Path| ROOTS.iter().any(|root| path.starts_with(root));
    let (mut here, mut rest, mut has_met_ours) = (PathBuf::new(), path.components(), false);
    while let Some(step) = rest.next() {
        take_step(&mut here, step);
        let is_last = rest.clone().next().is_none();
        if !is_ours(&here) {
            if ROOTS.iter().any(|root| Path::new(root).starts_with(&here)) {
                continue;
            }
            break;
        }
        has_met_ours = true;
        match find(&here).ok_or(io::Error::from_raw_os_error(libc::ENOENT))? {
            Node::Card => break,
            // Each link leads to a folder of ours, through no other link.
            Node::Link(target) if !is_last || follows_link => {
                here.pop();
                target.components().for_each(|step| take_step(&mut here, step));
            }
            Node::File(_) | Node::Device if !is_last || follows_link => {
                return Err(io::Error::from_raw_os_error(libc::ENOTDIR));
            }
            _ => {}
        }
    }
    Ok(match is_ours(&here).then(|| find(&here)).flatten() {
        _ if !has_met_ours => Destination::Elsewhere,
        None | Some(Node::Card) => {
            here.extend(rest.chain(follows_link.then_some(Component::CurDir)));
            Destination::Real(here)
        }
        Some(node) => Destination::Entry(here, node),
    })
}

fn take_step(here: &mut PathBuf, step: Component) {
    match step {
        Component::ParentDir => _ = here.pop(),
        Component::CurDir => {}
        _ => here.push(step),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(path: &str) -> String {
        const DEVICE: &str = "/sys/devices/anyverbs_infiniband/soft0";
        let link = Node::Link(Path::new("../..").join(DEVICE.strip_prefix("/sys/").unwrap()));
        let find = |path: &Path| match path.to_str()? {
            "/sys/class/infiniband/soft0" => Some(&link),
            "/sys/class/infiniband/mlx5_0" => Some(&Node::Card),
            "/dev/infiniband/soft0" => Some(&Node::Device),
            path => (path == DEVICE || ROOTS.contains(&path)).then_some(&Node::Folder),
        };
        match walk(Path::new(path), path.ends_with('/'), find) {
            Ok(Destination::Elsewhere) => "elsewhere".into(),
            Ok(Destination::Real(path)) => format!("real {}", path.display()),
            Ok(Destination::Entry(path, _)) => path.display().to_string(),
            Err(error) => format!("{:?}", error.kind()),
        }
    }

    #[test]
    fn links_and_parents_are_followed_as_by_the_kernel() {
        for (path, expected) in [
            ("//sys/./class/infiniband/soft0", "/sys/class/infiniband/soft0"),
            ("/sys/class/infiniband/soft0/", "/sys/devices/anyverbs_infiniband/soft0"),
            ("/sys/class/infiniband/soft0/..", "/sys/devices/anyverbs_infiniband"),
            ("/sys/class/infiniband/soft0/../..", "real /sys/devices"),
            ("/sys/class/infiniband/../net/lo/..", "real /sys/class/net/lo/.."),
            ("/sys/class/infiniband/mlx5_0/../..", "real /sys/class/infiniband/mlx5_0/../.."),
            ("/sys/../dev/infiniband", "/dev/infiniband"),
            ("/sys/class/infiniband/soft1/..", "NotFound"),
            ("/dev/infiniband/soft0/x", "NotADirectory"),
            ("/sys/class/net/../infiniband", "elsewhere"),
            ("/sys/class/infiniband_mad", "elsewhere"),
            ("/usr/include/infiniband/verbs.h", "elsewhere"),
        ] {
            assert_eq!(resolve(path), expected, "{path}");
        }
    }
}
