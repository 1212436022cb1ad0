import tests.conftest  # noqa: F401  (it keeps libtpu offline)
