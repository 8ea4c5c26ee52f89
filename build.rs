//! Tells the crate which back ends its target has, and what it was built with.
//!
//! Only the target is consulted, never this machine's CPU: one binary runs on every x86-64.

use std::{env, process::Command};

fn main() {
    let var = |name| env::var(name).unwrap_or_default();
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(x86_kernels, neon_kernels)");
    match var("CARGO_CFG_TARGET_ARCH").as_str() {
        "x86_64" => println!("cargo::rustc-cfg=x86_kernels"),
        "aarch64" => println!("cargo::rustc-cfg=neon_kernels"),
        _ => {}
    }
    if var("CARGO_CFG_TARGET_ENDIAN") == "big" {
        println!("cargo::error=weights are used in place, which needs a little-endian target");
    }
    let version = Command::new(var("RUSTC")).arg("--version").output().expect("cargo names rustc");
    let version = String::from_utf8_lossy(&version.stdout);
    println!("cargo::rustc-env=RESIDUUM_BUILD={}, {}", version.trim(), var("TARGET"));
}
