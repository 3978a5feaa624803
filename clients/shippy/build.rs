#[path = "../../common/observe/freestanding.rs"]
mod freestanding;

fn main() {
    freestanding::compile("launcher/main.rs", "bin", "launcher");
    freestanding::compile("diversion/lib.rs", "cdylib", "diversion.so");
}
