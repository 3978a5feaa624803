fn main() -> std::process::ExitCode {
    shippy_signin::main()
}
