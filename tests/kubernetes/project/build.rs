//! Compiles C as the `cc` crate would, with nothing to download.

use std::process::Command;

fn main() {
    let out = std::env::var("OUT_DIR").unwrap();
    let (object, library) = (format!("{out}/add.o"), format!("{out}/libadd.a"));
    for command in
        [&["cc", "-fPIC", "-c", "src/add.c", "-o", &object][..], &["ar", "crsD", &library, &object]]
    {
        assert!(Command::new(command[0]).args(&command[1..]).status().unwrap().success());
    }
    println!("cargo::rustc-link-search={out}\ncargo::rustc-link-lib=static=add");
}
