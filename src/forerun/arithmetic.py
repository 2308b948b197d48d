"""Holds the integer arithmetic that Python has no name for."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
