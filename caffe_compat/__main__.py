"""`python -m caffe_compat`, the form that torchrun starts."""

from caffe_compat.cli.main import main

if __name__ == "__main__":
    main()
