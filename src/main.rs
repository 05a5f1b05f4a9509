fn main() -> std::process::ExitCode {
    kerolox::cli::main()
}
