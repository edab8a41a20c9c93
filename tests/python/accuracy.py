"""Errors relative to the expected norm, so that an all-zero result fails."""


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    expected = expected.detach().cpu().double()
    error = (actual.detach().cpu().double() - expected).norm()
    return float(error / expected.norm()) if error != 0 else 0.0
