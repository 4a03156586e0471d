//! Links glslang's C++ library statically on Linux. Otherwise the system's libstdc++ is loaded at every start, and a
//! GPU's runtime that brings a newer one, as conda's HIP does, can no longer be opened.

use std::env::var;
use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        return;
    }
    let mut compiler = cc::Build::new().cpp(true).get_compiler().to_command();
    let found = compiler.arg("-print-file-name=libstdc++.a").output().expect("building needs a C++ compiler");
    // In a folder of its own, the linker finds it before the shared library.
    let folder = var("OUT_DIR").expect("Cargo sets it");
    let archive = String::from_utf8_lossy(&found.stdout);
    if std::fs::copy(archive.trim(), Path::new(&folder).join("libstdc++.a")).is_ok() {
        println!("cargo::rustc-link-search=native={folder}");
    }
}
