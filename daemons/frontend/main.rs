fn main() -> std::process::ExitCode {
    shippy_frontend::main()
}
