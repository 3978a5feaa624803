unsafe extern "C" {
    safe fn number() -> i32;
}

fn main() {
    let (machine, script) = (std::env::consts::ARCH, env!("FROM_SCRIPT"));
    println!("{machine}, script: {script}, macro: {}, C: {}", stamp::stamp!(), number());
}
