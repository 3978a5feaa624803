#[path = "../../common/observe/freestanding.rs"]
mod freestanding;

fn main() {
    freestanding::compile("launcher/main.rs", "bin", "launcher");
}
