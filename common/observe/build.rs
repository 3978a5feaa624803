mod freestanding;

fn main() {
    freestanding::compile("preload/lib.rs", "cdylib", "preload.so", &[]);
}
