#[path = "../../common/observe/freestanding.rs"]
mod freestanding;

fn main() {
    freestanding::compile("launcher/main.rs", "bin", "launcher", &[]);
    freestanding::compile("diversion/lib.rs", "cdylib", "diversion.so", &[]);
    let without_libc = ["-Crelocation-model=static", "-Clink-args=-nostartfiles -static"];
    freestanding::compile("relay/main.rs", "bin", "relay", &without_libc);
}
