fn main() -> std::process::ExitCode {
    shippy_directory::main()
}
