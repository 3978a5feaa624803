fn main() -> std::process::ExitCode {
    shippy_broker::main()
}
