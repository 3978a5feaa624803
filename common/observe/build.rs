mod freestanding;

fn main() {
    // A thread that is cancelled in `open` or `write` unwinds through these libraries.
    let flags = ["-Cforce-unwind-tables"];
    freestanding::compile("preload/lib.rs", "cdylib", "preload.so", &flags);
    freestanding::compile("stable_names/lib.rs", "cdylib", "stable_names.so", &flags);
}
