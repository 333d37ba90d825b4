import pytest

from cotbox_clinic.domain.projections import find_named_view, is_frontal_view, is_non_frontal_view, is_unknown_view


def classify_view(view_position):
    return is_frontal_view(view_position), is_unknown_view(view_position), is_non_frontal_view(view_position)


@pytest.mark.parametrize("view", ["PA", "ap", "FRONTAL", "AP SUPINE", "CHEST_PA", "P.A.", "postero-anterior", "AP/PA"])
def test_frontal_views(view):
    assert classify_view(view) == (True, False, False)


@pytest.mark.parametrize("view", ["", " ", "UNKNOWN", "ERECT"])
def test_a_view_position_without_a_projection_is_unknown(view):
    assert classify_view(view) == (False, True, False)


@pytest.mark.parametrize(
    "view", ["LL", "RL", "LLD", "RLD", "LAO", "OBLIQUE", "AP DECUBITUS", "AP LORDOTIC", "PA LAT", "SWIMMERS", "AP RIBS"]
)
def test_every_other_named_view_is_non_frontal(view):
    assert classify_view(view) == (False, False, True)


@pytest.mark.parametrize(
    ("description", "expected"),
    [("Chest PA and lateral", ""), ("chest lat", "LATERAL"), ("W Chest pa", "PA"), ("AP decub", "DECUBITUS"), ("", "")],
)
def test_find_named_view(description, expected):
    assert find_named_view(description) == expected
