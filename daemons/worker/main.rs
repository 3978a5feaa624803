fn main() -> std::process::ExitCode {
    shippy_worker::main()
}
