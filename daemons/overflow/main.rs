fn main() -> std::process::ExitCode {
    shippy_overflow::main()
}
