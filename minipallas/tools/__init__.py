"""Commands and utilities around the compiler: check, install, migrate, explain, diff, stage."""
