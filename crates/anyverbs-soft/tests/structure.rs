//! The shape of the source: its modules are layers.

use std::fs;
use std::path::{Path, PathBuf};

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The text of each file at or under `path`, without its comments.
fn files(path: &Path) -> Vec<(PathBuf, String)> {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| files(&entry.unwrap().path()))
            .collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code: Vec<_> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    vec![(path.to_owned(), code.join("\n"))]
}

fn first_word(text: &str) -> &str {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap()
}

/// The modules in the crate's own table of layers, from the lowest.
fn layers() -> Vec<String> {
    let root = fs::read_to_string(source().join("lib.rs")).unwrap();
    root.lines()
        .filter_map(|line| Some(first_word(line.strip_prefix("//! | `")?).to_owned()))
        .collect()
}

#[test]
fn each_module_uses_only_lower_layers() {
    let (layers, mut uses) = (layers(), 0);
    for (path, code) in files(&source()) {
        let inside = path.strip_prefix(source()).unwrap();
        let module = first_word(inside.to_str().unwrap());
        if module == "lib" {
            continue;
        }
        let rank = layers.iter().position(|layer| layer == module);
        let rank = rank.unwrap_or_else(|| panic!("{module} is not in lib.rs's table"));
        // These would hide which module is meant.
        let to_root =
            "super::".repeat(inside.components().count() - usize::from(inside.ends_with("mod.rs")));
        let outside_tests = code.split("mod tests").next().unwrap();
        assert!(!code.contains("crate::{") && !outside_tests.contains(&to_root), "{inside:?}");
        for used in code.split("crate::").skip(1).map(first_word) {
            let is_lower = layers[..=rank].iter().any(|layer| layer == used);
            assert!(is_lower || used == "DEVICE_NAME", "{inside:?} uses {used}, a higher layer");
            uses += 1;
        }
    }
    assert!(uses > 500, "only {uses} paths were found");
}
