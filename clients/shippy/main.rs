fn main() -> std::process::ExitCode {
    shippy_client::main()
}
