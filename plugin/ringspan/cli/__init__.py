"""The subcommands of `ringspan`. Each module has a `main(argv) -> int`."""
