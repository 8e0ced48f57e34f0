//! The shape of the source: its modules are layers, and no type is spread over many files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const MAX_IMPL_FILES: usize = 6;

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

#[test]
fn no_type_is_implemented_in_more_than_six_files() {
    let mut places = BTreeMap::<String, BTreeSet<PathBuf>>::new();
    for (path, code) in files(&source()) {
        for header in code.lines().filter_map(|line| line.strip_prefix("impl")) {
            let after_generics =
                if header.starts_with('<') { header.split_once("> ").unwrap().1 } else { header };
            let name = first_word(after_generics.rsplit(" for ").next().unwrap().trim_start());
            // Private types of one name in different layers are different types.
            let layer = path.strip_prefix(source()).unwrap().iter().next().unwrap().to_owned();
            let key = if name == "State" { format!("{layer:?}::State") } else { name.to_owned() };
            places.entry(key).or_default().insert(path.clone());
        }
    }
    assert!(places.contains_key("QpCore"));
    places.retain(|_, files| files.len() > MAX_IMPL_FILES);
    assert!(places.is_empty(), "{places:#?}");
}
