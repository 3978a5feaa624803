mod freestanding;

fn main() {
    // A thread that is cancelled in `write` unwinds through the library.
    freestanding::compile("preload/lib.rs", "cdylib", "preload.so", &["-Cforce-unwind-tables"]);
}
