//! Sets `cfg(loom)`, under which `soft0`'s shared structures leave out their own tests.

fn main() {
    println!("cargo::rustc-cfg=loom");
}
