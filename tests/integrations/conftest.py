from tests.checkpoint.conftest import _no_unexpected_warnings  # noqa: F401
