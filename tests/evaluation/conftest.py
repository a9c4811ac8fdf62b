from tests.cli.conftest import zoo  # noqa: F401
