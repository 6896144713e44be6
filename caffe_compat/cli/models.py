"""`caffe-compat models`."""

from caffe_compat.terminal import print_table


def command() -> None:
    """List the built-in models."""
    from caffe_compat.models import catalogue

    print_table(("name", "weights", "what it is"), catalogue())
