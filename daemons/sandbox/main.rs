fn main() -> std::process::ExitCode {
    shippy_sandbox::main()
}
