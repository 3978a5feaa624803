fn main() -> std::process::ExitCode {
    shippyctl::main()
}
