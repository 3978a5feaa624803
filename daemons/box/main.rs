fn main() -> std::process::ExitCode {
    shippy_box::main()
}
