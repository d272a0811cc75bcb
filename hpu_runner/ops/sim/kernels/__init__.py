"""The ordinary Paddle kernels that the vendor registers."""


def register_all() -> None:
    pass
