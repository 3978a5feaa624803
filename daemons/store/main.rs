fn main() -> std::process::ExitCode {
    shippy_store::main()
}
